import base64
import json
import random
from itertools import groupby

import pytest

from megak3.data import load_tokenizer
from megak3.data import tokenizer as module
from megak3.errors import DataError
from megak3.model.config import BYTE_VOCABULARY

MERGES = ["he", "ll", "hell", "hello", " hello", "12", "123", "1234", "aa", "oW", "'s", "it", "it's", "it中"]
AWKWARD = "".join(map(chr, range(1, 700))) + " 中文 😀\r\n  [EOS] <|open|> </s>"


def write_tiktoken(path):
    tokens = [bytes([byte]) for byte in range(256)] + [merge.encode() for merge in MERGES]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(tokens)))
    return path


def write_json(path, model, specials, **parts):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": n, "content": name, "special": True, **flags} for name, n in specials.items()]
    path.write_text(json.dumps({"version": "1.0", "added_tokens": added, "model": model, **parts}))
    return path


def write_words(path, end="</s>", **parts):
    model = {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2, end: 3, "<p>": 4}, "unk_token": "?"}
    return write_json(path, model, {end: 3, "<p>": 4}, pre_tokenizer={"type": "WhitespaceSplit"}, **parts)


def test_bytes():
    tokenizer = load_tokenizer("bytes")
    assert tokenizer.vocab_size == BYTE_VOCABULARY
    assert tokenizer.encode(AWKWARD) == tokenizer.encode_array(AWKWARD).tolist() == list(AWKWARD.encode())
    assert [tokenizer.special(name) for name in ("[BOS]", "[EOS]", "<|media_pad|>")] == [256, 257, 266]
    assert tokenizer.decode([104, 0xC3, tokenizer.eos_id, 999]) == "h\ufffd[EOS]"
    with pytest.raises(DataError, match="no special token <s>"):
        tokenizer.special("<s>")


def test_saved_bytes_keep_a_chat_template_that_was_put_beside_them(tmp_path):
    load_tokenizer("bytes").save(tmp_path / "first")
    (tmp_path / "first/chat_template.jinja").write_text("own")
    load_tokenizer(tmp_path / "first").save(tmp_path / "second")
    assert load_tokenizer(tmp_path / "second").chat_templates == {"default": "own"}


def test_a_template_file_replaces_all_of_the_configs_as_in_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    load_tokenizer("bytes").save(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["chat_template"] = [{"name": name, "template": "old"} for name in ("default", "tool_use")]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("new")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert load_tokenizer(tmp_path).chat_templates == {"default": theirs}


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
def test_a_template_beside_an_adapters_tokenizer_folder_is_named(name, tmp_path, caplog):
    load_tokenizer("bytes").save(tmp_path / "tokenizer")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("own")
    assert not load_tokenizer(tmp_path).chat_templates and f"{name} is not read" in caplog.text


@pytest.mark.parametrize("text", ["{", '{"chat_template": 5}', '{"chat_template": [1]}'])
def test_a_malformed_template_file_is_named(text, tmp_path):
    load_tokenizer("bytes").save(tmp_path)
    (tmp_path / "chat_template.json").write_text(text)
    with pytest.raises(DataError, match=r"chat_template\.json has no usable"):
        _ = load_tokenizer(tmp_path).chat_templates


def test_hugging_face_reads_saved_bytes_with_the_same_ids(tmp_path):
    import tokenizers

    ours = load_tokenizer("bytes")
    ours.save(tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    text = AWKWARD.partition("[EOS]")[0]
    assert theirs.encode(text + "<|open|>[EOS]").ids == [
        *text.encode(),
        ours.special("<|open|>"),
        ours.eos_id,
    ]
    assert theirs.decode(list(text.encode())) == text
    assert theirs.get_vocab_size() == ours.vocab_size
    assert type(load_tokenizer(tmp_path)) is type(ours)


def test_kimi_split_rules_and_special_ids(tmp_path):
    tokenizer, first = load_tokenizer(write_tiktoken(tmp_path / "tiktoken.model")), 256 + len(MERGES)

    def pieces(text):
        return [tokenizer.decode([n]) for n in tokenizer.encode(text)]

    assert pieces("hello hello") == ["hello", " hello"]
    assert pieces("1234") == ["123", "4"]
    assert pieces("oW") == ["o", "W"]
    assert pieces("it's") == ["it's"]
    assert tokenizer.encode("it中") == tokenizer.encode("it") + list("中".encode())
    assert max(tokenizer.encode(AWKWARD)) < first
    assert tokenizer.decode(tokenizer.encode(AWKWARD)) == AWKWARD
    released = {
        "[BOS]": 163584,
        "[EOS]": 163585,
        "<|end_of_msg|>": 163586,
        "<|sep|>": 163589,
        "[EOT]": 163593,
    }
    released |= {"<|media_begin|>": 163602, "<|media_pad|>": 163605, "[UNK]": 163838, "[PAD]": 163839}
    assert {name: tokenizer.special(name) - first + 163584 for name in released} == released
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (first + 1, first + 256)


def test_kimi_cuts_long_runs_before_merging(tmp_path):
    tokenizer = load_tokenizer(write_tiktoken(tmp_path / "tiktoken.model"))
    a, pair = ord("a"), 256 + MERGES.index("aa")
    assert tokenizer.encode("b" + "a" * 25_001) == [ord("b"), *[pair] * 12_499, a, pair]


def test_kimi_cuts_match_a_character_loop(monkeypatch):
    monkeypatch.setattr(module, "_KIMI_MAX_TEXT", 20)
    monkeypatch.setattr(module, "_KIMI_MAX_RUN", 3)
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choice("a中 \n\u3000") * rng.randint(1, 5) for _ in range(rng.randint(0, 15)))
        expected = []
        for start in range(0, len(text), 20):
            expected.append("")
            for _, run in groupby(text[start : start + 20], str.isspace):
                for count, character in enumerate(run):
                    expected += [""] * (count > 0 and count % 3 == 0)
                    expected[-1] += character
        assert list(module._kimi_pieces(text)) == expected


def test_json_ignores_truncation_and_keeps_special_spellings_as_text(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    words = load_tokenizer(write_words(tmp_path / "words.json", truncation=truncation))
    assert words.encode("a b </s> a") == [1, 2, 0, 1]
    assert (words.eos_id, words.vocab_size, words.special("<p>")) == (3, 5, 4)
    assert words.decode([3, 77]) == "</s>"

    model = {
        "type": "Unigram",
        "unk_id": 0,
        "vocab": [["?", 0.0], ["</s>", 0.0], *([c, -1.0] for c in "</s>")],
    }
    unigram = load_tokenizer(write_json(tmp_path / "unigram.json", model, {"?": 0, "</s>": 1}))
    assert (unigram.encode("</s>"), unigram.eos_id) == ([2, 3, 4, 5], 1)

    model = {"type": "BPE", "vocab": {c: n for n, c in enumerate("</s>")}, "merges": []}
    bpe = load_tokenizer(write_json(tmp_path / "bpe.json", model, {"</s>": 4}))
    assert (bpe.encode("</s>"), bpe.eos_id) == ([0, 1, 2, 3], 4)


def test_end_of_document_token(tmp_path):
    path = write_words(tmp_path / "tokenizer.json", end="<stop>")
    with pytest.raises(DataError, match="--eos"):
        load_tokenizer(path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    assert load_tokenizer(path).eos_id == load_tokenizer(tmp_path).eos_id == 3
    assert load_tokenizer(path, eos="<p>").eos_id == 4
    assert load_tokenizer(path, eos="b").eos_id == 2


@pytest.mark.parametrize("kind", ["bytes", "json", "tiktoken"])
def test_saved_tokenizer_is_the_same(tmp_path, kind):
    spec, eos = {
        "bytes": ("bytes", "<|end_of_msg|>"),
        "json": (write_words(tmp_path / "w.json"), "<p>"),
        "tiktoken": (write_tiktoken(tmp_path / "k.model"), "[EOT]"),
    }[kind]
    original = load_tokenizer(spec, eos=eos)
    original.save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert saved.encode("a hello b") == original.encode("a hello b")
    assert (saved.eos_id, saved.vocab_size) == (original.special(eos), original.vocab_size)


def test_hub_names(tmp_path, monkeypatch):
    from huggingface_hub import errors

    class Absent(errors.EntryNotFoundError):
        def __init__(self):
            Exception.__init__(self, "404")

    write_tiktoken(tmp_path / "tiktoken.model")

    def download(name, file):
        if name != "org/kimi":
            raise errors.LocalEntryNotFoundError("no connection")
        if not (tmp_path / file).exists():
            raise Absent
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert load_tokenizer("org/kimi").encode("hello") == [256 + MERGES.index("hello")]
    with pytest.raises(DataError, match=r"org/other .*no connection"):
        load_tokenizer("org/other")


def test_unusable_tokenizers_are_named(tmp_path):
    (tmp_path / "a.json").write_text("{}")
    (tmp_path / "sentencepiece.model").write_bytes(b"\n\x0e\xff\x00")
    (tmp_path / "gaps.model").write_text("YQ== 0\nYg== 2\n")
    for name in ("a.json", "sentencepiece.model", "gaps.model", "absent.json", ""):
        with pytest.raises(DataError, match=f"tokenizer {tmp_path / name}"):
            load_tokenizer(tmp_path / name)
