"""Nonsense on the command line ends in a message or a quiet exit, and leaves nothing behind."""

import dataclasses
import math
import os
import subprocess
import sys

import pytest
import torch

from megak3.cli import main
from megak3.cli import train as train_command
from megak3.engine import capacity
from megak3.errors import ConfigError
from megak3.layers import VisionConfig
from tests.compare import GOLDEN
from tests.micro_recipe import recipe
from tests.runs import RECIPE_FILE, ROOT

URL = "s3://bucket/x"


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert stop.value.code in (1, 2)
    return " ".join(capsys.readouterr().err.split())


def numeric_fields(config):
    """Each as its checking config, the field of that which holds it if any, and its name."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name == "activation":
            yield from ((config, field.name, name) for name in vars(value))
        elif dataclasses.is_dataclass(value) and field.name != "objective":
            yield from numeric_fields(value)
        elif field.type in (int, float, int | None, float | None):
            yield config, None, field.name


FIELDS = [*numeric_fields(recipe()), *numeric_fields(VisionConfig())]
OFF_AT_INFINITY = ("grad_clip", "qk_clip", "minutes", "spike")


@pytest.mark.parametrize(("config", "inner", "name"), FIELDS, ids=[name for *_, name in FIELDS])
def test_every_number_of_a_recipe_refuses_nonsense_by_name(config, inner, name):
    wrong_sign = 1 if name == "gate_lower_bound" else -1
    for value in (math.nan, -math.inf, wrong_sign, *([] if name in OFF_AT_INFINITY else [math.inf])):
        change = (
            {inner: dataclasses.replace(getattr(config, inner), **{name: value})} if inner else {name: value}
        )
        with pytest.raises(ConfigError, match=f"{name}={value}"):
            dataclasses.replace(config, **change)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--layout.vp 1000000000", "more stages than the model has units"),
        ("--model.num-layers 100000", "at most 1,024"),
        ("--model.hidden-size 1000000000000", "at most 16,777,216"),
        ("--model.hidden-size 10000000 --model.dense-width 10000000", "does not fit"),
        ("--data.global-batch 1000000000000", "does not fit"),
        ("--data.seq-len 1000000000000", "does not fit"),
        ("--optimizer.lr 1e300 --dtype float32", "optimizer.lr"),
        ("--timeout 1e300", "timeout"),
    ],
)
def test_huge_numbers_are_refused_before_any_work(flags, words, tmp_path, capsys):
    assert words in refusal(capsys, "train", RECIPE_FILE, "--out", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


HUGE = 10**23


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"train {RECIPE_FILE} --memory.recompute moe:0", "moe@0 for pipeline rank 0"),
        ("plan k3-tiny --gpus 1 --top 0 --memory.offload all:0@0", "is no layer"),
        (f"plan k3-tiny --gpus 1 --memory.offload all --memory.offload-window {HUGE}", "offload_window"),
        (f"plan k3-tiny --gpus 1 --data.seq-len {HUGE}", "data.seq_len"),
        (f"plan k3-tiny --gpus 1 --lora.rank {HUGE}", "lora.rank"),
        (f"plan k3-tiny --gpus {HUGE}", "1,048,576"),
        (f"rehearse k3-tiny --gpus {HUGE}", "1,048,576"),
        ("calibrate gpu.json --peak-tflops nan", "finite"),
        ("calibrate gpu.json --nvlink-gb-s inf", "finite"),
        (f"eval {GOLDEN}/text --seq-len {HUGE}", "data.seq_len"),
        (f"eval {GOLDEN}/text --seq-len 32 --micro-batch {10**12} --data nowhere", "--micro-batch"),
    ],
)
def test_other_numbers_that_cannot_be_meant_are_refused(command, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert words in refusal(capsys, *command.split())


def test_showing_more_records_than_any_file_has_shows_them_all(capsys):
    main(["prepare", str(RECIPE_FILE), "--tokenizer", "bytes", "--show", str(HUGE)])
    assert capsys.readouterr().out


def test_weights_that_do_not_fit_are_refused(monkeypatch, capsys):
    monkeypatch.setattr(capacity, "host_memory", lambda: 1000)
    assert "does not fit" in refusal(
        capsys, "generate", GOLDEN / "text", "--prompt", "a", "--tokenizer", "bytes"
    )


def out_of_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (out_of_gpu_memory, "--memory.recompute all"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "out of host memory"),
        (lambda: bytearray(2**60), "out of host memory"),
        (lambda: os.stat("nowhere"), "nowhere: No such file"),
    ],
)
def test_exhausted_resources_give_a_message(work, words, monkeypatch, capsys):
    monkeypatch.setattr(train_command, "train", lambda argv: work())
    assert words in refusal(capsys, "train")


@pytest.mark.parametrize(
    "command",
    [
        f"train k3-tiny --out {URL}",
        f"train k3-tiny --init-from {URL}",
        f"train k3-tiny --data.train a:1 web={URL}:2",
        f"train k3-tiny --data.valid {URL}",
        f"train {URL}.py",
        f"profile k3-tiny --out {URL}",
        f"rehearse k3-tiny --gpus 1 --gpu {URL}",
        f"calibrate {URL}",
        f"prepare {RECIPE_FILE} --tokenizer bytes --out {URL}",
        f"prepare {URL} --tokenizer bytes --out corpus",
        f"prepare {RECIPE_FILE} --tokenizer {URL} --out corpus",
        f"eval {GOLDEN}/text --data {URL}",
        f"generate {URL} --prompt a",
        f"export {GOLDEN}/text {URL}",
        f"import {GOLDEN}/text {URL}",
    ],
)
def test_a_url_is_refused_by_name(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert URL in refusal(capsys, *command.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("out", ["~/run", "me@host:/run", "file", "file/run"])
@pytest.mark.parametrize("command", [f"train {RECIPE_FILE} --out", f"export {GOLDEN}/text"])
def test_an_output_that_is_no_folder_is_refused(command, out, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert out in refusal(capsys, *command.split(), out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("out", ["", "simplecache::s3://a/b", " s3://a/b", "10.0.0.1:/run", "~root/run"])
def test_other_outputs_that_would_land_in_the_working_directory_are_refused(
    out, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for flags in (["--out", out], [f"--out={out}"]):
        assert "--out" in refusal(capsys, "train", RECIPE_FILE, "--steps", 1, *flags)
    assert not list(tmp_path.iterdir())


HEAD = """
import os, sys, megak3.cli, megak3.cli.train
for command in sys.argv[1:]:
    if os.fork() == 0:
        reader, writer = os.pipe()
        os.close(reader), os.dup2(writer, 1)
        sys.exit(megak3.cli.main(command.split()))
    os.wait()
"""


def test_a_closed_output_ends_a_command_quietly(tmp_path):
    commands = [
        "--help",
        "train --help",
        f"prepare {RECIPE_FILE} --tokenizer bytes --out {tmp_path}/corpus",
        f"train {RECIPE_FILE} --steps 1 --eval.every 0 --out {tmp_path}/run",
        f"export {GOLDEN}/text {tmp_path}/hf",
    ]
    result = subprocess.run([sys.executable, "-c", HEAD, *commands], cwd=ROOT, capture_output=True, text=True)
    assert "Starting" in result.stderr and (tmp_path / "hf").exists()
    assert not [word for word in ("Traceback", "Exception", "pipe") if word in result.stderr], result.stderr


def test_a_files_name_in_an_error_cannot_drive_the_terminal(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "\x1b[31mé.txt").write_bytes(b"x\xff")
    message = refusal(capsys, "prepare", tmp_path / "in", "--tokenizer", "bytes", "--out", tmp_path / "out")
    assert "\\x1b[31mé.txt" in message and "\x1b" not in message
