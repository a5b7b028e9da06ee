import pytest
import torch

from megak3.kernels.quantize import BLOCK, from_fp8_blocks, to_fp8_blocks


@pytest.mark.parametrize("shape", [(0, 4), (5,), (3, 128), (37, 3, 21)], ids=str)
def test_each_block_keeps_its_own_precision(path, shape):
    if path.device.type == "cpu" and path.dtype == torch.float32:
        pytest.skip("Triton's interpreter rounds to FP8 wrongly")
    x = path.randn(*shape)
    for index, block in enumerate(x.view(-1).split(BLOCK)):
        block *= 0 if index == 1 else 10.0 ** (index - 9)
    data, scales = to_fp8_blocks(x)
    assert (data.dtype, data.shape, scales.dtype) == (torch.float8_e4m3fn, x.shape, torch.float32)
    restored = from_fp8_blocks(data, scales, torch.float32)
    assert restored.shape == x.shape
    for ours, exact in zip(restored.flatten().split(BLOCK), x.flatten().float().split(BLOCK), strict=True):
        if len(exact):  # three mantissa bits, and subnormals 2⁻⁹ apart when the largest value is 448
            bound = (exact.abs() / 16).clamp_min(exact.abs().max() / 448 / 1024)
            assert ((ours - exact).abs() <= 1.0001 * bound).all()
    assert torch.equal(from_fp8_blocks(data, scales, path.dtype), restored.to(path.dtype))


def test_values_that_need_no_rounding_come_back_exactly(path):
    values = torch.randint(-15, 16, (20, BLOCK), device=path.device)
    values[:, 3] = -448
    powers = torch.tensor([2.0**n for n in range(-10, 10)], device=path.device)
    x = (values * powers[:, None]).flatten()[:-7].to(path.dtype)
    data, scales = to_fp8_blocks(x)
    torch.testing.assert_close(scales, powers, rtol=3e-7, atol=0)
    assert torch.equal(data.float(), values.flatten()[:-7].float())
    assert torch.equal(from_fp8_blocks(data, powers, path.dtype), x)


def test_refuses_the_wrong_scales():
    data, scales = to_fp8_blocks(torch.ones(300))
    with pytest.raises(ValueError, match="scales has shape"):
        from_fp8_blocks(data, scales[:2], torch.float32)
