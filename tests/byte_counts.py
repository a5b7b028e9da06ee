"""Counts what CPU ranks really send and hold in one training step."""

from dataclasses import replace
from typing import NamedTuple

from megak3 import DataConfig, Layout
from megak3.engine.launch import join_job
from megak3.engine.trainer import Trainer
from megak3.parallel.context import StateChain
from tests.equivalence import RaggedFeed, row
from tests.ranks import run_ranks


class WholeRows(RaggedFeed):
    def row(self, index):
        return row([self.data.seq_len], index, self.vocab_size)


class Ledger(NamedTuple):
    sent: dict  # by axis, and "state" for the part of "cp" that carries KDA's state
    whole_stack: int  # what the pipeline would send if every hop carried all the blocks
    muon_gather: int  # what an all-gather of Muon's directions would send
    grad_shards: int
    grad_buffers: int  # ZeRO-1's whole gradients, less the shard, or ZeRO-2's two rotating buffers
    optimizer: int


def ledgers(recipe, world_size, *, seq_len, global_batch, **layout):
    """One for each rank."""
    data = DataConfig(seq_len=seq_len, global_batch=global_batch)
    recipe = replace(recipe, data=data, feed=WholeRows, layout=Layout(**layout), device="cpu")
    return run_ranks(world_size, _ledger, recipe)


def _ledger(recipe):
    begin = StateChain.__init__
    StateChain.__init__ = lambda self, row, group: begin(self, row, group.counted_as("state"))
    with join_job(recipe.layout, "cpu") as mesh:
        trainer = Trainer(recipe, mesh)
        trainer.initialize()
        mesh.meter.sent.clear()
        trainer.step(1)
        stages, zero, data = trainer.model.stages, trainer.zero, recipe.data
        own = range(mesh.pp.index, len(stages), mesh.pp.size)
        hops = [hop for stage in own for hop in (stage, stage + 1) if 0 < hop < len(stages)]
        tensor = data.seq_len * recipe.model.hidden_size * trainer.model.head.weight.itemsize
        views = [bucket for bucket in zero.trained if bucket.grad._base is not None]
        return Ledger(
            dict(mesh.meter.sent),
            sum(len(stages.reads(stages.units[hop].start)) for hop in hops) * tensor * data.global_batch,
            sum(
                bucket.shard(bucket.values).nbytes * (bucket.group.size - 1)
                for bucket in trainer.optimizer.muon
            ),
            sum(bucket.grad.nbytes for bucket in zero.trained),
            sum(b.whole_grad.nbytes - b.grad.nbytes for b in views) + sum(x.nbytes for x in zero.buffers),
            sum(shard.nbytes for bucket in zero.buckets for shard in bucket.state.values()),
        )
