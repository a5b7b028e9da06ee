"""KDA with its gate and L2 norms, against FLA's and NeMo's."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megak3.kernels.kda import kda
from megak3.kernels.packing import Packing

from .harness import DOCUMENTS, Case, Op, randn

DIM = 128


def cases() -> Iterator[Case]:
    yield case("1 × 8192", [8192], 96)
    yield case("6 documents in 8192", DOCUMENTS, 96)
    yield case("1 × 65536", [65536], 12)


def case(label: str, lengths: Sequence[int], heads: int) -> Case:
    packing = Packing(lengths, "cuda")
    offsets = packing.offsets if len(lengths) > 1 else None

    def fla() -> Op:
        from fla.ops.kda import chunk_kda

        fuse = {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
        bounds = None if offsets is None else offsets.long()

        def op(*inputs: Tensor) -> Tensor:
            *rows, a_log, dt_bias = inputs
            gate = {"A_log": a_log, "dt_bias": dt_bias, "safe_gate": True, "lower_bound": -5.0}
            return chunk_kda(*(x[None] for x in rows), cu_seqlens=bounds, **gate, **fuse)[0].squeeze(0)

        return op

    def nemo() -> Op:
        from fla.ops.kda.gate import fused_kda_gate
        from nemo_automodel.components.models.kimi_k3.kda_fused import fused_chunk_kda

        def op(*inputs: Tensor) -> Tensor:
            q, k, v, gate, beta = (x[None] for x in inputs[:5])
            g = fused_kda_gate(gate, *inputs[5:], lower_bound=-5.0)
            return fused_chunk_kda(q, k, v, g, beta.float().sigmoid(), offsets)[0].squeeze(0)

        return op

    inputs = (
        *(randn(packing.tokens, heads, DIM) for _ in range(4)),
        randn(packing.tokens, heads),
        randn(heads, dtype=torch.float32, scale=0.1),
        randn(heads * DIM, dtype=torch.float32),
    )
    name = f"KDA, {label}, {heads} heads"
    return Case(name, inputs, lambda *x: kda(*x, packing)[0], {"FLA": fla, "NeMo": nemo})
