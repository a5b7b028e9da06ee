"""Teachers that stream from the host, and optimizer state that leaves while the model generates."""

import errno
import gc
import os
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from megak3 import (
    CheckpointConfig,
    DataConfig,
    EvalConfig,
    Layout,
    LoraConfig,
    MemoryConfig,
    OptimizerConfig,
    Recipe,
    load_model,
    train,
)
from megak3.checkpoint import RunDirectory
from megak3.checkpoint.choice import checkpoints_in
from megak3.engine import capacity, spare, stopping, streaming
from megak3.engine.forward import forward_pass
from megak3.engine.initial import with_initial_weights
from megak3.engine.launch import join_job
from megak3.engine.load import load_share
from megak3.engine.standin import RandomFeed
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError, TrainingError
from megak3.hf import open_weights
from megak3.kernels.packing import Packing
from megak3.layers import Batch
from megak3.model import K3_SMALL
from megak3.model.label import label_to_json
from megak3.parallel import Mesh
from megak3.posttrain import Context, Environment, PolicyGradient, Prompt, Task, reinforcement
from megak3.posttrain.teachers import Teachers, _log_probs
from tests.ranks import run_ranks
from tests.runs import metrics, stored_state
from tests.test_rl import MICRO, TASK, assert_same_run, bases, rl, share_of_a, trainer_of  # noqa: F401
from tests.test_vision import FULL

GOLDEN = Path(__file__).parent / "fixtures" / "golden"
STREAMING, RESIDENT = MemoryConfig(), MemoryConfig(offload_teachers=False)
LEAVING = replace(STREAMING, offload_for_generation=True)
SEEING = replace(FULL, model=replace(FULL.model, mtp=False), memory=STREAMING)


def rows(*lengths, vocabulary=256):
    tokens = torch.randint(vocabulary, (sum(lengths) + 1,), generator=torch.Generator().manual_seed(0))
    pairs = zip(tokens[:-1].split(lengths), tokens[1:].split(lengths), strict=True)
    return [Batch(x, y, Packing([len(x)])) for x, y in pairs]


def scores(model, batches):
    with model.inference():
        batches = [x.to(model.mesh.device) for x in batches]
        return [model.head.log_probs(model.hidden(x), x.targets).cpu().double() for x in batches]


def nine_names(paths, folder):
    for n in range(9):
        (folder / str(n)).symlink_to(paths[n % len(paths)])
    return {str(n): folder / str(n) for n in range(9)}


def taught(teachers, **changes):
    return Task([Prompt("x", domain="0")], teachers=teachers, samples=1, **changes)


def held(trainer):
    """The bytes in the storages of the gradients and of the optimizer's state."""
    tensors = [x for b in trainer.zero.trained for x in (b.grad, b.whole_grad, *b.state.values())]
    return sum(x.nbytes() for x in {x.untyped_storage() for x in (*tensors, *trainer.zero.buffers)})


@pytest.mark.parametrize("lora", [0, 2])
def test_nine_teachers_score_as_stored_in_the_room_of_one(lora, bases, tmp_path, monkeypatch):  # noqa: F811
    teachers = nine_names([checkpoints_in(bases / "ab")[1], bases / "c"], tmp_path)
    trainer = trainer_of(
        rl(bases, taught(teachers), lora=LoraConfig(rank=lora), memory=STREAMING, dtype="bfloat16")
    )
    models, batches, seen, loads = trainer.feed.teachers.streamed, rows(5, 3, 7), [], []
    load = streaming._Run.load
    monkeypatch.setattr(streaming._Run, "load", lambda run, whole: (loads.append(run), load(run, whole)))

    def note(unit, inputs):
        tensors = [x for each in models.values() for x in (*each.model.parameters(), *each.model.buffers())]
        seen[-1].update(x.untyped_storage() for x in tensors if x.untyped_storage().nbytes() > 8)
        seen[-1].difference_update(x.untyped_storage() for x in unit.buffers())

    grads = {x.untyped_storage() for x in trainer.zero.grad_memory()}
    for path, streamed in models.items():
        seen.append(set())
        for unit in streamed.model.units:
            unit.register_forward_pre_hook(note)
        expected = scores(load_model(path, dtype="bfloat16"), batches)
        torch.testing.assert_close(trainer.feed.teachers.log_probs(path, batches), expected, rtol=0, atol=0)
        own = sum(x.nbytes() for x in seen[-1] - grads)
        assert own == (2 * streamed.unit_bytes if lora else 0)
        assert seen[-1] and not any(x.any() for x in trainer.zero.grad_memory())
    assert len(models) == 9 and len(loads) == len(set(loads))


@pytest.mark.parametrize("name", ["mxfp4/model", "vision"])
def test_a_teacher_may_have_another_shape_and_packed_experts(name):
    weights = open_weights(GOLDEN / name)
    vocabulary = weights.config.vocab_size
    recipe = replace(MICRO, model=replace(MICRO.model, vocab_size=vocabulary), memory=STREAMING)
    student = recipe.build_model(Mesh())
    teachers, batches = Teachers([GOLDEN / name], recipe, student, None), rows(9, 4, vocabulary=vocabulary)
    expected = scores(load_model(GOLDEN / name, dtype="float64"), batches)
    torch.testing.assert_close(teachers.log_probs(GOLDEN / name, batches), expected, rtol=0, atol=1e-12)
    dtypes = {p.dtype for p in teachers.models[GOLDEN / name].parameters()}
    assert (torch.uint8 in dtypes) == ("mxfp4" in name)


def test_teachers_that_the_host_cannot_hold_are_refused_before_they_are_read(bases, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(capacity, "host_memory", lambda: 1_500_000)
    Trainer(rl(bases, taught({"0": bases / "c"}), memory=STREAMING), Mesh())
    monkeypatch.delattr(streaming.StreamedModel, "read")
    with pytest.raises(ConfigError, match="Teachers take"):
        Trainer(rl(bases, taught(nine_names([bases / "c"], tmp_path)), memory=STREAMING), Mesh())


def variant(bases, kind, **changes):  # noqa: F811
    data = DataConfig(seq_len=8, global_batch=4, micro_batch=1)
    recipe = replace(MICRO, data=data, init_from=bases / "ab", steps=2, **changes)
    if kind == "lora":
        recipe, task = (
            replace(recipe, lora=LoraConfig(rank=2), eval=EvalConfig(every=0)),
            replace(TASK, reference=bases / "ab"),
        )
    else:
        task = replace(TASK, teachers={"x": checkpoints_in(bases / "ab")[1], "y": bases / "c"})
        task = replace(task, reference=bases / "c")
    return reinforcement(recipe, task, PolicyGradient(kl=0.5))


def train_in_short_rounds(pictures, *runs):
    """Also scores images, with a teacher that streams and with the same one held whole."""
    streaming.ROUND_TOKENS = 6
    for recipe, out in runs:
        train(recipe, out)
    streaming.ROUND_TOKENS, recipe = 100, replace(SEEING, layout=recipe.layout)
    with join_job(recipe.layout, "cpu") as mesh:
        model = load_share(open_weights(pictures), mesh, torch.float64)
        batches = recipe.feed(recipe, model).train(1)
        assert any(x.images for x in batches)
        found = Teachers([pictures], recipe, model, None).log_probs(pictures, batches)
        if expected := forward_pass(model, batches, partial(_log_probs, model)):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def alone(bases, tmp_path_factory):  # noqa: F811
    out = tmp_path_factory.mktemp("alone")
    for kind in "teachers", "lora":
        train(variant(bases, kind, memory=RESIDENT), out / kind)
    train(replace(SEEING, steps=1), out / "pictures")
    return out


@pytest.mark.parametrize(
    "layout", [Layout(pp=2, vp=2, tp=2, ep=2), Layout(cp=2, ep=2, zero=2)], ids=["pp-tp", "dp-cp"]
)
def test_distillation_kl_and_lora_give_one_processs_run(layout, bases, alone, tmp_path):  # noqa: F811
    runs = [(variant(bases, x, layout=layout, memory=LEAVING), tmp_path / x) for x in ("teachers", "lora")]
    run_ranks(4, train_in_short_rounds, alone / "pictures", *runs)
    for _, out in runs:
        assert_same_run(out, alone / out.name, 1e-8)
        assert metrics(out)[-1]["kl"] > 1e-6


def test_a_lora_runs_own_base_is_its_reference_at_no_cost(bases):  # noqa: F811
    trainer, batches = trainer_of(variant(bases, "lora")), rows(6, 2)
    trainer.step(1)
    expected = scores(load_model(bases / "ab", dtype="float64"), batches)
    assert not trainer.feed.teachers.models
    torch.testing.assert_close(trainer.feed.teachers.log_probs(bases / "ab", batches), expected)
    assert not torch.allclose(scores(trainer.model, batches)[0], expected[0])


def test_an_adapter_can_teach_and_is_not_taken_for_its_base(bases, alone):  # noqa: F811
    teachers, batches = (
        trainer_of(
            rl(bases, taught({"0": alone / "lora"}), lora=LoraConfig(2), memory=STREAMING)
        ).feed.teachers,
        rows(6),
    )
    expected = scores(load_model(alone / "lora", dtype="float64"), batches)
    torch.testing.assert_close(teachers.log_probs(alone / "lora", batches), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("disk", [False, True])
def test_state_leaves_while_generating_and_nothing_changes(disk, bases, alone, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(spare, "CHUNK", 4000)
    (folder := tmp_path / "nvme").mkdir()
    memory, seen = replace(LEAVING, offload_dir=folder if disk else None), []
    train(variant(bases, "teachers", memory=memory, checkpoint=CheckpointConfig(1)), tmp_path / "run")
    assert_same_run(tmp_path / "run", alone / "teachers", 0)

    def reward(*_):
        seen.append((held(trainer), os.listdir(folder)))
        return 0

    trainer = trainer_of(rl(bases, replace(TASK, reward=reward), memory=memory))
    before = held(trainer)
    trainer.step(1)
    assert seen and all(x == (0, []) for x in seen) and held(trainer) == before > 0


def stopped_while_generating(out, prompt, reply):
    if (out / "metrics.jsonl").exists() and metrics(out):
        stopping.PATIENCE = 0
        os.kill(os.getpid(), signal.SIGTERM)
        while not checkpoints_in(out):
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)
    return share_of_a(prompt, reply)


@pytest.mark.parametrize("disk", [False, True])
def test_sigterm_saves_the_state_from_where_it_has_gone(disk, bases, tmp_path):  # noqa: F811
    (folder := tmp_path / "nvme").mkdir()
    task = replace(TASK, reward=partial(stopped_while_generating, out := tmp_path / "run"))
    memory = replace(LEAVING, offload_dir=folder if disk else None)
    with pytest.raises(RuntimeError, match=r"exits: \[-9\]"):
        run_ranks(1, train, rl(bases, task, memory=memory), out, timeout=60)
    train(rl(bases, stop_at=1), tmp_path / "whole")
    torch.testing.assert_close(stored_state(out), stored_state(tmp_path / "whole"), rtol=0, atol=0)
    assert not os.listdir(folder)


def test_a_missing_or_full_disk_is_named_and_loses_no_state(bases, tmp_path, monkeypatch):  # noqa: F811
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(ConfigError, match="offload-for-generation"):
        MemoryConfig(offload_dir=tmp_path)
    with pytest.raises(ConfigError, match=r"memory\.offload_dir=.*absent"):
        trainer_of(rl(bases, memory=replace(LEAVING, offload_dir=tmp_path / "absent")))
    trainer = trainer_of(recipe := rl(bases, memory=replace(LEAVING, offload_dir=tmp_path)))
    before = held(trainer)
    monkeypatch.setattr(os, "fdatasync", full)
    with pytest.raises(TrainingError, match="No space"):
        trainer.step(1)
    assert held(trainer) == before
    trainer.feed.close()
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(ConfigError, match="No space"):
        trainer_of(recipe)


SMALL = Recipe(
    replace(K3_SMALL, num_layers=4),
    DataConfig(seq_len=64, global_batch=8, micro_batch=8),
    OptimizerConfig(lr=1e-4),
    eval=EvalConfig(every=0),
)


class Brief(Environment):
    """A model that never stops would be cut off, and all its rewards would be equal."""

    def reset(self):
        return Context([*self.prompt.text.encode()], 4)

    def step(self, turn):
        self.total = sum(turn.tokens)

    def reward(self, trajectory):
        return self.total % 7


def on_gpu(recipe):
    recipe, weights = with_initial_weights(recipe)
    trainer = Trainer(recipe, Mesh(device="cuda"))
    trainer.initialize(weights)
    return trainer


def stored(seed, out):
    trainer = on_gpu(replace(SMALL, seed=seed, feed=RandomFeed))
    with RunDirectory(out, trainer.mesh.world, keep=1) as directory:
        state = {"weight": trainer.state()["weight"]}
        directory.save(
            1, state, config=SMALL.model, meta={"architecture": label_to_json({})}, tokenizer_dir=None
        )
    return checkpoints_in(out)[0]


@pytest.mark.gpu
def test_nine_teachers_cost_the_gpu_as_much_as_one(tmp_path):
    paths, batches = [stored(seed, tmp_path / f"seed{seed}") for seed in (1, 2)], rows(256, 192, 256)
    models = (load_share(open_weights(x), Mesh(device="cuda"), torch.bfloat16) for x in paths)
    expected, nine = [scores(model, batches) for model in models], nine_names(paths, tmp_path)

    def peak(teachers):
        gc.collect()
        start = torch.cuda.memory_allocated()
        trainer = on_gpu(reinforcement(replace(SMALL, memory=STREAMING), taught(teachers, tokenizer="bytes")))
        torch.cuda.reset_peak_memory_stats()
        for n, (path, streamed) in enumerate(trainer.feed.teachers.streamed.items()):
            streamed.model.head.known = SMALL.model.vocab_size
            torch.cuda._sleep(20_000_000)  # so that a load that does not wait would overtake the work
            found = trainer.feed.teachers.log_probs(path, batches)
            torch.testing.assert_close(found, expected[n % 2], rtol=0, atol=0)
        most = torch.cuda.max_memory_allocated() - start
        assert streamed._host.data.is_pinned()
        trainer.feed.close()
        return most

    one, all_nine = peak({"0": nine["0"]}), peak(nine)
    print(f"peak bytes: one teacher {one:,}, nine {all_nine:,}")
    assert all_nine <= one + 2**20


@pytest.mark.gpu
def test_the_state_leaves_the_gpu_while_generating_and_nothing_changes(tmp_path):
    def run(memory):
        def reward(prompt, reply):
            during.append(torch.cuda.memory_allocated() - start)
            return 0

        gc.collect()
        during, start = [], torch.cuda.memory_allocated()
        task = Task([Prompt("Some text. ")], reward, tokenizer="bytes", cache_tokens=2048, environment=Brief)
        trainer = on_gpu(
            reinforcement(replace(SMALL, memory=memory, data=replace(SMALL.data, seq_len=24)), task)
        )
        assert all(trainer.step(step)["grad_norm"] > 0 for step in (1, 2)) and not trainer.feed.idle
        state = [x.to("cpu", copy=True) for bucket in trainer.zero.trained for x in bucket.state.values()]
        pieces = trainer.state()
        with trainer.spare.offloaded(), trainer.spare.readable(pieces) as found:
            away = found["momentum"][-1].data.to("cpu", copy=True)
        assert away.equal(pieces["momentum"][-1].data.cpu())
        assert trainer.zero.trained[0].state["weight"].is_pinned() == memory.offload_optimizer
        trainer.feed.close()
        return state, min(during[len(during) // 2 :]), held(trainer)

    expected, staying, size = run(MemoryConfig())
    for memory in LEAVING, replace(LEAVING, offload_dir=tmp_path):
        state, leaving, _ = run(memory)
        print(f"state of {size:,} bytes; {staying - leaving:,} fewer on the GPU while generating")
        torch.testing.assert_close(state, expected, rtol=0, atol=0)
        assert staying - leaving > 0.98 * size
    on_host = MemoryConfig(offload_optimizer=True, offload_grads=True)
    both = on_host, replace(on_host, offload_for_generation=True, offload_dir=tmp_path)
    torch.testing.assert_close(*(run(memory)[0] for memory in both), rtol=0, atol=0)
