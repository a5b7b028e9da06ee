"""Time what the server itself costs for each token, over an engine that only waits.

The server shares Python's interpreter lock with the engine, so a step hides this cost only while it
waits for the GPU. The clients run in another process, on loopback.
"""

import argparse
import asyncio
import gc
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import aiohttp

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's megak3, installed or not

from megak3.data import load_tokenizer
from megak3.inference import Output, Request
from megak3.parallel import Mesh
from megak3.serve import Served, Server


class WaitingEngine:
    max_length, routes, model = 1 << 20, False, SimpleNamespace(mesh=Mesh())

    def __init__(self, seconds: float) -> None:
        self.seconds, self.left, self.submitted = seconds, dict[int, int](), 0

    @property
    def busy(self) -> bool:
        return bool(self.left)

    def check(self, request: Request) -> None:
        """It takes any."""

    def submit(self, request: Request) -> int:
        self.submitted += 1
        self.left[self.submitted] = request.max_tokens
        return self.submitted

    def step(self) -> list[Output]:
        time.sleep(self.seconds)
        outputs = [Output(n, [97], [-0.5], finish=None if x > 1 else "length") for n, x in self.left.items()]
        self.left = {n: x - 1 for n, x in self.left.items() if x > 1}
        return outputs


def load(url: str, body: dict[str, Any], clients: int) -> None:
    async def ask(session: aiohttp.ClientSession) -> None:
        async with session.post(url, json=body, raise_for_status=True) as response:
            if b'"finish_reason":"length"' not in await response.read():
                raise RuntimeError("a reply was cut short")

    async def ask_all() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(ask(session) for _ in range(clients)))

    asyncio.run(ask_all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512, help="in each reply")
    parser.add_argument("--step-ms", type=float, default=7)
    flags = parser.parse_args()
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": flags.tokens}
    tokens = {"token_ids": [1], "sampling_params": {"max_tokens": flags.tokens, "logprobs": 1}}
    cases = {
        "chat": ("/v1/chat/completions", chat),
        "chat, streamed": ("/v1/chat/completions", chat | {"stream": True}),
        "token ids, with log-probabilities": ("/inference/v1/generate", tokens),
    }
    engine: Any = WaitingEngine(flags.step_ms / 1000)
    gc.freeze()  # as the command does
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
        Server(engine, Served(load_tokenizer("bytes"))) as server,
    ):
        for name, (path, body) in cases.items():
            started, own = time.process_time(), time.thread_time()
            server.run((result := pool.submit(load, f"{server.url}{path}", body, flags.clients)).done)
            result.result()
            seconds = time.process_time() - started - (time.thread_time() - own)
            print(f"{name}: {seconds / flags.clients / flags.tokens * 1e6:.1f} µs of CPU for each token")


if __name__ == "__main__":
    main()
