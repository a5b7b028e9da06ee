"""Times the generation engine on one GPU, with random weights and prompts.

python tools/bench_generate.py [--model K3_3B] [--only decode prefill draft turn] [--rounds 2]

Each figure is the wall time of `Engine.step`, the host's work included. The first round also compiles.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

import megak3.model
from megak3.inference import Engine, Request
from megak3.model import Model, build_model
from megak3.parallel import Mesh
from megak3.parallel.init import initialize
from megak3.parallel.sharding import materialize, pieces_of

CONTEXT, STEPS = 512, 24
CACHE_BYTES = 10 * 2**30


def prompts(model: Model, count: int, length: int) -> list[list[int]]:
    return torch.randint(model.config.vocab_size, (count, length)).tolist()


def timed(engine: Engine) -> float:
    """A step ends by reading its tokens, so it needs no further synchronisation."""
    started = time.perf_counter()
    engine.step()
    return time.perf_counter() - started


def first_tokens(engine: Engine, texts: Sequence[Sequence[int]]) -> float:
    for text in texts:
        engine.submit(Request(text, 1))
    seconds = 0.0
    while engine.busy:
        seconds += timed(engine)
    return seconds


def engine_of(model: Model, draft: int = 0, graphs: bool = True) -> Engine:
    return Engine(model, cache_bytes=CACHE_BYTES, draft=draft, graphs=graphs, eager_prefill=True)


def pass_time(model: Model, batch: int, draft: int = 0, graphs: bool = True) -> float:
    engine = engine_of(model, draft, graphs)
    for text in prompts(model, batch, CONTEXT):
        engine.submit(Request(text, CONTEXT, seed=text[0]))
    return statistics.median([timed(engine) for _ in range(STEPS if graphs else 9)][4:])


def decode(model: Model) -> Iterator[str]:
    for batch in (1, 16, 256):
        yield f"a token at batch {batch}: {pass_time(model, batch) * 1e3:.2f} ms"
    yield f"a token at batch 1, without graphs: {pass_time(model, 1, graphs=False) * 1e3:.2f} ms"


def prefill(model: Model) -> Iterator[str]:
    seconds = first_tokens(engine_of(model), prompts(model, 64, 4096))
    yield f"64 prompts of 4,096 tokens: {64 * 4096 / seconds:,.0f} tokens/s"


def draft(model: Model) -> Iterator[str]:
    yield f"drafting 7 tokens and checking 8, at batch 16: {pass_time(model, 16, 7) * 1e3:.2f} ms"


def turn(model: Model) -> Iterator[str]:
    engine, (text,) = engine_of(model), prompts(model, 1, 32768 + 256)
    whole, more = first_tokens(engine, [text[:32768]]), first_tokens(engine, [text])
    yield f"32,768 tokens: {whole * 1e3:.0f} ms; a next turn of 256: {more * 1e3:.0f} ms"


def main() -> None:
    parts = {part.__name__: part for part in (decode, prefill, draft, turn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="K3_3B")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    config = replace(getattr(megak3.model, args.model), mtp=True)
    model = build_model(config, Mesh(device=args.device))
    materialize(model, model.mesh.device)
    initialize([piece for p in model.parameters() for piece in pieces_of(p)], 0, model.mesh.device)
    for number in range(1, args.rounds + 1):
        for line in (line for name in args.only for line in parts[name](model)):
            print(f"round {number}: {line}", flush=True)


if __name__ == "__main__":
    main()
