"""Routing replay: the experts that the sampler chose, and training on them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megak3 import Layout
from megak3.engine.launch import join_job
from megak3.engine.store import MemoryConfig
from megak3.errors import ConfigError
from megak3.inference import Engine, Request
from megak3.kernels.packing import Packing
from megak3.layers import Batch
from tests.equivalence import RECIPE, RaggedFeed, difference_from_one_process
from tests.ranks import run_ranks
from tests.test_engine import assert_no_leak, assert_uncached, engine_of, finish, model_of
from tests.test_generation import FEW_TOKENS, SMALL


@torch.no_grad()
def uncached_routes(model, text):
    found = []
    hooks = [x.register_forward_hook(lambda _, __, y: found.append(y[0])) for x in model.number_routers()]
    model(torch.tensor([text[:-1]]))
    for hook in hooks:
        hook.remove()
    return torch.stack(found, dim=1).numpy()


def two_turns(model, draft):
    """The second finds the first on the host."""
    engine = engine_of(model, cache_tokens=900, host_tokens=10**5, draft=draft, piece=11, routes=True)
    texts, found = [[1, 2, 0, 3] * 4, [2]], []
    for starts in ([0, 1], [3, 0]):
        requests = [Request(x, 1 + 4 * n, seed=n, routes_from=starts[n]) for n, x in enumerate(texts)]
        for text, start, output in zip(texts, starts, finish(engine, *requests), strict=True):
            text += output.tokens
            found.append((list(text), start, output.routes, output.cached_tokens))
        engine.cache.release(engine.cache.allocate(engine.free_pages))
    return found


class RoutedFeed(RaggedFeed):
    def train(self, step):
        def routed(batch):
            chance = torch.Generator().manual_seed(0)
            table = torch.rand(48, 4, RECIPE.model.moe.num_experts, generator=chance).argsort()[..., :2]
            table[::3] = -1
            return replace(batch, extras={"routes": table[batch.tokens].short()})

        return [routed(batch) for batch in super().train(step)]


LAYOUTS = [(Layout(pp=2, vp=2, tp=2, ep=2), 2), (Layout(pp=4), 0)]


def on_layouts():
    found = []
    for layout, draft in LAYOUTS:
        with join_job(layout, "cpu") as mesh:
            found.append(two_turns(model_of(FEW_TOKENS, mesh), draft))
    return found


def test_routes_are_the_full_passs_on_any_layout_through_hits_drafts_and_the_host():
    model = model_of(FEW_TOKENS)
    for turns in [two_turns(model, 2), *(each for rank in run_ranks(4, on_layouts) for each in rank)]:
        assert [hit for *_, hit in turns] == [0, 0, 16, 5]
        for text, start, routes, _ in turns:
            assert routes.dtype == np.int16
            np.testing.assert_array_equal(routes, uncached_routes(model, text)[start:], strict=False)
    with pytest.raises(ConfigError, match="routes=True"):
        engine_of(model).submit(Request([1], 1, routes_from=0))


def test_given_routes_act_as_a_bias_that_forces_them():
    model, tokens, results = model_of(), torch.arange(1, 8), []
    forced = torch.tensor([[3, 0], [1, 2]])

    def run(extras):
        model.zero_grad()
        hidden = model.hidden(Batch(tokens, tokens, Packing([7]), extras))
        hidden.sin().sum().backward()
        results.append([hidden, *(p.grad for p in model.parameters() if p.grad is not None)])

    run({})
    run({"routes": torch.full((7, 2, 2), -1)})
    run({"routes": forced.expand(7, -1, -1)})
    for router, ids in zip(model.number_routers(), forced, strict=True):
        router.bias.data[ids] = 5
    run({})
    torch.testing.assert_close(results[1::2], results[::2], rtol=0, atol=1e-12)
    assert not torch.allclose(results[0][0], results[2][0])


def test_replay_gives_one_processs_gradients_under_a_layout_with_recomputation():
    layout, memory = Layout(pp=2, tp=2, ep=2), MemoryConfig(recompute=("moe",))
    recipe = replace(RECIPE, feed=RoutedFeed, steps=1, layout=layout, memory=memory)
    error, name = difference_from_one_process(recipe, 4)
    assert error < 1e-8, name


@pytest.mark.parametrize("row", [[1, 1], [0, -1], [0, 10**4], [-2, -2], [0, 1, 2]])
def test_bad_routes_are_refused(row):
    tokens = torch.arange(3)
    with pytest.raises(ConfigError, match="routes"):
        model_of().check_routes(
            Batch(tokens, tokens, Packing([3]), {"routes": torch.tensor([[row] * 2] * 3)})
        )


def test_an_engine_sleeps_through_an_update_and_takes_what_its_sequences_need():
    model, request = model_of(SMALL), Request(range(1, 12), 6)
    engine = Engine(model, sequences=3, max_length=20)
    numbers = [engine.submit(replace(request, prompt=range(n, n + 11))) for n in (1, 2, 3)]
    before = [x.tokens[0] for x in engine.step()]
    assert len(before) == 3 and engine.total_pages < 40
    engine.sleep()
    assert not engine.cache.pool.memory.numel()
    with pytest.raises(ConfigError, match="wake"):
        engine.step()
    model.load_state_dict(model_of(seed=1).state_dict())
    engine.wake()
    after = [x for _ in range(6) for x in engine.step() if x.request == numbers[0]]
    tokens, logprobs = [x.tokens[0] for x in after], [x.logprobs[0] for x in after]
    assert len(tokens) == 5
    assert_uncached(model, Request([*request.prompt, before[0]], 5), tokens, logprobs)
    assert_no_leak(engine)
