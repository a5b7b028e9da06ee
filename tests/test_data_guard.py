"""Changed files, read errors, many corpora, and tokenizers that do not belong together."""

import errno
import json
import os
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from megak3 import DataConfig, Layout, Stage, train
from megak3.cli.prepare import prepare
from megak3.data import Corpus, CorpusWriter, files, load_tokenizer, write_checksums
from megak3.data.agreement import common_tokenizer
from megak3.engine import data_guard
from megak3.engine.launch import join_job
from megak3.errors import ConfigError, DataError
from tests.micro_recipe import recipe
from tests.ranks import run_ranks
from tests.runs import RECIPE_FILE, metrics
from tests.test_cli import refusal, run
from tests.test_data import VOCAB, numbered
from tests.test_data_tokenizer import write_tiktoken
from tests.test_images import TOWER, write
from tests.test_places import feed_of, tokens_of


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(files, "RETRY_SECONDS", (1e-4,) * 4)


def corpus(prefix, tokens=60_000, *, chat=False, checksums=True):
    with CorpusWriter(prefix, 288) as writer:
        writer.add(np.arange(tokens) % 251, np.full(tokens // 10, 10), np.ones(tokens // 10, bool))
        if chat:
            writer.add_mask(np.ones(tokens, bool))
    if not checksums:
        os.unlink(f"{prefix}.checksums")
    return str(prefix)


def overwrite(path, at=0.5, *, keep_time=False):
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(place := int(before.st_size * at) // 2 * 2)
        old = file.read(1)[0]
        file.seek(place)
        file.write(bytes([old ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_time else 10**9)))


def stopped(data, *stages, step=1, **model):
    tokens_of(feed := feed_of(data, *stages, **model), [step])
    return json.loads(json.dumps(feed.state()))


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(len(data := pread(*args))) or data)
    return sizes


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("suffix", [".bin", ".idx", ".mask", ".images"])
def test_an_overwritten_middle_is_refused_at_resume(tmp_path, suffix, checksums):
    if suffix == ".images":
        Image.effect_noise((300, 300), 99).save(tmp_path / "1.png")
        prefix, model = write(tmp_path, [{"text": "x", "images": ["1.png"]}]), {"vision": TOWER}
    else:
        prefix, model = corpus(tmp_path / "out", chat=suffix == ".mask"), {}
    if not checksums:
        os.unlink(f"{prefix}.checksums")
    state = stopped(data := DataConfig(prefix, seq_len=20, global_batch=1), **model)
    overwrite(prefix + suffix, keep_time=checksums)
    with pytest.raises(DataError, match=rf"out\{suffix} (has )?changed"):
        feed_of(data, **model).restore(state)


def test_the_command_refuses_changed_data_and_has_a_way_out(tmp_path, capsys, caplog):
    prefix = corpus(tmp_path / "c", checksums=False)
    command = ["train", RECIPE_FILE, "--out", tmp_path / "run", "--data.train", prefix, "--steps", 2]
    run(*command, "--stop-at", 1)
    overwrite(f"{prefix}.bin")
    assert "c.bin changed since the run began" in refusal(capsys, *command)
    assert len(metrics(tmp_path / "run")) == 1
    run(*command, "--data.allow-changed")
    assert "c.bin changed" in caplog.text and len(metrics(tmp_path / "run")) == 2


def test_only_the_corpora_of_stages_that_have_begun_are_held(tmp_path):
    data, later = DataConfig(corpus(tmp_path / "a")), corpus(tmp_path / "b", 70_000)
    early, late = (stopped(data, Stage(2, train=(later,)), step=step) for step in (2, 3))
    overwrite(f"{later}.bin")
    write_checksums(later)
    feed_of(data, Stage(2, train=(later,))).restore(early)
    with pytest.raises(DataError, match=r"b\.bin changed"):
        feed_of(data, Stage(2, train=(later,))).restore(late)


@pytest.mark.parametrize("checksums", [True, False])
def test_untouched_files_are_not_read_again_and_copies_are_taken(tmp_path, bytes_read, checksums):
    (tmp_path / "here").mkdir()
    state = stopped(data := DataConfig(corpus(tmp_path / "here/c", checksums=checksums)))
    feed = feed_of(data)
    bytes_read.clear()
    feed.restore(state)
    assert not bytes_read
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    write_checksums(tmp_path / "there/c")
    (copy := feed_of(DataConfig(tmp_path / "there/c"))).restore(state)
    assert tokens_of(copy, [2]) == tokens_of(feed, [2])


def test_a_large_file_with_no_checksums_is_sampled_and_that_is_said(
    tmp_path, monkeypatch, bytes_read, caplog
):
    monkeypatch.setattr(data_guard, "BUDGET", 3 << 20)
    with CorpusWriter(prefix := tmp_path / "c", 288) as writer:
        writer.add(np.zeros(4 << 20), np.array([4 << 20]), np.array([True]))
    os.unlink(f"{prefix}.checksums")
    feed = feed_of(data := DataConfig(prefix))
    bytes_read.clear()
    tokens_of(feed, [1])
    assert sum(bytes_read) < 4 << 20 and "c.bin has no checksums" in caplog.text
    overwrite(f"{prefix}.bin", 0.2)  # outside the sample
    with pytest.raises(DataError, match=r"c\.bin was written to"):
        feed_of(data).restore(feed.state())
    os.replace(shutil.copyfile(f"{prefix}.bin", tmp_path / "copy"), f"{prefix}.bin")
    feed_of(data).restore(feed.state())
    assert "c.bin was copied or moved" in caplog.text


def surveyed(prefixes, used):
    read, digest_of = [], data_guard.digest_of
    data_guard.digest_of = lambda file, chunks: read.append(file.path.name) or digest_of(file, chunks)
    with join_job(Layout(), "cpu") as mesh:
        corpora = {prefix: Corpus(prefix) for prefix in prefixes}
        records = data_guard.survey(mesh, corpora, {}, {}, False)
        first = list(read)
        with pytest.raises(DataError, match=r"b\.bin changed"):
            data_guard.survey(mesh, corpora, used, {}, False)
        with pytest.raises(DataError, match="absent"):
            data_guard.share(mesh, [int, lambda: Corpus("absent")])
    return json.dumps(records), first


def test_ranks_share_the_reading_and_all_reach_one_verdict(tmp_path):
    prefixes = [corpus(tmp_path / name, checksums=False) for name in "ab"]
    used = stopped(DataConfig(prefixes))["files"]
    overwrite(f"{prefixes[1]}.bin")
    (first, ours), (second, theirs) = run_ranks(2, surveyed, prefixes, used)
    assert json.loads(first) == json.loads(second) == stopped(DataConfig(prefixes))["files"]
    assert ours and theirs and sorted(ours + theirs) == ["a.bin", "a.idx", "b.bin", "b.idx"]


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("change", ["overwrite", "truncate", "prepare again"])
def test_a_change_during_a_run_gives_no_wrong_tokens(tmp_path, change, checksums):
    opened = Corpus(prefix := corpus(tmp_path / "c", checksums=checksums))
    if change == "truncate":
        os.truncate(f"{prefix}.bin", 100)
    else:
        overwrite(f"{prefix}.bin")
    if change == "prepare again":
        write_checksums(prefix)
    with pytest.raises(DataError, match=r"c\.bin (has )?changed"):
        opened.read(29_990, 30_010, VOCAB)


@pytest.mark.parametrize(
    ("suffix", "keep", "complaint"),
    [
        (".mask", None, r"c\.mask is missing"),
        (".checksums", 20, "is damaged"),
        (".checksums", -1, "truncated"),
    ],
)
def test_a_lost_mask_and_damaged_checksums_are_named(tmp_path, suffix, keep, complaint):
    path = Path(corpus(tmp_path / "c", chat=True) + suffix)
    path.write_bytes(path.read_bytes()[:keep]) if keep else path.unlink()
    with pytest.raises(DataError, match=complaint):
        Corpus(tmp_path / "c")


@pytest.mark.parametrize("call", ["pread", "open", "stat", "fstat"])
def test_passing_read_errors_are_retried_and_lasting_ones_are_named(tmp_path, monkeypatch, call):
    data = DataConfig((corpus(tmp_path / "a", 500), corpus(tmp_path / "b", 500, chat=True)), seq_len=25)
    expected, real, calls = tokens_of(feed_of(data), [1, 2]), getattr(os, call), [0]

    def failing(*args, **options):
        calls[0] += 1
        if calls[0] % period == 0 and (isinstance(args[0], int) or str(tmp_path) in str(args[0])):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing)
        for period in (2, 3):  # noqa: B007
            assert tokens_of(feed_of(data), [1, 2]) == expected
        period = 1
        with pytest.raises(DataError, match=r"cannot read .*a\.idx: Stale file handle"):
            feed_of(data)


@pytest.mark.parametrize("garble", [lambda data: data[:7], lambda data: b"", lambda data: bytes(len(data))])
def test_short_and_garbled_reads_are_repeated(tmp_path, monkeypatch, garble):
    opened, pread, faults = Corpus(corpus(tmp_path / "c")), os.pread, [garble]
    monkeypatch.setattr(os, "pread", lambda *args: (faults.pop() if faults else bytes)(pread(*args)))
    assert opened.read(100, 20_000, VOCAB).tolist() == [n % 251 for n in range(100, 20_000)]
    assert not faults


def test_a_thousand_corpora_need_few_descriptors_and_give_short_errors(tmp_path, caplog):
    prefixes = [numbered(tmp_path / f"c{n}", [20], 20 * n) for n in range(1000)]
    data = replace(recipe().data, train=prefixes, global_batch=200, micro_batch=200, seq_len=2)
    many = replace(recipe(), model=replace(recipe().model, vocab_size=20_000), data=data, stop_at=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 128, limits[1]))
    try:
        train(many, tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    (line,) = metrics(tmp_path / "run")
    assert "source_loss/(others)" in line and len(line) < 50 and "969 lightest" in caplog.text
    with pytest.raises(ConfigError, match=r"data\.train has lost \S*c617\. ") as error:
        train(replace(many, data=replace(data, train=prefixes[:617] + prefixes[618:])), tmp_path / "run")
    assert len(str(error.value)) < 400


def test_each_kind_of_change_to_a_mix_is_named(tmp_path):
    a, b, c = (numbered(tmp_path / name, [20], 20 * n) for n, name in enumerate("abc"))
    first, stage = feed_of(data := DataConfig((a, b), seq_len=4)), Stage(1, train=(a, b, c))
    state = stopped(data, stage, step=2)
    for mix, complaint in {
        (a, b, c): r"has gained \S*c\.",
        (b, a): "in another order",
        (f"{a}:3", f"{b}:1"): r"b was 0\.5 and is now 0\.25",
    }.items():
        with pytest.raises(ConfigError, match=complaint):
            feed_of(replace(data, train=mix)).check_resume(first.identity, state)
    with pytest.raises(ConfigError, match=r"has lost corpus 2 \(20 tokens\)"):  # the release kept no names
        feed_of(replace(data, train=a)).check_resume(first.identity, {"step": 1, "stages": []})
    with pytest.raises(ConfigError, match=r"curriculum\[0\] has lost \S*b\."):
        feed_of(data, Stage(1, train=(a, c))).restore(state)
    numbered(tmp_path / "b", [21])
    with pytest.raises(ConfigError, match=r"has other content in \S*b\."):
        feed_of(data).check_resume(first.identity, state)


def edited_bytes(folder, edit=lambda spec: None, eos=None):
    load_tokenizer("bytes", eos=eos).save(folder)
    edit(spec := json.loads((folder / "tokenizer.json").read_text()))
    (folder / "tokenizer.json").write_text(json.dumps(spec, sort_keys=True), encoding="utf-8-sig")
    return folder


def swap_letters(spec):
    spec["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}


def test_a_tokenizer_is_judged_by_its_ids_and_not_by_its_files(tmp_path, caplog):
    load_tokenizer("bytes").save(plain := tmp_path / "plain")
    same = [
        lambda spec: None,
        lambda spec: spec["model"].update(dropout=None, fuse_unk=False),
        lambda spec: spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 288, "content": "<tool>"}),
        lambda spec: spec["added_tokens"][-1].update(content="<tool>"),
    ]
    assert (
        common_tokenizer([plain, *(edited_bytes(tmp_path / str(n), x) for n, x in enumerate(same))]) == plain
    )
    assert not caplog.text
    for edit, complaint in {
        swap_letters: "id 97 is 'a' in one and 'b' in the other",
        lambda spec: spec.update(normalizer={"type": "Lowercase"}): "they encode",
    }.items():
        with pytest.raises(DataError, match=complaint):
            common_tokenizer([plain, edited_bytes(tmp_path / "other", edit)])

    load_tokenizer(write_tiktoken(tmp_path / "tiktoken.model")).save(kimi := tmp_path / "kimi")
    path = shutil.copytree(kimi, tmp_path / "crlf") / "tiktoken.model"
    path.write_bytes(b"\r\n".join(reversed(path.read_bytes().splitlines())))
    assert common_tokenizer([kimi, path.parent]) == kimi
    with pytest.raises(DataError, match="different tokenizers"):
        common_tokenizer([kimi, plain])
    common_tokenizer([plain, edited_bytes(tmp_path / "padded", eos="[PAD]")])
    assert "end with [EOS]" in caplog.text and "with [PAD]" in caplog.text


def test_a_model_refuses_another_tokenizer_of_the_same_size(tmp_path, capsys, caplog):
    (text := tmp_path / "text.txt").write_text("a banana " * 30)
    for name, tokenizer in {
        "own": "bytes",
        "resaved": edited_bytes(tmp_path / "same"),
        "other": edited_bytes(tmp_path / "swapped", swap_letters),
    }.items():
        prepare([text], tokenizer=str(tokenizer), out=tmp_path / name)
    training = ["train", RECIPE_FILE, "--steps", 1, "--data.train"]
    run(*training, tmp_path / "own", "--out", base := tmp_path / "base")
    run("export", base, tmp_path / "hf")
    run("eval", base, "--data", tmp_path / "resaved", "--seq-len", 300)
    for command, flag in [
        (["eval", base, "--seq-len", 300, "--data", tmp_path / "other"], "--any-tokenizer"),
        (["eval", tmp_path / "hf", "--seq-len", 300, "--sets", f"x={tmp_path}/other"], "--any-tokenizer"),
        (
            [*training, tmp_path / "other", "--init-from", base, "--out", tmp_path / "b"],
            "--data.any-tokenizer",
        ),
    ]:
        message = refusal(capsys, *command)
        assert "other.tokenizer" in message and flag in message
        assert str(base) in message or str(tmp_path / "hf") in message
        caplog.clear()
        run(*command, flag)
        assert "different tokenizers" in caplog.text
    assert "takes the built-in corpus" in refusal(capsys, "eval", tmp_path / "b")


def test_an_end_of_text_id_outside_the_vocabulary_is_refused(tmp_path, capsys, monkeypatch):
    command = ["train", RECIPE_FILE, "--out", tmp_path / "run"]
    assert "model.eos_token_id=288 is outside" in refusal(capsys, *command, "--model.eos-token-id", 288)
    monkeypatch.setattr("megak3.data.mixing._CHECKED_AT_OPEN", 100)
    (text := tmp_path / "text.txt").write_text("one long document " * 999)
    prepare([text], tokenizer="bytes", out=tmp_path / "c")
    assert "has id 257" in refusal(
        capsys, *command, "--data.train", tmp_path / "c", "--model.vocab-size", 256
    )


@pytest.mark.parametrize("valid", ["a", "./a.bin", "link/a", "copy"])
def test_validating_on_a_training_corpus_is_warned_of_once(tmp_path, monkeypatch, caplog, valid):
    monkeypatch.chdir(tmp_path)
    for name, tokens in {"a": 600, "copy": 600, "b": 700}.items():
        corpus(tmp_path / name, tokens)
    Path("link").symlink_to(tmp_path)
    data = DataConfig(train=("b:1", "web=a:2"), valid=valid, seq_len=8)
    assert tokens_of(feed_of(data, Stage(2, train=("a",))), [1, 3])
    (message,) = caplog.messages
    assert f"--data.valid {valid} is the same corpus as a," in message and "--valid-fraction" in message


def test_so_is_a_named_set_that_only_a_later_stage_trains_on(tmp_path, caplog):
    a, b = corpus(tmp_path / "a", 600), corpus(tmp_path / "b", 700)
    data = DataConfig(train=(a,), valid=b, valid_sets={"code": b}, seq_len=8)
    for fine in (data, DataConfig()):
        feed_of(fine).close()
    assert not caplog.messages
    feed_of(replace(data, valid=None), Stage(2, train=(b,))).close()
    (message,) = caplog.messages
    assert f"--data.valid-sets code={b} is the same corpus" in message
