import math

import pytest
import torch
from safetensors.torch import load_file

from megak3.kernels import mxfp4
from tests.compare import GOLDEN

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


@pytest.mark.parametrize("case", ["all_bytes", "wide_scales", "w1", "w2"])
def test_golden_bytes_decode_exactly_and_survive_quantising_again(case):
    golden = load_file(GOLDEN / "mxfp4" / "tensors.safetensors")
    packed, scales, weight = (golden[f"{case}.weight{suffix}"] for suffix in ("_packed", "_scale", ""))
    assert torch.equal(mxfp4.decode(packed, scales).view(torch.int32), weight.view(torch.int32))
    assert torch.equal(mxfp4.encode(weight.bfloat16(), scales), packed)
    assert torch.equal(mxfp4.decode(*mxfp4.quantize(weight)), weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_each_value_goes_to_the_nearest_under_the_least_scale_that_clips_nothing(dtype):
    torch.manual_seed(0)
    weight = (torch.randn(3, 40, 64) * 2.0 ** torch.randint(-100, 100, (3, 40, 1))).to(dtype)
    packed, scales = mxfp4.quantize(weight)
    scale = 2.0 ** (scales.double() - 127)[..., None]
    blocks = weight.double().view(3, 40, 2, 32) / scale
    assert ((blocks.abs().amax(-1) > 3) & (blocks.abs().amax(-1) <= 6)).all()
    error = (mxfp4.decode(packed, scales).view_as(blocks) / scale - blocks).abs()
    assert torch.equal(error, (blocks.abs()[..., None] - GRID).abs().amin(-1))


def test_ties_go_to_even_zeros_stay_and_a_bad_block_stays_visible():
    weight = torch.zeros(4, 32)
    weight[0, :7] = -(GRID[1:] + GRID[:-1]) / 2
    weight[2, 5], weight[3, 5] = math.inf, math.nan
    decoded = mxfp4.decode(*mxfp4.quantize(weight))
    assert decoded[0, :7].tolist() == [0, -1, -1, -2, -2, -4, -4]
    assert not decoded[1].any() and decoded[2:].isnan().all()
    with pytest.raises(ValueError, match="multiple of 32"):
        mxfp4.quantize(torch.zeros(2, 48))
