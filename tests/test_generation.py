"""Cached and speculative generation against the full forward pass, and the draft model's training."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from megak3 import Layout, OptimizerConfig
from megak3.engine.launch import join_job
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError
from megak3.inference import Engine, Request
from megak3.kernels.few_experts import few_experts
from megak3.kernels.kda import kda
from megak3.kernels.kda.step import kda_steps
from megak3.kernels.packing import Packing
from megak3.layers import IGNORE, KDAConfig, MLAConfig, MoEConfig, moe
from megak3.layers.moe import Router
from megak3.model import K3_SMALL, LoraConfig
from megak3.parallel import Mesh
from megak3.posttrain import Sample, Sampling, draft, draft_training, generate
from tests.compare import relative_error
from tests.equivalence import MICRO, RECIPE, difference_from_one_process, row
from tests.ranks import run_ranks

SMALL = replace(MICRO, num_layers=3, mla_layers=(1,), attn_res_block=1, mtp=True, draft=True)
FEW_TOKENS = replace(SMALL, vocab_size=4, pad_token_id=None)  # so that an untrained draft is often right
OTHER_FORMS = replace(
    MICRO,
    attn_res_block=None,
    kda=KDAConfig(num_heads=2, head_dim=8, conv_taps=2, gate_lower_bound=None, full_rank_gate=False),
    mla=MLAConfig(2, q_rank=None, kv_rank=8, key_dim=6, shared_key_dim=0, value_dim=4, output_gate=False),
)
PROMPTS = [[1], [2, 3, 0, 1, 1, 2, 3] * 3, [3, 2], [1]]


def random_model(config, mesh=None, dtype="float64"):
    trainer = Trainer(replace(RECIPE, model=config, dtype=dtype), mesh or Mesh())
    trainer.initialize()
    if config.draft:
        fuse = trainer.model.head.mtp.fuse
        fuse.data.copy_(torch.randn(fuse.shape, generator=torch.Generator().manual_seed(0)) * 0.1)
    return trainer.model


def samples(limit=9):
    return [Sample(prompt, limit + key, key) for key, prompt in enumerate(PROMPTS)]


def full_log_probs(model, sample):
    with model.inference():
        logits = model(torch.tensor([[*sample.prompt, *sample.tokens]]))[0, len(sample.prompt) - 1 : -1]
    return logits.double().log_softmax(1).cpu()[range(len(logits)), sample.tokens]


def assert_follows_the_model(model, batch):
    for sample in batch:
        actual = torch.tensor(sample.log_probs, dtype=torch.float64)
        torch.testing.assert_close(actual, full_log_probs(model, sample), rtol=0, atol=1e-10)


@pytest.mark.parametrize("config", [MICRO, OTHER_FORMS], ids=["k3", "other forms"])
def test_cached_generation_equals_the_full_forward_pass(config):
    model, batch = random_model(config), samples()
    generate(model, batch)
    assert [len(sample.tokens) for sample in batch] == [9, 10, 11, 12]
    assert batch[0].tokens != batch[3].tokens[:9]
    assert_follows_the_model(model, batch)
    assert model.training and not any(buffer.any() for buffer in model.buffers())  # no router statistics


def test_samples_of_one_prompt_share_its_prefill():
    model, seen = random_model(SMALL), []
    model.units[0].register_forward_hook(lambda unit, inputs, output: seen.append(len(output)))
    generate(model, [Sample(PROMPTS[1], 2, key) for key in range(5)])
    assert seen == [len(PROMPTS[1]), 5]


def test_a_sample_is_the_same_alone_paused_or_stopped():
    model, together, paused = random_model(SMALL), samples(), samples()
    generate(model, together)
    generate(model, paused, until=lambda: len(paused[0].tokens) >= 3)
    assert [len(sample.tokens) for sample in paused] == [3] * 4
    generate(model, paused[1:2])
    assert paused[1].tokens == together[1].tokens
    generate(model, paused[2:3], stop={stop := together[2].tokens[5]})
    assert (
        paused[2].stopped and paused[2].tokens == together[2].tokens[: together[2].tokens.index(stop, 3) + 1]
    )


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    p = Sampling(top_p=0.7).probabilities(torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log())
    torch.testing.assert_close(p, torch.tensor([[0, 2 / 3, 0, 1 / 3]]))


@pytest.mark.parametrize("depth", [1, 4])
def test_greedy_speculative_decoding_gives_the_same_tokens(depth):
    model, plain, fast = random_model(FEW_TOKENS), samples(), samples()
    generate(model, plain, sampling=Sampling(0))
    acceptance = generate(model, fast, sampling=Sampling(0), draft=depth)
    assert 0 < acceptance.accepted < acceptance.drafted
    assert [sample.tokens for sample in fast] == [sample.tokens for sample in plain]


def test_speculative_sampling_keeps_the_distribution():
    model, count = random_model(FEW_TOKENS), 3000
    batch = [Sample([2, 1], 4, key) for key in range(count)]
    assert 0.1 < generate(model, batch, draft=2).rate < 0.9
    assert_follows_the_model(model, batch[:8])
    texts = torch.cartesian_prod(*[torch.arange(4)] * 4)
    with model.inference():
        logits = model(torch.cat([torch.tensor([[2, 1]]).expand(256, 2), texts], dim=1))[:, 1:-1]
    expected = logits.softmax(2).gather(2, texts[..., None]).prod(1)[:, 0] * count
    found = (torch.tensor([s.tokens for s in batch]) @ 4 ** torch.arange(3, -1, -1)).bincount(minlength=256)
    common = expected > 5
    chi_square, cells = ((found - expected).square() / expected)[common].sum(), common.sum()
    assert cells > 30 and chi_square < cells + 4 * (2 * cells) ** 0.5


def generate_on_rank(depth):
    with join_job(Layout(ep=2), "cpu") as mesh:
        batch = samples(4) if mesh.rank else []
        generate(random_model(FEW_TOKENS, mesh), batch, draft=depth)
        return [sample.tokens for sample in batch]


def test_an_idle_rank_serves_its_experts():
    generate(random_model(FEW_TOKENS), batch := samples(4), draft=2)
    assert run_ranks(2, generate_on_rank, 2) == [[], [sample.tokens for sample in batch]]


@pytest.mark.parametrize("prompt, depth", [([], 0), ([48], 0), ([1], 2)])
def test_bad_requests_are_refused(prompt, depth):
    with pytest.raises(ConfigError, match=r"prompt|MTP"):
        generate(random_model(MICRO), [Sample(prompt, 1)], draft=depth)


def test_a_batch_for_a_prompt_and_a_lone_stop_id_are_refused():
    with pytest.raises(ConfigError, match="one row of ids"):
        generate(random_model(MICRO), [Sample(torch.tensor([[1, 2]]), 1)])
    with pytest.raises(ConfigError, match="stop=2 must be a set"):
        generate(random_model(MICRO), [Sample([1], 1)], stop=2)


@pytest.mark.parametrize("limit", [5, 6])
def test_a_text_beyond_the_models_length_gets_a_warning(limit, caplog):
    generate(random_model(replace(MICRO, max_positions=8)), [sample := Sample([1, 2, 3], limit)])
    assert len(sample.tokens) == limit and ("beyond the 8 " in caplog.text) == (limit == 6)


@pytest.mark.parametrize("bound", [-5.0, None])
@pytest.mark.parametrize("counts", [None, [1, 3]])
def test_the_step_kernel_equals_the_chunked_recurrence(counts, bound, fused, monkeypatch):
    torch.manual_seed(0)
    dim, lengths = 128 if fused.type == "cuda" else 16, counts or [3, 3]
    inputs = [*torch.randn(4, 2, 3, 2, dim), torch.randn(2, 3, 2)]
    rest = torch.randn(2), torch.randn(2 * dim), torch.randn(2, 2, dim, dim)
    out, state = kda_steps(
        *(x.to(fused) for x in (*inputs, *rest)), bound, counts and torch.tensor(counts, device=fused)
    )
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")
    kept = torch.arange(3) < torch.tensor(lengths)[:, None]
    expected = kda(
        *(x[kept] for x in inputs),
        *rest[:2],
        Packing(lengths),
        lower_bound=bound,
        initial_state=rest[2],
        return_state=True,
    )
    torch.testing.assert_close((out.cpu()[kept], state.cpu()), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_fused_generation_is_as_close_to_float32_as_the_full_forward_pass(monkeypatch, caplog):
    model = random_model(replace(K3_SMALL, num_layers=4, mtp=True), Mesh(device="cuda"), "bfloat16")
    for router in (layer for layer in model.modules() if isinstance(layer, Router)):
        router.bias[:4] = 2  # so that rounding cannot change a route
    batches = [[Sample(list(b"Some text. " * n), 40, n) for n in (1, 2, 20, 21)] for _ in range(2)]
    for batch, depth in zip(batches, (0, 3), strict=True):
        generate(model, batch, draft=depth)
    full = [torch.cat([full_log_probs(model, sample) for sample in batch]) for batch in batches]
    assert "slow path" not in caplog.text
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")
    for batch, uncached in zip(batches, full, strict=True):
        exact = torch.cat([full_log_probs(model.float(), sample) for sample in batch])
        cached = torch.tensor([x for sample in batch for x in sample.log_probs])
        assert (cached - exact).abs().mean() < 1.5 * (uncached - exact).abs().mean() < 0.1


def drafted_states(model, text, prompt, script):
    """The draft's states at each depth of each pass, while the model is made to write `text`.

    `script` has the draft's guesses in each pass.
    """
    engine, states, depth = Engine(model, cache_tokens=64, draft=len(script[0]), block=4), [], len(script[0])
    engine.submit(Request(text[:prompt], 32, temperature=0))
    logits, hot = engine.runner.copy.logits, torch.eye(model.config.vocab_size, dtype=torch.float64)
    wanted = [text[prompt : prompt + 1]]

    def scripted(hidden):
        states.append(hidden)
        return logits(hidden) * 0 + hot[wanted.pop(0)]

    engine.runner.copy.logits = scripted
    while wanted:
        engine.step()
    length, found = prompt + 1, []
    for guesses in script:
        wanted += [[token] for token in guesses] + [text[length : length + depth + 1]]
        length += len(engine.step()[0].tokens)
        found.append(torch.cat(states[-1 - depth : -1]))
    return found


def test_the_unrolled_draft_is_the_draft_that_generates(monkeypatch):
    monkeypatch.setattr(draft, "QUERIES_AT_ONCE", 4)
    model, batch = random_model(SMALL), row([5, 14], 0)
    text = batch.tokens[5:].tolist()
    with model.inference():
        sources = model.sources(batch)
        unrolled = draft.unroll(model.head, sources, model.head(sources, batch), batch, 3)
    # The first pass keeps two guesses, and the second none.
    script = [[*text[6:8], text[8] ^ 1], [text[9] ^ 1, 0, 0], text[10:13]]
    first, second, third = drafted_states(model, text, 5, script)
    expected = [x[5 + 4] for x in unrolled] + [unrolled[0][5 + 7]] + [x[5 + 8] for x in unrolled]
    actual = torch.cat([first, second[:1], third])
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=1e-10)


def test_the_lk_loss_and_its_gradient_follow_the_definition(monkeypatch):
    monkeypatch.setattr(draft, "LOGITS_AT_ONCE", 48 * 5)
    model, batch, objective = random_model(SMALL), row([2, 6, 5], 0), draft.DraftAcceptance(3)
    model.head.weight.requires_grad_(False)
    head, sources = model.head, [x.detach() for x in model.sources(batch)]
    loss, _ = objective.sums(head, sources, batch)
    monkeypatch.setattr(draft._Recomputed, "apply", lambda function, *inputs: function(*inputs))
    p = head.logits(head(sources, batch)).softmax(1)
    terms = [
        -torch.minimum(head.logits(states).softmax(1)[t], p[t + depth]).sum().log()
        for depth, states in enumerate(draft.unroll(head, sources, head(sources, batch), batch, 3), 1)
        for t in range(13 - depth)
        if IGNORE not in batch.targets[t : t + depth + 1]
    ]
    assert objective.counts(batch)[0] == len(terms) == 15
    weights = [head.mtp.fuse, head.mtp.mixer.kv_down, head.mtp.mixer.q_up]
    actual, expected = ([x, *torch.autograd.grad(x, weights)] for x in (loss, sum(terms)))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


DRAFT = draft_training(replace(RECIPE, model=FEW_TOKENS, optimizer=OptimizerConfig(lr=0.03), steps=2), 2)


def test_draft_training_raises_acceptance_and_changes_only_the_draft():
    trainer = Trainer(replace(DRAFT, data=replace(DRAFT.data, micro_batch=4), steps=20), Mesh())
    trainer.initialize()
    model, before = trainer.model, [p.clone() for p in trainer.model.parameters()]
    model.units[1].register_forward_hook(lambda unit, inputs, output: graphs.append(output.requires_grad))
    graphs, rates = [], []
    for steps in (range(0), range(1, 21)):
        for step in steps:
            trainer.step(step)
        rates.append(generate(model, [Sample([1, 2], 12, key) for key in range(64)], draft=2).rate)
    assert rates[1] > rates[0] + 0.1 and not any(graphs)
    changed = {p for p, old in zip(model.parameters(), before, strict=True) if not p.equal(old)}
    assert changed == set(model.head.mtp.parameters())


def test_draft_training_is_the_same_on_four_ranks():
    error, name = difference_from_one_process(replace(DRAFT, layout=Layout(pp=2, ep=2, zero=2)), 4)
    assert error < 1e-8, name


def test_a_subclass_of_sampling_still_sets_the_distribution():
    class Odd(Sampling):
        def probabilities(self, logits):
            return super().probabilities(logits.where(torch.arange(logits.shape[1]) % 2 == 1, -torch.inf))

    generate(random_model(FEW_TOKENS), batch := samples(4), sampling=Odd(), draft=2, stop={None})
    assert {token for sample in batch for token in sample.tokens} == {1, 3}


def test_arguments_that_the_first_release_took_still_work(monkeypatch):
    model = random_model(FEW_TOKENS)

    def tokens(prompt=(1, 2), limit=40, **settings):
        generate(model, [sample := Sample(prompt, limit, 2)], **{"stop": {3}} | settings)
        return sample.tokens

    class Own:
        probabilities = staticmethod(lambda logits: logits.softmax(-1))

    monkeypatch.setattr("megak3.inference.engine.host_memory", lambda: 2**20)
    expected = tokens()
    assert 1 < len(expected) < 40
    assert tokens(limit=10**12) == tokens(limit=float("inf")) == tokens(sampling=Own()) == expected
    assert tokens(limit=1.5) == expected[:2]
    assert (
        tokens([*torch.tensor([1, 2])], stop=torch.tensor([3]), sampling=Sampling(torch.ones(()))) == expected
    )
    assert tokens(stop=range(3, 5000), draft=2) == tokens(draft=2)
    monkeypatch.setattr("megak3.inference.generation._room", lambda *_: 6)
    with pytest.raises(ConfigError, match="filled the cache's 6 tokens"):
        tokens(stop=())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qat": True},
        {"lora": LoraConfig(1, targets=("mlp",), packed=True)},
        {"lora": LoraConfig(3, packed=True)},
        {"lora": LoraConfig(3, share_latent=True)},
    ],
)
def test_the_kernels_for_few_tokens_compute_what_the_layer_does(changes, fused, monkeypatch):
    config = replace(MICRO, num_layers=2, mla_layers=(), moe=MoEConfig(4, 2, expert_width=32, latent_size=32))
    trainer = Trainer(replace(RECIPE, model=config, dtype="float32", **changes), Mesh(device=fused))
    monkeypatch.setenv("MEGAK3_KERNELS", "reference")
    trainer.initialize()
    for factor in (x for name, x in trainer.model.named_parameters() if name.endswith(".b")):
        factor.data.normal_(std=0.01)  # or the adapters would add nothing
    layer, x = trainer.model.units[4].body, torch.randn(2, 24, generator=torch.Generator().manual_seed(0))
    batch, calls = row([2], 0).to(fused), []
    with trainer.model.inference():
        expected = layer(x.to(fused), batch)
        monkeypatch.setenv("MEGAK3_KERNELS", "triton")
        monkeypatch.setattr(moe, "few_experts", lambda *args: calls.append(1) or few_experts(*args))
        actual = layer(x.to(fused), replace(batch, cache=SimpleNamespace(routed=lambda *_: None)))
    assert calls and relative_error(actual, expected) < 1e-5
