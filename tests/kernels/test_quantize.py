import pytest
import torch

from megak3.kernels.quantize import BLOCK, from_fp8_blocks, to_fp8_blocks


@pytest.mark.parametrize("shape", [(0, 4), (5,), (3, 128), (37, 3, 21)], ids=str)
def test_each_block_keeps_its_own_precision(path, shape):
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


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_kernels_round_as_torch_does_with_or_without_the_instruction(fused, monkeypatch, native):
    """An A100 has none. The values include every tie, and the float32 values on both sides of it."""
    from megak3.kernels._triton import quantize

    if native and not quantize.is_native(torch.empty(0, device=fused)):
        pytest.skip("this GPU cannot convert to E4M3")
    monkeypatch.setattr(quantize, "is_native", lambda x: native)
    halves = torch.arange(0, 0x5F00, 16, dtype=torch.int16).view(torch.float16).float()
    x = torch.cat([halves, halves.nextafter(halves + 1), halves.nextafter(halves - 1)])
    x = torch.cat([x, -x]).view(-1, 16).repeat(1, BLOCK // 16)
    x[:, -1] = 448  # which makes each scale 1
    data, scales = to_fp8_blocks(x.to(fused))
    assert (scales == 1).all() and torch.equal(
        data.cpu().view(torch.uint8), x.to(data.dtype).view(torch.uint8)
    )
    every = torch.arange(256, dtype=torch.uint8).view(data.dtype)
    restored = from_fp8_blocks(every.to(fused), scales[:2], torch.float32).cpu()
    torch.testing.assert_close(restored, every.float(), rtol=0, atol=0, equal_nan=True)
    x[0, 0] = torch.nan
    assert to_fp8_blocks(x[0].to(fused))[0].cpu().float()[0].isnan()


def test_refuses_the_wrong_scales():
    data, scales = to_fp8_blocks(torch.ones(300))
    with pytest.raises(ValueError, match="scales has shape"):
        from_fp8_blocks(data, scales[:2], torch.float32)
