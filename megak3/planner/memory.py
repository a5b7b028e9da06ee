"""How much memory each pipeline rank needs, and for what."""

from dataclasses import dataclass

import numpy as np

from megak3.engine.parking import GPU, HOST
from megak3.engine.survey import new_blocks
from megak3.parallel.pipeline.executor import SENDS_IN_FLIGHT
from megak3.parallel.pipeline.parking import in_transit
from megak3.planner.hardware import GIB, Cluster
from megak3.planner.nccl import nccl_bytes, room_for_tensors
from megak3.planner.orders import orders
from megak3.planner.setting import Setting


@dataclass(frozen=True)
class Footprint:
    """Bytes for each pipeline rank, at the moment when it holds the most."""

    kinds: dict[str, np.ndarray]
    host: np.ndarray
    nccl: float = 0.0
    """Beside the `kinds`, which are torch's tensors."""

    @property
    def peak(self) -> np.ndarray:
        return sum(self.kinds.values(), np.zeros(()))

    def fits(self, cluster: Cluster) -> np.ndarray:
        """For each pipeline rank."""
        return (self.peak <= room_for_tensors(cluster, self.nccl)) & (
            self.host <= cluster.network.host_gib * GIB
        )

    def levelled(self) -> "Footprint":
        """If all ranks could share alike."""
        return Footprint({"all": self.peak.mean(keepdims=True)}, self.host.mean(keepdims=True), self.nccl)

    def problem(self, cluster: Cluster) -> str | None:
        """Why it does not fit."""
        peak, usable, host = self.peak / GIB, room_for_tensors(cluster, self.nccl) / GIB, self.host / GIB
        if peak[worst := int(peak.argmax())] > usable:
            largest = sorted(self.kinds, key=lambda kind: -self.kinds[kind][worst])[:3]
            parts = ", ".join(f"{kind} {self.kinds[kind][worst] / GIB:,.1f}" for kind in largest)
            beside = f", beside NCCL's {self.nccl / GIB:.1f}" if self.nccl else ""
            return f"pipeline rank {worst} needs {peak[worst]:,.1f} GiB of {usable:.1f} ({parts}){beside}"
        if host[worst := int(host.argmax())] > (limit := cluster.network.host_gib):
            return f"pipeline rank {worst} needs {host[worst]:,.0f} GiB of host memory, of {limit:g}"
        return None


def standing(setting: Setting) -> Footprint:
    """Weights, gradients and optimizer state, which need no tracing."""
    kinds, host = dict(setting.standing[0]), setting.standing[1]
    if tower := setting.units.tower:
        kinds["vision"], offloaded = tower.standing(setting)
        host = host + offloaded
    if rl := setting.units.rl:
        kinds, host = kinds | rl.on_gpu(setting), sum(rl.host(setting).values(), host)
    vision, parking = bool(setting.units.tower), setting.memory.offload_to_stages
    nccl = nccl_bytes(setting.mesh, setting.cluster.network.node_gpus, vision=vision, parking=parking)
    return Footprint(kinds, host, nccl)


def footprint(setting: Setting, update_bytes: float = 0) -> Footprint:
    """`walk` each rank's actions, adding up what they keep and free, and take the fullest moment.

    `update_bytes` is the optimizer's workspace, which it needs when the activations are gone.
    """
    costs, layout, starts, stops = setting.costs, setting.layout, setting.starts, setting.stops
    kept, deferred, offloaded = map(setting.by_stage, (costs.kept, costs.deferred, costs.offloaded))
    pp, nothing, lent = layout.pp, np.zeros(len(starts)), setting.parked.lent
    staying, offloaded = kept - lent[GPU], offloaded - lent[HOST]

    # A stage's peak, over what was held when it began: forward runs up its units, and backward down.
    before = np.cumsum(costs.kept) - costs.kept
    forward = setting.by_stage(before + costs.forward_peak, np.maximum) - before[starts]
    freed = np.cumsum(costs.kept - costs.deferred)
    backward = setting.by_stage(freed + costs.backward_peak, np.maximum) - freed[stops - 1]

    # A rank keeps the blocks that it has seen, and from its last stage's backward on their gradients too.
    seen = np.cumsum(setting.units.closes)[stops - 1] * setting.hidden_bytes
    added = new_blocks(setting.units.closes, stops, pp) * setting.hidden_bytes
    new_grads = np.concatenate([nothing[:-pp], seen[-pp:]])

    actions, paired = orders(pp, layout.vp, setting.micro_batches, layout.schedule, layout.overlap)
    activations = walk(actions, [staying, deferred - staying, -deferred], [staying, nothing, nothing])
    blocks = walk(actions, [added, new_grads - 2 * added, nothing], [added, new_grads, nothing])
    workspace = np.concatenate([forward - kept, backward, nothing])[actions]
    if setting.pair_peaks:  # a pair's peak stands at its backward pass, which comes first in `actions`
        stages, peaks = actions % len(starts), np.zeros((len(starts), len(starts)))
        peaks[tuple(zip(*setting.pair_peaks, strict=True))] = list(setting.pair_peaks.values())
        workspace = np.where(paired, peaks[stages, np.roll(stages, -1, axis=1)], workspace)
    host = walk(actions, [offloaded, -offloaded, nothing], [offloaded, nothing, nothing]).max(1)

    fullest = np.arange(pp), (activations + blocks + workspace).argmax(1)
    messages = (SENDS_IN_FLIGHT + 1) * setting.over_chunks(setting.hops, np.maximum) * setting.hidden_bytes
    kinds = {"activations": activations[fullest], "residuals": blocks[fullest] + messages}
    fixed = standing(setting)
    if tower := setting.units.tower:
        fixed.kinds["vision"] += tower.tokens(setting)
        update_bytes = max(update_bytes, tower.workspace(setting))
    room = np.maximum(workspace[fullest], update_bytes - sum(kinds.values()))
    largest = setting.by_rank(costs.offloaded, np.maximum)
    if setting.survey:
        # What a holder has of each owner's is at its most when the owner's own would be.
        parcels = setting.parked.held
        held = np.zeros((2, pp))
        for place, holder in np.argwhere(parcels.any(2)):
            own = parcels[place, holder]
            held[place, holder] = walk(actions, [own, -own, nothing], [own, nothing, nothing]).max(1).sum()
        for_host = parcels[HOST].reshape(pp, -1, pp).max(1).sum(1)
        passing = setting.over_chunks(lent.sum(0), np.maximum) + for_host
        kinds["parked"] = held[GPU] + in_transit(layout) * passing
        host, largest = host + held[HOST], np.maximum(largest, parcels[HOST].max(1))
    window = np.minimum(setting.memory.offload_window * largest, host + largest)
    kinds["workspace"] = room + setting.by_rank(costs.shared, np.maximum) + window
    return Footprint(fixed.kinds | kinds, fixed.host + host, fixed.nccl)


def walk(actions: np.ndarray, after: list[np.ndarray], during: list[np.ndarray]) -> np.ndarray:
    """The bytes held in each action of each rank, [rank, action].

    Both lists have an array over the stages for each of the PASSES: what it adds for good, and meanwhile.

    Take 1F1B with two ranks and three micro-batches, where stage 0 keeps 10 bytes and stage 1 keeps 7.
    Rank 0 runs F F B F B B, and so holds two micro-batches at once. Rank 1 runs F B F B F B.

    >>> kept, nothing = np.array([10, 7]), np.array([0, 0])
    >>> walk(orders(2, 1, 3, "1f1b")[0], [kept, -kept, nothing], [kept, nothing, nothing]).tolist()
    [[10, 20, 20, 20, 20, 10], [7, 7, 7, 7, 7, 7]]

    Under the zero-bubble schedule, let backward leave 4 bytes for the weight gradients, W. Rank 0 runs
    F F B W F B W B W. Rank 1 runs F B F B W F B W W, and pays for putting W off:

    >>> left = np.array([4, 4])
    >>> walk(orders(2, 1, 3, "deferred")[0], [kept, left - kept, -left], [kept, nothing, nothing]).tolist()
    [[10, 20, 20, 14, 20, 20, 14, 10, 4], [7, 7, 11, 11, 8, 11, 11, 8, 4]]
    """
    changes = np.concatenate(after)[actions]
    return changes.cumsum(1) - changes + np.concatenate(during)[actions]
