"""`megak3 eval --tasks`, against lm-eval's own transformers backend on an export."""

import json
import random
import sys
from dataclasses import replace

import pytest
import torch

import megak3
from megak3.benchmarks.scorer import Question, Scorer
from megak3.cli import main
from megak3.data import load_tokenizer
from megak3.engine.launch import join_job
from megak3.engine.load import load_share
from megak3.hf import export_hf, open_weights
from megak3.inference import Sample, Sampling, generate, scoring
from megak3.parallel import Layout
from megak3.posttrain import Prompt
from tests import micro_recipe
from tests.ranks import run_ranks

ROWS = [
    {"q": "def f(x): ", "choices": ["a", "b", "return x"], "gold": 2, "a": " e"},
    {"q": "naïve 你好", "choices": ["import", "e", "t"], "gold": 1, "a": "x"},
    {"q": "a long question, " * 6, "choices": ["yes", "no", "1"], "gold": 0, "a": " "},
    {"q": "x", "choices": [" ", "s", "self"], "gold": 1, "a": "self"},
]
KINDS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold", "metrics": ["acc", "acc_norm"]},
    "loglikelihood": {"num_fewshot": 1, "metrics": ["perplexity", "acc"]},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "q", "metrics": ["bits_per_byte"]},
    "generate_until": {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 5}, "metrics": ["chrf"]},
}


def task(folder, kind, **changes):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    config = {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": data}
    config |= {"test_split": "test", "doc_to_text": "q", "doc_to_target": "a"} | KINDS[kind] | changes
    config["metric_list"] = [{"metric": name} for name in config.pop("metrics")]
    (folder / f"{kind}.yaml").write_text(json.dumps(config))
    return str(folder / f"{kind}.yaml")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmarks") / "run"
    megak3.train(replace(micro_recipe.recipe(), steps=1), path)
    return path


@pytest.fixture
def lm_eval(monkeypatch):
    module = pytest.importorskip("lm_eval")
    monkeypatch.setattr(
        "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False
    )  # it would tell the Hub of each load
    for slow in ("add_env_info", "get_git_commit_hash"):
        monkeypatch.setattr(f"lm_eval.evaluator.{slow}", lambda *_: None)
    return module


def test_every_kind_of_task_scores_as_in_lm_evals_own_backend(run, tmp_path, capsys, caplog, lm_eval):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    tasks = [task(tmp_path, kind) for kind in KINDS]
    main(["eval", str(run), "--tasks", *tasks, "--seq-len", "64", "--dtype", "float64"])
    ours = json.loads(capsys.readouterr().out)
    assert ours["truncated"] and "raise it to score them whole" in caplog.text

    export_hf(run, tmp_path / "hf", dtype=torch.float64)
    model = HFLM(str(tmp_path / "hf"), trust_remote_code=True, device="cpu", max_length=64)
    theirs = lm_eval.simple_evaluate(
        model, tasks=tasks, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
    )
    written = theirs["samples"]["generate_until"]
    scorer = Scorer(megak3.load_model(run, dtype="float64"), load_tokenizer("bytes"), 64)
    questions = [Question(x["arguments"][0][0], ["\n"], 5, Sampling(0)) for x in written]
    assert scorer.write(questions) == [x["resps"][0][0] for x in written]
    for name, metrics in theirs["results"].items():
        wanted = {key: x for key, x in metrics.items() if isinstance(x, float)}
        assert wanted and {key: ours["tasks"][name][key] for key in wanted} == pytest.approx(wanted, rel=1e-9)


def test_a_chat_task_sees_the_tokens_that_fine_tuning_does(run, tmp_path, monkeypatch, lm_eval):
    seen, score = [], Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda self, pairs: seen.extend(pairs) or score(self, pairs))
    path = task(tmp_path, "multiple_choice")
    main(["eval", str(run), "--tasks", path, "--chat", "--fewshot", "0", "--limit", "2"])
    prompt = Prompt([{"role": "user", "content": ROWS[1]["q"]}]).encode(load_tokenizer("bytes"))
    assert seen[3:] == [(prompt, list(choice.encode())) for choice in ROWS[1]["choices"]]


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"generation_kwargs": {"top_k": 5}}, [], "generates with top_k"),
        ({}, ["--seq-len", "4"], "raise --seq-len"),
        ({"unsafe_code": True}, [], "--unsafe-code"),
        ({"dataset_kwargs": {"data_files": "/absent/rows.jsonl"}}, [], "cannot load"),
        ({}, ["--data", "corpus"], "goes without --data"),
        ({}, ["--effort", "low"], "needs --chat"),
        ({}, ["--fewshot", "5"], "lower --fewshot"),
    ],
)
def test_mistakes_are_named_before_weights_are_read(
    run, tmp_path, capsys, monkeypatch, lm_eval, changes, flags, message
):
    monkeypatch.delattr("megak3.benchmarks.run.load_share")
    with pytest.raises(SystemExit):
        main(["eval", str(run), "--tasks", task(tmp_path, "generate_until", **changes), *flags])
    assert message in capsys.readouterr().err


def test_no_task_or_flag_is_dropped_in_silence(run, tmp_path, capsys, caplog, lm_eval):
    from tokenizers import Tokenizer, models

    path = task(tmp_path, "multiple_choice", num_fewshot=0)
    with pytest.raises(SystemExit):
        main(["eval", str(run), "--tasks", path, task(tmp_path, "loglikelihood", task="multiple_choice")])
    assert "its own `task`" in capsys.readouterr().err
    main(["eval", str(run), "--tasks", path, "--limit", "1", "--fewshot", "1", "--chat", "--effort", "low"])
    assert "--fewshot does nothing" in caplog.text and "--effort does nothing" in caplog.text
    letters = Tokenizer(models.BPE({chr(32 + n): n for n in range(95)}, []))
    letters.add_special_tokens(["<|endoftext|>"])
    letters.save(file := str(tmp_path / "tokenizer.json"))
    main(["eval", str(run), "--tasks", path, "--limit", "1", "--tokenizer", file])
    assert "the model's own tokenizer is not" in caplog.text


@pytest.mark.parametrize("split", [None, "test"])
def test_a_question_among_its_own_examples_is_named(split, run, tmp_path, caplog, monkeypatch, lm_eval):
    seen, pairs = [], Scorer.pairs
    monkeypatch.setattr(Scorer, "pairs", lambda self, given: seen.extend(given) or pairs(self, given))
    path = task(tmp_path, "loglikelihood", num_fewshot=3, fewshot_split=split)
    main(["eval", str(run), "--tasks", path, "--seq-len", "16"])
    leaks = any(context.count(row["q"]) > 1 for (context, _), row in zip(seen, ROWS[:3], strict=False))
    assert leaks == ("the very answer" in caplog.text) == (split is None)


def test_the_missing_extra_is_named(run, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "megak3.benchmarks.harness", raising=False)
    monkeypatch.delattr("megak3.benchmarks.harness", raising=False)
    with pytest.raises(SystemExit):
        main(["eval", str(run), "--tasks", "piqa"])
    assert "pip install '.[eval]'" in capsys.readouterr().err


PAIRS = [(list(row["q"].encode())[-30:], list(x.encode())) for row in ROWS for x in ("", *row["choices"])]
QUESTIONS = [Question(row["q"][:20], ["e"], 5, Sampling(heat)) for row in ROWS[:3] for heat in (0, 1)]


def answers(run, layouts):
    found = []
    for layout in layouts:
        with join_job(layout, "cpu") as mesh:
            scorer = Scorer(load_share(open_weights(run), mesh, torch.float64), load_tokenizer("bytes"), 40)
            if mesh.rank:
                scorer.follow()
            else:
                found.append((scorer.lead("score", PAIRS), scorer.lead("write", QUESTIONS)))
                scorer.lead(None)
    return found


def test_every_layout_gives_the_plain_models_answers(run):
    model, scores, texts = megak3.load_model(run, dtype="float64"), [], []
    for context, answer in PAIRS:
        log_probs = model(torch.tensor([context + answer]))[0, len(context) - 1 : -1].log_softmax(1).detach()
        scores.append(
            (float(log_probs[range(len(answer)), answer].sum()), log_probs.argmax(1).tolist() == answer)
        )
    for key, question in enumerate(QUESTIONS):
        generate(
            model, [sample := Sample(list(question.context.encode()), 5, key)], sampling=question.sampling
        )
        plain = [token for token in sample.tokens if token < 256]  # lm-eval's models skip special tokens
        texts.append(load_tokenizer("bytes").decode(plain).partition("e")[0])

    layouts = [Layout(ep=2), Layout(pp=2, vp=2, ep=2), Layout(tp=2, cp=2, ep=2)]
    for found, written in run_ranks(4, answers, run, layouts)[0]:
        assert [x.greedy for x in found] == [x for _, x in scores]
        assert [x.log_prob for x in found] == pytest.approx([x for x, _ in scores], abs=1e-9)
        assert written == texts


def test_a_stop_string_ends_the_answer_and_the_work(run, monkeypatch):
    scorer = Scorer(megak3.load_model(run), load_tokenizer("bytes"), 256)
    passes = []
    scorer.model.head.register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(scorer.tokenizer, "decode", lambda ids: "abcdefghijklmnopqrstuvwxyz"[: len(ids)])
    assert scorer.write([Question("x", ["fg", "de"], 200, Sampling(0))]) == ["abc"]
    assert len(passes) < 12


@pytest.mark.parametrize("seed", range(20))
def test_packing_holds_each_text_once(seed):
    draw = random.Random(seed)
    texts = [(n,) * draw.randint(1, 50) for n in range(draw.randint(0, 60))]
    rows = scoring._pack(texts, 50)
    assert sorted(text for row in rows for text in row) == texts
    assert all(0 < sum(map(len, row)) <= 50 for row in rows)
