"""What happens before step 1: launchers, the node's settings, connections and the warm-up."""

import os
import random
import socket
import weakref
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megak3 import Layout, MemoryConfig
from megak3.engine import launch, node, warmup
from megak3.engine.launchers import torchrun_variables, without_local_rank
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError, TrainingError
from megak3.layers import DenseMLP, VisionConfig
from megak3.model import k3_block
from megak3.parallel import Group, Mesh
from megak3.parallel.connect import direct_peers, groups
from megak3.planner.hardware import GIB, Cluster, load_gpu
from megak3.planner.nccl import nccl_bytes, room_for_tensors
from tests.equivalence import RECIPE
from tests.ranks import run_ranks

SRUN = {
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_NTASKS": "20",
    "SLURM_JOB_ID": "5",
    "SLURM_JOB_NODELIST": "gpu[001-009]",
}
STEP = {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[007-008,011],other",
}


def test_srun_is_read_as_torchrun():
    found, later = (torchrun_variables(SRUN | STEP | {"SLURM_STEP_ID": step}) for step in "01")
    assert found.pop("MASTER_PORT") != later["MASTER_PORT"]
    ranks = {"RANK": "17", "WORLD_SIZE": "20", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    assert found == ranks | {"MASTER_ADDR": "gpu007"}


@pytest.mark.parametrize(
    "given",
    [{}, SRUN, SRUN | STEP | {"RANK": "3"}, SRUN | STEP | {"SLURM_STEP_ID": "4294967290"}],
    ids=["nothing", "a batch script", "torchrun under srun", "the shell of salloc"],
)
def test_slurms_variables_count_only_in_a_step_of_ranks(given):
    assert torchrun_variables(given) == {}


def test_deepspeed_is_read_as_torchrun():
    assert torchrun_variables({"RANK": "9", "LOCAL_SIZE": "8"}) == {"LOCAL_WORLD_SIZE": "8"}
    for words in (["--local_rank=1", "train", "x"], ["train", "x", "--local-rank", "1"], ["train", "x"]):
        assert without_local_rank(words) == ["train", "x"]


@pytest.mark.parametrize(("ep", "node_size", "reason"), [(4, None, "span nodes of 2"), (4, 4, "needs CUDA")])
def test_symmetric_is_refused_across_nodes_before_the_job_forms(monkeypatch, ep, node_size, reason):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    layout = Layout(ep=ep, dispatch="symmetric", node_size=node_size)
    with pytest.raises(ConfigError, match=reason), launch.join_job(layout, "cpu"):
        pass


def test_a_missing_variable_and_a_port_in_use_are_named(monkeypatch):
    for name, value in {
        "WORLD_SIZE": "2",
        "RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "",
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="but not MASTER_PORT"), launch.join_job(Layout(), "cpu"):
        pass
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_PORT", port := str(taken.getsockname()[1]))
        with (
            pytest.raises(TrainingError, match=f"store at 127.0.0.1:{port}"),
            launch.join_job(Layout(), "cpu"),
        ):
            pass


def test_a_restart_clears_torchs_dump_key():
    store = dist.HashStore()
    store.set("exception_dump", "0")
    launch.fresh_keys(dist.PrefixStore("torchrun", store), 0, 1)
    assert not store.check(["exception_dump"])


@pytest.mark.parametrize(
    ("rank", "hosts", "chosen"),
    [
        (1, {"own": "127.0.1.1", "first": "10.0.0.1"}, "towards 10.0.0.1"),
        (0, {"own": "127.0.1.1", "first": "127.0.1.1"}, "towards 10.0.0.2"),
        (1, {"own": "127.0.1.1", "first": "127.0.1.1"}, None),
        (1, {"own": "10.0.0.2", "first": "10.0.0.1"}, None),
    ],
    ids=["a later node", "the first node", "one node", "a sound name"],
)
def test_gloo_gets_an_interface_if_the_hosts_name_is_the_loopback(monkeypatch, rank, hosts, chosen):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "first", "WORLD_SIZE": "2"})
    monkeypatch.setattr(socket, "gethostname", lambda: "own")
    monkeypatch.setattr(socket, "gethostbyname", lambda name: hosts.get(name, name))
    monkeypatch.setattr(node, "own_address_towards", lambda address: f"towards {address}")
    monkeypatch.setattr(node, "interface_with", lambda address: address)
    (store := dist.HashStore()).set("last address", "10.0.0.2")
    launch.choose_gloo_interface(store, rank)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen


def test_an_address_leads_to_its_interface():
    assert node.interface_with(node.own_address_towards("127.0.0.1")) == "lo"


def agreed_node_sizes(launches):
    sizes = []
    for local_ranks in launches:
        os.environ["LOCAL_RANK"] = str(local_ranks[dist.get_rank()])
        sizes.append(launch._agreed_node_size(torch.device("cpu")))
    return sizes


def test_ranks_agree_on_a_node_size_that_no_node_breaks():
    launches = [(0, 1, 2, 3), (0, 1, 0, 1), (0, 1, 2, 0), (0, 0, 1, 1)]  # the last is dealt out in turn
    assert run_ranks(4, agreed_node_sizes, launches) == [[4, 2, 1, 1]] * 4


def test_caches_stay_on_the_node_and_a_shared_one_is_named(monkeypatch, tmp_path):
    (tmp_path / "mounts").write_text(f"disk / ext4 rw 0 0\nhost:/h {tmp_path}/my\\040home nfs4 rw 0 0\n")
    monkeypatch.setattr(node, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(node.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"CUDA_CACHE_PATH": "/scratch"})
    assert node.keep_caches_on_node() == []
    assert os.environ["TRITON_CACHE_DIR"] == f"{tmp_path}/megak3-{os.getuid()}/triton"
    assert os.environ["CUDA_CACHE_PATH"] == "/scratch"

    os.environ["TRITON_CACHE_DIR"] = chosen = f"{tmp_path}/my home/triton"
    (problem,) = node.keep_caches_on_node()
    assert f"TRITON_CACHE_DIR={chosen} is on a shared file system (nfs4)" in problem

    (tmp_path / f"megak3-{os.getuid()}").chmod(0o777)  # anyone could put code there
    del os.environ["TRITON_CACHE_DIR"]
    node.keep_caches_on_node()
    assert f"/megak3-{os.getuid()}/" not in os.environ["TRITON_CACHE_DIR"]


@pytest.mark.parametrize(("near", "bound"), [(range(8, 32), range(8, 16)), ([15], None), ([], None)])
def test_a_rank_binds_to_near_cores_if_it_has_enough_of_them(monkeypatch, near, bound):
    calls = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda *call: calls.append(call))
    node.bind_to(set(near), local_ranks=4)
    assert (os.getpid(), set(bound)) in calls if bound else not calls


def test_peers_name_each_other():
    for pp, tp, cp, ep, vision in product((1, 2, 4), (1, 2), (1, 2), (1, 4), (False, True)):
        meshes = [Mesh(Layout(pp=pp, tp=tp, cp=cp, ep=ep, node_size=2), 16, rank) for rank in range(16)]
        pairs = {
            (group.name, mesh.rank, peer)
            for mesh in meshes
            for group in groups(mesh, parking=True)
            for peer in direct_peers(group, vision=vision)
        }
        assert pairs == {(name, b, a) for name, a, b in pairs}
        assert "world" not in {name for name, *_ in pairs}


def test_nccl_is_planned_by_its_peers_and_never_softens_the_headroom():
    one_node, dp = nccl_bytes(Mesh(Layout(), 8), 8), nccl_bytes(Mesh(Layout(), 2), 8)
    assert nccl_bytes(Mesh(Layout(ep=8), 8), 8) - one_node == pytest.approx(3.3e9, rel=0.01)
    assert 0 == nccl_bytes(Mesh(), 8) < dp < one_node
    cluster = Cluster(load_gpu("h100"))
    assert room_for_tensors(cluster, 0) == room_for_tensors(cluster, 3 * GIB) == 0.9 * 79.2 * GIB
    assert room_for_tensors(cluster, 10 * GIB) == pytest.approx((0.95 * 79.2 - 10) * GIB)


class Noisy(DenseMLP):
    """It draws from every global generator, and notes the shapes that a compiler would see."""

    seen = []  # noqa: RUF012

    def forward(self, x, batch):
        self.seen.append((x.shape, torch.is_grad_enabled(), batch.replay))
        noise = torch.rand(()).item() + random.random() + np.random.rand()
        return super().forward(x, batch) * (1 + noise)


def noisy_block(config, index, scope):
    block = k3_block(config, index, scope)
    return block._replace(ffn=Noisy(24, config.activation, scope / "mlp")) if index in (0, 3) else block


def with_and_without_warm_up(recipe):
    links, results = set(), []
    exchange, all_to_all = Group.exchange, Group.all_to_all

    def noted_exchange(group, sends=(), receives=()):
        links.update((id(group.handle), peer) for peer, _ in [*sends, *receives])
        return exchange(group, sends, receives)

    def noted_all_to_all(group, *arguments):
        links.update((id(group.handle), peer) for peer in group.ranks if group.handle and peer != group.rank)
        return all_to_all(group, *arguments)

    Group.exchange, Group.all_to_all = noted_exchange, noted_all_to_all
    with launch.join_job(recipe.layout, "cpu") as mesh:
        for build in (warmup.ready_trainer, Trainer):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(0)
            trainer = build(recipe, mesh)
            warmed, connected, sent = set(Noisy.seen), set(links), +mesh.meter.sent
            trainer.initialize()
            metrics = [{name: x.item() for name, x in trainer.step(step).items()} for step in (1, 2)]
            metrics.append(trainer.validate())
            state = [piece.data.numpy().tobytes() for pieces in trainer.state().values() for piece in pieces]
            results.append((metrics, state))
            if build is not Trainer:
                assert not sent and links == connected
                shapes = {shape for shape, *_ in warmed}  # the feed also has longer rows
                assert warmed and warmed >= {each for each in Noisy.seen if each[0] in shapes}
    assert results[0] == results[1]


def test_the_warm_up_runs_every_pass_connects_every_peer_and_leaves_no_trace():
    layout, memory = Layout(pp=2, cp=2, ep=2, zero=2, overlap=True), MemoryConfig(recompute=("mlp",))
    run_ranks(4, with_and_without_warm_up, replace(RECIPE, layout=layout, block=noisy_block, memory=memory))


@pytest.mark.parametrize("rank", [0, 5])
def test_the_warm_up_needs_no_peers_and_frees_its_memory(rank, caplog):
    vision = VisionConfig(1, 8, 8, 2, 4, 2, (4, 4), placeholder_id=1)
    layout, memory = Layout(pp=2, tp=2, ep=4, node_size=2), MemoryConfig(offload_to_stages=True)
    recipe = replace(
        RECIPE, model=replace(RECIPE.model, vision=vision, mtp=True), layout=layout, memory=memory
    )
    built = []

    def block(*arguments):
        built.append(weakref.ref((block := k3_block(*arguments)).ffn))
        return block

    warmup.warm_up(replace(recipe, block=block), Mesh(layout, 8, rank))
    assert "could not warm up" not in caplog.text
    assert built and not any(layer() for layer in built)


def test_a_layer_that_needs_its_own_feed_is_not_warmed_up_and_that_is_said(caplog):
    class Needy(DenseMLP):
        def forward(self, x, batch):
            return super().forward(x, batch) * batch.extras["gain"]

    def block(config, index, scope):
        return k3_block(config, index, scope)._replace(ffn=Needy(24, config.activation, scope / "mlp"))

    warmup.warm_up(replace(RECIPE, block=block), Mesh())
    assert "could not warm up" in caplog.text and "gain" in caplog.text
