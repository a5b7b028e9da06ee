"""Compile every Triton kernel, at K3's widths, for GPUs that need not be present.

It fails if one does not compile, wants more on-chip memory than that GPU has, or is reached by no op here.
The ops run on CPU tensors that pass for a GPU's, so each takes the path that it would take there.
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not
os.environ.update(MEGAK3_KERNELS="triton", TRITON_INTERPRET="0")

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from megak3 import kernels
from megak3.doctor.kernels import cases
from megak3.kernels import (
    backend,
    blockwise,
    fp8_rows,
    lora_experts,
    mxfp4,
    peer_rows,
    qat,
    quantize,
    routes,
    sparse,
    update,
)
from megak3.kernels._triton import mapped
from megak3.kernels._triton import routes as route_kernels
from megak3.kernels.activation import Activation
from megak3.kernels.attention import full_attention
from megak3.kernels.balance import balance
from megak3.kernels.conv_step import conv_decode, keep_tails
from megak3.kernels.few_experts import few_experts
from megak3.kernels.kda import kda
from megak3.kernels.kda.step import deferred, kda_decode, kda_steps
from megak3.kernels.loss import logit_statistics
from megak3.kernels.packing import Packing
from megak3.kernels.paged import Paged, paged_attention
from megak3.kernels.sampling import pick, tempered
from megak3.model import K3

SHARED_KIB = {80: 163, 89: 99, 100: 227, 120: 99}  # A100; L40S and RTX 40; B200; RTX 50
TENSOR_COLUMNS = 512  # of a B200's tensor memory
HOPPER_ONLY = ("_cuda.", "_sm90.", "_triton.fp8.")
CPU = torch.device("cpu")


def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.zeros(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def wide(*shape: int) -> Tensor:
    return new(*shape, dtype=torch.float32)


def whole(*shape: int) -> Tensor:
    return new(*shape, dtype=torch.int32)


def with_gradients() -> Iterator[Tensor]:
    unbounded = replace(K3, kda=replace(K3.kda, gate_lower_bound=None))
    small = replace(K3, moe=replace(K3.moe, latent_size=512, expert_width=256))  # to spare memory
    for case in (*cases(small, CPU, None).values(), cases(unbounded, CPU, None)["kda"]):
        yield case.op(*((wide if x.wide else new)(*x.shape) for x in case.inputs))
    alone = types.SimpleNamespace(forward=lambda _, state: state, backward=lambda _, grad: grad)
    heads = [new(64, 2, 128) for _ in range(4)]
    yield kda(*heads, new(64, 2), wide(2), wide(256), Packing([64]), relay=alone)[0]
    yield full_attention(*(new(64, 12, 128) for _ in range(3)), Packing([64]), Packing([64]))
    yield from sparse_attention()
    yield sum(logit_statistics(new(16, 512), new(1024, 512), whole(16).long()))


def sparse_attention() -> Iterator[Tensor]:
    """The first queries are masked, and the last are gathered."""
    row, up = Packing([40, 4200], "cpu"), new(96, 256, 512)
    for first, top_k in (8, 12), (4232, 2048):
        index = sparse.Index(new(8, 32, 128), wide(8, 32), new(row.tokens, 128))
        selection = sparse.select_keys(index, row, first, top_k)
        selection.ids.zero_()
        inputs = new(8, 96, 192), new(row.tokens, 576), up
        out, lse = sparse.sparse_attention(*inputs, selection)
        yield from (out, sparse.indexer_loss(index, *inputs, lse, selection))
    with torch.no_grad():
        pools = [Paged(new(2, 64, n), whole(1, 64).long(), whole(1).long(), 4096) for n in (576, 128)]
        sparse.paged_sparse_attention(inputs[0], up, index[:2], pools, [whole(8).long()] * 2, 2048)


def storage() -> None:
    rows, ends = new(16, 3584), whole(2) + 16
    quantize.from_fp8_blocks(*quantize.to_fp8_blocks(rows), rows.dtype)
    qat.round_input(rows)
    qat.round_weights(new(2, 64, 64))
    for scaling in fp8_rows.Scaling.__args__:
        fp8_rows.unpack_rows(fp8_rows.pack_rows(rows, scaling), scaling, rows.dtype)
    blockwise.both_ways(rows, ends)
    blockwise.quantise_weight(new(2, 256, 256))


def adapters() -> None:
    packed, ends = mxfp4.quantize(new(2, 512, 256)), whole(2) + 16
    for make, rank in (new, 16), (new, 64), (wide, 64):
        gate_up = lora_experts.Stack(*packed, make(2, 2 * rank, 256), make(2, 512, rank))
        lora_experts.merge(make(2, 512, 256), gate_up, 1.0, ends, 0)
        factors = [make(2, 3584, 2 * rank)], [make(2, 6144, rank)]
        for tokens in None, whole(16).long():
            lora_experts.factor_grads(make(16, 3584), make(16, 6144), *factors, ends, tokens)
        down = lora_experts.Stack(make(2, 256, 256), None, make(2, rank, 256), make(2, 256, rank))
        for stack in gate_up, gate_up._replace(values=make(2, 512, 256), scales=None):
            few_experts(make(32, 256), whole(32, 2), wide(32, 2), stack, down, Activation())


def optimizer() -> None:
    update.muon_direction(wide(1024), wide(1024), new(1024), wide(), beta=0.9)
    update.muon_apply(wide(1024), new(1024), wide(), lr=0.1, weight_decay=0.1)


def decoding() -> None:
    for count, bound in (1, -5.0), (8, -5.0), (8, None):
        inputs = [*(new(2, count, 96, 128) for _ in range(4)), new(2, count, 96)]
        gates, states, pages = (wide(96), wide(96 * 128)), wide(2, 96, 128, 128), whole(2).long()
        replay = (deferred(*inputs[1:]), pages) if count > 1 else None
        kda_steps(*inputs, *gates, states, bound)
        kda_decode(inputs, *gates, states, pages, bound, replay=replay, tentative=count > 1)
        latents = Paged(new(2, 64, 576), whole(2, 64).long(), pages, 4096)
        paged_attention(new(2 * count, 96, 576), latents, Packing([count] * 2), 512, 0.1)
        conv_decode(
            x := new(2, count, 384), wide(384, 4), tails := new(2, 3, 384), pages, 3, tentative=count > 1
        )
        keep_tails(x, tails, pages, pages)
    plain = [lora_experts.Stack(new(16, rows, 512)) for rows in (1024, 512)]
    for stacks in (plain, [lora_experts.Stack(*mxfp4.quantize(x.values)) for x in plain]):
        for tokens in (1, 8, 64):
            few_experts(new(tokens, 512), whole(tokens, 2), wide(tokens, 2), *stacks, Activation())
    pick(tempered(wide(2, 1, K3.vocab_size), wide(2).double())[:, 0], wide(2).double())


def dispatch() -> None:
    balance(whole(32, 28).long())
    peers, rows, places = whole(8).long(), new(16, 3584), whole(16).long()
    peer_rows.put_rows(peers, 16, places, rows, places)
    peer_rows.get_rows(peers, 16, places, rows)
    peer_rows.drain_rows(peers, whole(8, 16).bool(), wide(16, 3584))
    mapped._copy[(1,)](whole(4), whole(4), 4, mapped.WORDS)
    choices = routes.Choices(whole(16, 4, 16), whole(16, 4, 16), wide(16, 4, 16))
    route_kernels.scan = lambda *x, scan=route_kernels.scan: off_gpu(scan, *x)
    counts = torch.full((16, 64), 1).numpy()
    routes.find_routes(choices, counts, 16 * torch.eye(16).long().repeat_interleave(4, 1).numpy(), [0], 0, 8)


def off_gpu(function: Callable[..., Any], *arguments: object) -> Any:
    torch.Tensor.is_cuda = False
    try:
        return function(*arguments)
    finally:
        torch.Tensor.is_cuda = True


def launched_kernels() -> set[str]:
    """Those that no other kernel calls."""
    modules = [
        importlib.import_module(found.name)
        for found in pkgutil.walk_packages(kernels.__path__, "megak3.kernels.")
        if not any(word in f"{found.name}." for word in HOPPER_ONLY)
    ]
    every = {x.fn for module in modules for x in vars(module).values() if isinstance(x, triton.JITFunction)}
    called = {getattr(f.__globals__.get(name), "fn", None) for f in every for name in f.__code__.co_names}
    return {f"{f.__module__}.{f.__name__}" for f in every - called}


def compile_for(architecture: int) -> list[str]:
    """The problems. This ruins torch and Triton for the process."""
    driver = {
        "device": lambda: 0,
        "stream": lambda _: 0,
        "target": lambda: GPUTarget("cuda", architecture, 32),
    }
    triton.runtime.driver.set_active(
        types.SimpleNamespace(**{f"get_current_{k}": v for k, v in driver.items()})
    )
    room, shared, run = SHARED_KIB[architecture] * 1024, dict[str, int](), triton.JITFunction.run

    problems: list[str] = []

    def compile_only(kernel: Any, *args: Any, warmup: bool, **options: Any) -> None:
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        needs = run(kernel, *args, warmup=True, **options).metadata
        shared[name] = max(shared.get(name, 0), needs.shared)
        if (needs.tmem_size or 0) > TENSOR_COLUMNS:
            problems.append(f"{name} needs {needs.tmem_size} columns of tensor memory")
        for x in args:
            if isinstance(x, Tensor) and not x.is_floating_point():
                x.data.zero_()  # valid, as an index

    triton.JITFunction.run, torch.Tensor.is_cuda = compile_only, True
    backend._real_chip = lambda _: backend.Chip(f"sm{architecture}", 108, room)
    # cuBLAS's mixed products do not exist on the CPU.
    torch.mm = lambda a, b, out_dtype=None, out=None: (a @ b).to(out_dtype)
    torch.bmm = lambda a, b, out_dtype=None, out=None: out if out_dtype is None else (a @ b).to(out_dtype)
    torch.addmm = lambda buffer, *_, **__: buffer
    logging.disable(logging.WARNING)
    for out in with_gradients():
        if out.requires_grad:
            out.backward(torch.zeros_like(out))
    with torch.no_grad():
        for ops in (storage, adapters, optimizer, decoding, dispatch):
            ops()
    print(
        f"sm_{architecture}: {len(shared)} kernels, with up to {max(shared.values()) / 1024:.0f} KiB shared"
    )
    problems += [
        f"{name} needs {size:,} bytes of shared memory" for name, size in shared.items() if size > room
    ]
    problems += [f"no op here reaches {name}" for name in sorted(launched_kernels() - set(shared))]
    return [f"sm_{architecture}: {problem}" for problem in problems]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_KIB, default=list(SHARED_KIB))
    architectures = parser.parse_args().sm
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        problems = [problem for found in pool.imap(compile_for, architectures) for problem in found]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
