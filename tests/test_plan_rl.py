"""`plan` for RL recipes, against what a run really holds."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from megak3 import DataConfig, Layout, LoraConfig, MemoryConfig
from megak3.cli import main
from megak3.cli.plan_rl import without_rollouts
from megak3.engine.initial import with_initial_weights
from megak3.engine.scorers import open_scorer, scorer_bytes
from megak3.hf import open_weights
from megak3.parallel import Mesh
from megak3.planner.hardware import Cluster, Network, load_gpu
from megak3.planner.predict import Planner
from megak3.posttrain import reinforcement
from megak3.recipes import k3_3b
from tests.compare import GOLDEN
from tests.runs import metrics
from tests.test_rl import MICRO, TASK, bases, rl, trainer_of  # noqa: F401

RECIPE = Path(__file__).parents[1] / "recipes/k3_rl.py"
H100 = Cluster(load_gpu("h100"))
RESIDENT = MemoryConfig(offload_teachers=False)


def predicted(recipe, gpus=1, cluster=H100):
    recipe, load = without_rollouts(with_initial_weights(recipe)[0])
    return Planner(recipe, gpus, cluster, rl=load).predict(recipe.layout, recipe.memory)


@pytest.mark.parametrize(("name", "gpus"), [("recipe", 512), ("lora", 64), ("distil", 512)])
def test_the_released_model_fits_without_its_weights_or_problems(name, gpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["plan", f"{RECIPE}:{name}", "--gpus", str(gpus), "--top", "0", "--json"])
    (own,) = json.loads(capsys.readouterr().out)["layouts"]
    assert own["fits"] and own["rl"]["rollouts"] >= own["rl"]["rollouts_in_progress"] > 0
    assert sum(own["rl"]["host"]["teachers"]) * gpus / 2 == pytest.approx(
        9 * 2 * 2.7795e12 * (name == "distil"), rel=1e-3
    )


def test_the_recipes_train_once_their_problems_are_there(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("chat.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}\n' * 9
    )
    main(["prepare", "chat.jsonl", "--chat", "--tokenizer", "bytes", "--out", "data/chat"])
    small = shlex.split("--steps 1 --data.seq-len 400 --dtype float32 --eval.every 0 --no-qat")
    base = Path(__file__).with_name("micro_recipe.py")
    main(["train", f"{base}:quick", "--data.train", "data/chat", "--out", "base", *small])
    axes = [x for axis in ("pp", "vp", "tp", "ep") for x in (f"--layout.{axis}", "1")]
    flags = [*small, *axes, *shlex.split("--layout.no-overlap --layout.balance-tolerance 0")]
    flags += ["--init-from", "base", "--data.global-batch", "8"]
    with pytest.raises(SystemExit):
        main(["train", str(RECIPE), *flags])
    assert "data/problems.jsonl, which does not exist" in capsys.readouterr().err

    Path("data/problems.jsonl").write_text(
        '{"question": "Hi", "answer": 1, "budget": 1, "domain": "coding"}\n'
    )
    Path("teachers").mkdir()
    for name in (f"{x}-{y}" for x in ("general", "agents", "coding") for y in ("low", "high", "max")):
        Path("teachers", name).symlink_to(tmp_path / "base")
    for name in "lora", "distil":
        main(["train", f"{RECIPE}:{name}", *flags, "--out", name])
        assert 1 <= metrics(Path(name))[0]["length"] <= 4
    main(["plan", f"{RECIPE}:distil", *flags, "--gpus", "1", "--top", "0"])
    assert "while a teacher scores" in (shown := capsys.readouterr().out) and "not here" not in shown


def test_the_planned_cache_and_teachers_are_those_of_a_run(bases):  # noqa: F811
    task = replace(TASK, cache_tokens=500, teachers={"x": bases / "c", "y": bases / "ab"})
    trainer, plan = trainer_of(recipe := rl(bases, task)), predicted(recipe).rl
    with trainer.feed._generating() as engine:
        assert plan.generation["cache"] == [engine.cache.pool.memory.nbytes]
    models = trainer.feed.teachers.models.values()
    assert plan.host["teachers"] == [sum(p.nbytes for x in models for p in x.parameters())]
    state = sum(
        piece.data.nbytes
        for bucket in trainer.zero.trained
        for x in bucket.state.values()
        for piece in bucket.pieces(x)
    )
    assert plan.host["checkpoint"] == [state] and plan.rollouts_in_progress == 8
    resident = predicted(rl(bases, task, memory=RESIDENT))
    assert resident.footprint.kinds["teachers"].tolist() == plan.host["teachers"]


def test_packed_teachers_count_as_packed_and_a_lora_runs_base_as_nothing(bases):  # noqa: F811
    weights = open_weights(GOLDEN / "mxfp4/model")
    recipe = replace(MICRO, model=replace(MICRO.model, vocab_size=weights.config.vocab_size))
    held = open_scorer(weights, recipe, Mesh())[0].parameters()
    assert scorer_bytes(weights, recipe) == sum(p.nbytes for p in held)
    task = replace(TASK, teachers=dict.fromkeys("xy", bases / "ab"))
    recipe = rl(bases, task, lora=LoraConfig(rank=2), memory=RESIDENT)
    assert "teachers" not in predicted(recipe).footprint.kinds


def test_offloading_makes_room_and_a_phase_that_does_not_fit_is_named(tmp_path):
    base = replace(k3_3b(), data=DataConfig(seq_len=2048, global_batch=16, micro_batch=1), layout=Layout())

    def under(memory, cluster=H100, **changes):
        return predicted(reinforcement(replace(base, memory=memory), replace(TASK, **changes)), 1, cluster)

    leaving = MemoryConfig(offload_for_generation=True)
    stays, leaves = under(MemoryConfig()), under(leaving)
    gained = leaves.rl.generation["cache"][0] - stays.rl.generation["cache"][0]
    assert gained == pytest.approx(0.7 * stays.rl.generation["state"][0], rel=1e-3)
    assert "to generate" in under(MemoryConfig(), cache_tokens=leaves.rl.cache_tokens).problem
    small_host = replace(H100, network=Network(host_gib=1.5 * leaves.rl.host["optimizer"][0] / 2**30))
    assert "host memory" in under(leaving, small_host).problem
    on_disk = under(replace(leaving, offload_dir=tmp_path), small_host)
    assert not on_disk.problem and on_disk.rl.disk == leaves.rl.host["optimizer"]
