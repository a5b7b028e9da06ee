"""Rows that travel in FP8 change no result."""

from dataclasses import replace

import pytest
import torch

from megak3.kernels import qat
from megak3.kernels.activation import Activation
from megak3.kernels.blockwise import round_rows
from megak3.kernels.fp8 import enable_fp8
from megak3.kernels.fp8_rows import pack_rows, unpack_rows
from megak3.kernels.scaled import by_rows
from megak3.parallel.expert.compute import Experts
from megak3.parallel.expert.routed import run_experts
from tests.expert_cases import Case, connect, prepare
from tests.ranks import run_ranks


def rows(width):
    """Of very different sizes, with a row of zeros, and with largest values on the edges of a scale."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(12, width, generator=generator) * torch.randn(12, width, generator=generator).mul(3).exp()
    x[0], x[1:7] = 0, x[1:7].clamp(-200, 200)
    x[1:7, 5] = torch.tensor([224, -225, 231, 440, -448, 450])
    return (x * 2.0 ** torch.arange(-60, 60, 10)[:, None]).bfloat16()


@pytest.mark.parametrize("path", ["reference", "triton"])
def test_mxfp8_values_arrive_exactly(path, fused, monkeypatch):
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")
    x = qat.round_input(rows(96)).to(fused)
    monkeypatch.setenv("MEGAK3_KERNELS", path)
    packed = pack_rows(x, "block")
    assert packed.shape == (12, 99) and torch.equal(unpack_rows(packed, "block", x.dtype), x)


def quantised(x):
    """In float64, with none of the package's code."""
    scales = (x.double().abs().amax(1, keepdim=True) / 448).clamp_min(1e-30).log2().ceil().exp2()
    return (x.double() / scales).to(torch.float8_e4m3fn).double(), scales


def test_rows_that_were_scaled_for_the_wire_quantise_as_the_originals_do():
    x = rows(96)
    arrived = unpack_rows(pack_rows(x, "row"), "row", x.dtype)
    torch.testing.assert_close(quantised(arrived), quantised(x), rtol=0, atol=0)


@pytest.mark.parametrize("path", ["reference", "triton"])
def test_tiles_quantise_as_the_originals_do(path, fused, monkeypatch):
    monkeypatch.setenv("MEGAK3_KERNELS", path)
    x = torch.cat([rows(256), rows(128) / 1024], 1).to(
        fused, torch.bfloat16 if fused.type == "cuda" else None
    )
    packed = pack_rows(x, "tile")
    arrived = unpack_rows(packed, "tile", x.dtype)
    assert packed.shape == (12, 396) and torch.equal(round_rows(arrived), round_rows(x))
    assert torch.equal(pack_rows(arrived, "tile")[:, 384:], packed[:, 384:])


@pytest.mark.gpu  # Triton's interpreter rounds to E4M3 differently
def test_the_gemms_read_the_same_bytes():
    x = rows(3584).cuda()
    direct, sent = by_rows(x), by_rows(unpack_rows(pack_rows(x, "row"), "row", x.dtype))
    assert torch.equal(sent.values.float(), direct.values.float()) and torch.equal(sent.scales, direct.scales)


def packed_and_plain(case, device):
    """With QAT's input, block scales and, on a GPU, `--fp8`: the same bits, and the bytes of each."""
    mesh, sent = connect("balanced", device, node_size=2, balance_tolerance=1), []
    for scaling in [None, "block"] + ["tensor"] * (device != "cpu"):
        found, mxfp8 = [], not scaling
        for packs in (True, False):
            (ids, _), grad, leaves = prepare(case, mesh)
            x, weights, gate_up, down = (leaves[name] for name in ("x", "weights0", "gate_up0", "down0"))
            if not mxfp8:
                enable_fp8(gate_up, scaling), enable_fp8(down, scaling)
            experts = Experts(gate_up, down, Activation(), mxfp8=mxfp8)
            if not packs:
                experts.wire = None, None
            mesh.meter.sent.clear()
            out, _ = run_experts(qat.round_input(x) if mxfp8 else x, ids, weights, experts, mesh, list)
            found.append([out, *torch.autograd.grad(out, (x, weights, gate_up, down), grad)])
            sent.append(mesh.meter.sent["ep"])
        torch.testing.assert_close(*found, rtol=0, atol=0)
    return sent


def shares(case, device):
    sent = torch.tensor(run_ranks(4, packed_and_plain, case, device, device=device[:4])).sum(0)
    return (sent[::2] / sent[1::2]).tolist()


CASE = Case("even", (40, 0, 25, 40), dtype=torch.bfloat16, experts=8, top_k=3, latent=256, inner=32)


def test_two_of_qats_five_transfers_halve_and_three_with_block_scales():
    assert shares(CASE, "cpu") == pytest.approx([0.81, 0.71], abs=0.03)


@pytest.mark.gpu
def test_three_of_fp8s_five_transfers_halve_on_nccl():
    found = shares(replace(CASE, latent=512, inner=512), "cuda:0")
    assert found == pytest.approx([0.81, 0.71, 0.71], abs=0.03)
