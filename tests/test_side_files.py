"""What an export holds besides its weights."""

import json
import random
import shutil
from dataclasses import replace

import pytest

import megak3
from megak3.cli import main
from megak3.data import Corpus, load_tokenizer
from megak3.data.agreement import common_tokenizer, last_ids
from megak3.data.chat_format import writes_xtml
from megak3.engine.initial import with_initial_weights
from megak3.errors import CheckpointError, ConfigError, DataError
from megak3.hf import export_hf, import_hf, open_weights
from megak3.hf.side_files import run_files
from tests import micro_recipe
from tests.test_chat_shapes import TOOLS, prepared
from tests.test_chat_template import BRACKETS, CHATML, saved
from tests.test_data_tokenizer import AWKWARD, MERGES, write_tiktoken
from tests.test_hf import config_in, trained_run, variant
from tests.test_transformers import KIMI_LINEAR, transformers

QUICK = replace(micro_recipe.quick(), steps=1)
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]}
TRAP = b"raise SystemExit('this file must never run')\n"
OTHERS = {
    **dict.fromkeys(["tokenization_kimi.py", "encoding_k3.py", "modeling_x.py", "media_utils.py"], TRAP),
    "preprocessor_config.json": b'{"media_proc_cfg": {}}',
    "LICENSE": b"terms",
}


def generation_in(folder):
    return json.loads((folder / "generation_config.json").read_text())


def fine_tuned(source, folder, tokenizer):
    (folder / "chats.jsonl").write_text(json.dumps(CHAT))
    main(
        [
            "prepare",
            f"{folder}/chats.jsonl",
            "--chat",
            "--tokenizer",
            str(tokenizer),
            "--out",
            f"{folder}/chats",
        ]
    )
    data = replace(QUICK.data, train=(str(folder / "chats"),), seq_len=128)
    recipe = replace(QUICK, data=data, init_from=source)
    megak3.train(recipe, folder / "sft")
    return recipe


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("side_files")
    megak3.train(QUICK, folder / "run")
    export_hf(folder / "run", folder / "hf")
    return folder / "hf"


def test_a_model_stops_at_the_end_of_a_document_and_after_sft_at_the_end_of_a_turn(base, tmp_path):
    assert config_in(base)["eos_token_id"] == generation_in(base)["eos_token_id"] == 257
    fine_tuned(base, tmp_path, "bytes")
    export_hf(tmp_path / "sft", out := tmp_path / "out")
    assert config_in(out)["eos_token_id"] == generation_in(out)["eos_token_id"] == [257, 259]


@pytest.mark.parametrize("own_tokenizer", [True, False])
def test_a_sources_files_arrive_after_sft_even_once_the_source_is_gone(base, tmp_path, own_tokenizer):
    source = shutil.copytree(base, tmp_path / "source")
    files = OTHERS | {"generation_config.json": b'{"eos_token_id": [257, 262], "temperature": 0.6}'}
    code = {"auto_map": {"AutoModelForCausalLM": "modeling_x.Model"}}
    files["config.json"] = json.dumps(config_in(base) | code | {"eos_token_id": [257, 263]}).encode()
    for name, data in (files | {"hf_token": b"a password"}).items():
        (source / name).write_bytes(data)
    recipe = fine_tuned(source, tmp_path, source if own_tokenizer else "bytes")
    shutil.rmtree(source)
    megak3.train(replace(recipe, steps=2), tmp_path / "sft")

    export_hf(tmp_path / "sft", tmp_path / "out")
    import_hf(tmp_path / "out", tmp_path / "imported")
    export_hf(tmp_path / "imported", tmp_path / "again")
    for out in (tmp_path / "out", tmp_path / "again"):
        assert {name: (out / name).read_bytes() for name in OTHERS} == OTHERS
        assert generation_in(out) == {"eos_token_id": [257, 262, 263, 259], "temperature": 0.6}
        assert config_in(out)["auto_map"] == code["auto_map"]
        assert not {"hf_token", "modeling_megak3.py"} & {path.name for path in out.iterdir()}
    export_hf(tmp_path / "sft", tmp_path / "ours", target="transformers")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", trust_remote_code=True)


@pytest.mark.parametrize("text", ["{", "[257]", '{"eos_token_id": "[EOS]"}'])
def test_a_broken_generation_config_is_named(base, tmp_path, text):
    (shutil.copytree(base, tmp_path / "source") / "generation_config.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"source/generation_config\.json"):
        export_hf(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize(
    "config", [None, {"auto_map": {"AutoTokenizer": ["tokenization_kimi.Absent", None]}}]
)
def test_a_tiktoken_file_without_its_code_gives_our_ids_in_transformers(tmp_path, config):
    (folder := tmp_path / "tokenizer").mkdir()
    write_tiktoken(folder / "tiktoken.model")
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ours = load_tokenizer(folder)
    trained_run(tmp_path / "run", replace(QUICK.model, vocab_size=ours.vocab_size), folder)
    export_hf(tmp_path / "run", tmp_path / "out")
    theirs, draw = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices([*MERGES, *AWKWARD, *"aAW中1' \n"], k=12))
        assert theirs.encode(text) == ours.encode(text) and theirs.decode(ours.encode(text)) == text
    assert theirs.eos_token_id == ours.eos_id and theirs.encode("<|open|>") == [ours.special("<|open|>")]


def test_the_context_length_stays_or_grows_to_what_was_trained(tmp_path):
    source = variant(tmp_path / "source", config={"max_position_embeddings": 24})
    stages = (megak3.Stage(1, seq_len=64),)
    for recipe, length in ((QUICK, 24), (replace(QUICK, steps=2, curriculum=stages), 64)):
        assert with_initial_weights(replace(recipe, init_from=source))[0].model.max_positions == length


def test_llama_cpp_gets_the_layout_that_its_converter_reads(base, tmp_path):
    with pytest.raises(ConfigError, match=r"kda\.num_heads=2 to equal model\.mla\.num_heads=4"):
        export_hf(base, tmp_path / "refused", target="llama.cpp")
    trained_run(
        tmp_path / "linear", replace(KIMI_LINEAR, mla=replace(KIMI_LINEAR.mla, num_heads=2, q_rank=8))
    )
    with pytest.raises(ConfigError, match=r"needs model\.mla\.q_rank=None\."):  # it would pass over that
        export_hf(tmp_path / "linear", tmp_path / "refused", target="llama.cpp")

    heads = replace(QUICK.model.mla, num_heads=2)
    load_tokenizer("bytes").save(folder := tmp_path / "tokenizer")
    (folder / "generation_config.json").write_text('{"eos_token_id": [259, 257]}')
    trained_run(tmp_path / "run", replace(QUICK.model, mla=heads), folder)
    export_hf(tmp_path / "run", out := tmp_path / "out", target="llama.cpp")
    assert config_in(out)["architectures"] == ["KimiK3ForConditionalGeneration"]
    assert config_in(out)["text_config"]["eos_token_id"] == 259
    assert open_weights(out).tensors.keys() == open_weights(tmp_path / "run").tensors.keys()


def test_plain_text_leaves_a_model_the_template_that_it_learned(tmp_path):
    saved(own := tmp_path / "own", BRACKETS)
    (other := shutil.copytree(own, tmp_path / "other")).joinpath("chat_template.jinja").write_text(CHATML)
    (tmp_path / "a.txt").write_text("Hello. " * 40)
    flags = ["--tokenizer", str(other), "--eos", "<|im_end|>", "--out", f"{tmp_path}/text"]
    main(["prepare", f"{tmp_path}/a.txt", *flags])
    fine_tuned(None, tmp_path, own)
    data = replace(QUICK.data, train=(str(tmp_path / "text"),))
    megak3.train(replace(QUICK, data=data, init_from=tmp_path / "sft"), tmp_path / "more")
    export_hf(tmp_path / "more", tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert theirs.apply_chat_template(CHAT["messages"], tokenize=False) == "<s>[INST] Hi [/INST] Hello.</s>"


def test_named_templates_are_learned_and_exported(tmp_path):
    named = {"default": BRACKETS, "tool_use": "{{ tools | length }}" + CHATML, "rag": "é"}
    theirs = saved(own := tmp_path / "own", named)
    assert (own / "additional_chat_templates/tool_use.jinja").exists()
    prepared(tmp_path, [CHAT | {"tools": TOOLS}], tokenizer=str(own))
    expected = theirs.apply_chat_template(CHAT["messages"], tools=TOOLS, return_dict=False)
    tokens = Corpus(tmp_path / "out").tokens.tolist()
    assert tokens == expected[: len(tokens)] and theirs.decode(expected[len(tokens) :]) in ("", "\n")
    fine_tuned(None, tmp_path, own)
    export_hf(tmp_path / "sft", model := tmp_path / "model")
    for number in range(2):  # as we write them, and then as transformers does
        export_hf(model, out := tmp_path / f"again-{number}")
        exported = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)
        assert exported.chat_template == named
        theirs.save_pretrained(model)


def test_a_template_as_windows_saves_it_is_exported_and_compared_as_the_clean_one(tmp_path, caplog):
    theirs = saved(own := tmp_path / "own", CHATML)
    fine_tuned(None, tmp_path, own)
    export_hf(tmp_path / "sft", model := tmp_path / "model")
    (model / "chat_template.jinja").write_text(CHATML, encoding="utf-8-sig", newline="\r\n")
    export_hf(model, tmp_path / "again")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert exported.chat_template == theirs.chat_template
    common_tokenizer([model, own])
    assert "different chat templates" not in caplog.text
    saved(other := tmp_path / "other", {"default": CHATML, "tool_use": BRACKETS})
    common_tokenizer([model, other])
    assert "different chat templates" in caplog.text
    (other / "additional_chat_templates/tool_use.jinja").write_text(CHATML, encoding="utf-16")
    with pytest.raises(DataError, match=r"tool_use\.jinja .* UTF-8"):
        load_tokenizer(other)


def test_conversations_in_xtml_replace_a_template_that_only_shares_its_stop(tmp_path, caplog):
    model, corpus = tmp_path / "model", tmp_path / "corpus"
    for folder in model, corpus:
        load_tokenizer("bytes").save(folder)
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}<|end_of_msg|>")
    assert not writes_xtml(load_tokenizer(model)) and writes_xtml(load_tokenizer(corpus))
    assert "chat_template.jinja" not in run_files(model, corpus, (), None)
    assert "chat_template.jinja" in run_files(model, corpus, (), None, chat=False)
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}[EOS]{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    last_ids([(model, False), (corpus, True)])
    assert not caplog.text
    last_ids([(model, True), (corpus, True)])
    assert "writes conversations in XTML, but" in caplog.text


def test_the_context_length_grows_with_a_stage_that_is_added_later(base, tmp_path):
    source = shutil.copytree(base, tmp_path / "source")
    (source / "config.json").write_text(json.dumps(config_in(base) | {"max_position_embeddings": 20}))
    megak3.train(recipe := replace(QUICK, init_from=source), tmp_path / "run")
    megak3.train(replace(recipe, steps=2, curriculum=(megak3.Stage(after=1, seq_len=32),)), tmp_path / "run")
    assert open_weights(tmp_path / "run").config.max_positions == 32
