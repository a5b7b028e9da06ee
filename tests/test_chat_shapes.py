"""Conversations and pairs in the shapes and files that people have, and the rest of XTML."""

import gzip
import io
import json
from contextlib import redirect_stdout

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from megak3.cli.prepare import prepare
from megak3.data import Corpus, chat, records
from megak3.data.conversation import Call
from megak3.data.reply import stream_reply
from megak3.errors import DataError
from tests.test_chat import BYTES, REPLY, call, exchange, text_of
from tests.test_cli import refusal, run

USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "number"}}}}
TOOLS = [{"type": "function", "function": ADD}]
CALLING = [
    *exchange(answer="", tool_calls=[call("add", {"x": 2})]),
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "Three."},
]
TWO_TURNS = [*exchange("a", "b", weight=0), *exchange()]


def turns(*texts):
    return [{"from": role, "value": text} for role, text in zip(texts[::2], texts[1::2], strict=True)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def prepared(folder, rows, **options):
    """The bytes of the token files. `rows` may be a file."""
    if isinstance(rows, list):
        (folder / "a.jsonl").write_text(jsonl(rows))
        rows = folder / "a.jsonl"
    prepare([rows], out=folder / "out", **({"tokenizer": "bytes", "chat": True} | options))
    return [(folder / f"out{suffix}").read_bytes() for suffix in (".bin", ".idx", ".mask")]


def marked(folder, tokenizer=BYTES):
    """All that was written, with the learned tokens in brackets."""
    corpus, text = Corpus(folder / "out"), ""
    for token, trained in zip(corpus.tokens.tolist(), corpus.mask, strict=True):
        text += f"⟦{tokenizer.decode([token])}⟧" if trained else tokenizer.decode([token])
    return text.replace("⟧⟦", "")


SAME = [
    (
        {"messages": exchange()},
        {"conversations": turns("human", "Hi", "gpt", "Hello.")},
        {"conversation": exchange()},
        {"messages": json.dumps(exchange())},
        {"messages": {"role": ["user", "assistant"], "content": ["Hi", "Hello."]}},
        {"messages": [USER, {"role": "Assistant ", "text": "Hello.", "content": None}]},
        {"messages": [USER, {"role": "assistant", "refusal": "Hello.", "content": None}]},
        {"messages": exchange(answer=[{"type": "output_text", "text": "Hello."}], weight="1")},
        {"messages": [USER], "response": "Hello."},
        {"instruction": "Hi", "input": "", "output": "Hello."},
        {"prompt": "Hi", "completion": "Hello."},
        {"prompt": [USER], "completion": exchange()[1:]},
        {"question": "Hi", "answer": "Hello.", "system": "", "tools": None},
    ),
    (
        {"messages": [SYSTEM, *exchange("a", "b"), *exchange("Add\n\n1 2", '{"from": "x"}')]},
        {"system": "Be brief.", "history": [["a", "b"]]}
        | {"instruction": "Add", "input": "1 2", "output": '{"from": "x"}'},
    ),
    (
        {"messages": CALLING, "tools": TOOLS},
        {
            "functions": [ADD],
            "messages": [
                *exchange(answer=None, function_call={"name": "add", "arguments": '{"x": 2}'}),
                {"role": "function", "name": "add", "content": "3"},
                CALLING[-1],
            ],
        },
        {
            "tools": json.dumps(TOOLS),
            "conversations": turns("human", "Hi", "function_call", '{"name": "add", "arguments": {"x": 2}}')
            + turns("observation", "3", "gpt", "Three."),
        },
    ),
    (
        {"messages": TWO_TURNS},
        *({"messages": [*exchange("a", "b", **x), *exchange()]} for x in ({"weight": "0"}, {"train": False})),
    ),
    (
        {"messages": exchange(reasoning_content="Hm."), "reasoning_effort": "medium"},
        {"messages": exchange(reasoning="Hm."), "chat_template_kwargs": {"thinking_effort": "medium"}},
        {"reasoning_effort": "Medium"}
        | {"messages": exchange(answer=[{"type": "thinking", "thinking": "Hm."}, "Hello."])},
    ),
]


@pytest.mark.parametrize("forms", SAME)
def test_every_shape_gives_the_tokens_of_the_plain_form(forms, tmp_path, caplog):
    plain = prepared(tmp_path, [forms[0]])
    for form in forms[1:]:
        assert prepared(tmp_path, [form]) == plain, form
    assert not caplog.text


def test_a_records_images_take_their_places(tmp_path):
    Image.new("RGB", (28, 28)).save(tmp_path / "a.png")
    image = {"type": "image_url", "image_url": {"url": "a.png"}}
    plain = prepared(tmp_path, [{"messages": exchange([image, "Hi"])}])
    assert prepared(tmp_path, [{"messages": exchange(), "image": "a.png"}]) == plain
    assert prepared(tmp_path, [{"messages": exchange("<image>Hi"), "images": ["a.png"]}]) == plain
    parts = [{"type": "image"}, {"type": "text", "text": "Hi"}]
    row = {"messages": exchange(parts, [{"type": "text", "text": "Hello."}])}
    row["images"] = [{"bytes": (tmp_path / "a.png").read_bytes(), "path": None}]
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert prepared(tmp_path, tmp_path / "a.parquet") == plain


def test_every_file_gives_the_tokens_of_jsonl(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "PIECE", 7)
    other = [*exchange("é]", "{", tool_calls=[call("say", {"y": "z"})])]
    rows = [{"messages": CALLING, "tools": TOOLS}, {"messages": other}, {"messages": TWO_TURNS}]
    plain = prepared(tmp_path, rows)
    files = {
        "array.json": json.dumps(rows).encode(),
        "windows.json": json.dumps(rows, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        "objects.json": "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
        "array.json.gz": gzip.compress(json.dumps(rows, indent=1).encode()),
        "part-00000": jsonl(rows).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert prepared(tmp_path, tmp_path / name) == plain, name
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")  # which fills in nulls
    assert prepared(tmp_path, tmp_path / "a.parquet") == plain
    for cut in (1, 30):
        (tmp_path / "cut.json").write_text(json.dumps(rows, indent=1)[:-cut])
        with pytest.raises(DataError, match=r"cut.json, line \d+: it is not JSON"):
            prepared(tmp_path, tmp_path / "cut.json")


@pytest.mark.parametrize(
    "record, named",
    [
        ({"messages": exchange(weight=-1)}, "`weight` must be 0"),
        ({"messages": exchange(weight=0.5)}, "`weight` must be 0"),
        ({"messages": exchange(), "loss_mask": [0, 1]}, "`loss_mask` must be 0"),
        ({"messages": [USER, {"role": "assistant", "body": "Hello."}]}, "rename `body`"),
        ({"messages": [USER, {"role": "assistant"}]}, "no `content`"),
        ({"messages": exchange(text="Other.")}, "`content` and `text` differ"),
        ({"messages": exchange(tool_calls=[{"name": "f", "params": {"x": 1}}])}, "`arguments`"),
        ({"messages": exchange(audio={"id": "a"})}, "`audio` is not supported"),
        ({"messages": exchange([{"type": "input_audio"}])}, "input_audio"),
        ({"messages": exchange([{"type": "image"}])}, "1 place"),
        ({"messages": exchange(), "tool_choice": {"function": {"name": "f"}}}, "`tool_choice`"),
        ({"prompt": "a", "completion": "b", "label": False}, "`label`"),
        ({"prompt": "a", "completion": "b", "label": 0}, "`label`"),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, "`label`"),
        ({"prompt": "a", "completion": "b", "label": "0"}, "`label`"),
        ({"prompt": str([USER]), "completion": "b"}, "as Python prints them"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "--pairs"),
        ({"question": "Capital?", "answer": ["Paris", "paris"]}, "2 texts for one assistant message"),
    ],
)
def test_what_cannot_be_learned_as_meant_is_refused_by_name(record, named, tmp_path):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{named}"):
        prepared(tmp_path, [record])


@pytest.mark.parametrize(
    "record, named",
    [
        ({"messages": exchange(), "persona": "x"}, "`persona` is not read"),
        ({"messages": exchange(critique="x")}, "a message's `critique`"),
        ({"messages": exchange([{"type": "text", "text": "a", "lang": "x"}])}, "part's `lang`"),
        ({"messages": exchange(answer=[{"type": "reasoning", "summary": "x"}, "a"])}, "part's `summary`"),
        ({"messages": exchange(tool_calls=[call("f", {}, rank=1)])}, "call's `rank`"),
        ({"messages": exchange(reasoning="x"), "thinking": False}, "`reasoning_content`"),
        ({"messages": exchange(), "chat_template_kwargs": {"mood": 1}}, "mood"),
        ({"messages": exchange(), "thinking": True, "chat_template_kwargs": {"thinking": False}}, "another"),
        ({"messages": [USER | {"weight": 1}, exchange()[1]]}, "only the assistant's turns"),
        ({"messages": exchange(answer="")}, "an empty reply"),
        ({"messages": exchange(None)}, "a user message is empty"),
        ({"messages": exchange(answer="<think>a</think>b")}, "<think>"),
    ],
)
def test_what_the_model_will_not_see_is_said_once(record, named, tmp_path, caplog):
    prepared(tmp_path, [{"messages": exchange()}, record, record])
    assert "a.jsonl, line 2" in caplog.text and caplog.text.count(named) == 1


def test_ignored_keys_are_left_out_quietly(tmp_path, caplog):
    rows = [{"messages": exchange(weight=0.5), "id": 1}]
    assert prepared(tmp_path, rows, ignore=("id", "weight")) == prepared(tmp_path, [{"messages": exchange()}])
    assert not caplog.text


def test_options_follow_the_history_and_further_tools_stay_in_place():
    history = [*exchange(), {"role": "system", "tools": TOOLS}, USER]
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"b": 1, "a": 2}}}
    plain = text_of(chat.render(history, thinking=False))
    asked = chat.render(history, thinking=False, prompt=True, tool_choice="required", response_format=form)
    assert plain.index("Hello.") < plain.index('"tool-declare"<|sep|>## New Tools') < plain.rindex("Hi")
    assert text_of(asked) == (
        f'{plain}<|open|>message role="system" type="tool-choice"<|sep|>The system is invoked with '
        "`tool_choice=required`.\nYou MUST call tools in the next message.<|close|>message<|sep|>"
        '<|end_of_msg|><|open|>message role="system" type="response-format"<|sep|>The system is invoked with '
        "`response_format=json_schema`.\nYour response must be raw JSON data without markdown code blocks "
        "(```json) or any additional formatting.\nThe JSON data must match the following schema:\n```json\n"
        '{"a":2,"b":1}\n```<|close|>message<|sep|><|end_of_msg|><|open|>message role="assistant"<|sep|>'
        "<|open|>response<|sep|>"
    )
    answered = [*history, exchange()[1]]
    whole = chat.render(answered, thinking=False, tool_choice="required", response_format=form)
    assert text_of(whole).startswith(text_of(asked))


def test_arguments_that_are_not_json_are_shown_and_not_learned():
    segments = chat.render(exchange(tool_calls=[call("f", {"a": 1}), call("g", "{oops")]), thinking=False)
    block = '<|open|>json type="object"<|sep|>{oops<|close|>json<|sep|>'
    assert block in (reply := text_of(segments).partition('"assistant"<|sep|>')[2])
    assert text_of(segments, trained_only=True) == reply.replace(block, "")


def test_parsing_inverts_rendering_as_the_tokens_arrive():
    values = {'a"&': "2", "b": 2.5, "c": None, "d": {"é": [True]}, "e": "<|close|>", "f": ""}
    calls = [Call('f "x"', values), Call("g", {}), Call("h", "{oops")]
    messages = exchange(answer="你好", reasoning="é", tool_calls=[call(x.name, x.arguments) for x in calls])
    prompt = chat.encode(chat.render(messages[:1], prompt=True), BYTES).ids
    ids = iter(chat.encode(chat.render(messages), BYTES).ids[len(prompt) :])
    events = stream_reply(ids, BYTES, thinking=True)
    assert [next(events) for _ in range(3)] == [("reasoning", "é"), ("content", "你"), ("content", "好")]
    assert ids.__length_hint__() > 100
    assert list(events) == [("call", x) for x in calls]


def test_show_prints_records_with_the_trained_tokens_marked(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(jsonl([{"messages": exchange("é\x1b[2J")}, {"messages": TWO_TURNS}]))
    run("prepare", tmp_path / "a.jsonl", "--chat", "--tokenizer", "bytes", "--show", 1)
    assert capsys.readouterr().out == (
        "--- record 1: 99 tokens, 36 ⟦trained⟧\n"
        '<|open|>message role="user"<|sep|>é\\x1b[2J<|close|>message<|sep|><|end_of_msg|>'
        f'<|open|>message role="assistant"<|sep|>⟦{REPLY.format("Hello.")}⟧\n'
    )
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]
    assert "--out" in refusal(capsys, "prepare", tmp_path / "a.jsonl", "--chat", "--tokenizer", "bytes")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as narrow:
        prepare([tmp_path / "a.jsonl"], tokenizer="bytes", chat=True, show=1)
    assert rb"\u27e6<|open|>response" in narrow.buffer.getvalue()
    (tmp_path / "a.jsonl").write_text("")
    with pytest.raises(DataError, match="no record to show"):
        prepare([tmp_path / "a.jsonl"], tokenizer="bytes", chat=True, show=1)


def test_every_shape_of_a_pair_learns_only_where_its_sides_part(tmp_path, caplog):
    history, (good, bad) = [*exchange("a", "b"), USER], (exchange(answer=x)[1] for x in ("Yes", "No"))
    plain = prepared(tmp_path, [{"chosen": [*history, good], "rejected": [*history, bad]}], pairs=True)
    assert [x.partition("⟧")[0] for x in marked(tmp_path).split("⟦")[1:]] == list(
        map(REPLY.format, ["Yes", "No"])
    )
    assert Corpus(tmp_path / "out").has_pairs and Corpus(tmp_path / "out").documents == 1
    said = "\n\nHuman: a\n\nAssistant: b\n\nHuman: Hi\n\nAssistant:"
    for form in [
        {"prompt": history, "chosen": [good], "rejected": [bad]},
        {"messages": history, "chosen": "Yes", "rejected": "No"},
        {"question": "Hi", "history": [["a", "b"]], "chosen": "Yes", "rejected": "No"},
        {"conversations": turns("human", "a", "gpt", "b", "human", "Hi")}
        | {"chosen": turns("gpt", "Yes")[0], "rejected": turns("gpt", "No")[0]},
        {"input": {"messages": history}, "preferred_output": [good], "non_preferred_output": [bad]},
        {"chosen": f"{said} Yes", "rejected": f"{said} No"},
        {"prompt": said, "chosen": " Yes", "rejected": " No"},
    ]:
        assert prepared(tmp_path, [form], pairs=True) == plain, form
    assert not caplog.text


def test_the_replies_inside_a_prompt_are_not_learned_unless_they_say_so(tmp_path):
    for given, meant in ({}, 0), ({"weight": 0}, 0), ({"weight": 1}, 1):
        record = {"prompt": [*exchange("a", "b", **given), USER], "completion": "Hello."}
        plain = {"messages": [*exchange("a", "b", weight=meant), *exchange()]}
        assert prepared(tmp_path, [record]) == prepared(tmp_path, [plain])
    assert prepared(tmp_path, [{"prompt": exchange()}]) == prepared(tmp_path, [{"messages": exchange()}])


def test_pairs_of_plain_texts_of_equal_sides_and_in_thinking_mode(tmp_path, caplog):
    rows = [
        {"chosen": "It is blue", "rejected": "It is black"},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
    ]
    prepared(tmp_path, rows, pairs=True)
    assert marked(tmp_path) == "It is⟦ blue[EOS]⟧It is⟦ black[EOS]⟧"
    assert "line 2: a pair whose two sides are the same" in caplog.text
    prepared(tmp_path, [{"chosen": exchange(reasoning="Hm"), "rejected": exchange()}], pairs=True)
    assert marked(tmp_path).count("thinking_effort=max") == 2
    prepared(tmp_path, [{"messages": exchange(), "chosen": "b", "rejected": "c"}], pairs=True)
    assert "its prompt ends with a reply" in caplog.text
    for row, message in [
        ({"prompt": "a", "chosen": "b"}, "`rejected`"),
        ({"prompt": "a", "chosen": "b", "rejected": ["c", "d"]}, "2 texts"),
        ({"chosen": exchange("a"), "rejected": exchange("b")}, "the same up to a reply"),
        ({"chosen": "Yes", "rejected": "No"}, "no `prompt`"),
        ({"chosen": "It is", "rejected": "It was", "system": "Be brief."}, "--ignore system"),
        ({"prompt": "Hi", "chosen": str(exchange()), "rejected": "c"}, "as Python prints them"),
    ]:
        with pytest.raises(DataError, match=message):
            prepared(tmp_path, [row], pairs=True)


def test_a_pair_of_weight_zero_is_left_out(tmp_path):
    pair, texts = {"prompt": "a", "chosen": "b", "rejected": "c"}, {"chosen": "It is", "rejected": "It was"}
    rows = [pair | {"weight": 0}, texts | {"weight": 0}, pair | {"weight": 1}, texts | {"weight": 1}]
    assert prepared(tmp_path, rows, pairs=True) == prepared(tmp_path, [pair, texts], pairs=True)


def test_a_table_of_conversations_with_two_columns_of_one_name_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response,response\nHi,one,two\n")
    with pytest.raises(DataError, match="more than one column 'response'"):
        prepared(tmp_path, tmp_path / "a.csv", skip_bad=True)
