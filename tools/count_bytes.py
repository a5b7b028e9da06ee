"""Count what CPU ranks really send and hold in one step of k3-tiny, beside the plain alternatives."""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, with its tests

from megak3.recipes import k3_tiny
from tests.byte_counts import ledgers


def table(headings: list[str], rows: list[tuple[object, ...]]) -> None:
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    for line in [headings, ["---"] * len(headings), *cells]:
        print(f"| {' | '.join(line)} |")
    print(flush=True)


def main() -> None:
    tiny = k3_tiny()
    # K3's depth and blocks, at k3-tiny's width.
    deep = replace(tiny, model=replace(tiny.model, num_layers=93, attn_res_block=12))
    rows = []
    for pp, vp in [(4, 1), (4, 2), (4, 4), (8, 4)]:
        ranks = ledgers(deep, pp, seq_len=16, global_batch=1, pp=pp, vp=vp)
        rows.append((f"{pp} × {vp}", sum(r.sent["pp"] for r in ranks), sum(r.whole_stack for r in ranks)))
    table(["pp × vp", "Sent, with caching", "Whole stack at each hop"], rows)

    rows = []
    for length in (256, 1024, 4096):
        sent = ledgers(tiny, 2, seq_len=length, global_batch=1, cp=2)[0].sent
        rows.append((length, sent["state"], sent["cp"]))
    table(["Tokens", "KDA state, per rank", "MLA and the halo, per rank"], rows)

    by_dp = {dp: ledgers(tiny, dp, seq_len=8, global_batch=8, zero=2) for dp in (1, 2, 4, 8)}
    rows = [
        (dp, max(r.sent.get("muon", 0) for r in ranks), ranks[0].muon_gather) for dp, ranks in by_dp.items()
    ]
    table(["dp", "P2P Muon, busiest rank", "All-gather, each rank"], rows[1:])
    rows = [(dp, rank.grad_shards, rank.grad_buffers, rank.optimizer) for dp, (rank, *_) in by_dp.items()]
    table(["dp", "Gradient shards", "Rotating buffers", "Masters and moments"], rows)


if __name__ == "__main__":
    main()
