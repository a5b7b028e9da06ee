"""The generation engine: its prefix cache under pressure, its layouts, its images and its requests."""

import random
from dataclasses import replace

import pytest
import torch

from megak3 import Layout, Recipe
from megak3.data.order import draw
from megak3.engine.launch import join_job
from megak3.engine.trainer import Trainer
from megak3.errors import ConfigError, TrainingError
from megak3.inference import Engine, Request, Sample, Sampling, generate
from megak3.inference.pool import Geometry, Pool
from megak3.inference.prefixes import PrefixCache, Text
from megak3.inference.runner import Padded
from megak3.inference.sampling import uniforms
from megak3.inference.scheduler import Job, Scheduler
from megak3.kernels.packing import Packing
from megak3.layers import Batch, Cached, CacheSpec
from megak3.layers.batch import VisualTokens
from megak3.layers.image import Grid, Image, Window
from megak3.model import K3_SMALL, K3_TINY, LoraConfig, build_model, k3_block
from megak3.parallel import Mesh
from megak3.parallel.init import initialize
from megak3.parallel.sharding import materialize, pieces_of
from tests.equivalence import RaggedFeed
from tests.ranks import run_ranks
from tests.test_custom_layers import convolution_block, example_block
from tests.test_generation import FEW_TOKENS, OTHER_FORMS, SMALL
from tests.test_vision import TOWER


def model_of(config=SMALL, mesh=None, block=k3_block, seed=0):
    model = build_model(config, mesh, dtype=torch.float64, block=block)
    materialize(model, model.mesh.device)
    initialize([piece for p in model.parameters() for piece in pieces_of(p)], seed, model.mesh.device)
    return model.eval()


def engine_of(model, **settings):
    """Its pool is full of NaN, so that a read of an unwritten place shows."""
    engine = Engine(model, **{"cache_tokens": 400, "block": 8} | settings)
    engine.cache.pool.memory[engine.cache.pool.geometry.scratch_pages :] = 255
    return engine


def finish(engine, *requests):
    """Each request's outputs, joined."""
    outputs = {engine.submit(request): None for request in requests}
    while engine.busy:
        for output in engine.step():
            if whole := outputs[output.request]:
                for name in ("tokens", "logprobs", "top_logprobs"):
                    setattr(output, name, getattr(whole, name) + getattr(output, name))
            outputs[output.request] = output
    return list(outputs.values())


@torch.no_grad()
def uncached_logits(model, request, tokens, routes=None):
    ids, visual = torch.tensor([*request.prompt, *tokens], device=model.mesh.device), None
    extras = {} if routes is None else {"routes": torch.from_numpy(routes)[[*range(len(routes)), 0]].to(ids)}
    if images := request.images:
        rows = [model.vision(x.patches, [Window(x.shown.grid, range(len(x.patches)))]) for x in images]
        visual = VisualTokens(
            torch.cat([x.start + torch.arange(len(x.patches)) for x in images]), torch.cat(rows)
        )
    hidden = model.hidden(Batch(ids, ids, Packing([len(ids)], ids.device), extras, visual=visual))
    return model.head.logits(hidden[len(request.prompt) - 1 : -1]).double().cpu()


def assert_uncached(model, request, tokens, logprobs):
    expected = uncached_logits(model, request, tokens).log_softmax(1)[range(len(tokens)), tokens]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-9, rel=0)


def assert_no_leak(engine):
    assert engine.free_pages == engine.total_pages
    engine.invalidate()
    assert (engine.cache.empty, engine.cache.on_host) == (engine.total_pages, 0)


def converse(engine, seed, people=5, turns=3):
    """Conversations that come and go at random, from one system prompt. Returns each finished turn."""
    chance, size = random.Random(seed), engine.vocabulary
    system, talking, finished = chance.choices(range(size), k=11), {}, []
    idle = [([*system, *[n % size] * (1 + n)], 0, turns) for n in range(people)]
    while idle or talking:
        if idle and chance.random() < 0.7:
            history, known, left = idle.pop(chance.randrange(len(idle)))
            prompt = history + chance.choices(range(size), k=chance.randrange(12))
            request = Request(
                prompt, chance.randint(1, 14), stop_ids={0} if left % 2 else (), seed=len(prompt)
            )
            talking[engine.submit(request)] = request, known, left, [], []
        for output in engine.step():
            request, known, left, tokens, logprobs = talking[output.request]
            tokens += output.tokens
            logprobs += output.logprobs
            if output.finish or chance.random() < 0.04:
                engine.cancel(output.request)
                del talking[output.request]
                finished.append((request, tokens, logprobs, known, output.cached_tokens))
                history = [*request.prompt, *tokens]
                idle += [(history, len(history) - 1, left - 1)] * (left > 1)
    return finished


@pytest.mark.parametrize(
    ("config", "draft", "host"),
    [(SMALL, 0, 10**4), (FEW_TOKENS, 2, 10**4), (SMALL, 0, 300), (FEW_TOKENS, 2, 0)],
)
def test_random_conversations_through_a_small_pool(config, draft, host):
    model = model_of(config)
    engine = engine_of(model, cache_tokens=330, host_tokens=host, draft=draft, piece=13)
    turns = converse(engine, seed=host + draft)
    for request, tokens, logprobs, _, _ in turns:
        assert_uncached(model, request, tokens, logprobs)
    again = sum(max(0, known - hit) for *_, known, hit in turns)
    if host > 1000:
        assert not again and engine.cache.on_host
        assert engine.prefilled == sum(len(request.prompt) - hit for request, *_, hit in turns)
    else:
        assert again and engine.cache.on_host <= engine.cache.host_room
    assert_no_leak(engine)


@pytest.mark.parametrize("host", [0, 1000])
def test_texts_that_outgrow_the_pool_take_turns_and_keep_their_tokens(host):
    model = model_of(replace(SMALL, mla=replace(SMALL.mla, kv_rank=70)))  # for short pages
    page = engine_of(model).cache.pool.geometry.page_tokens
    requests = [Request([n + 1] * 2, 3 * page + 3, seed=n) for n in range(2)]
    small = engine_of(model, cache_tokens=4 * page, host_tokens=host)
    tight, roomy = finish(small, *requests), finish(engine_of(model, cache_tokens=2000), *requests)
    assert small.scheduler.preemptions and [x.tokens for x in tight] == [x.tokens for x in roomy]
    assert (small.prefilled == 4) == bool(host)
    assert_no_leak(small)


def test_admitting_by_room_takes_no_more_steps_than_a_fixed_limit():
    model, chance = model_of(replace(SMALL, mla=replace(SMALL.mla, kv_rank=70))), random.Random(0)
    requests = [Request([n + 1] * 2, chance.randint(2, 40), seed=n) for n in range(10)]

    def steps(limit):
        engine, queue = engine_of(model, cache_tokens=96, host_tokens=1000), requests[::-1]
        running = count = 0
        while queue or engine.busy:
            while queue and running < limit:
                engine.submit(queue.pop())
                running += 1
            running, count = running - sum(bool(x.finish) for x in engine.step()), count + 1
        assert engine.prefilled == 20  # a text that steps back is not computed again
        return count

    assert steps(len(requests)) <= min(map(steps, (2, 3, 4, 5)))


def test_a_hit_is_the_longest_boundary_with_a_state_and_nothing_goes_to_the_host_unasked():
    model, text = model_of(), list(range(1, 41))
    engine = engine_of(model, cache_tokens=2000, host_tokens=2000)
    prompts = [text[:29], [*text[:27], 0], [*text[:20], 0, *text], [*text[:19], 0], text[:29]]
    outputs = [finish(engine, Request(prompt, 2))[0] for prompt in prompts]
    # The third finds the latents of 16 tokens but no state, and leaves one there for the fourth.
    assert [output.cached_tokens for output in outputs] == [0, 24, 0, 16, 29]
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_uncached(model, Request(prompt, 2), output.tokens, output.logprobs)
    assert not engine.cache.on_host


def test_new_weights_reach_the_cache_and_the_requests_in_progress():
    model, request = model_of(), Request(range(1, 12), 6)
    engine = engine_of(model)
    engine.submit(request)
    before = [engine.step()[0].tokens[0] for _ in range(2)]
    model.load_state_dict(model_of(seed=1).state_dict())
    engine.invalidate()
    after = [engine.step() for _ in range(5)]
    after = [output for outputs in after for output in outputs]
    tokens, logprobs = [x.tokens[0] for x in after], [x.logprobs[0] for x in after]
    assert len(tokens) == 4
    assert_uncached(model, Request([*request.prompt, *before], 4), tokens, logprobs)


def toy_scheduler(pages, host=0):
    """No model: two layers' states take a page each, and a page holds four tokens."""
    state, token = Cached((8,), torch.int64), Cached((2,), torch.int64)
    specs = {"a": CacheSpec({"state": state}), "b": CacheSpec({"state": state}, {"token": token})}
    geometry = Geometry([specs], 0, 0, grain=4)
    assert (geometry.page_tokens, geometry.state_pages) == (4, 2)
    return Scheduler(PrefixCache(Pool(geometry, geometry.scratch_pages + pages, torch.device("cpu")), host))


def enter(scheduler, prompt, number=0):
    scheduler.waiting.append(job := Job(number, Request(prompt, 1), Text(prompt, (), 4)))
    return job


def serve(scheduler, prompt):
    """Fills its new pages with its first token, as a pass would fill them with their contents."""
    job = enter(scheduler, prompt)
    while pieces := scheduler.pieces(100):
        for page in job.state + job.pages[job.cached // 4 :]:
            scheduler.cache.pool.memory[page.slot] = prompt[0]
        scheduler.advance(*pieces[0])
    scheduler.retire(job)
    return job.hit


@pytest.mark.parametrize("host", [0, 20])
def test_a_hit_is_pinned_before_anything_is_allocated(host):
    scheduler = toy_scheduler(10, host)
    for token in (1, 2, 3)[: 3 if host else 2]:  # the first is the next to be evicted, or is on the host
        serve(scheduler, [token] * 8)
    job = enter(scheduler, [1] * 9)
    scheduler.pieces(100)
    assert job.hit == 8 and len({page.slot for page in job.pages + job.state}) == 5
    assert (scheduler.cache.pool.memory[[page.slot for page in job.pages[:2] + job.state]] == 1).all()


def test_a_prefix_is_hidden_until_its_pass_and_its_copies_are_queued():
    scheduler, prompt, seen = toy_scheduler(20), [1] * 8, []
    first, second, cache = enter(scheduler, prompt, 0), enter(scheduler, prompt, 1), scheduler.cache
    cache.pool.copy = lambda *_: seen.append(cache.find(second.text, 8))
    assert scheduler.pieces(100) == [(first, 8)] and not cache.find(second.text, 8) and not second.pages
    scheduler.advance(first, 8)
    assert seen == [None, None]
    assert scheduler.pieces(100) == [] and second.hit == 8


@pytest.mark.parametrize("host", [0, 2, 3])
def test_a_boundarys_states_are_evicted_together(host):
    scheduler = toy_scheduler(7, host)
    serve(scheduler, [1] * 4)
    cache, text = scheduler.cache, Text([1] * 4, (), 4)
    taken = cache.allocate(5)  # one more than are empty
    assert cache.empty == 2 and cache.on_host == (3 if host == 3 else 0)
    assert bool(cache.find(text, 4)) == (host == 3)
    cache.release(taken)


def test_a_long_prefill_recycles_the_states_that_it_passes():
    scheduler = toy_scheduler(40)
    job = enter(scheduler, [1] * 19)
    while pieces := scheduler.pieces(5):
        scheduler.advance(*pieces[0])
    assert [n for n in range(1, 20) if scheduler.cache.get(job.text.digest(n))] == [16, 19]


@pytest.mark.parametrize("seed", range(20))
def test_pages_are_never_shared_wrongly_or_lost(seed):
    """Each token's place and each state hold a hash of the text so far, which a hit must find there."""
    chance = random.Random(seed)
    scheduler = toy_scheduler(chance.randint(14, 30), chance.choice([0, 1, 7, 100]))
    cache, views, texts = scheduler.cache, scheduler.cache.pool.views, [[]]

    def extend(job, tokens):
        job.text.tokens += tokens
        job.generated += len(tokens)

    def compute(job, count):
        sums = [hash(tuple(job.text.tokens[: n + 1])) for n in range(job.cached + count)]
        places = [views["b", "token"][job.pages[n // 4].slot, n % 4] for n in range(len(sums))]
        states = [views[name, "state"][page.slot] for name, page in zip("ab", job.state, strict=True)]
        assert [int(x[0]) for x in places[: job.cached]] == sums[: job.cached]
        assert not job.cached or all(x[0] == sums[job.cached - 1] for x in states)
        for place, value in [*zip(places[job.cached :], sums[job.cached :], strict=True)]:
            place.fill_(value)
        for state in states:
            state.fill_(sums[-1])
        scheduler.advance(job, count)

    for number in range(120):
        if chance.random() < 0.3:
            prompt = chance.choice(texts)[: chance.randint(0, 22)] + chance.choices(
                [0, 1], k=chance.randint(1, 3)
            )
            scheduler.waiting.append(Job(number, Request(prompt, chance.randint(1, 10)), Text(prompt, (), 4)))
        for job in scheduler.decoding():
            extend(job, [chance.randrange(2)])
            compute(job, 1)
        for piece in scheduler.pieces(chance.randint(1, 12)):
            compute(*piece)
        for job in list(scheduler.running.values()):
            extend(job, [1] * (job.cached == len(job.text)))
            if job.generated == job.request.max_tokens or chance.random() < 0.03:
                scheduler.retire(job)
                texts.append(job.text.tokens)
        assert cache.on_host <= cache.host_room
    for job in list(scheduler.running.values()):
        scheduler.retire(job)
    cache.clear()
    assert len(texts) > 10 and sorted(cache._empty) == list(range(3, 3 + cache.size)) and not cache.on_host


def image(seed, start, grid=Grid(1, 4, 6)):  # noqa: B008
    generator = torch.Generator().manual_seed(seed)
    patches = torch.randint(256, (grid.cells, 4, grid.frames, 12), generator=generator, dtype=torch.uint8)
    return Image(patches, Window(grid, range(grid.cells)), start)


SEEING = replace(FEW_TOKENS, vision=replace(TOWER, placeholder_id=3))


def test_images_are_encoded_once_and_count_in_the_hashes():
    model, encoded = model_of(SEEING), []
    engine = engine_of(model, cache_tokens=2000, piece=5, draft=2)
    hook = model.vision.register_forward_hook(lambda *_: encoded.append(1))
    prompt = [1, 2, *[3] * 6, 1, *[3] * 6]
    requests = [Request(prompt, 4, images=[image(0, 2), image(seed, 9)]) for seed in (1, 1, 2, 3)]
    outputs = [finish(engine, request)[0] for request in [*requests, Request(prompt, 4)]]
    assert [output.cached_tokens for output in outputs] == [0, 15, 8, 8, 0] and len(encoded) == 4
    hook.remove()
    for request, output in zip(requests, outputs, strict=False):
        assert_uncached(model, request, output.tokens, output.logprobs)


def two_turns(model, draft, first=0):
    """Each copy of the model has requests of its own, and the second has fewer."""
    engine, found = engine_of(model, cache_tokens=900, draft=draft, piece=11, batch=2), []
    prompts = [[1, *[3] * 6, 2, 0, 1, 2, 1, 1], [2], [0, 1] * 5][first:]
    images = [[image(0, 1)], [], []][first:]
    for _ in range(2):
        numbers = [
            engine.submit(Request(x, 4, seed=len(x), images=y)) for x, y in zip(prompts, images, strict=True)
        ]
        for output in [output for _ in range(7) for output in engine.step()]:
            prompts[numbers.index(output.request)] += output.tokens
            found.append((output.request, output.tokens, output.logprobs, output.cached_tokens))
        prompts = [[*prompt, *[1] * n] for n, prompt in enumerate(prompts)]
        assert not engine.busy
    return found


def mixed_block(config, index, scope):
    return convolution_block(config, 0, scope) if index == 1 else example_block(config, index, scope)


LAYOUTS = [
    (Layout(tp=2, cp=2, ep=4), k3_block, 2),
    (Layout(pp=2, vp=2, cp=2, ep=2), k3_block, 2),
    (Layout(tp=2, ep=4, dispatch="all-to-all"), k3_block, 0),
    (Layout(pp=2, tp=2), mixed_block, 0),
]


def on_every_layout():
    found = []
    for layout, block, draft in LAYOUTS:
        with join_job(layout, "cpu") as mesh:
            found.append((mesh.dp.index, two_turns(model_of(SEEING, mesh, block), draft, 2 * mesh.dp.index)))
    return found


def test_layouts_give_one_processs_tokens():
    ranks = run_ranks(4, on_every_layout)
    for (_, block, draft), results in zip(LAYOUTS, zip(*ranks, strict=True), strict=True):
        expected = {n: two_turns(model_of(SEEING, block=block), draft, 2 * n) for n in dict(results)}
        for copy, found in results:
            torch.testing.assert_close(found, expected[copy], rtol=0, atol=1e-9)


def test_each_request_has_its_own_settings_and_ids_without_text_get_nothing():
    model, known = model_of(), 20
    settings = [
        (1.0, 1.0, 0),
        (0.0, 1.0, 0),
        (0.7, 0.6, 0),
        (1.3, 1.0, 3),
        (2.0, 0.7, 5),
        (1e-300, 1e-300, 0),
    ]
    requests = [Request([1, 2], 5, *each, seed=n, top_logprobs=n) for n, each in enumerate(settings)]
    requests.append(replace(requests[4], raw_logprobs=True, top_logprobs=30))
    outputs = finish(engine_of(model, cache_tokens=2000, vocabulary=known), *requests)
    assert outputs[-1].tokens == outputs[4].tokens
    for request, output in zip(requests, outputs, strict=True):
        logits = uncached_logits(model, request, output.tokens)[:, :known]
        for n, row in enumerate(logits):
            p, ids = row.softmax(0).sort(descending=True)
            if not request.raw_logprobs:
                p = ((row[ids] - row.max()) / (request.temperature or 1e-300)).softmax(0)[
                    : request.top_k or None
                ]
                p = p[: 1 + int((p.cumsum(0) / p.sum() < request.top_p).sum())]
                p = p[p > 0] / p.sum()
            expected = dict(zip(ids.tolist(), p.log().tolist(), strict=False))
            assert output.logprobs[n] == pytest.approx(expected[output.tokens[n]], abs=1e-9)
            if request.top_logprobs:
                top = [*expected.items()][: request.top_logprobs]
                torch.testing.assert_close(output.top_logprobs[n], top, rtol=0, atol=1e-9)


class Replayed:
    """Stands in for CUDA graphs: a key's first function serves all its later tables."""

    def __init__(self):
        self.functions = {}

    def __call__(self, key, function, table):
        first, shape = self.functions.setdefault(key, (function, table.shape))
        assert table.shape == shape
        return first(table)


@pytest.mark.parametrize("draft", [0, 2])
def test_a_few_fixed_shapes_serve_every_decoding_pass(draft, monkeypatch):
    monkeypatch.setattr("megak3.inference.runner.SHORTEST_BUCKET", 32)
    model = model_of(FEW_TOKENS)
    requests = [Request([n % 4] * (1 + n), 3 + n, seed=n) for n in range(7)]
    plain, padded = (engine_of(model, cache_tokens=3000, draft=draft) for _ in range(2))
    padded.runner.graphs = Replayed()
    for found, expected in zip(finish(padded, *requests), finish(plain, *requests), strict=True):
        assert found.tokens == expected.tokens and found.logprobs == pytest.approx(
            expected.logprobs, abs=1e-9
        )
    assert {shape.rows for shape in padded.runner.graphs.functions} <= {1, 2, 4, 8}


@pytest.mark.parametrize(("config", "draft"), [(SMALL, 0), (FEW_TOKENS, 2), (OTHER_FORMS, 0)])
def test_short_pieces_are_padded_to_fixed_shapes_and_leave_no_trace(config, draft, monkeypatch):
    monkeypatch.setattr("megak3.inference.runner.SHORTEST_BUCKET", 32)
    monkeypatch.setattr("megak3.inference.runner.SHORTEST_PIECE", 4)
    model = model_of(config)
    engine = engine_of(model, cache_tokens=3000, max_length=120, draft=draft)
    engine.runner.graphs = Replayed()
    for request, tokens, logprobs, _, _ in converse(engine, seed=1, people=4, turns=2):
        assert_uncached(model, request, tokens, logprobs)
    assert len([shape for shape in engine.runner.graphs.functions if isinstance(shape, Padded)]) > 1


@pytest.mark.parametrize("count", [0, 1, 12])
def test_random_numbers_are_the_draws_of_their_places(count):
    places = [(0, 0), (-3, 7), (10**300, 123456)]
    expected = [[(draw(key, 2, done, n) >> 11) / 2**53 for n in range(count)] for key, done in places]
    assert uniforms(places, 2, count).tolist() == expected


@pytest.mark.parametrize("batch", [2, 256])
def test_a_table_made_in_advance_equals_one_made_on_time(batch, monkeypatch):
    monkeypatch.setattr("megak3.inference.runner.SHORTEST_BUCKET", 4)
    model = model_of(replace(FEW_TOKENS, mla=replace(FEW_TOKENS.mla, kv_rank=70)))

    def tables(forget):
        engine = engine_of(model, cache_tokens=400, batch=batch)
        decode, replayed, seen = engine.runner.decode, Replayed(), []

        def graphs(key, function, table):
            seen.append((key, table.tolist()))
            return replayed(key, function, table)

        def on_time(jobs):
            for job in jobs if forget else ():
                job.line = b""
            return decode(jobs)

        engine.runner.graphs, engine.runner.decode = graphs, on_time
        converse(engine, seed=2, people=4, turns=2)
        return seen

    assert tables(forget=False) == tables(forget=True) != []


def test_a_bad_request_is_refused_and_disturbs_nothing():
    engine, good = engine_of(model_of(SEEING), max_length=20), Request([1] * 8, 2)
    for changes, message in [
        ({"prompt": []}, "at least one token"),
        ({"prompt": [4]}, "0 to 3"),
        ({"prompt": [1.0]}, "0 to 3"),
        ({"max_tokens": 0}, "max_tokens=0"),
        ({"max_tokens": 13}, "longest text, of 20"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"temperature": 10**400}, "must be finite"),
        ({"seed": 10**5000}, "1,024 bits"),
        ({"top_p": 0}, "top_p=0"),
        ({"top_k": -1}, "top_k=-1"),
        ({"seed": 0.5}, "seed=0.5"),
        ({"top_logprobs": 1000}, "top_logprobs=1000"),
        ({"stop_ids": ["x"]}, "stop_ids"),
        ({"stop_ids": 1}, "stop_ids"),
        ({"stop_ids": iter([1])}, "stop_ids"),
        ({"images": iter([])}, "images must be a list"),
        ({"images": [image(0, 3)]}, "covers tokens 3 to 8"),
        ({"images": [image(0, 0), image(0, 1)]}, "clear of other images"),
        ({"images": [image(0, 0, Grid(5, 2, 2))]}, "5 frames"),
        ({"images": [replace(image(0, 0), patches=torch.zeros(3))]}, "expected uint8"),
    ]:
        with pytest.raises(ConfigError, match=message):
            engine.submit(replace(good, **changes))
    assert not engine.busy and engine.step() == []
    engine.cancel(engine.submit(good))
    assert finish(engine, replace(good, stop_ids=[10**30], seed=10**30))[0].finish == "length"
    assert_no_leak(engine)
    with pytest.raises(ConfigError, match="no room for a text"):
        Engine(engine.model, cache_bytes=1000)
    for name in "cache_bytes", "host_tokens":
        with pytest.raises(ConfigError, match=rf"{name}=100000\.0.*integer"):
            Engine(engine.model, **{name: 1e5})


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_logits_that_are_not_finite_give_an_error_and_no_token(temperature, steps_before):
    engine = engine_of(model := model_of())
    engine.submit(Request([1, 2, 3], 4, temperature=temperature))
    for _ in range(steps_before):
        assert engine.step()
    model.head.weight.data[5] = torch.nan
    with pytest.raises(TrainingError, match="not finite"):
        engine.step()


def test_generate_prefills_a_large_batch_in_pieces(monkeypatch):
    model, seen = model_of(), []
    monkeypatch.setitem(Engine.__init__.__kwdefaults__, "piece", 16)
    model.units[0].register_forward_hook(lambda unit, inputs, output: seen.append(len(output)))
    batch = [Sample([n] * 20, 9, n) for n in range(3)]
    generate(model, batch, sampling=Sampling(), until=lambda: len(batch[0].tokens) == 2)
    assert max(seen) == 16 and [len(sample.tokens) for sample in batch] == [2] * 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("draft", "changes"),
    [
        (0, {}),
        (3, {}),
        (0, {"lora": LoraConfig(rank=16)}),
        (0, {"lora": LoraConfig(rank=16, packed=True)}),
        (0, {"lora": LoraConfig(rank=16, packed=True, targets=("attention",))}),
        (0, {"qat": True}),
        (0, {"fp8": True}),
        (0, {"fp8": True, "fp8_scaling": "block"}),
        (3, {"bound": None}),
    ],
    ids=["plain", "draft", "adapters", "packed adapters", "packed", "qat", "fp8", "blocks", "softplus gate"],
)
def test_graphs_give_the_eager_steps_tokens(draft, changes, caplog):
    changes = dict(changes)
    kda = replace(K3_SMALL.kda, gate_lower_bound=changes.pop("bound", -5.0))
    config = replace(K3_SMALL, num_layers=4, mtp=bool(draft), kda=kda)
    trainer = Trainer(Recipe(config, feed=RaggedFeed, **changes), Mesh(device="cuda"))
    trainer.initialize()
    model, found = trainer.model, []
    for factor in (x for name, x in model.named_parameters() if name.endswith(".b")):
        factor.data.normal_(std=0.01)  # or the adapters would add nothing
    for captured in (False, True):
        engine = engine_of(
            model, cache_tokens=20_000, host_tokens=100_000, block=64, draft=draft, routes=True
        )
        graphs = engine.runner.graphs
        if not captured:  # the same shapes, launched from Python
            engine.runner.graphs = lambda key, function, table: function(table.cuda())
        prompts = [list(b"Some text. " * n) for n in (1, 2, 20)]
        first = finish(
            engine, *(Request(x, 12 + n, top_k=50 * n, top_logprobs=n) for n, x in enumerate(prompts))
        )
        engine.cache.release(engine.cache.allocate(engine.free_pages))  # which sends every prefix to the host
        turns = [
            Request([*x, *y.tokens, 1, 2], 8, routes_from=0) for x, y in zip(prompts, first, strict=True)
        ]
        second = finish(engine, *turns)
        assert [x.cached_tokens for x in second] == [len(x) + 11 + n for n, x in enumerate(prompts)]
        assert bool(graphs._captured) == captured
        found.append(first + [replace(x, routes=x.routes.tolist()) for x in second])
    assert found[0] == found[1]

    def uncached(model):
        """On the sampler's routes: random routers are near ties, which any rounding flips."""
        return torch.stack(
            [
                uncached_logits(model, x, y.tokens, y.routes).log_softmax(1)[range(8), y.tokens]
                for x, y in zip(turns, second, strict=True)
            ]
        )

    cached = torch.tensor([x.logprobs for x in second])
    if "fp8" in changes:  # two passes round differently, so each is held against bfloat16
        (plain := Trainer(Recipe(config, feed=RaggedFeed), Mesh(device="cuda"))).initialize()
        errors = [(x - uncached(plain.model)).abs().mean() for x in (cached, uncached(model))]
        print(errors)
        assert errors[0] < 2 * errors[1]
    else:
        assert "slow path" not in caplog.text
        assert (uncached(model) - cached).abs().mean(1).max() < 0.1


@pytest.mark.gpu
def test_graphs_outlive_an_update_in_place_and_sleep_frees_the_cache():
    trainer = Trainer(Recipe(replace(K3_SMALL, num_layers=4), feed=RaggedFeed), Mesh(device="cuda"))
    trainer.initialize()
    model, requests = trainer.model, [Request(list(b"Some text. " * n), 6, routes_from=0) for n in (1, 2)]

    def results(engine):
        engine.invalidate()
        return [(x.tokens, x.logprobs, x.routes.tolist()) for x in finish(engine, *requests)]

    def new_engine():
        return Engine(model, sequences=8, max_length=256, routes=True)

    engine = new_engine()
    before, _ = results(engine), results(engine)
    captured = dict(engine.runner.graphs._captured)
    assert any(isinstance(shape, Padded) for shape in captured)
    for weight in model.parameters():
        weight.data.mul_(1.1)
    after = results(engine)
    assert after == results(new_engine()) != before
    assert all(engine.runner.graphs._captured[key] is graph for key, graph in captured.items())
    held, size = torch.cuda.memory_allocated(), engine.cache.pool.memory.nbytes
    engine.sleep()
    assert torch.cuda.memory_allocated() <= held - size
    engine.wake()
    assert results(engine) == after


@pytest.mark.gpu
def test_slow_paths_run_in_graphs_too():
    config = replace(K3_TINY, num_layers=2, kda=replace(K3_TINY.kda, conv_taps=3))
    (trainer := Trainer(Recipe(config, feed=RaggedFeed), Mesh(device="cuda"))).initialize()
    engine, found = engine_of(trainer.model, cache_tokens=20_000, block=64), []
    for _ in range(3):  # from Python, captured, and replayed
        engine.invalidate()
        found.append([(x.tokens, x.logprobs) for x in finish(engine, Request(range(20), 3))])
    assert found[0] == found[1] == found[2]
