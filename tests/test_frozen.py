"""A frozen weight has no master, and leaves a run exactly as it came."""

import math
from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch

from megak3 import Layout, OptimizerConfig, train
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.hf import export_hf, open_weights
from megak3.kernels.fp8 import enable_fp8
from megak3.kernels.qat import enable_qat
from megak3.parallel import Mesh
from megak3.parallel.sharding import freeze
from tests.equivalence import RECIPE, difference_from_one_process, one_process, outcome
from tests.micro_recipe import quick, recipe
from tests.runs import stored_state


def only_the_head(model):
    model.train_only(model.head)


def test_requires_grad_false_freezes():
    def adapt(model):
        model.units[1].requires_grad_(False)

    trainer = Trainer(
        replace(RECIPE, model=replace(RECIPE.model, num_layers=1, mla_layers=()), adapt=adapt), Mesh()
    )
    trainer.initialize()
    before = [parameter.clone() for parameter in trainer.model.units[1].parameters()]
    trainer.step(1)
    assert all(map(torch.equal, before, trainer.model.units[1].parameters()))


def test_requires_grad_false_resumes_from_optimizer_state_as_the_first_release_saved_it(tmp_path):
    train(replace(quick(), stop_at=1), tmp_path)
    before = stored_state(tmp_path)
    train(replace(quick(), stop_at=2, adapt=lambda model: model.units[1].requires_grad_(False)), tmp_path)
    after, name = stored_state(tmp_path), "model.layers.0.self_attn.o_proj.weight"
    assert after[f"weight {name}"].equal(before[f"weight {name}"]) and f"momentum {name}" not in after


def base(folder):
    model = replace(recipe().model, moe=replace(recipe().model.moe, expert_width=32, latent_size=32))
    train(replace(recipe(), model=model, dtype="float32", steps=1), folder / "base")
    export_hf(folder / "base", folder / "bf16", dtype=torch.bfloat16)
    return replace(recipe(), model=model, dtype="bfloat16", adapt=only_the_head, steps=2)


def test_frozen_weights_from_a_bfloat16_source_take_two_bytes_each(tmp_path):
    trainer = Trainer(base(tmp_path), Mesh())
    trainer.initialize(open_weights(tmp_path / "bf16"))
    frozen = [bucket for bucket in trainer.zero.buckets if bucket.rule == "frozen"]
    assert any(bucket.values.dtype == torch.bfloat16 for bucket in frozen)
    for bucket in frozen:
        assert [x.untyped_storage() for x in bucket.state.values()] == [bucket.values.untyped_storage()]
        assert not bucket.grad.numel()


@pytest.mark.parametrize(("source", "qat"), [("base", False), ("bf16", False), ("bf16", True)])
def test_checkpoints_hold_the_sources_values_also_after_resuming(tmp_path, source, qat):
    tuning = replace(base(tmp_path), init_from=tmp_path / source, qat=qat)
    train(replace(tuning, stop_at=1), tmp_path / "run")
    train(tuning, tmp_path / "run")
    before, after = stored_state(tmp_path / "base"), stored_state(tmp_path / "run")
    names = [name for name in after if name.startswith("weight model.layers") and "experts" in name]
    assert names
    for name in names:
        assert torch.equal(
            after[name], before[name] if source == "base" else before[name].bfloat16().double()
        )


def test_a_frozen_router_bias_is_not_balanced():
    def adapt(model):
        freeze([model.units[4].body.router.bias])

    trainer = Trainer(replace(recipe(), adapt=adapt), Mesh())
    trainer.initialize()
    trainer.step(1)
    trainer.feed.close()
    assert [bool(trainer.model.units[unit].body.router.bias.any()) for unit in (4, 6)] == [False, True]


def test_two_formats_on_one_weight_are_refused():
    enable_qat(weight := torch.zeros(32, 32))
    with pytest.raises(ConfigError, match="both Qat and Fp8"):
        enable_fp8(weight)


def test_frozen_by_name_on_a_layout_equals_one_process_and_the_rest_still_trains():
    patterns = ("model.embed_tokens.*", "model.layers.0.*", "*.experts.*", "*.[qkv]_proj.weight")
    frozen = replace(RECIPE, freeze=patterns, steps=1)
    error, name = difference_from_one_process(replace(frozen, layout=Layout(pp=2, ep=2)), 4)
    assert error < 1e-8, name
    grads, whole = one_process(frozen), one_process(replace(RECIPE, steps=1))
    names = [name for name in whole if name.startswith("step 1 grad ")]
    expected = [name for name in names if not any(fnmatch(name.split()[-1], each) for each in patterns)]
    assert [name for name in grads if name.startswith("step 1 grad ")] == expected
    torch.testing.assert_close([grads[name] for name in expected], [whole[name] for name in expected])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("experts", "no tensor is named 'experts'"),
        ("*.q_proj.weight", "q_proj.weight but not .*k_proj.weight"),
        ("*.experts.7.*", "experts.7.w1.weight but not .*experts.0.w1"),
        ("*", "nothing to train"),
    ],
)
def test_patterns_that_cannot_work_are_refused_on_every_rank(pattern, message):
    with pytest.raises(ConfigError, match=message):
        replace(RECIPE, freeze=(pattern,)).build_model(Mesh(Layout(ep=2), 2))


def test_all_adamw_is_torchs_adamw():
    optimizer = OptimizerConfig(lr=0.01, warmup=0, final_lr=1, grad_clip=math.inf, method="adamw")
    first, second = (outcome(replace(RECIPE, optimizer=optimizer, steps=n), 1) for n in (1, 2))
    assert not any(name.startswith("momentum ") for name in second)
    name = "model.layers.2.block_sparse_moe.experts.3.w2.weight"
    weight = torch.nn.Parameter(first[f"weight {name}"].clone())
    adamw = torch.optim.AdamW([weight], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1)
    adamw.state[weight] = {kind: first[f"{kind} {name}"].clone() for kind in ("exp_avg", "exp_avg_sq")}
    adamw.state[weight]["step"], weight.grad = torch.tensor(1.0), second[f"step 2 grad {name}"]
    adamw.step()
    torch.testing.assert_close(second[f"weight {name}"], weight.data, rtol=1e-9, atol=1e-12)
