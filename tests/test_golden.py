"""The model against fixtures from Moonshot's own code."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import megak3
from megak3.errors import ConfigError
from megak3.model import K3, K3_3B, K3_SLICE, build_model
from megak3.parallel.sharding import sharding_of
from tests.compare import GOLDEN


def forward(folder, expected, **options):
    model = megak3.load_model(folder, **options)
    logits = model(expected["input_ids"]).cpu()
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), expected["labels"][:, 1:].flatten())
    assert (logits - expected["logits"]).abs().max() < 5e-4
    assert abs(loss.item() - expected["loss"].item()) < 1e-5
    return model, loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logits_loss_and_every_gradient(dtype):
    expected = load_file(GOLDEN / "text/expected.safetensors")
    model, loss = forward(GOLDEN / "text", expected, dtype=dtype, device="cpu")
    loss.backward()
    wanted = {name.removeprefix("grad."): grad for name, grad in expected.items() if name.startswith("grad.")}
    for parameter in model.parameters():
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for piece in sharding_of(parameter).pieces(grad.flatten()):
            reference = wanted.pop(piece.part.name)[: len(piece.data)]  # A_log is stored padded
            assert (piece.data - reference).abs().max() <= 2e-3 * reference.abs().max(), piece.part.name
    assert not wanted


def test_mxfp4_model_gives_the_golden_logits():
    forward(GOLDEN / "mxfp4/model", load_file(GOLDEN / "mxfp4/model/expected.safetensors"))


def test_k3_has_the_released_size():
    model = build_model(K3)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_779_484_476_000
    assert (model.size.parameters, model.size.active) == (2_779_484_476_000, 104_189_612_640)


@pytest.mark.parametrize(("config", "rows", "tflop"), [(K3_SLICE, 1, 229.5), (K3_3B, 2, 83.1)])
def test_model_flops_of_the_benchmark_models(config, rows, tflop):
    assert round(build_model(config).size.training_flops([8192] * rows) / 1e12, 1) == tflop


@pytest.mark.parametrize("ids", [torch.tensor([1, 2]), torch.tensor([[1, 128]]), torch.tensor([[-1]])])
def test_bad_input_ids_are_refused(ids):
    with pytest.raises(ConfigError, match="input_ids"):
        megak3.load_model(GOLDEN / "text")(ids)
