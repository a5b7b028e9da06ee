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
    pytest.mark.usefixtures("fused", "poisoned"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter reports overflows that are masked
]


def inputs_for(lengths, dim=64, cpu_heads=1, **options):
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


def test_editing_a_document_leaves_the_others_untouched():
    lengths = (37, 51, 40)
    inputs = with_log_gate(inputs_for(lengths), -0.01)
    edited = inputs | {name: inputs[name].clone() for name in PER_TOKEN}
    for name in PER_TOKEN:
        edited[name][37:88] = float("nan")
    before, after = run(kda, inputs, lengths), run(kda, edited, lengths)
    for name in ("out", *PER_TOKEN):
        assert torch.equal(before[name][:37], after[name][:37])
        assert torch.equal(before[name][88:], after[name][88:])


@pytest.mark.usefixtures("short_segments")
def test_documents_split_into_segments():
    check(errors(inputs_for([130, 9], 128 if ON_GPU else 64, cpu_heads=2, states=True), [130, 9]))


@pytest.mark.usefixtures("short_segments")
def test_pieces_joined_by_a_relay_match_the_whole():
    check(errors(inputs_for(LENGTHS), LENGTHS, in_pieces([20, 120, 215])))


def test_backward_keeps_only_the_inputs():
    inputs, kept = {name: x.requires_grad_() for name, x in inputs_for([64]).items()}, []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        kda(**inputs, packing=Packing([64], inputs["q"].device))
    assert sorted(x.data_ptr() for x in kept) == sorted(x.data_ptr() for x in inputs.values())


@pytest.mark.parametrize(
    ("dim", "lower_bound", "reason"), [(48, -5.0, "head width"), (64, None, "gate"), (64, -9.0, "gate")]
)
def test_slow_path_gives_its_reason(monkeypatch, dim, lower_bound, reason):
    reasons = []
    monkeypatch.setattr("megak3.kernels.backend.report_slow_path", lambda _, why: reasons.append(why))
    check(errors(inputs_for([20], dim), [20], lower_bound=lower_bound))
    assert len(reasons) == 1 and reason in reasons[0]


@pytest.mark.parametrize("seed", range(20))
def test_plan_covers_every_token_once(seed):
    rng = random.Random(seed)
    packing = Packing(rng.choice([1, 64, rng.randint(1, 20_000)]) for _ in range(rng.randint(1, 6)))
    made = plan.make_plan(packing, rng.choice([2, 16, 96, 200]), processors=132)
    chunks, segments = made.chunks.tolist(), sorted(made.segments.tolist())
    for pieces in (chunks, [segment[2:] for segment in segments]):
        starts = [start for start, _ in pieces]
        assert [0, *(start + length for start, length in pieces)] == [*starts, packing.tokens]
        assert set(packing.bounds[:-1]) <= set(starts)
    assert all(0 < length <= plan.CHUNK for _, length in chunks)
    assert all(chunks[chunk][0] == start for _, chunk, start, _ in segments)
    assert [segments[at][2] for at in made.documents[:-1]] == list(packing.bounds[:-1])


@pytest.mark.gpu
def test_long_document_with_few_heads():
    def chunked(packing, return_state, initial_state, **inputs):
        return kda_reference(*inputs.values(), initial_state, packing, -5.0, None)

    lengths = (12_000, 77)
    inputs = inputs_for(lengths, 128, states=True)
    inputs["dt_bias"] -= 3
    inputs["beta"] -= 3  # weak writes, so that a state outlives many segments
    assert plan.make_plan(Packing(lengths), HEADS, 132).split
    check(errors(inputs, lengths, judge=chunked))


@pytest.mark.gpu
def test_changing_lengths_compile_nothing():
    from megak3.kernels.kda._fused import compose, gradients, prepare, scan, scan_back

    def step(lengths):
        run(kda, inputs_for(lengths), lengths)
        return compilations(prepare, scan, scan_back, compose, gradients)

    step([100])
    warm, rng = step([20_000]), random.Random(0)
    for _ in range(20):
        assert step([rng.randint(1, 10 ** rng.randint(0, 4)) for _ in range(rng.randint(1, 4))]) == warm


@pytest.mark.gpu
def test_offsets_beyond_2_to_the_31():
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
