"""Time sparse attention beside dense MLA on one GPU, at K3.1 Pro's widths and on one document.

Both go from the queries and the latents to the output and back, with the keys' and values' projection.
The inputs are random, so neighbouring queries keep no more keys in common than chance gives.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

import torch
from torch import Tensor

from megak3.cli.tables import print_table
from megak3.kernels.attention import mla_attention
from megak3.kernels.packing import Packing
from megak3.kernels.sparse import Index, indexer_loss, kept_mass, select_keys, sparse_attention
from megak3.model import K3_1_PRO

MLA, INDEXER = K3_1_PRO.mla, K3_1_PRO.indexer
Mark = Callable[[str], None]


def timed(work: Callable[[Mark], None], repeats: int) -> dict[str, float]:
    """The median ms from each mark of `work` to the one before."""
    runs = []
    for _ in range(repeats):
        events: dict[str, torch.cuda.Event] = {}

        def mark(name: str, events: dict[str, torch.cuda.Event] = events) -> None:
            events[name] = torch.cuda.Event(enable_timing=True)
            events[name].record()

        mark("")
        work(mark)
        torch.cuda.synchronize()
        runs.append({b: events[a].elapsed_time(events[b]) for a, b in pairwise(events)})
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def passes(tokens: int, heads: int) -> dict[str, Callable[[Mark], None]]:
    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale).requires_grad_()

    row, rank = Packing([tokens], "cuda"), MLA.kv_rank
    q, latents = (
        draw(tokens, heads, MLA.key_dim + MLA.shared_key_dim),
        draw(tokens, rank + MLA.shared_key_dim),
    )
    up = draw(heads, MLA.key_dim + MLA.value_dim, rank, scale=rank**-0.5)
    upstream = draw(tokens, heads, MLA.value_dim).detach()
    weights = draw(tokens, INDEXER.num_heads, scale=(INDEXER.num_heads * INDEXER.head_dim) ** -0.5).float()
    index = Index(draw(*weights.shape, INDEXER.head_dim), weights, draw(tokens, INDEXER.head_dim))

    def dense(mark: Mark) -> None:
        kv = (latents[:, :rank] @ up.flatten(0, 1).T).unflatten(1, up.shape[:2])
        out, _ = mla_attention(q, kv, latents[:, rank:], row)
        del kv
        torch.autograd.grad(out, (q, latents, up), upstream)
        mark("Dense")

    def sparse(mark: Mark) -> None:
        selection = select_keys(index, row, 0, INDEXER.top_k)
        mark("Selection")
        out, lse = sparse_attention(q, latents, up, selection)
        mark("Forward")
        torch.autograd.grad(out, (q, latents, up), upstream)
        mark("Backward")
        torch.autograd.grad(indexer_loss(index, q, latents, up, lse, selection), index)
        mark("Indexer's loss")
        kept_mass(q, latents, up, selection)
        mark("Kept mass")

    return {"dense": dense, "sparse": sparse}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 65536, 262144])
    parser.add_argument("--heads", type=int, default=MLA.num_heads)
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the N dearest kernels")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and torch finds none")
    for work in passes(40960, args.heads).values():  # long enough to compile every kernel
        timed(work, 1)
    rows = []
    for tokens in args.tokens:
        ms, repeats = dict[str, float](), max(1, 3 * 65536 // tokens)
        for name, work in passes(tokens, args.heads).items():
            torch.cuda.empty_cache()
            if name == "sparse":  # so that the allocator has its memory
                timed(work, 1)
            ms |= timed(work, repeats)
        together = ms["Selection"] + ms["Forward"] + ms["Backward"]
        rows.append([f"{tokens:,}", *(f"{x:,.1f}" for x in ms.values()), f"{ms['Dense'] / together:.2f}×"])
        print(*rows[-1], flush=True)
        if args.profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                timed(work, 1)
            for event in sorted(profile.key_averages(), key=lambda x: -x.device_time_total)[: args.profile]:
                print(
                    f"{event.device_time_total / 1e3:8.2f} ms {event.count:5d}x  {event.key[:110]}",
                    flush=True,
                )
        del work
    print(
        f"\n{torch.cuda.get_device_name()}, {args.heads} heads, ms. The ratio leaves out the last two parts."
    )
    print_table(["Tokens", *ms, "Dense over sparse"], rows)


if __name__ == "__main__":
    main()
