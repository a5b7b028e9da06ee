"""The planner, against real CPU ranks and against tracing a whole step."""

import json
import re
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from megak3 import DataConfig, Layout, MemoryConfig
from megak3.cli import main
from megak3.cli.recipe_flags import parse
from megak3.cli.train import Options
from megak3.engine.launch import join_job
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.inference.engine import GPU_SHARE
from megak3.inference.stages import geometry_of
from megak3.model.config import K3_1_PRO
from megak3.parallel import Mesh
from megak3.planner.cache import cache_room
from megak3.planner.calibration import dry_run, fit
from megak3.planner.hardware import WORK, Cluster, Network, load_gpu
from megak3.planner.memory import footprint, standing
from megak3.planner.nccl import room_for_tensors
from megak3.planner.predict import Planner
from megak3.planner.rehearsal import rehearse, shortened
from megak3.planner.search import search
from megak3.planner.standin import RandomFeed
from megak3.recipes import k3_3b, load_recipe
from tests.equivalence import MICRO, RECIPE
from tests.ranks import run_ranks

RECIPES = Path(__file__).parents[1] / "recipes"
H100 = Cluster(load_gpu("h100"))
ALL = ("all",)
AXES = ("pp", "dp", "cp", "tp", "ep", "muon", "parking")
# Every token takes every expert, so that routing is exactly as even as a plan assumes.
EVEN = replace(
    RECIPE,
    model=replace(MICRO, num_layers=3, mla_layers=(1,), moe=replace(MICRO.moe, num_experts=4, top_k=4)),
    data=DataConfig(seq_len=24, global_batch=4),
    feed=RandomFeed,
    dtype="bfloat16",
)
SHORT_3B = replace(k3_3b(), model=replace(k3_3b().model, num_layers=6))


def counted(recipe):
    with join_job(recipe.layout, "cpu") as mesh:
        trainer = Trainer(recipe, mesh)
        trainer.initialize()
        mesh.meter.sent.clear()
        trainer.step(1)
        return {axis: mesh.meter.sent[axis] for axis in AXES}


@pytest.mark.parametrize(
    ("layout", "memory", "mtp"),
    [
        (Layout(pp=2, vp=2, ep=2, zero=2, schedule="deferred"), MemoryConfig(rebuild=False), False),
        (Layout(tp=2, cp=2, ep=4, node_size=2), MemoryConfig(recompute=("kda", "moe")), True),
        (Layout(tp=2, ep=2, dispatch="all-to-all"), MemoryConfig(offload=ALL, offload_grads=True), False),
    ],
)
def test_predicted_and_rehearsed_traffic_is_what_real_ranks_count(layout, memory, mtp):
    recipe = replace(EVEN, layout=layout, memory=memory, model=replace(EVEN.model, mtp=mtp))
    planner, ranks = Planner(recipe, 4, H100), run_ranks(4, counted, recipe)
    for rank, sent in enumerate(ranks):
        assert planner.predict(layout, memory, rank).timing.traffic == sent
    rehearsal = rehearse(recipe, 4, 3)
    assert {axis: rehearsal.sent.get(axis, 0) for axis in AXES} == ranks[3]
    assert 0 < rehearsal.compute_seconds < rehearsal.spans[-1].end


@pytest.mark.parametrize(
    ("layout", "memory", "rank"),
    [
        (Layout(), MemoryConfig(recompute=ALL), 0),
        (Layout(pp=2, vp=2, tp=2, zero=2), MemoryConfig(fp8=ALL), 0),
        (Layout(pp=2, ep=2, schedule="deferred"), MemoryConfig(rebuild=False), 6),
        (Layout(pp=4, cp=2, ep=2), MemoryConfig(offload=("moe",)), 2),
        (Layout(pp=2, vp=2), MemoryConfig(offload=("all:2@0",), recompute=("kda@0",), offload_window=3), 0),
    ],
)
def test_the_short_cuts_agree_with_tracing_a_whole_step(layout, memory, rank):
    recipe = shortened(replace(SHORT_3B, layout=layout, memory=memory), 8, rank, 4)
    rates = {**H100.gpu.rates, "host_launches": 1e12}  # the trace has no clock for Python's own time
    cluster = replace(H100, gpu=replace(H100.gpu, rates=rates))
    planner, whole = Planner(recipe, 8, cluster), dry_run(recipe, 8, rank, cluster)
    stage, kinds = rank * layout.pp // 8, standing(planner.setting(layout, memory)).kinds

    trainer = Trainer(replace(recipe, feed=RandomFeed), whole.mesh(layout, 8, rank))
    assert [units.start for units in trainer.model.stages.units] == list(
        planner.setting(layout, memory).starts
    )
    zero = trainer.zero
    grads = {x.untyped_storage() for x in [*zero.buffers, *(bucket.grad for bucket in zero.trained)]}
    held = {
        "weights": sum(bucket.values.nbytes for bucket in zero.buckets),
        "gradients": sum(storage.nbytes() for storage in grads),
        "optimizer": sum(x.nbytes for bucket in zero.buckets for x in bucket.state.values()),
    }
    assert {kind: sizes[stage] for kind, sizes in kinds.items()} == pytest.approx(held, rel=1e-3)  # padding

    peak, seconds = planner.of_rank(rank)
    assert peak == pytest.approx(sum(held.values()) + whole.peak, rel=0.05)
    if not memory.offload:  # the trace has no clock for copies to the host
        assert seconds == pytest.approx(whole.compute, rel=0.02)


@pytest.mark.parametrize("precision", ["fp8", "block_fp8", "qat"])
def test_fp8_and_qat_are_planned_as_a_whole_step_runs_them(precision):
    plain = shortened(replace(SHORT_3B, layout=Layout(ep=2)), 8, 0, 4)
    blocks = precision == "block_fp8"
    recipe = replace(plain, fp8=True, fp8_scaling="block") if blocks else replace(plain, **{precision: True})
    cluster = replace(H100, gpu=replace(H100.gpu, rates={**H100.gpu.rates, "host_launches": 1e12}))
    whole, before = (dry_run(each, 8, 0, cluster) for each in (recipe, plain))
    (peak, seconds), (plain_peak, _) = (Planner(each, 8, cluster).of_rank(0) for each in (recipe, plain))
    assert seconds == pytest.approx(whole.compute, rel=0.02) and whole.compute != before.compute
    assert peak - whole.peak == pytest.approx(plain_peak - before.peak, abs=0.02 * peak)

    def flops(tracer, *kinds):
        return sum(work[kind] for work in tracer.work.values() for kind in kinds)

    kinds = ("matmul", "experts", "fp8", "block_fp8")
    assert flops(whole, *kinds) == pytest.approx(flops(before, *kinds), rel=0.03)  # FP8 pads to 128 rows
    for kind in ("fp8", "block_fp8"):
        assert (flops(whole, kind) > flops(before, "experts")) == (precision == kind)


@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_another_gpu_is_planned_with_the_kernels_that_it_would_run(scaling):
    plain = shortened(
        replace(SHORT_3B, model=replace(SHORT_3B.model, num_layers=2), layout=Layout(ep=2)), 2, 0, 1
    )
    recipe = replace(plain, fp8=True, fp8_scaling=scaling)
    other = replace(H100, gpu=replace(H100.gpu, architecture=load_gpu("b200").architecture))
    hopper, portable = (sum(dry_run(recipe, 2, 0, x).work.values(), Counter()) for x in (H100, other))
    assert hopper["newton_schulz"] and hopper["fp8"] + hopper["block_fp8"]
    assert not portable["newton_schulz"] + portable["fp8"] + portable["block_fp8"]
    assert portable["kda"] > 2 * hopper["kda"]
    weights = [
        standing(Planner(each, 2, cluster).setting(each.layout, each.memory)).kinds["weights"][0]
        for each, cluster in [(plain, H100), (recipe, other), (recipe, H100)]
    ]
    assert weights[0] == weights[1] < weights[2]  # it makes no FP8 copies


@pytest.mark.parametrize("indexer", [None, K3_1_PRO.indexer], ids=["dense", "sparse"])
def test_attention_costs_more_on_another_gpus_small_tiles(indexer):
    model = replace(SHORT_3B.model, num_layers=4, indexer=indexer or SHORT_3B.model.indexer)
    data = replace(SHORT_3B.data, seq_len=65536, micro_batch=1)  # long enough to gather
    recipe = shortened(replace(SHORT_3B, model=model, data=data, indexer=indexer and "frozen"), 1, 0, 1)
    other = replace(H100, gpu=replace(H100.gpu, architecture=load_gpu("b200").architecture))
    hopper, portable = (sum(dry_run(recipe, 1, 0, x).work.values(), Counter()) for x in (H100, other))
    kinds = (
        ["attention_backward", "gathered", "gathered_backward"] if indexer else ["long_attention_backward"]
    )
    assert all(portable[x] > 1.2 * hopper[x] > 0 for x in ["attention", *kinds])


def test_traced_matmuls_are_the_models_flops():
    recipe = shortened(replace(SHORT_3B, memory=MemoryConfig(rebuild=False)), 1, 0, 1)
    tracer, model, tokens = dry_run(recipe, 1, 0, H100), recipe.build_model(Mesh()), 2 * 8192
    traced = sum(work["matmul"] + work["experts"] for work in tracer.work.values())
    logits_again = 2 * model.head.weight.numel() * tokens
    assert (
        6 * model.size.active * tokens
        <= traced * 1.001
        <= (6 * model.size.active * tokens + logits_again) * 1.002
    )


OWN_ATTENTION = """
from megak3.kernels.attention import mla_attention
from megak3.kernels.linear import linear, linears
from megak3.kernels.norm import rms_norm
from megak3.layers import Layer


class Attention(Layer):
    kind = "attention"

    def __init__(self, scope):
        super().__init__()
        width = scope.hidden_size
        self.q, self.out = (scope.matrix(name, (width, width)) for name in ("own_q", "own_out"))
        self.kv, self.norm = scope.matrix("own_kv", (2 * width, width)), scope.norm("own_norm", width)

    def forward(self, x, batch):
        q, kv = linears(rms_norm(x, self.norm, 1e-6), self.q, self.kv)
        q, kv = q.unflatten(1, (-1, 128)), kv.unflatten(1, (-1, 256))
        return linear(mla_attention(q, kv, x[:, :0], batch.packing)[0].flatten(1), self.out)
"""
ITS_RECIPE = """
from collections import Counter
from dataclasses import replace

from megak3.model import Block, k3_block
from megak3.recipes import k3_3b


def block(config, index, scope):
    return Block(Attention(scope / "self_attn"), k3_block(config, index, scope).ffn)


def recipe():
    return replace(k3_3b(), block=block)
"""


def test_a_layer_gets_one_plan_whether_the_recipe_defines_or_imports_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_attention.py").write_text(OWN_ATTENTION)
    (tmp_path / "defined.py").write_text(OWN_ATTENTION + ITS_RECIPE)
    (tmp_path / "imported.py").write_text("from own_attention import Attention" + ITS_RECIPE)
    monkeypatch.syspath_prepend(tmp_path)

    def plan(name):
        main(["plan", str(tmp_path / name), "--gpus", "1", "--top", "0", "--json"])
        (own,) = json.loads(capsys.readouterr().out)["layouts"]
        assert own["fits"]  # with the reference's logits, it would not
        return own["stage_bytes"], own["step_seconds"]

    assert plan("defined.py") == plan("imported.py")


def test_the_bubble_is_1f1bs_and_slower_networks_cost_time():
    model = replace(SHORT_3B.model, num_layers=32, mla_layers=(), num_dense_layers=32, vocab_size=64)
    recipe = replace(SHORT_3B, model=replace(model, attn_res_block=None), data=DataConfig(seq_len=16384))

    def timing(count, network=Network(), **layout):  # noqa: B008
        data = replace(recipe.data, global_batch=count)
        planner = Planner(replace(recipe, data=data), 4, replace(H100, network=network))
        return planner.predict(Layout(**layout), MemoryConfig(), 0).timing

    assert timing(8, pp=4).bubble == pytest.approx(3 / 11, rel=0.1)
    assert timing(64, pp=4, vp=2).bubble == pytest.approx(3 / 131, rel=0.25)
    assert timing(8, Network(node_gpus=1), tp=4).step_seconds > 1.5 * timing(8, tp=4).step_seconds


def test_the_search_spends_time_to_fit_and_says_why_it_cannot():
    recipe = replace(SHORT_3B, data=DataConfig(seq_len=2048, global_batch=64, micro_batch=1))

    def best(gib):
        cluster = replace(H100, gpu=replace(H100.gpu, memory_gib=gib))
        return search(Planner(recipe, 2, cluster), 2).predictions, cluster.usable_bytes

    (roomy, _), (tight, usable), (none, _) = best(80), best(6.1), best(2.3)
    assert roomy[0].timing.step_seconds <= roomy[1].timing.step_seconds
    assert roomy[0].timing.step_seconds < tight[0].timing.step_seconds
    assert tight[0].footprint.peak.max() <= usable < roomy[0].footprint.peak.max()
    assert none and all(re.search(r"GiB of 0\.\d \(.*beside NCCL", miss.problem) for miss in none)


@pytest.mark.parametrize("name", ["8k", "64k", "256k", "1m", "node"])
def test_the_full_size_recipes_fit(name):
    recipe, gpus = load_recipe(str(RECIPES / f"k3_{name}.py")), 8 if name == "node" else 2048
    planner = Planner(recipe, gpus, H100)
    assert planner.refusal(recipe.layout) is None
    assert footprint(planner.setting(recipe.layout, recipe.memory)).problem(H100) is None


@pytest.mark.parametrize("memory", [MemoryConfig(), MemoryConfig(recompute=("moe",), offload=ALL)])
def test_a_pairs_peak_is_the_same_without_its_timing(memory):
    layout = Layout(pp=2, vp=2, ep=2, overlap=True)
    recipe = replace(SHORT_3B, layout=layout, data=replace(SHORT_3B.data, global_batch=32))
    setting = Planner(recipe, 4, H100).setting(layout, memory)
    assert setting.pair_peaks == {stages: pair.peak for stages, pair in setting.pairs.items()}
    assert min(setting.pair_peaks.values()) > 0


@pytest.mark.parametrize("layout", [Layout(), Layout(pp=2, vp=2, tp=2, cp=2)])
def test_the_planned_cache_has_the_engines_pages_and_fills_its_share(layout):
    recipe, gpus = replace(SHORT_3B, layout=layout), layout.pp * layout.tp * layout.cp
    setting = Planner(recipe, gpus, H100).setting(layout, MemoryConfig())
    room, free, shares = cache_room(setting), room_for_tensors(H100, standing(setting).nccl), []
    for rank in setting.mesh.pp.ranks:
        model = recipe.build_model(Mesh(layout, gpus, rank))
        geometry, weights = geometry_of(model), sum(p.nbytes for p in model.parameters())
        assert room.state_tokens == geometry.state_pages * geometry.page_tokens
        shares.append(geometry.pages_for(room.tokens) * geometry.page_bytes / (free - weights))
    assert max(shares) == pytest.approx(GPU_SHARE, abs=1e-3) and 0 < room.tokens_in_training < room.tokens


def test_json_counts_k3_and_says_why_its_own_layout_does_not_fit(capsys):
    main(["plan", "k3", "--gpus", "2048", "--top", "0", "--json", "--model.mtp"])
    result = json.loads(capsys.readouterr().out)
    assert result["parameters"] == {"total": 2_779_484_476_000, "active": 104_189_612_640}
    (own,) = result["layouts"]
    assert not own["fits"] and "gradients" in own["reason"]


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [("", 0), ("--network.node-gpus 1", 0.05), ("--network.node-gpus 1 --layout.balance-tolerance 0", 0)],
)
def test_a_search_across_nodes_tolerates_imbalance_unless_told_not_to(flags, tolerance, capsys):
    main(f"plan k3-tiny --gpus 2 --top 3 --json {flags}".split())
    entries = json.loads(capsys.readouterr().out)["layouts"]
    found = {(entry["layout"]["ep"], entry["layout"]["balance_tolerance"]) for entry in entries}
    assert found == {(1, 0), (2, tolerance)}
    assert any("balance-tolerance" in entry["flags"] for entry in entries) == bool(tolerance)


@pytest.mark.parametrize(
    ("words", "node_size", "warned"),
    [
        ("", None, False),
        ("--network.node-gpus 2", 2, False),
        ("--network.node-gpus 72", 72, False),
        ("--network.node-gpus 2 --layout.node-size 4", 4, True),
    ],
)
def test_a_plans_flags_keep_the_nodes_that_it_routed_for(words, node_size, warned, capsys, caplog):
    main(f"plan k3-tiny --gpus 4 --top 0 --layout.ep 4 --json {words}".split())
    (own,) = json.loads(capsys.readouterr().out)["layouts"]
    assert parse("train", Options, ["k3-tiny", *shlex.split(own["flags"])])[0].layout.node_size == node_size
    assert ("only routes the tokens" in caplog.text) == warned


@pytest.mark.parametrize("command", ["plan", "rehearse"])
def test_symmetric_memory_across_nodes_is_refused(command, capsys):
    words = "k3-tiny --gpus 4 --layout.ep 4 --layout.dispatch symmetric --network.node-gpus 2"
    with pytest.raises(SystemExit):
        main([command, *words.split()])
    assert "span nodes of 2" in capsys.readouterr().err


def test_a_rehearsal_without_wire_has_the_nodes_of_its_prediction(monkeypatch):
    layouts = []

    def watched(recipe, *args, **options):
        layouts.append(recipe.layout)
        return rehearse(recipe, *args, **options)

    monkeypatch.setattr("megak3.planner.rehearsal.rehearse", watched)
    words = "--gpus 4 --layout.ep 4 --network.node-gpus 2 --data.seq-len 16 --device cpu"
    main(["rehearse", "k3-tiny", *words.split()])
    assert [layout.node_size for layout in layouts] == [2]


def test_the_last_line_trains_the_fastest_though_the_recipe_has_a_layout(capsys):
    argv = ["plan", "k3-tiny", "--gpus", "2", "--top", "1", "--layout.tp", "2", "--memory.recompute", "all"]
    main([*argv, "--json"])
    fastest, own = json.loads(capsys.readouterr().out)["layouts"]
    main(argv)
    *_, before, last = capsys.readouterr().out.splitlines()
    assert own["own"] and before.endswith(own["flags"])
    assert last == f"To train with the fastest: megak3 train k3-tiny {fastest['flags']}".rstrip()


def test_a_plans_flags_give_its_recipe(capsys):
    argv = ["plan", str(RECIPES / "custom_block.py"), "--gpus", "2", "--top", "2", "--data.seq-len", "64"]
    main([*argv, "--json", "--memory.recompute", "all"])
    for entry in json.loads(capsys.readouterr().out)["layouts"]:
        recipe, _ = parse("train", Options, [argv[1], *shlex.split(entry["flags"])])
        assert vars(recipe.layout).items() <= entry["layout"].items() and recipe.data.seq_len == 64
        assert json.loads(json.dumps(vars(recipe.memory))) == entry["memory"]
    main([*argv, "--top", "1"])
    assert f"Predictions for 2 × {H100.gpu.name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan k3-tiny --gpus 0", "gpus=0 must be at least 1"),
        ("plan k3-tiny --gpus 4 --gpu v100", "not one of h100, h200, b200"),
        ("plan k3-tiny --gpus 4 --layout.tp 3", "must divide"),
        ("plan k3-tiny --gpus 4 --network.gbit-s 0", "network.gbit_s"),
        ("plan k3-tiny --gpus 1009", "no layout suits 1009 GPUs"),
        ("rehearse k3-tiny --gpus 4 --rank 4", "rank=4 must be from 0 to 3"),
    ],
)
def test_bad_requests_are_explained(words, message, capsys):
    with pytest.raises(SystemExit):
        main(words.split())
    assert message in capsys.readouterr().err


def test_gpu_files_are_read_back_or_explained(tmp_path):
    path = tmp_path / "gpu.json"
    load_gpu("b200").save(path)
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig")
    assert load_gpu(str(path)) == load_gpu("b200")
    for broken, message in [
        (text[:50], "not a file like"),
        (text.replace('"matmul"', '"mm"'), "matmul must be"),
        (text.replace('"sm100"', '"blackwell"'), "architecture must be"),
    ]:
        path.write_text(broken)
        with pytest.raises(ConfigError, match=message):
            load_gpu(str(path))


def test_calibration_recovers_the_rates_that_made_the_times():
    generator, start = torch.Generator().manual_seed(0), H100.gpu.rates
    true = replace(
        H100.gpu, rates={k: start[k] * (0.3 + torch.rand((), generator=generator).item()) for k in WORK}
    )
    works = [{k: start[k] * torch.rand((), generator=generator).item() ** 3 for k in WORK} for _ in range(60)]
    assert fit([(work, true.seconds(work)) for work in works], start) == pytest.approx(true.rates, rel=0.01)


@pytest.mark.gpu
def test_the_cost_functions_take_as_much_memory_as_the_kernels():
    recipe = shortened(replace(SHORT_3B, layout=Layout(pp=2, ep=2)), 8, 0, 2)
    peak, _ = Planner(recipe, 8, H100).of_rank(0)
    assert peak == pytest.approx(rehearse(recipe, 8, 0).peak_bytes, rel=0.1)


def test_a_rehearsed_tp_rank_has_an_embedding_for_every_token():
    recipe = replace(EVEN, layout=Layout(tp=2))
    model = recipe.build_model(Mesh(recipe.layout, 2, 1))
    rows = RandomFeed(recipe, model).batch.tokens - model.units[0].first
    assert 0 <= rows.min() < rows.max() < len(model.units[0].weight)


@pytest.mark.parametrize(("words", "kept"), [("", True), ("--layout.ep 2", False)])
def test_a_plans_flags_have_cuda_graphs_only_where_train_takes_them(words, kept, capsys):
    main(f"plan k3-tiny --gpus 2 --top 0 --json --dtype bfloat16 --cuda-graphs {words}".split())
    (entry,) = json.loads(capsys.readouterr().out)["layouts"]
    assert ("--cuda-graphs" in entry["flags"]) == kept


def test_a_plan_passes_on_trains_own_flags(tmp_path, capsys):
    main(
        ["plan", "k3-tiny", "--gpus", "1", "--top", "0", "--out", str(tmp_path / "my run"), "--timeout", "0"]
    )
    command = capsys.readouterr().out.splitlines()[-1].partition("megak3 train ")[2]
    assert parse("train", Options, shlex.split(command))[1] == Options(tmp_path / "my run", 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("gpu", ["h200", "b200"])
def test_a_plan_says_when_block_scales_take_plain_torch(gpu, caplog):
    flags = "--gpus 1 --top 0 --dtype bfloat16 --fp8 --fp8-scaling block --model.num-layers 2"
    main(["plan", "k3-tiny", "--gpu", gpu, *flags.split()])
    assert ("Block-scaled FP8 needs a Hopper GPU" in caplog.text) == (gpu == "b200")
