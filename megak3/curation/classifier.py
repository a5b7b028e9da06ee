"""Scores documents with a Hugging Face sequence classifier."""

from dataclasses import replace
from pathlib import Path

from megak3.curation.settings import Classifier, Removal
from megak3.errors import ConfigError

_TOKENS = 512
_FILES = ["*.json", "model*.safetensors", "*.txt", "*.model"]


def downloaded(settings: Classifier) -> Classifier:
    """With a folder for its model, so that every worker reads one revision."""
    from huggingface_hub import snapshot_download

    if (name := settings.model) is None:
        return settings
    try:
        folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=_FILES)
    except Exception as error:  # the Hub's client raises many types
        raise ConfigError(f"--classifier.model {name} is no folder, and the Hub says: {error}") from None
    if not any(Path(folder).glob("*.safetensors")):
        raise ConfigError(f"--classifier.model {name} has no safetensors weights, and pickles are not read")
    return replace(settings, model=str(Path(folder).resolve()))


class Scorer:
    def __init__(self, settings: Classifier) -> None:
        import torch

        torch.set_num_threads(1)  # workers share the cores, and a score must not depend on their number
        try:
            import transformers
        except ImportError:
            raise ConfigError("--classifier.model needs transformers: pip install transformers") from None
        transformers.logging.disable_progress_bar()
        name, options = settings.model, {"trust_remote_code": False, "local_files_only": True}
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
            model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, use_safetensors=True, output_loading_info=True, **options
            )
            self.model = model.to(settings.device).eval().requires_grad_(False)
        except Exception as error:  # as does transformers
            raise ConfigError(
                f"cannot load --classifier.model {name} on {settings.device}: {error}"
            ) from None
        if missing := sorted(loading["missing_keys"]):
            raise ConfigError(
                f"--classifier.model {name} is not a trained sequence classifier: it lacks {missing[0]}"
            )
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ConfigError(f"--classifier.model {name} has no tokenizer; save one beside it")
        labels = [label for _, label in sorted(model.config.id2label.items())]
        if settings.label not in labels and (len(labels) > 1 or settings.label):
            raise ConfigError(f"--classifier.label must name the documents to keep: one of {labels}")
        if len(labels) > 1 and not 0 < settings.threshold < 1:
            raise ConfigError(f"--classifier.threshold {settings.threshold} must be between 0 and 1")
        self.index = labels.index(settings.label) if settings.label else 0
        positions = getattr(model.config, "max_position_embeddings", _TOKENS)
        self.tokens = min(_TOKENS, self.tokenizer.model_max_length, positions)
        self.threshold = settings.threshold

    def score(self, text: str) -> float:
        """One at a time, since padding would make a score depend on its neighbours."""
        start = text[: 32 * self.tokens]
        inputs = self.tokenizer(start, truncation=True, max_length=self.tokens, return_tensors="pt")
        if not inputs["input_ids"].numel():
            return float("-inf")
        logits = self.model(**inputs.to(self.model.device)).logits[0].float()
        if len(logits) > 1:
            several = self.model.config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if several else logits.softmax(0)
        return float(logits[self.index])

    def judge(self, text: str) -> Removal | None:
        score = self.score(text)
        return None if score >= self.threshold else Removal("classifier", "low-score", f"{score:.3f}")
