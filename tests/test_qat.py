"""Quantisation-aware training: the rounding, the experts' arithmetic, and the export."""

from dataclasses import replace

import pytest
import torch

from megak3 import Layout, load_model, train
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.hf import export_hf
from megak3.kernels import mxfp4, qat
from megak3.kernels.activation import Activation, glu_reference
from megak3.layers import MoEConfig
from megak3.parallel import Mesh
from megak3.parallel.expert import routed_experts
from tests.equivalence import MICRO, RECIPE, difference_from_one_process

MOE = MoEConfig(num_experts=4, top_k=2, expert_width=32, latent_size=64)
QAT = replace(RECIPE, model=replace(MICRO, num_layers=2, mla_layers=(1,), moe=MOE), qat=True, steps=2)


def awkward_values(dtype):
    """Blocks of all sizes, with ties, zeros, outliers, and maxima at the edge of a scale."""
    torch.manual_seed(0)
    x = torch.randn(70, 96) * 2.0 ** torch.randint(-40, 40, (70, 1))
    x[0], x[1], x[2], x[3, ::32] = 0, torch.arange(96) / 4 - 6, torch.arange(96) * 8.0 - 312, 3e15
    x[4, :32] = torch.tensor([448, *(n / 1024 for n in range(31))])
    return x.to(dtype)


def nearest_mxfp8(x):
    """By search: the least scale that fits, and then the nearest E4M3 value, even codes first."""
    codes = torch.cat([torch.arange(0, 127, 2), torch.arange(1, 127, 2)]).to(torch.uint8)
    values, blocks = codes.view(torch.float8_e4m3fn).double(), x.detach().double().reshape(-1, 32)
    scale = 2 ** (blocks.abs().amax(1, keepdim=True) / 448).log2().ceil().clamp_min(-127)
    nearest = values[((blocks.abs() / scale)[..., None] - values).abs().argmin(2)]
    return (nearest * scale * blocks.sign()).view(x.shape).to(x.dtype)


@pytest.mark.parametrize("path", ["reference", "triton"])
def test_rounding_is_exact(path, fused, monkeypatch):
    monkeypatch.setenv("MEGAK3_KERNELS", path)
    for dtype in [torch.float32, *[torch.bfloat16] * (fused.type == "cuda" or path == "reference")]:
        x = awkward_values(dtype)
        qat.round_weights(weights := x.to(fused, copy=True))
        assert weights.cpu().equal(mxfp4.decode(*mxfp4.quantize(x.bfloat16())).to(dtype))
        assert qat.round_input(x.to(fused)).cpu().equal(nearest_mxfp8(x))
        assert qat.round_input(torch.full((1, 32), torch.nan, dtype=dtype, device=fused)).isnan().all()


def experts_case(device, dtype, tokens, latent, width):
    torch.manual_seed(0)
    ids, grad = (
        torch.rand(tokens, 4).argsort()[:, :2].to(device),
        torch.randn(tokens, latent).to(device, dtype),
    )
    tensors = [torch.randn(tokens, latent), torch.randn(4, 2 * width, latent), torch.randn(4, latent, width)]
    x, gate_up, down = ((t * s).to(device, dtype) for t, s in zip(tensors, (1, latent**-0.5, 1), strict=True))
    leaves = [t.requires_grad_() for t in (x, torch.rand(tokens, 2).to(device), gate_up, down)]

    def run(activation=qat.RoundedActivation()):  # noqa: B008
        rest = *leaves[1:], activation, Mesh(device=device), lambda: None
        out, _ = routed_experts(qat.round_input(x), ids, *rest)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    return ids, leaves, grad, run


def test_both_expert_gemms_read_mxfp8_with_straight_through_gradients():
    ids, leaves, grad, run = experts_case("cpu", torch.float64, 9, 64, 32)
    x, weights, gate_up, down = leaves

    def rounded(t):
        return t + (nearest_mxfp8(t) - t).detach()

    hidden = torch.einsum("tl,tkil->tki", rounded(x), gate_up[ids])
    inner = rounded(glu_reference(hidden, Activation()) * weights[..., None])
    out = torch.einsum("tki,tkli->tl", inner, down[ids])
    torch.testing.assert_close(run(), [out, *torch.autograd.grad(out, leaves, grad)])


@pytest.mark.gpu
def test_the_fused_experts_round_as_the_reference_does(monkeypatch):
    run = experts_case("cuda", torch.bfloat16, 1000, 512, 512)[-1]
    actual, unrounded = run(), run(Activation())
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")
    expected = run()
    errors, gaps = (
        [float((a - b).norm() / b.norm()) for a, b in zip(x, expected, strict=True)]
        for x in (actual, unrounded)
    )
    assert max(errors) < 0.015 and all(errors[n] < 0.6 * gaps[n] for n in (0, 4))


@pytest.mark.parametrize("dtype, export_dtype", [("bfloat16", None), ("float32", torch.float32)])
def test_an_export_holds_exactly_the_weights_that_training_saw(dtype, export_dtype, tmp_path):
    recipe = replace(QAT, dtype=dtype)
    train(recipe, tmp_path / "run")
    export_hf(tmp_path / "run", tmp_path / "hf", dtype=export_dtype, mxfp4=True)
    trainer = Trainer(recipe, Mesh())
    trainer.initialize()
    for step in (1, 2):
        trainer.step(step)
    live, masters, exported = (
        model.units[4].body.experts
        for model in (trainer.model, *(load_model(tmp_path / name, dtype=dtype) for name in ("run", "hf")))
    )
    assert live.gate_up.equal(exported.gate_up) and live.down.equal(exported.down)
    assert not live.down.equal(masters.down)


@pytest.mark.parametrize("layout", [Layout(zero=2), Layout(ep=2)], ids=str)
def test_two_ranks_equal_one_process(layout):
    assert difference_from_one_process(replace(QAT, layout=layout), 2)[0] < 1e-8


def test_widths_that_mxfp4_cannot_hold_are_refused():
    with pytest.raises(ConfigError, match="multiples of 32, not 12 and 6"):
        replace(RECIPE, qat=True).build_model(Mesh())
