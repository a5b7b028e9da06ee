"""Reading a reply while it is written: the result must not depend on where the tokens are cut."""

import json
import random

import pytest
import tokenizers

from megak3.data import load_tokenizer
from megak3.data.chat_format import chat_format
from megak3.data.conversation import Call, Conversation, Message
from megak3.data.text_stream import Detokenizer, Until
from megak3.data.tokenizer import byte_alphabet
from megak3.errors import DataError
from tests.test_data_tokenizer import write_tiktoken

TEXT = "hello it中文 it's 😀😀 é\ufffd hello\n 你好"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALLS = [Call("add", {"a": 1, "b": ["</tool_call>", "é"]}), Call("web.search-2", {})]

_EACH = "{% for c in m.tool_calls %}"
_NAMED = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}'
SYNTAXES = {
    "hermes": _EACH + "\n\n<tool_call>\n" + _NAMED + "}\n</tool_call>{% endfor %}",
    "kimi": "<|calls|>" + _EACH + "<|call|>{{ c.id }}<|args|>{{ c.function.arguments }}<|done|>{% endfor %}.",
    "mistral": "[CALLS][" + _EACH + _NAMED + ', "id": "{{ c.id }}"}{{ ", " * (not loop.last) }}{% endfor %}]',
    "llama": "{{ raise_exception('one call') if m.tool_calls[1:] }}" + _EACH + _NAMED + "}{% endfor %}",
    "own-end": _EACH
    + "<f={{ c.function.name }}>{{ c.function.arguments | tojson }}</f>{% endfor %}<|calls|>",
    "xml": _EACH + "<function={{ c.function.name }}>{{ c.function.arguments | items | list }}{% endfor %}",
}


def with_template(folder, syntax="hermes", opening=""):
    """A byte-level BPE whose few merges cut characters in two."""
    letters = byte_alphabet()
    merges = [(letters[a], letters[b]) for a, b in [(0xAD, 0xE6), (0x20, 0xF0), (0x80, 0xF0), (60, 47)]]
    vocab = {piece: n for n, piece in enumerate([*letters, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>", "<|im_start|>", "<|im_end|>", "<|calls|>", "<|call|>", "<|args|>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        + "{% if m.tool_calls %}" + SYNTAXES[syntax] + ("{% else %}<|im_end|>{% endif %}"
        if syntax == "own-end" else "{% endif %}<|im_end|>") + "{{ '\n' }}{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )  # fmt: skip
    return load_tokenizer(folder)


def sentencepiece(folder):
    """Words carry their space, which the first loses; other characters fall back to bytes."""
    pieces = ["</s>", "▁", "h", "▁h", *"eloits'", *(f"<0x{n:02X}>" for n in range(256))]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(pieces)}, [("▁", "h")], byte_fallback=True)
    backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["</s>"])
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


TOKENIZERS = {
    "bytes": lambda _: load_tokenizer("bytes"),
    "tiktoken": lambda folder: load_tokenizer(write_tiktoken(folder / "tiktoken.model")),
    "byte-level": with_template,
    "sentencepiece": sentencepiece,
}


def pieces_of(ids, tokenizer, before=()):
    text = Detokenizer(tokenizer, before)
    return [*map(text.add, ids), text.flush()]


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_pieces_join_to_the_text_and_so_do_token_bytes(kind, tmp_path):
    tokenizer = TOKENIZERS[kind](tmp_path)
    ids = tokenizer.encode(TEXT)
    assert "".join(pieces_of(ids, tokenizer)) == TEXT
    space = " " * (kind == "sentencepiece")
    assert "".join(pieces_of(ids, tokenizer, before=ids)) == space + TEXT
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == space + TEXT
    assert tokenizer.token_bytes(10**6) == b""


@pytest.mark.parametrize("kind", ["bytes", "byte-level"])
def test_bytes_that_are_no_text_flow_too(kind, tmp_path):
    tokenizer, rng = TOKENIZERS[kind](tmp_path), random.Random(0)
    runs = [[0x80], [0xF0], [0xF0, 0x9F, 0x98], [0xE4, 0xB8], [256], [0xEF, 0xBF, 0xBD], [*"😀中".encode()]]
    for _ in range(200):
        ids = [n for _ in range(8) for n in rng.choice(runs) * rng.randrange(20)]
        assert "".join(pieces_of(ids, tokenizer)) == tokenizer.decode(ids)
    assert len(pieces_of([0x80] * 1000, tokenizer)[-1]) < 20


def test_text_stops_at_the_first_mark_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        text, *marks = ("".join(rng.choices("abc", k=k)) for k in (14, rng.randint(2, 5), rng.randint(3, 6)))
        head = next((text[:n] for n in range(15) if text[:n].endswith(tuple(marks))), None)
        cuts, until = sorted(rng.choices(range(15), k=rng.randrange(8))), Until(marks)
        shown = "".join(until.add(text[a:b]) for a, b in zip([0, *cuts], [*cuts, 14], strict=True))
        assert shown + until.held == text
        if head:
            assert shown == min((head.removesuffix(mark) for mark in marks), key=len)
        else:
            assert not until.found and any(mark.startswith(until.held) for mark in marks)


def read(tokenizer, reply, tools=TOOLS):
    form = chat_format(tokenizer)
    prompt = form.render(Conversation([Message("user", ["Hi"])], tools), [], prompt=True)
    reader = form.reader(prompt, tools=bool(tools))
    ids = tokenizer.encode(reply) if isinstance(reply, str) else reply
    events = [event for token in ids for event in reader.add(token)] + reader.finish()
    reasoning, content, calls = (
        [x for k, x in events if k == kind] for kind in ("reasoning", "content", "call")
    )
    return "".join(reasoning), "".join(content), calls


@pytest.mark.parametrize("syntax", ["hermes", "kimi", "mistral", "llama"])
def test_calls_are_read_as_the_template_writes_them(syntax, tmp_path):
    tokenizer = with_template(tmp_path, syntax)
    form, question = chat_format(tokenizer), Message("user", ["Hi"])
    ids = [f"functions.{x.name}:{n + 7}" if syntax == "kimi" else f"abcdefgh{n}" for n, x in enumerate(CALLS)]
    calls = [Call(x.name, x.arguments, n) for x, n in zip(CALLS, ids, strict=True)][: 2 - (syntax == "llama")]
    answer = Message("assistant", ["Let me see: 1 < 2 [sic]"], tool_calls=calls, trained=True)
    encoded = form.encode(form.render(Conversation([question, answer], TOOLS), []))
    *reply, stop = (n for n, trained in zip(encoded.ids, encoded.trained, strict=True) if trained)
    assert stop == form.stop
    expected = calls if syntax == "kimi" else CALLS[: len(calls)]
    assert read(tokenizer, reply) == ("", "Let me see: 1 < 2 [sic]", expected)
    assert read(tokenizer, reply, tools=()) == ("", tokenizer.decode(reply), [])


def test_what_only_looks_like_a_call_stays_text(tmp_path):
    tokenizer = with_template(tmp_path)
    good = f'<tool_call>{{"name":"add","arguments":{json.dumps(CALLS[0].arguments)}}}</tool_call>'
    for text in ["a <tool_c", "a \n", "a\n" + good[:40], "<tool_call>add(1)</tool_call>", "<thi", " "]:
        assert read(tokenizer, text) == ("", text, [])
    assert read(tokenizer, good + " Done.") == ("", "Done.", CALLS[:1])
    with pytest.raises(DataError, match="leave out `tools`"):
        read(with_template(tmp_path, "xml"), "")


def test_reasoning_is_opened_by_the_model_or_by_the_template(tmp_path):
    tokenizer = with_template(tmp_path)
    assert read(tokenizer, "\n<think>\na </b\n</think>\n\nc </think>") == ("a </b", "c </think>", [])
    assert read(tokenizer, "<think>cut off </th") == ("cut off </th", "", [])
    assert read(tokenizer, "say <think>") == ("", "say <think>", [])
    assert read(with_template(tmp_path, opening="<think>\n"), "a\n</think>\nb") == ("a", "b", [])


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_whole_reply_reads_as_its_stream_does(opening, tmp_path):
    tokenizer = with_template(tmp_path, opening=opening)
    for rest, expected in [("cut off", ("cut off", "")), ("a</think>b </think>", ("a", "b </think>"))]:
        ids = tokenizer.encode(rest if opening else f"<think>{rest}")
        assert chat_format(tokenizer).read(ids, thinking=False) == read(tokenizer, ids)[:2] == expected


def test_calls_may_open_with_a_tag_that_begins_as_a_replys_does(tmp_path):
    with_template(tmp_path, "kimi")
    file = tmp_path / "chat_template.jinja"
    file.write_text(file.read_text().replace("{{ m.content }}", "{{ '<|text|>' + m.content if m.content }}"))
    text = "<|calls|><|call|>functions.add:0<|args|>{}<|done|>."
    assert read(load_tokenizer(tmp_path), text) == ("", "", [Call("add", {}, "functions.add:0")])
