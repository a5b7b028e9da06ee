"""Harnesses that run their own rollouts, and ask for each turn over HTTP."""

import asyncio
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

import pytest

from megak3 import DataConfig, train
from megak3.environments import Lookup
from megak3.errors import ConfigError, TrainingError
from megak3.posttrain import Call, Context, Environment, Prompt, Task, Turn
from megak3.posttrain.outside import OutsideHarness
from tests.runs import ROOT, metrics
from tests.test_episodes import BYTES, documents, played, scripted, written  # noqa: F401
from tests.test_rl import assert_same_run, bases, rl  # noqa: F401


def post(url, tokens, *, stream=False, timeout=60, **sampling):
    address, body = urlsplit(url), {"token_ids": tokens, "sampling_params": sampling, "stream": stream}
    with closing(http.client.HTTPConnection(address.netloc, timeout=timeout)) as connection:
        connection.request("POST", f"{address.path}/inference/v1/generate", json.dumps(body))
        reply = connection.getresponse()
        return json.load(reply) if reply.status == 200 else reply.status


def harness(run):
    return type("Harness", (OutsideHarness,), {"run": lambda self, url: run(url)})


def talk(url, seen=None):
    tokens = [*b"x"]
    for _ in range(3):
        reply = post(url, tokens, max_tokens=3, logprobs=1, temperature=1.0, top_k=-1, stop_token_ids=[98])
        tokens += [*reply["choices"][0]["token_ids"], *b"y"]
        seen is None or seen.append(reply)
    return tokens.count(97)


class Inside(Environment):
    """`talk`, with no HTTP."""

    def reset(self):
        self.tokens, self.turns = [*b"x"], 0
        return Context(self.tokens, 3, [98])

    def step(self, turn):
        self.tokens, self.turns = [*self.tokens, *turn.tokens, *b"y"], self.turns + 1
        return Context(self.tokens, 3, [98]) if self.turns < 3 else None

    def reward(self, trajectory):
        return self.tokens.count(97)


def test_a_harness_over_http_trains_as_the_same_environment_inside(bases, tmp_path):  # noqa: F811
    for name, environment in ("outside", harness(talk)), ("inside", Inside):
        task = Task([Prompt("x")], samples=4, environment=environment)
        train(rl(bases, task, data=DataConfig(seq_len=16, global_batch=4), steps=2), tmp_path / name)
    assert_same_run(tmp_path / "outside", tmp_path / "inside", 1e-10)
    assert all(x["turns"] == 3 and x["grad_norm"] > 0 for x in metrics(tmp_path / "outside"))


def test_the_reply_has_the_sampled_tokens_and_their_log_probabilities(scripted):  # noqa: F811
    seen = []
    task = Task([Prompt("x")], samples=2, environment=harness(partial(talk, seen=seen)))
    batches, _ = played(scripted(lambda text, _: [*b"ab"] if text == "x" else [*b"cccc"], task))
    for tokens, learned, extras in documents(batches):
        assert bytes(tokens) == b"xabycccyccc" and extras["reward"] == 1
        assert bytes(x for x, own in zip(tokens, learned, strict=True) if own) == b"abcccccc"
    first, last = seen[0]["choices"][0], seen[-1]["choices"][0]
    assert (first["finish_reason"], first["stop_reason"], last["finish_reason"]) == ("stop", 98, "length")
    entries = [(x["token"], x["logprob"]) for x in first["logprobs"]["content"]]
    assert entries == [("token_id:97", -0.5), ("token_id:98", -0.5)] and seen[0]["usage"]["total_tokens"] == 3


REFUSED = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1, "n": 2}
REFUSED |= {
    "seed": 0,
    "stop": ["a"],
    "ignore_eos": True,
    "logprobs": 5,
    "logit_bias": {"1": 1},
    "stream": True,
}


@pytest.mark.parametrize(("name", "value"), [*REFUSED.items(), ("temperature", 0)])
def test_what_would_be_off_policy_is_refused_by_name_even_if_the_harness_goes_on(name, value):
    async def begin():
        with pytest.raises(TrainingError, match=rf"request was refused: .*{name}`"):
            await environment.reset()
        await asyncio.to_thread(answered.wait, 60)
        await environment.close()

    statuses, answered = [], threading.Event()
    environment = harness(lambda url: statuses.append(post(url, [1], **{name: value})) or answered.set())(
        None
    )
    asyncio.run(begin())
    assert statuses == [400]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda url: 1, "ended without a request"),
        (lambda url: post(url + "0", [1]), "ended without a request"),
        (lambda url: post(url, [1]) and 1 / 0, "step raised ZeroDivisionError"),
        (lambda url: post(url, [1]) and None, "gave None, not a finite number"),
        (lambda url: post(url, [1000]), "ids from 0 to"),
    ],
)
def test_a_harness_that_fails_says_why(run, message, scripted):  # noqa: F811
    with pytest.raises(TrainingError, match=message):
        played(scripted(lambda *_: [BYTES.eos_id], Task([Prompt("x")], samples=2, environment=harness(run))))


def test_a_harness_that_does_not_wait_for_its_turn_fails():
    async def run(url):
        address, body = urlsplit(url), '{"token_ids": [1]}'
        _, writer = await asyncio.open_connection(address.hostname, address.port)
        head = f"POST {address.path}/inference/v1/generate HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        await begun.wait()
        writer.close()
        return 0

    async def play():
        assert (await environment.reset()).tokens == [1]
        begun.set()
        await asyncio.wait([environment._open.turn], timeout=60)
        with pytest.raises(TrainingError, match="did not wait"):
            await environment.step(Turn("", "", (), [1], [0.0]))
        await environment.close()

    environment, begun = harness(run)(None), asyncio.Event()
    asyncio.run(play())


def test_a_cut_off_episode_ends_its_harness_and_frees_its_port_and_none_can_pause(scripted):  # noqa: F811
    ports = []

    async def endless(url):
        try:
            await asyncio.to_thread(post, url, [1] * 100)
        finally:
            ports.append(urlsplit(url).port)

    task = Task([Prompt("x")], samples=2, environment=harness(endless))
    assert played(scripted(lambda *_: [97] * 99, task, seq_len=110))[1]["cut_off"] == 1 and len(ports) == 2
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()
    with pytest.raises(ConfigError, match="set finish=1"):
        played(scripted(None, replace(task, finish=0.5)))


@pytest.fixture
def tool_server(tmp_path):
    pytest.importorskip("verifiers.v1", reason="needs verifiers 0.4, which is no dependency of megak3's")
    if not shutil.which("uv"):
        pytest.skip("verifiers starts its harness with uv, which is not installed")
    settings = {"MCP_PORT_FILE": str(port := tmp_path / "port"), "MCP_PORT": "0", "MCP_HOST": "127.0.0.1"}
    command = [sys.executable, ROOT / "recipes" / "verifiers_lookup.py"]
    with subprocess.Popen(command, env=os.environ | settings) as server:
        try:
            while not (port.exists() and port.read_text()):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port.read_text()}/mcp"
        finally:
            server.kill()


def test_verifiers_plays_an_episode_as_one_document(tool_server, scripted, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.syspath_prepend(ROOT / "recipes")
    import with_verifiers

    BYTES.save(folder := tmp_path / "tokenizer")
    task = replace(with_verifiers.task(folder, tool_server), prompts=[Prompt("ABC?", "ABC")], samples=2)
    calls, code = [Call("lookup", {"key": key}) for key in ("ABC", "CBA")], Lookup(None).lookup

    def script(text, n):
        return re.findall(r"\d{3}", text)[-1] if 'role="tool"' in text else calls.pop()

    batches, logged = played(scripted(script, task))
    found = {
        extras["reward"]: [x for x, own in zip(tokens, learned, strict=True) if own]
        for tokens, learned, extras in documents(batches)
    }
    assert logged["turns"] == 2 and found == {
        reward: written(Call("lookup", {"key": key})) + written(code(key))
        for reward, key in ((1, "ABC"), (0, "CBA"))
    }
