"""Conversations: from JSONL to XTML, to masked rows, to a model that answers."""

import base64
import json
import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from megak3 import DataConfig, Layout, load_model
from megak3.data import Corpus, chat, load_tokenizer, open_train, open_valid
from megak3.data.best_fit import pack
from megak3.engine.feed import TextFeed
from megak3.errors import DataError
from megak3.layers import IGNORE, VisionConfig
from tests import micro_recipe
from tests.equivalence import difference_from_one_process
from tests.runs import RECIPE_FILE, ROOT, metrics
from tests.test_cli import refusal, run

BYTES = load_tokenizer("bytes")
EXAMPLES = json.loads((ROOT / "tests/fixtures/xtml.json").read_text())
REPLY = "<|open|>response<|sep|>{}<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"


def exchange(question="Hi", answer="Hello.", **more):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def text_of(segments, *, trained_only=False):
    ids, trained, _ = chat.encode(segments, BYTES)
    return BYTES.decode(n for n, counts in zip(ids, trained, strict=True) if counts or not trained_only)


def prepare(folder, records, *flags):
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return (
        "prepare",
        folder / "chats.jsonl",
        "--chat",
        "--tokenizer",
        "bytes",
        "--out",
        folder / "chats",
        *flags,
    )


def test_the_formats_examples_are_reproduced(tmp_path):
    record = {"messages": exchange(reasoning_content="Greet."), "reasoning_effort": "off"}
    assert text_of(chat.render_record(record, tmp_path)) == EXAMPLES["exchange"]

    Image.new("RGB", (640, 480)).save(tmp_path / "a.png")
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "What is this?"}]
    segments = chat.render(exchange(parts)[:1], thinking=False, prompt=True, folder=tmp_path)
    assert text_of(segments) == EXAMPLES["image"].replace("<|media_pad|>", "<|media_pad|>" * 23 * 18)

    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call("add", '{"x": 2, "unit": "m"}')]},
        {"role": "tool", "content": "2 m"},
    ]
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert text_of(chat.render(messages, tools=tools, prompt=True)) == EXAMPLES["tool"]


def test_every_piece_is_tokenised_by_itself():
    segments = chat.render([{"role": "user", "name": 'a&"b', "content": "Hi"}], thinking=False)
    pieces = [content for content, _ in segments if isinstance(content, str)]
    assert pieces == [
        "message",
        " role",
        '="',
        "user",
        '"',
        " name",
        '="',
        "a&amp;&quot;b",
        '"',
        "Hi",
        "message",
    ]


def test_typed_markup_never_becomes_a_special_token():
    def specials(text):
        messages = exchange(
            text, text, name=text, reasoning_content=text, tool_calls=[call(text, {text: text})]
        )
        segments = chat.render([*messages, {"role": "tool", "content": text}], tools=[{text: text}])
        return [n for n in chat.encode(segments, BYTES).ids if n > 255]

    assert specials(EXAMPLES["image"] + "[EOS]") == specials("x")


def test_tool_arguments_are_typed_and_results_follow_the_calls():
    calls = [call("f", {"a": True, "b": None, "c": {"é": [1, 2]}}, id="1"), call("g", "", id="2")]
    results = [{"role": "tool", "tool_call_id": n, "content": f"result {n}"} for n in "21"]
    text = text_of(chat.render([*exchange(tool_calls=calls), *results]))
    expected = ['"boolean"<|sep|>true<', '"null"<|sep|>null<', '"object"<|sep|>{"é": [1, 2]}<']
    expected += ['tool="f" index="1"<|sep|>result 1', 'tool="g" index="2"<|sep|>result 2']
    assert (places := [text.index(piece) for piece in expected]) == sorted(places)


def test_only_the_assistant_is_trained_and_its_reply_reads_back(tmp_path):
    record = {"messages": [*exchange("a", "wrong", weight=0), *exchange("b", "one"), *exchange("c", "two")]}
    assert text_of(chat.render_record(record, tmp_path), trained_only=True) == "".join(
        map(REPLY.format, ["one", "two"])
    )
    messages = exchange(answer="<|close|>x", reasoning_content="hm", tool_calls=[call("f", {"a": "b"})])
    whole, prompt = (
        chat.encode(x, BYTES).ids for x in (chat.render(messages), chat.render(messages[:1], prompt=True))
    )
    assert whole[: len(prompt)] == prompt
    assert chat.read_reply(whole[len(prompt) :], BYTES, thinking=True) == ("hm", "<|close|>x")


@pytest.mark.parametrize(
    "record, message",
    [
        ({"text": "x"}, "no `messages`"),
        ({"messages": ["x"]}, "array of objects"),
        ({"messages": exchange()[:1]}, "no assistant message"),
        ({"messages": [{"role": "narrator"}]}, "not 'narrator'"),
        ({"messages": exchange(3)}, "`content` must be"),
        ({"messages": exchange("\ud800")}, "UTF-8"),
        ({"messages": exchange(), "reasoning_effort": "huge"}, "low, medium, high, max"),
        ({"messages": exchange(tool_calls=[call("f", "[1]")])}, "JSON object as its `arguments`"),
        ({"messages": [*exchange(), {"role": "tool", "content": "x"}]}, "no open call"),
        (
            {"messages": exchange([{"type": "image_url", "image_url": "https://example.invalid/a"}])},
            "downloaded",
        ),
        ({"messages": exchange([{"type": "image_url", "image_url": "data:;base64,AAAA"}])}, "damaged"),
    ],
)
def test_bad_records_are_named(record, message, tmp_path, capsys):
    error = refusal(capsys, *prepare(tmp_path, [{"messages": exchange()}, record]))
    assert "chats.jsonl, line 2" in error and message in error
    assert [path.name for path in tmp_path.iterdir()] == ["chats.jsonl"]


@pytest.mark.parametrize("seed", range(3))
def test_packing_is_tight_and_never_overfills(seed):
    lengths = np.array(random.Random(seed).choices(range(1, 130), k=3000))
    homes = pack(lengths, 120)
    assert ((homes < 0) == (lengths > 120)).all()
    filled = np.bincount(homes[homes >= 0], lengths[homes >= 0])
    assert filled.min() > 0 and filled.max() <= 120 and filled.mean() > 0.95 * 120


def test_rows_hold_whole_conversations_and_long_ones_are_reported(tmp_path, caplog):
    answers = [str(n) * 9 * n for n in range(12)]
    run(*prepare(tmp_path, [{"messages": exchange(answer=answer)} for answer in answers]))
    data = DataConfig((tmp_path / "chats",), tmp_path / "chats", seq_len=256)
    valid, train = open_valid(data, vocab_size=288), open_train(data, seed=0, vocab_size=288)
    assert "2 of 12 conversation(s) are longer than data.seq_len=256" in caplog.text
    assert (valid.row(valid.rows).targets == IGNORE).all()
    for source, first in ((valid, 0), (train, 0), (train, valid.rows)):
        found = []
        for batch in map(source.row, range(first, first + valid.rows)):
            parts = (x.split(batch.packing.lengths) for x in (batch.tokens, batch.targets))
            for tokens, targets in zip(*parts, strict=True):
                trained = targets != IGNORE
                assert targets[trained].equal(tokens.roll(-1)[trained])
                found += [BYTES.decode(targets[trained])] * int(trained.any())
        assert sorted(found) == sorted(map(REPLY.format, answers[:10]))
    with pytest.raises(DataError, match="12 of 12"):
        open_valid(replace(data, seq_len=32), vocab_size=288)
    (tmp_path / "chats.mask").write_bytes((tmp_path / "chats.mask").read_bytes()[:-1])
    with pytest.raises(DataError, match=r"chats\.mask is truncated"):
        Corpus(tmp_path / "chats")
    run(
        "prepare",
        tmp_path / "chats.jsonl",
        "--format",
        "text",
        "--tokenizer",
        "bytes",
        "--out",
        tmp_path / "chats",
    )
    assert Corpus(tmp_path / "chats").mask is None


def test_sft_with_images_on_two_ranks_equals_one_process(tmp_path):
    Image.new("RGB", (56, 28), "red").save(tmp_path / "a.png")
    inline = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    questions = ["Hi", *([{"type": "image_url", "image_url": {"url": x}}] for x in ("a.png", inline))]
    records = [{"messages": exchange(questions[n % 3], "ab" * n)} for n in range(8)]
    run(*prepare(tmp_path, records, "--valid-fraction", 0.25))
    tower = VisionConfig(
        1, hidden_size=8, mlp_width=8, num_heads=2, head_dim=4, position_grid=(2, 2), placeholder_id=266
    )
    base, data = micro_recipe.recipe(), DataConfig((tmp_path / "chats",), tmp_path / "chats.valid", 224, 2)
    rows = open_valid(replace(data, valid=tmp_path / "chats"), vocab_size=288, vision=tower)
    for batch in map(rows.row, range(rows.rows)):
        assert (batch.tokens == 266).nonzero()[::2, 0].tolist() == [image.start for image in batch.images]
    recipe = replace(base, model=replace(base.model, vision=tower), data=data, feed=TextFeed, steps=2)
    assert difference_from_one_process(replace(recipe, layout=Layout(ep=2)), 2)[0] < 1e-8


def test_a_fine_tuned_model_answers_through_the_command_line(tmp_path, capsys, monkeypatch):
    run(*prepare(tmp_path, [{"messages": exchange(answer="Yo!")}]))
    data = ["--data.train", tmp_path / "chats", "--data.seq-len", 104, "--data.global-batch", 1]
    out = tmp_path / "run"
    run("train", RECIPE_FILE, "--out", out, *data, "--steps", 50, "--optimizer.lr", 0.05, "--model.mtp")
    capsys.readouterr()
    run("generate", out, "--chat", "--prompt", "Hi")
    assert capsys.readouterr().out == "Yo!\n"
    run("generate", out, "--chat", "--prompt", "Hi", "--samples", 2, "--draft", 3, "--jsonl")
    printed = capsys.readouterr()
    assert [json.loads(line)["content"] for line in printed.out.splitlines()] == ["Yo!"] * 2
    assert "draft tokens accepted" in printed.err
    run("generate", out, "--prompt", "Hi", "--max-tokens", 3)
    assert capsys.readouterr().out.startswith("Hi")
    assert "at least one character" in refusal(capsys, "generate", out, "--prompt", "")
    assert "temperature=-1" in refusal(capsys, "generate", out, "--prompt", "x", "--temperature=-1")

    # The later stages, from that model.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/problems.jsonl").write_text('{"question": "Hi", "answer": "Yo!", "budget": 70}\n' * 2)
    small = ["--init-from", out, "--no-qat", "--steps", 1, "--dtype", "float64", "--data.micro-batch", 1]
    run("train", ROOT / "recipes/stages.py:draft", *small, *data)
    run("export", "runs/stages-draft", "hf", "--mtp")
    assert load_model("hf").config.draft
    (tmp_path / "hf/generation_config.json").write_text(json.dumps({"eos_token_id": [ord("!")]}))
    capsys.readouterr()
    run("generate", "hf", "--chat", "--prompt", "Hi")
    assert capsys.readouterr().out == "Yo\n"
    for stored in out, *out.glob("checkpoints/step-*"):
        run("prepare", tmp_path / "chats.jsonl", "--chat", "--tokenizer", stored, "--show", 1)
        assert "Yo!" in capsys.readouterr().out
    run("train", ROOT / "recipes/stages.py:rl", *small, "--data.global-batch", 8, "--data.seq-len", 400)
    assert metrics(tmp_path / "runs/stages-rl")[0]["expert_imbalance"] >= 1
    before, after = (load_model(path).head.mtp.join for path in (out, "runs/stages-rl"))
    assert before.equal(after)
