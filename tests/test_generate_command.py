"""`megak3 generate`: images, the model's own files, and layouts."""

import contextlib
import io
import json
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

import megak3
from megak3.cli import main
from megak3.data import load_tokenizer
from megak3.data.pictures import patches, read_pictures
from megak3.hf import open_weights
from megak3.model import LoraConfig
from megak3.posttrain import Prompt
from tests.equivalence import MICRO, RECIPE
from tests.ranks import run_ranks
from tests.test_cli import refusal
from tests.test_serve_text import sentencepiece, with_template
from tests.test_vision import TOWER

TOKENIZER = load_tokenizer("bytes")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with a vision tower, and with 96 ids that have no text."""
    folder = tmp_path_factory.mktemp("generate")
    tower = replace(TOWER, patch_size=14, placeholder_id=TOKENIZER.special("<|media_pad|>"))
    model = replace(MICRO, vocab_size=384, num_layers=2, mla_layers=(1,), vision=tower)
    megak3.train(replace(RECIPE, model=model, steps=1), folder / "run")
    main(["export", str(folder / "run"), str(folder / "hf"), "--dtype", "float64"])
    Image.radial_gradient("L").resize((56, 28)).save(folder / "a.png")
    return folder


def generated(source, *flags):
    common = [
        "--tokenizer",
        "bytes",
        "--dtype",
        "float64",
        "--device",
        "cpu",
        "--jsonl",
        "--max-tokens",
        "6",
        "--prompt",
        "Hi",
    ]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["generate", str(source), *common, *map(str, flags)])
    return [json.loads(line)["tokens"] for line in out.getvalue().splitlines()]


def test_an_image_gives_the_tokens_of_the_plain_model(folder):
    (tokens,) = generated(folder / "hf", "--chat", "--image", folder / "a.png")
    message = {"role": "user", "content": "Hi", "images": [str(folder / "a.png")]}
    ids, (picture,) = Prompt([message]).with_images(TOKENIZER)[0], read_pictures(folder / "a.png")
    pixels = torch.from_numpy(patches(picture.frames, picture.size))
    model, grid = megak3.load_model(folder / "hf", dtype="float64"), torch.tensor([pixels.shape[:3]])
    logits = model(torch.tensor([ids + tokens]), pixels.flatten(0, 2), grid)[0, len(ids) - 1 : -1]
    assert tokens == logits[:, :288].argmax(1).tolist()


def test_an_image_shrinks_as_the_models_processor_says(folder, tmp_path, monkeypatch, capsys):
    source, seen = shutil.copytree(folder / "hf", tmp_path / "hf"), []
    monkeypatch.setattr("megak3.posttrain.generate", lambda _, batch, **__: seen.extend(batch[0].images))
    flags, file = ("--chat", "--image", folder / "a.png"), source / "preprocessor_config.json"
    for limit in (8, 2):
        file.write_text(json.dumps({"media_proc_cfg": {"in_patch_limit": limit}}))
        generated(source, *flags)
    assert [len(image.patches) for image in seen] == [2, 1]
    file.write_text('{"media_proc_cfg": {"in_patch_limit": "8"}}')
    assert "repair it" in refusal(capsys, "generate", source, "--tokenizer", "bytes", "--prompt", "a", *flags)


def test_it_samples_only_ids_with_text_and_as_the_stored_settings_say(folder, tmp_path, caplog):
    source, flags = shutil.copytree(folder / "hf", tmp_path / "hf"), ("--samples", 8)
    (source / "generation_config.json").write_text(
        '{"temperature": 3.0, "top_k": 200, "top_p": 0.9, "min_p": 0.1}'
    )
    stored = generated(source, *flags, "--stored-sampling")
    assert stored == generated(source, *flags, "--temperature", 3, "--top-k", 200, "--top-p", 0.9)
    assert 256 < max(map(max, stored)) < 288 and "min_p=0.1, which is not applied" in caplog.text


def test_a_layout_prints_one_processs_tokens(folder):
    flags = folder / "hf", "--temperature", 1, "--samples", 3
    assert run_ranks(2, generated, *flags, "--tp", 2) == [generated(*flags), []]


def test_bad_flags_are_refused(folder, capsys):
    for flags, message in [
        (["--image", folder / "a.png"], "--image needs --chat"),
        (["--chat", "--image", folder / "none.png"], "does not exist"),
        (["--stored-sampling"], "says how to sample"),
        (["--stored-sampling", "--top-k", 2], "leave them out"),
        (["--tp", 2], "must divide the number of ranks"),
        (["--cache-tokens", 0], "--cache-tokens"),
        (["--cache-tokens", 1, "--max-tokens", 1000], "larger cache"),
        (["--cache-tokens", 10**20], "does not fit"),
        (["--packed"], "needs MXFP4 experts"),
    ]:
        assert message in refusal(
            capsys, "generate", folder / "hf", "--tokenizer", "bytes", "--prompt", "a", *flags
        )


def test_packed_is_refused_for_an_adapter_whose_base_is_not(folder, tmp_path, capsys):
    config = open_weights(folder / "run").config
    recipe = replace(RECIPE, model=config, steps=1, init_from=folder / "run", lora=LoraConfig(rank=2))
    megak3.train(recipe, tmp_path)
    flags = ["--tokenizer", "bytes", "--prompt", "a", "--max-tokens", 1, "--packed"]
    assert "needs MXFP4 experts" in refusal(capsys, "generate", tmp_path, *flags)


def test_another_tokenizer_than_the_models_gets_a_warning(folder, tmp_path, caplog):
    source = shutil.copytree(folder / "hf", tmp_path / "hf")
    TOKENIZER.save(source)
    generated(source)
    assert "--tokenizer" not in caplog.text
    with_template(tmp_path).save(source)
    generated(source)
    assert "is not --tokenizer bytes" in caplog.text


def test_a_repeated_image_flag_adds_its_images(folder, capsys):
    first, second = ("--image", folder / "none.png"), ("--image", folder / "a.png", folder / "a.png")
    flags = "--tokenizer", "bytes", "--chat", "--prompt", "a", "--max-tokens", 1, *first, *second
    assert "none.png does not exist" in refusal(capsys, "generate", folder / "hf", *flags)


def saying(monkeypatch, tokens):
    """In place of the engine. The result gets its options."""
    seen = {}

    def generate(model, samples, **options):
        seen.update(options)
        samples[0].tokens += tokens

    monkeypatch.setattr("megak3.posttrain.generate", generate)
    return seen


def test_a_continuation_keeps_its_first_space_in_any_encoding(folder, tmp_path, monkeypatch):
    saying(monkeypatch, sentencepiece(tmp_path).encode("hé"))
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as out:
        main(["generate", str(folder / "hf"), "--tokenizer", str(tmp_path), "--prompt", "oh"])
    assert out.buffer.getvalue() == b"oh h\\xe9\n"


def test_a_chat_also_stops_at_the_end_of_a_document(folder, tmp_path, monkeypatch):
    tokenizer, seen = with_template(tmp_path), saying(monkeypatch, [1])
    generated(folder / "hf", "--chat", "--tokenizer", tmp_path)
    assert {tokenizer.eos_id, tokenizer.special("<|im_end|>")} <= seen["stop"]


def test_no_sampling_setting_is_passed_over_in_silence(folder, tmp_path, monkeypatch, capsys, caplog):
    source, seen = shutil.copytree(folder / "hf", tmp_path / "hf"), saying(monkeypatch, [1])
    command = "generate", source, "--tokenizer", "bytes", "--prompt", "a", "--stored-sampling"
    (source / "generation_config.json").write_text('{"top_k": 50.0}')
    generated(source, "--stored-sampling")
    assert seen["sampling"].top_k == 50 and "greedy" not in caplog.text
    assert "leave them out" in refusal(capsys, *command, "--temperature", 0)
    generated(source, "--top-p", 0.9)
    assert "give --temperature" in caplog.text
    (source / "generation_config.json").write_text('{"top_p": 95}')
    assert "generation_config.json needs repair: top_p=95" in refusal(capsys, *command)


@pytest.mark.parametrize(
    ("prompt", "expected"), [("oh", " hé"), ("a longer prompt ending in é", " hé"), ("", "hé")]
)
def test_a_reward_reads_a_continuation_with_its_first_space(prompt, expected, tmp_path):
    tokenizer = sentencepiece(tmp_path)
    assert Prompt(prompt).read(tokenizer.encode("hé"), tokenizer).content == expected
