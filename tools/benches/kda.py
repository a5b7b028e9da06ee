"""KDA with its gate and L2 norms, against cuDNN's, FLA's and NeMo's.

cuDNN's needs nvidia-cudnn-frontend 1.35.1, and CUDA_HOME at a CUDA toolkit, whose headers it compiles with.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megak3.kernels.kda import kda
from megak3.kernels.kda.reference import kda_reference
from megak3.kernels.packing import Packing

from .harness import DOCUMENTS, Case, Op, randn

DIM = 128
# Added to the gates' logits. Fast gates forget within a few tokens, and slow ones remember about 400.
# cuDNN cuts a sequence where no history is left, so its time depends on them.
SHIFTS = {"fast": 0.0, "slow": -8.0}


def cases() -> Iterator[Case]:
    yield case("1 × 8192", [8192], 96, "fast")
    yield case("1 × 8192", [8192], 96, "slow")
    yield case("6 documents in 8192", DOCUMENTS, 96, "slow")
    yield case("1 × 65536", [65536], 12, "fast")
    yield case("1 × 65536", [65536], 12, "slow")
    yield case("1 × 8192", [8192], 96, "slow", lower_bound=None)


def case(
    label: str, lengths: Sequence[int], heads: int, decay: str, lower_bound: float | None = -5.0
) -> Case:
    packing = Packing(lengths, "cuda")
    offsets = packing.offsets if len(lengths) > 1 else None

    def ours(*inputs: Tensor) -> Tensor:
        return kda(*inputs, packing, lower_bound=lower_bound)[0]

    def reference(*inputs: Tensor) -> Tensor:
        """In float32. Some heads at a time, since the unbounded gate's decays take 16 sizes of q."""
        *rows, a_log, dt_bias = inputs
        size = heads if lower_bound is not None else heads // 4
        parts = zip(
            *(x.split(size, 1) for x in rows), a_log.split(size), dt_bias.split(size * DIM), strict=True
        )
        rest = (None, packing, lower_bound, None)
        return torch.cat(
            [checkpoint(kda_reference, *part, *rest, use_reentrant=False)[0] for part in parts], 1
        )

    def cudnn() -> Op:
        from cudnn.linear_attention import kimi_delta_attention

        activated, bounds = torch.compile(_activated, dynamic=False), packing.offsets.int()

        def op(q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Tensor:
            q, k, log_gate, beta = activated(q, k, *gates)
            return kimi_delta_attention(q, k, v, log_gate, beta, bounds, plan_name="kda_hopper_cuda")[0]

        return op

    def fla() -> Op:
        from fla.ops.kda import chunk_kda

        fuse = {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
        bounds = None if offsets is None else offsets.long()

        def op(*inputs: Tensor) -> Tensor:
            *rows, a_log, dt_bias = inputs
            gate = {"A_log": a_log, "dt_bias": dt_bias}
            if lower_bound is not None:
                gate |= {"safe_gate": True, "lower_bound": lower_bound}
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
        (torch.randn(heads * DIM, device="cuda") + SHIFTS[decay]).requires_grad_(),
    )
    name = f"KDA, {label}, {heads} heads, {decay} {'softplus ' * (lower_bound is None)}gates"
    peers = {"FLA": fla} if lower_bound is None else {"cuDNN": cudnn, "FLA": fla, "NeMo": nemo}
    return Case(name, inputs, ours, peers, reference=reference)


def _activated(
    q: Tensor, k: Tensor, gate: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The norms, the gate and beta's sigmoid."""
    q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
    logits = (gate + dt_bias.view(-1, DIM)) * a_log.exp()[:, None]
    return q, k, logits.sigmoid() * -5.0, beta.float().sigmoid()
