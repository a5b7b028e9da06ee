"""Steps replayed from CUDA graphs equal eager ones, bit for bit, whatever the documents."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from megak3 import DataConfig, Layout, LoraConfig, MemoryConfig
from megak3.engine.graphs import check_graphs
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.kernels.capture import Capture, OpenPacking, _borrowed
from megak3.kernels.packing import Packing
from megak3.layers import KDAConfig, MLAConfig, MoEConfig
from megak3.parallel import Mesh
from tests.equivalence import RECIPE, RaggedFeed, outcome, row
from tests.test_gpu_training import ON_GPU


class EvenFeed(RaggedFeed):
    """Rows of one length, some of them padded. It watches the losses."""

    def __init__(self, recipe, model):
        super().__init__(recipe, model)
        self.seen, self.replicas = [], model.mesh.dp

    def row(self, index):
        chance, length = random.Random(index), self.data.seq_len
        cuts = sorted({0, length, *(chance.randrange(length) for _ in range(index % 4))})
        batch = row([b - a for a, b in pairwise(cuts)], index, self.vocab_size)
        padding = [len(cuts) - 2] * (index % 4 == 1)
        return replace(batch, packing=Packing(batch.packing.lengths, padding=padding))

    def train(self, step):
        self.seen = []
        return [replace(x, on_losses=lambda y: self.seen.append(y.clone())) for x in super().train(step)]

    def metrics(self):
        sums = torch.stack([losses.sum() for losses in self.seen])
        self.replicas.all_reduce(sums).wait()
        return {f"seen {index}": total for index, total in enumerate(sums)}


GPU = replace(ON_GPU, feed=EvenFeed, steps=4, optimizer=replace(ON_GPU.optimizer, bias_momentum=0.5))
# Its first rows are long enough for KDA to split them, and the embedding's gradient takes the other path.
LONG = replace(
    GPU,
    model=replace(GPU.model, vocab_size=2048),
    data=DataConfig(seq_len=4096, global_batch=2, micro_batch=1),
)


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], Capture.replay
    monkeypatch.setattr(Capture, "replay", lambda self: calls.append(replay(self)))
    return calls


def differences(recipe, world_size=1):
    eager, replayed = (outcome(replace(recipe, cuda_graphs=x), world_size) for x in (False, True))
    assert eager["step 2 loss"].isfinite()
    return [name for name in eager if not torch.equal(eager[name], replayed[name])]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "recipe",
    [LONG, replace(GPU, memory=MemoryConfig(recompute=("kda", "mla"), fp8=("moe",)), qat=True)],
    ids=["long", "recompute"],
)
def test_replays_equal_eager_steps(recipe, replays):
    assert differences(recipe) == []
    assert len(replays) == 3 * 2


@pytest.mark.gpu
def test_replays_equal_eager_steps_under_data_parallelism():
    assert differences(replace(GPU, data=replace(GPU.data, global_batch=4)), 2) == []


@pytest.mark.gpu
def test_other_shapes_run_eagerly_and_a_late_hook_is_refused(replays):
    trainer = Trainer(replace(GPU, cuda_graphs=True), Mesh(device="cuda"))
    trainer.initialize()
    counts = []
    for lengths in [(512,), (512,), (256,), (256, 256), (256, 512), (256,), (256,)]:
        assert trainer.backprop([row([n], 0) for n in lengths])["loss"].isfinite()
        counts.append(len(replays))
    assert counts == [0, 1, 1, 3, 3, 3, 4]
    trainer.model.units[1].register_forward_hook(lambda *_: None)
    with pytest.raises(ConfigError, match="Sublayer, which is custom, patched or hooked"):
        trainer.step(1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has real graphs")
def test_simulated_replays_equal_eager_steps(fused, monkeypatch, replays):
    from tests.simulated_graphs import simulate

    simulate(monkeypatch)
    model = replace(
        RECIPE.model,
        hidden_size=16,
        num_layers=2,
        mla_layers=(1,),
        kda=KDAConfig(num_heads=1, head_dim=64),
        mla=MLAConfig(num_heads=1, q_rank=16, kv_rank=16, key_dim=16, shared_key_dim=16, value_dim=16),
        moe=MoEConfig(num_experts=2, top_k=1, expert_width=16, latent_size=16),
    )
    data = DataConfig(seq_len=4, global_batch=2, micro_batch=1)
    trainers = [
        Trainer(
            replace(RECIPE, model=model, data=data, feed=EvenFeed, dtype="float32", cuda_graphs=x), Mesh()
        )
        for x in (False, True)
    ]
    assert not trainers[1].backprop.graphs.takes(trainers[1].feed.train(0), RECIPE.memory)
    results = []
    for trainer in trainers:
        trainer.initialize()
        result = trainer.backprop(trainer.feed.train(2)) | trainer.feed.metrics()
        result |= {piece.part.name: piece.data for piece in trainer.zero.pieces("grad")}
        result |= dict(trainer.model.named_buffers()) | {"peak": trainer.model.units[3].body.take_peak()}
        results.append(result)
    assert len(replays) == 2
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_documents_cannot_be_read_in_a_capture():
    packing = OpenPacking(5, torch.device("cpu"))
    for read in (lambda: packing.lengths, lambda: packing.offsets, lambda: packing.window(1, 3)):
        with pytest.raises(ConfigError, match="turn cuda_graphs off"):
            read()
    packing.fill(Packing.padded([3], 5))
    assert packing.lengths == (3, 2)
    assert packing.real.tolist() == [True, True, True, False, False]


def test_a_borrowed_tensor_shares_memory_that_it_does_not_own():
    x = torch.zeros(4, 6)
    (view,) = _borrowed((x[1:, 2:].T,))
    view.fill_(1)
    assert x.sum() == x[1:, 2:].sum() == 12
    assert view.untyped_storage() is not x.untyped_storage()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": "float32"}, "dtype=float32"),
        ({"layout": Layout(tp=2)}, "layout.pp, tp, cp or ep"),
        ({"layout": Layout(zero=2)}, "layout.zero=2"),
        ({"memory": MemoryConfig(offload=("all",))}, "memory.offload"),
        ({"fp8": True}, "fp8"),
        ({"lora": LoraConfig(4)}, "lora"),
        ({"model": replace(GPU.model, mtp=True)}, "an MTP layer"),
        ({}, "a device other than a GPU"),
    ],
)
def test_what_a_replay_would_skip_is_refused(change, reason):
    recipe = replace(GPU, **change)
    with pytest.raises(ConfigError, match=f"cuda_graphs does not go with {reason}"):
        check_graphs(recipe, recipe.build_model(Mesh(recipe.layout, 2, 0)))
