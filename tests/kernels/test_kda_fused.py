"""The KDA kernels against the recurrence: in bfloat16 on a GPU, else in float32 under the interpreter."""

import random

import pytest
import torch

from megak3.kernels.kda import kda, plan
from megak3.kernels.kda.reference import kda_reference
from megak3.kernels.packing import Packing
from tests.compare import relative_error
from tests.kernels.kda_cases import (
    PER_TOKEN,
    beyond,
    cotangent,
    draw,
    errors,
    in_pieces,
    run,
    with_log_gate,
    with_repeated_key,
)
from tests.kernels.paths import compilations

ON_GPU = torch.cuda.is_available()
DTYPE, BOUND = (torch.bfloat16, 7e-3) if ON_GPU else (torch.float32, 2e-5)
HEADS = 4
LENGTHS = (150, 1, 64, 33)

pytestmark = [
    pytest.mark.usefixtures("poisoned"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter reports overflows that are masked
]


@pytest.fixture(autouse=True, params=["triton", *["portable"] * ON_GPU])
def kernels(request, fused, monkeypatch):
    """On an H100, the first takes the Hopper kernels where it can, and the second never does."""
    monkeypatch.setenv("MEGAK3_KERNELS", request.param)
    return request.param


def inputs_for(lengths, dim=128 if ON_GPU else 64, cpu_heads=1, **options):
    heads = HEADS if ON_GPU else cpu_heads  # the interpreter is slow
    return draw(lengths, heads, dim, DTYPE, "cuda" if ON_GPU else "cpu", **options)


def check(found, bound=BOUND):
    # a_log's gradient is one number per head, left over when dt_bias's are weighed and summed.
    assert found.pop("a_log") < 5 * bound
    assert not beyond(found, bound)


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(plan, "segment_chunks", lambda *_: 1)


@pytest.mark.parametrize(("dim", "states"), [(64, False), (128, True)])
def test_matches_the_recurrence(dim, states):
    check(errors(inputs_for(LENGTHS, dim, cpu_heads=128 // dim, states=states), LENGTHS))


def test_another_lower_bound():
    check(errors(inputs_for([70]), [70], lower_bound=-1.5))


@pytest.mark.parametrize("log_gate", [-5.0, -3.0])
def test_strongest_decay(log_gate):
    check(errors(with_log_gate(inputs_for([96]), log_gate), [96]), max(BOUND, 2e-3))


@pytest.mark.parametrize(("lower_bound", "dim", "states"), [(None, 128, True), (-30.0, 64, False)])
def test_gates_without_a_safe_bound(lower_bound, dim, states):
    lengths = (70, 1, 33) if ON_GPU else (70,)
    check(errors(inputs_for(lengths, dim, states=states), lengths, lower_bound=lower_bound))


@pytest.mark.parametrize(("spread", "shift"), [(0.1, 20.0), (40, 0.0), (1e30, 0.0)])
def test_softplus_gate_at_any_decay(spread, shift):
    """Every log-gate near -20; then tokens that erase a channel among tokens that leave it whole."""
    inputs = inputs_for([70])
    inputs["gate"] *= spread
    inputs["dt_bias"].fill_(shift)
    found = errors(inputs, [70], lower_bound=None)
    if spread > 1e3:  # both gradients are exactly zero
        results = run(kda, inputs, [70], lower_bound=None)
        for name in ("gate", "dt_bias", "a_log"):
            assert not results[name].any()
            found[name] = 0
    check(found)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_gradients_of_any_size_survive_the_strongest_decay(size):
    inputs = with_log_gate(inputs_for([64]), -5.0)
    grad = cotangent(inputs["v"])
    plain, scaled = run(kda, inputs, [64], grad), run(kda, inputs, [64], grad * size)
    assert not beyond({name: relative_error(scaled[name] / size, plain[name]) for name in inputs}, 1e-5)


def test_zero_rows_and_saturated_logits():
    inputs = inputs_for([70])
    inputs["q"][3], inputs["k"][5], inputs["v"][64:] = 0, 0, 0
    inputs["beta"][7], inputs["beta"][9], inputs["gate"][11], inputs["gate"][13] = -200, 200, -200, 200
    check(errors(inputs, [70]))


@pytest.mark.parametrize("tokens", [16, pytest.param(2048, marks=pytest.mark.gpu)])
def test_repeated_keys(tokens):
    """Each value undoes the last, so rounding errors add up over the 25 tokens that the decay spans."""
    found = errors(with_repeated_key(inputs_for([tokens])), [tokens])
    assert not beyond({name: found[name] for name in ("out", "k", "v", "beta")}, 2 * BOUND)
    assert not beyond({name: found[name] for name in ("q", "gate")}, 7 * BOUND)


@pytest.mark.parametrize("lower_bound", [-5.0, None])
def test_editing_a_document_leaves_the_others_untouched(lower_bound):
    lengths = (37, 51, 40)
    inputs = with_log_gate(inputs_for(lengths), -0.01)
    edited = inputs | {name: inputs[name].clone() for name in PER_TOKEN}
    for name in PER_TOKEN:
        edited[name][37:88] = float("nan")
    before, after = (run(kda, x, lengths, lower_bound=lower_bound) for x in (inputs, edited))
    for name in ("out", *PER_TOKEN):
        assert torch.equal(before[name][:37], after[name][:37])
        assert torch.equal(before[name][88:], after[name][88:])


@pytest.mark.usefixtures("short_segments")
def test_documents_split_into_segments():
    check(errors(inputs_for([130, 9], cpu_heads=2, states=True), [130, 9]))


@pytest.mark.usefixtures("short_segments")
def test_pieces_joined_by_a_relay_match_the_whole():
    check(errors(inputs_for(LENGTHS), LENGTHS, in_pieces([20, 120, 215])))


def test_backward_keeps_only_the_inputs():
    inputs, kept = {name: x.requires_grad_() for name, x in inputs_for([64]).items()}, []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        kda(**inputs, packing=Packing([64], inputs["q"].device))
    assert sorted(x.data_ptr() for x in kept) == sorted(x.data_ptr() for x in inputs.values())


def test_inputs_need_no_alignment():
    inputs = inputs_for([20])
    shifted = {name: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x) for name, x in inputs.items()}
    packing = Packing([20], inputs["q"].device)
    assert torch.equal(kda(**shifted, packing=packing)[0], kda(**inputs, packing=packing)[0])


def test_slow_path_gives_its_reason(monkeypatch):
    reasons = []
    monkeypatch.setattr("megak3.kernels.backend.report_slow_path", lambda _, why: reasons.append(why))
    check(errors(inputs_for([20], 48), [20]))
    assert len(reasons) == 1 and "head width" in reasons[0]


@pytest.mark.gpu
def test_long_document_with_few_heads():
    def chunked(packing, return_state, initial_state, **inputs):
        return kda_reference(*inputs.values(), initial_state, packing, -5.0, None)

    lengths = (12_000, 77)
    inputs = inputs_for(lengths, 128, states=True)
    inputs["dt_bias"] -= 3
    inputs["beta"] -= 3  # weak writes, so that a state outlives many segments
    assert plan.make_plan(Packing(lengths), HEADS, 132, 2).split
    check(errors(inputs, lengths, judge=chunked))


@pytest.mark.gpu
def test_a_full_chip_repeats_bit_for_bit():
    lengths = (1000, 24, 700)
    inputs = draw(lengths, 96, 128, DTYPE, "cuda")
    first, *others = (run(kda, inputs, lengths) for _ in range(3))
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)


@pytest.mark.gpu
def test_changing_lengths_compile_nothing():
    from megak3.kernels.kda._portable import gradients, prepare, scan, scan_back
    from megak3.kernels.kda._segments import compose

    def step(lengths):
        run(kda, inputs_for(lengths), lengths)
        return compilations(prepare, scan, scan_back, compose, gradients)

    step([100])
    warm, rng = step([20_000]), random.Random(0)
    for _ in range(20):
        assert step([rng.randint(1, 10 ** rng.randint(0, 4)) for _ in range(rng.randint(1, 4))]) == warm


@pytest.mark.gpu
def test_a_row_beyond_32_bit_offsets():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 52 * 2**30:
        pytest.skip("needs 52 GiB of free GPU memory")
    tail = 300
    rows = torch.randn(180_000, 96, 128, dtype=DTYPE, device="cuda")
    # One buffer stands in for q, k, v, the gate and the output's gradient, to save memory.
    inputs = draw([1], 96, 128, DTYPE, "cuda") | dict.fromkeys(PER_TOKEN, rows)
    inputs["beta"] = rows[..., 0].contiguous()
    whole = run(kda, inputs, [len(rows) - tail, tail], rows)
    alone = run(kda, inputs | {name: inputs[name][-tail:] for name in PER_TOKEN}, [tail], rows[-tail:])
    for name in ("out", *PER_TOKEN):
        assert torch.equal(whole[name][-tail:], alone[name]), name
