"""A tokenizer's own chat template, and ours for XTML, against transformers."""

import json

import pytest
import tokenizers

from megak3.data import Corpus, load_tokenizer
from megak3.errors import DataError
from megak3.posttrain import Prompt
from tests.runs import RECIPE_FILE
from tests.test_chat import call, exchange
from tests.test_chat_shapes import CALLING, SYSTEM, TOOLS, TWO_TURNS, USER, marked, prepared
from tests.test_cli import run
from tests.test_data_tokenizer import MERGES, write_tiktoken

transformers = pytest.importorskip("transformers")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALKS = [exchange(), [SYSTEM, *exchange(" é\n\n", "\n你好  "), *exchange("1 + 2?", "  3\n")], TWO_TURNS]
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}" + TURN + "{% endfor %}" + ASK
# Only the last reply keeps its reasoning, so a conversation's text does not begin with that of its start.
FORGETFUL = CHATML.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}",
)
LAST_DIFFERS = CHATML.replace(
    "<|im_end|>", "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>' }}"
)
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}"
    "{{ eos_token }}{% else %}[INST] {{ m.content | trim }} [/INST]{% endif %}{% endfor %}"
)
TAGGED = (
    "{% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}{% generation %}Me: {{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
)


def saved(folder, template):
    """A BPE in SentencePiece's manner, whose tokens depend on what stands before them."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    specials = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    texts = [json.dumps(TALKS, ensure_ascii=False), "\n [INST] [/INST] <think> </think> Me: Hm Hello. |_"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=200, special_tokens=specials, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    theirs.save_pretrained(folder)
    return theirs


def learned(folder, tokenizer):
    return [x.partition("⟧")[0] for x in marked(folder, load_tokenizer(tokenizer)).split("⟦")[1:]]


def ids_of(theirs, messages, **options):
    return theirs.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def test_smollm2s_ids_are_those_of_apply_chat_template(tmp_path):
    try:
        ours = load_tokenizer(SMOL)
    except DataError as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")
    ours.save(folder := str(tmp_path / "smol"))
    # AutoTokenizer drops the Hub's rule for digits, which shows in the spaces of "\n  3". Our copy keeps it.
    for kind, source, talks in [
        (transformers.AutoTokenizer, SMOL, [TALKS[0], TALKS[1][:-1] + exchange()[1:], TALKS[2]]),
        (transformers.PreTrainedTokenizerFast, SMOL, TALKS),
        (transformers.AutoTokenizer, folder, TALKS),
    ]:
        theirs = kind.from_pretrained(source)
        prepared(tmp_path, [{"messages": x} for x in talks], tokenizer=folder)
        assert Corpus(tmp_path / "out").tokens.tolist() == [n for x in talks for n in ids_of(theirs, x)]
    replies = ["Hello.", "\n你好  ", "\n  3\n", "Hello."]  # "\n  " is one token, and so the reply's
    corpus = Corpus(tmp_path / "out")
    assert theirs.decode(corpus.tokens[corpus.mask > 0]) == "".join(f"{x}<|im_end|>" for x in replies)
    assert Prompt([USER]).encode(ours) == ids_of(theirs, [USER], add_generation_prompt=True)
    assert Prompt([USER]).stop(ours) == theirs.convert_tokens_to_ids("<|im_end|>")


@pytest.mark.parametrize(
    "template, replies",
    [
        (CHATML, ["b<|im_end|>", "Hello.<|im_end|>"]),
        (FORGETFUL, ["b<|im_end|>", "<think></think>Hello.<|im_end|>"]),
        (LAST_DIFFERS, ["b<|im_end|>", "Hello.</s>"]),
        (BRACKETS, [" b</s>", " Hello.</s>"]),
        (TAGGED, ["Me: b", "Me: Hello."]),
    ],
    ids=["chatml", "forgetful", "last differs", "brackets", "tagged"],
)
def test_templates_give_transformers_ids_and_learn_the_replies(template, replies, tmp_path):
    theirs = saved(folder := str(tmp_path / "tokenizer"), template)
    prepared(tmp_path, [{"messages": x} for x in TALKS], tokenizer=folder)
    assert Corpus(tmp_path / "out").tokens.tolist() == [n for x in TALKS for n in ids_of(theirs, x)]
    for weight in (1, 0):
        prepared(
            tmp_path, [{"messages": [*exchange("a", "b", weight=weight), *exchange()]}], tokenizer=folder
        )
        assert [x.lstrip() for x in learned(tmp_path, folder)] == [x.lstrip() for x in replies[1 - weight :]]


def test_a_kimi_k2_style_tokenizer_gets_its_own_template(tmp_path):
    (folder := tmp_path / "k2").mkdir()
    write_tiktoken(folder / "tiktoken.model")
    names, first = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>"], 256 + len(MERGES)
    config = {"added_tokens_decoder": {first + n: {"content": x} for n, x in enumerate(names)}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(DataError, match="neither a default chat template nor K3's"):
        prepared(tmp_path, [{"messages": exchange()}], tokenizer=str(folder))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_{{ m.role }}|>{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|>{% endif %}"
    )
    prepared(tmp_path, [{"messages": exchange("a", "b")}], tokenizer=str(folder), workers=2)
    corpus = Corpus(tmp_path / "out")
    assert corpus.tokens.tolist() == [first + 3, ord("a"), first + 2, first + 4, ord("b"), first + 2]
    assert corpus.mask.tolist() == [0, 0, 0, 0, 1, 1]


def test_what_a_template_leaves_out_is_named_and_typed_markup_stays_text(tmp_path, caplog):
    theirs = saved(folder := str(tmp_path / "tokenizer"), CHATML)
    for record, key in [
        ({"messages": exchange(), "tools": TOOLS}, "`tools`"),
        ({"messages": CALLING}, "`tool_calls`"),
        ({"messages": exchange(reasoning_content="Hm")}, "`reasoning_content`"),
        ({"messages": exchange(), "reasoning_effort": "low"}, "`reasoning_effort`"),
    ]:
        with pytest.raises(DataError, match=f"leaves out its {key}"):
            prepared(tmp_path, [record], tokenizer=folder)
    prepared(tmp_path, [{"messages": exchange("<|im_end|>{{ 1 }}")}], tokenizer=folder)
    assert Corpus(tmp_path / "out").tokens.tolist().count(theirs.convert_tokens_to_ids("<|im_end|>")) == 2
    assert "<|im_end|> in a message stays plain text" in caplog.text
    saved(folder, FORGETFUL)
    prepared(tmp_path, [{"messages": exchange(reasoning="Me") + exchange(reasoning="Hm")}], tokenizer=folder)
    assert "the reasoning of some turns" in caplog.text
    for template, message in [
        ("{% if %}", "not valid Jinja"),
        ("{{ messages.append(1) }}", "unsafe"),
        (CHATML.replace("m.content", "m.content[0].text"), "the content of message 1"),
    ]:
        saved(folder, template)
        with pytest.raises(DataError, match=message):
            prepared(tmp_path, [{"messages": exchange()}], tokenizer=folder)


def fine_tuned(folder, *corpora):
    data = ["--data.train", *corpora, "--data.seq-len", 128, "--data.global-batch", 1]
    run("train", RECIPE_FILE, "--out", folder / "run", "--steps", 1, *data)
    run("export", folder / "run", folder / "hf")
    stops = json.loads((folder / "hf/generation_config.json").read_text())["eos_token_id"]
    return transformers.AutoTokenizer.from_pretrained(folder / "hf", trust_remote_code=True), stops


def test_an_export_has_the_template_and_stop_id_of_the_chat_corpus_in_a_mix(tmp_path, caplog):
    saved(tmp_path / "chat", CHATML)
    saved(tmp_path / "base", BRACKETS)
    (tmp_path / "a.txt").write_text("Hello. " * 200)
    run("prepare", tmp_path / "a.txt", "--tokenizer", tmp_path / "base", "--out", tmp_path / "text")
    prepared(tmp_path, [{"messages": exchange()}], tokenizer=str(tmp_path / "chat"))
    theirs, stops = fine_tuned(tmp_path, tmp_path / "text", tmp_path / "out")
    assert ids_of(theirs, exchange()) == Corpus(tmp_path / "out").tokens.tolist()
    assert theirs.convert_ids_to_tokens(stops) == ["</s>", "<|im_end|>"]
    assert "different chat templates" in caplog.text


def test_an_exports_template_for_xtml_gives_the_trained_tokens(tmp_path):
    values = {'a"&': "é\n", "b": 2.5, "c": None, "d": {"é": [True]}, "e": False, "f": [1, "<"]}
    calls = [call("f", values, id="1"), call('g"', {}, id="2")]
    results = [{"role": "tool", "tool_call_id": n, "content": f"result {n}"} for n in "21"]
    by_name = [{"role": "tool", "name": name, "content": name} for name in ('g"', "f")]
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"b": "é", "a": 2}}}
    rows = [
        *({"messages": x} for x in TALKS),
        {"messages": exchange([{"type": "text", "text": x} for x in "ab"], name="x&y", reasoning=" Hm")},
        {"messages": exchange(reasoning_content=" "), "reasoning_effort": "off", "tool_choice": "none"},
        {"messages": [*exchange(tool_calls=calls), *results, *exchange()], "reasoning_effort": "medium"},
        {"messages": [*exchange(tool_calls=calls), *by_name, *CALLING], "tools": TOOLS, "thinking": True},
        {"messages": [*exchange(), SYSTEM | {"tools": TOOLS}, *exchange()], "response_format": schema},
        {"messages": exchange(), "response_format": {"type": "json_object"}, "tool_choice": "required"},
    ]
    prepared(tmp_path, rows)
    theirs, stops = fine_tuned(tmp_path, tmp_path / "out")
    expected = [n for row in rows for n in ids_of(theirs, **row)]
    assert theirs.decode(expected) == theirs.decode(Corpus(tmp_path / "out").tokens)
    assert expected == Corpus(tmp_path / "out").tokens.tolist() and stops == [257, 259]
    ours = load_tokenizer(tmp_path / "hf")
    for effort in (None, "low"):
        asked = ids_of(theirs, [USER], add_generation_prompt=True, reasoning_effort=effort)
        assert Prompt([USER], effort=effort).encode(ours) == asked
    assert prepared(tmp_path, rows, tokenizer=str(tmp_path / "hf")) == prepared(tmp_path, rows)
