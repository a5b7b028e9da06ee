"""`megak3 generate`."""

import io
import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, UseAppendAction, arg

from megak3 import posttrain
from megak3.cli.source import layout_of, loader_of, tokenizer_of
from megak3.data.agreement import warn
from megak3.data.order import draw
from megak3.engine.launch import join_job
from megak3.engine.recipe import DType
from megak3.errors import ConfigError
from megak3.hf import Weights, open_weights
from megak3.hf.side_files import GENERATION, patch_limit, sampling_in, side_files, stops_of

_GREEDY = float("0")  # an object of its own, to tell the default from a typed 0


def generate(
    source: Annotated[Positional[Path], arg(metavar="SOURCE")],
    *,
    prompt: UseAppendAction[list[str]],
    chat: bool = False,
    effort: Literal["low", "medium", "high", "max"] | None = None,
    max_tokens: int = 256,
    samples: int = 1,
    temperature: float = _GREEDY,
    top_p: float = 1.0,
    draft: int = 0,
    seed: int = 0,
    jsonl: bool = False,
    tokenizer: str | None = None,
    dtype: DType | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    recipe: str | None = None,
    base: Path | None = None,
    image: UseAppendAction[tuple[tuple[Path, ...], ...]] = (),
    top_k: int = 0,
    stored_sampling: bool = False,
    cache_tokens: int | None = None,
    packed: bool = False,
    pp: int = 1,
    tp: int = 1,
    cp: int = 1,
) -> None:
    """Print a model's continuation of each prompt. Under torchrun, a stage's ranks divide its experts.

    Args:
        source: A run directory, a checkpoint or a Hugging Face directory.
        prompt: The text to continue. Repeat the flag for a batch.
        chat: Send each prompt as a user's message, and print the assistant's reply.
        effort: With --chat, think first, with this reasoning effort.
        max_tokens: The most tokens in each continuation.
        samples: Continuations of each prompt, which share its prefill.
        temperature: 0 always takes the likeliest token.
        top_p: Sample from the likeliest tokens that together have this probability.
        draft: Decode speculatively, with this many tokens at a time from the model's MTP layer.
        seed: Of the sampling.
        jsonl: Print a line of JSON for each continuation, with its reasoning and its token ids.
        tokenizer: As for `prepare`. Default: the one stored with the model.
        dtype: Default: bfloat16 on a GPU, float32 on the CPU.
        device: Where to run.
        recipe: The recipe that composed the model, if it is not stock K3: FILE.py or FILE.py:FUNCTION.
        base: Where an adapter's base is now, if it has moved.
        image: With --chat, show these images before each prompt.
        top_k: Sample from this many of the likeliest tokens. 0 is no limit.
        stored_sampling: Take the temperature, top-p and top-k from the model's generation_config.json.
        cache_tokens: The cache's size. Default: room for all continuations, as far as memory allows.
        packed: Keep MXFP4 experts packed, and decode them in each pass, for a quarter of the memory.
        pp: Pipeline ranks.
        tp: Tensor-parallel ranks.
        cp: Context-parallel ranks, which divide the heads further.
    """
    if not prompt or not (chat or all(prompt)):
        raise ConfigError("give --prompt TEXT, with at least one character")
    if min(max_tokens, samples) < 1 or draft < 0:
        raise ConfigError("--max-tokens and --samples must be at least 1, and --draft at least 0")
    if cache_tokens is not None and cache_tokens < 1:
        raise ConfigError("--cache-tokens must be at least 1")
    shown = [str(path) for paths in image for path in paths]
    if (effort or shown) and not chat:
        raise ConfigError(f"--{'effort' if effort else 'image'} needs --chat")
    sampling, weights = posttrain.Sampling(temperature, top_p, top_k), open_weights(source, base=base)
    if stored_sampling:
        if temperature is not _GREEDY or sampling != posttrain.Sampling(0):
            raise ConfigError("--stored-sampling replaces --temperature, --top-p and --top-k; leave them out")
        sampling = _stored_sampling(weights)
    elif temperature is _GREEDY and (top_p < 1 or top_k or samples > 1):
        warn(
            "decoding is greedy, so --top-p and --top-k do nothing and samples are equal; give --temperature"
        )
    if shown and not weights.config.vision:
        raise ConfigError(f"--image needs a vision tower, and {source} has none")
    layout, vocabulary = layout_of(pp, tp, cp), tokenizer_of(source, weights, tokenizer)
    load = loader_of(source, weights, draft=draft, recipe=recipe, packed=packed, dtype=dtype, device=device)
    texts = [os.fsencode(text).decode(errors="replace") for text in prompt for _ in range(samples)]
    most = patch_limit(side_files(weights.files_dir) if shown else {})
    turns = [[{"role": "user", "content": x, "images": shown}] if chat else x for x in texts]
    asked, batch = [posttrain.Prompt(x, effort=effort) for x in turns], []
    for number, question in enumerate(asked):
        if number % samples == 0:
            ids, images = question.with_images(vocabulary, most)
        batch.append(posttrain.Sample(ids, max_tokens, draw(seed, number), images=images))
    stop = {vocabulary.eos_id, asked[0].stop(vocabulary), *stops_of(weights)}

    with join_job(layout, device) as mesh:
        model = load(mesh)
        started = time.perf_counter()
        own = batch if mesh.dp.index == 0 else []
        acceptance = posttrain.generate(
            model,
            own,
            stop=stop,
            sampling=sampling,
            draft=draft,
            vocabulary=vocabulary.vocab_size,
            cache_tokens=cache_tokens,
        )
        seconds = time.perf_counter() - started
    if mesh.rank:
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    for number, (text, question, sample) in enumerate(zip(texts, asked, batch, strict=True)):
        reply = question.read(sample.tokens[: -1 if sample.stopped else None], vocabulary)
        if jsonl:
            print(json.dumps({"prompt": text, **reply._asdict(), "tokens": sample.tokens}))
        else:
            thought = f"[thinking] {reply.reasoning}\n" if reply.reasoning else ""
            print(("---\n" if number else "") + (thought if chat else text) + reply.content)
    count = sum(len(sample.tokens) for sample in batch)
    drafts = f"; {acceptance.rate:.1%} of {acceptance.drafted:,} draft tokens accepted" if draft else ""
    print(f"{count:,} tokens in {seconds:.2f} s{drafts}", file=sys.stderr)


def _stored_sampling(weights: Weights) -> posttrain.Sampling:
    stored, names = sampling_in(side_files(weights.files_dir)), ("temperature", "top_p", "top_k")
    given = {name: stored[name] for name in names if stored.get(name) is not None}
    if not (given or "do_sample" in stored):
        raise ConfigError(f"the model has no {GENERATION} that says how to sample; give --temperature")
    if any(type(x) not in (int, float) for x in given.values()) or given.get("top_k", 0) % 1:
        raise ConfigError(
            f"the model's {GENERATION} needs numbers, and a whole top_k, not {given}; repair it"
        )
    if stored.get("do_sample") is False:
        return posttrain.Sampling(0)
    top_k = int(given.pop("top_k", 0))
    try:
        return posttrain.Sampling(**given, top_k=0 if top_k == -1 else top_k)  # vLLM's word for no limit
    except ConfigError as error:
        raise ConfigError(f"the model's {GENERATION} needs repair: {error}") from None
