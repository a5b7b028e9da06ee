"""Times the generation engine on one GPU, with random weights and prompts.

python tools/bench_generate.py [--model K3_3B] [--only decode prefill draft turn] [--lora-rank 16]

Each figure is the wall time of `Engine.step`, and for a prefill of `submit` too, with the host's work.
The first round also compiles.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

import megak3.model
from megak3.inference import Engine, Request
from megak3.model import LoraConfig, Model, build_model
from megak3.model.lora import add_adapters
from megak3.parallel import Mesh
from megak3.parallel.init import initialize
from megak3.parallel.sharding import materialize, pieces_of

CONTEXT, STEPS, DRAFT_BATCH = 512, 24, 16
CACHE_BYTES = 10 * 2**30


def prompts(model: Model, count: int, length: int) -> list[list[int]]:
    return torch.randint(model.config.vocab_size, (count, length)).tolist()


def timed(engine: Engine) -> float:
    """A step ends by reading its tokens, so it needs no further synchronisation."""
    started = time.perf_counter()
    engine.step()
    return time.perf_counter() - started


def first_tokens(engine: Engine, texts: Sequence[Sequence[int]]) -> float:
    started = time.perf_counter()
    for text in texts:
        engine.submit(Request(text, 1))
    while engine.busy:
        engine.step()
    return time.perf_counter() - started


def engine_of(model: Model, **settings: Any) -> Engine:
    return Engine(model, cache_bytes=CACHE_BYTES, max_length=65536, eager_prefill=True, **settings)


def pass_time(engine: Engine, batch: int) -> float:
    for text in prompts(engine.model, batch, CONTEXT):
        engine.submit(Request(text, CONTEXT, seed=text[0]))
    return statistics.median([timed(engine) for _ in range(STEPS if engine.runner.graphs else 9)][4:])


def only_checking(engine: Engine) -> Engine:
    """The draft model does not run: the tokens on offer are fixed, as if drawn uniformly."""
    shape, size, runner = (DRAFT_BATCH, engine.runner.draft), engine.vocabulary, engine.runner
    offered = torch.randint(size, shape, device=runner.device)
    chances = torch.full((*shape, size), 1 / size, device=runner.device)
    runner.offer, runner.drafter.follow = lambda *_: (offered, chances), lambda *_: None
    return engine


def decode(model: Model) -> Iterator[str]:
    for batch in (1, 16, 256):
        yield f"a token at batch {batch}: {pass_time(engine_of(model), batch) * 1e3:.2f} ms"
    yield f"a token at batch 1, without graphs: {pass_time(engine_of(model, graphs=False), 1) * 1e3:.2f} ms"


def prefill(model: Model) -> Iterator[str]:
    seconds = first_tokens(engine_of(model), prompts(model, 64, 4096))
    yield f"64 prompts of 4,096 tokens: {64 * 4096 / seconds:,.0f} tokens/s"


def draft(model: Model) -> Iterator[str]:
    checking = pass_time(only_checking(engine_of(model, draft=8)), DRAFT_BATCH)
    yield f"checking 8 draft tokens, at batch {DRAFT_BATCH}: {checking * 1e3:.2f} ms"
    yield f"drafting them too: {pass_time(engine_of(model, draft=8), DRAFT_BATCH) * 1e3:.2f} ms"


def turn(model: Model) -> Iterator[str]:
    engine = engine_of(model)
    for text in prompts(model, 3, 32768 + 256):  # the first two warm it up
        whole, more = first_tokens(engine, [text[:32768]]), first_tokens(engine, [text])
    yield f"32,768 tokens: {whole * 1e3:.0f} ms; a next turn of 256: {more * 1e3:.1f} ms"


def main() -> None:
    parts = {part.__name__: part for part in (decode, prefill, draft, turn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="K3_3B")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--lora-rank", type=int, default=0, help="adapt all matrices, over packed experts")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    config = replace(getattr(megak3.model, args.model), mtp=True)
    model = build_model(config, Mesh(device=args.device))
    if args.lora_rank:
        add_adapters(model, LoraConfig(args.lora_rank, packed=True))
    materialize(model, model.mesh.device)
    initialize([piece for p in model.parameters() for piece in pieces_of(p)], 0, model.mesh.device)
    for number in range(1, args.rounds + 1):
        for line in (line for name in args.only for line in parts[name](model)):
            print(f"round {number}: {line}", flush=True)


if __name__ == "__main__":
    main()
