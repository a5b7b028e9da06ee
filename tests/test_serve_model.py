"""The server on the real engine: its cache, many clients, layouts, and the command's life."""

import asyncio
import base64
import io
import json
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

pytest.importorskip("aiohttp")
pytest.importorskip("openai")  # which brings pydantic

import aiohttp
import numpy as np
import openai
import torch

from megak3 import load_model
from megak3.engine.launch import join_job
from megak3.engine.load import load_share
from megak3.errors import CheckpointError
from megak3.hf import open_weights
from megak3.inference import Engine
from megak3.layers import VisionConfig
from megak3.parallel import Layout
from megak3.serve import Served, Server
from megak3.serve.copies import Copies
from tests.micro_recipe import recipe as micro
from tests.ranks import run_ranks
from tests.runs import ROOT
from tests.serving import call, eventually, send, serving
from tests.test_cli import refusal, run
from tests.test_routing_replay import uncached_routes
from tests.test_serve import BYTES, CHAT, COMPLETIONS, HI, SERVED, TOKENS, asking, picture


def recipe():
    tower = VisionConfig(1, 8, 8, 1, 8, position_grid=(2, 2), placeholder_id=266)
    return replace(micro(), model=replace(micro().model, vocab_size=320, num_layers=2, vision=tower), steps=1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Nearly random weights, with a tower and with more rows than the tokenizer has ids."""
    folder = tmp_path_factory.mktemp("served")
    run("train", __file__, "--out", folder / "run", "--eval.every", 0)
    run("export", folder / "run", folder / "hf", "--dtype", "float64")
    return folder / "hf"


@pytest.fixture(scope="module")
def model(source):
    return load_model(source, dtype="float64")


def test_a_second_turn_finds_the_first_in_the_cache(model):
    with (
        serving(Engine(model, cache_tokens=2048, vocabulary=288), SERVED) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client,
    ):
        messages, usages = asking(picture(56, 56), {"type": "text", "text": "What?"})["messages"], []
        for _ in range(2):
            options = {"max_tokens": 8, "seed": 1, "stream_options": {"include_usage": True}}
            with client.chat.completions.stream(model="any", messages=messages, **options) as stream:
                reply = stream.until_done().current_completion_snapshot
            messages += [reply.choices[0].message, *HI]
            usages.append(reply.usage)
        assert usages[0].prompt_tokens_details.cached_tokens == 0
        assert (
            usages[0].prompt_tokens <= usages[1].prompt_tokens_details.cached_tokens < usages[1].prompt_tokens
        )
        # Another picture of the same size has the same ids.
        bodies = [
            asking(picture(56, 56, shade)) | {"max_tokens": 1, "logprobs": True, "seed": 0}
            for shade in (0, 1)
        ]
        dark, light = (call(server.url, CHAT, body)[1]["choices"][0]["logprobs"] for body in bodies)
        assert dark != light


def test_the_token_route_gives_routed_experts_and_a_salt_parts_the_cache(model):
    def ask(salt, **sampling):
        body = {"token_ids": [*b"Once"], "sampling_params": {"max_tokens": 3} | sampling, "cache_salt": salt}
        return call(server.url, TOKENS, body)

    with serving(Engine(model, cache_tokens=4096, routes=True), SERVED) as server:
        replies = [ask(salt, routed_experts_prompt_start=1)[1] for salt in (None, "a", "b", "a", None)]
        assert ask("a", stop="x")[0] == ask("a", routed_experts_prompt_start=5)[0] == 400
    assert [x["usage"]["prompt_tokens_details"]["cached_tokens"] for x in replies] == [0, 0, 0, 4, 4]
    for (choice,) in (reply["choices"] for reply in replies):
        routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        expected = uncached_routes(model, [*b"Once", *choice["token_ids"]])[1:]
        assert not routes[:, 0].any() and routes[:, 1:].tolist() == expected.tolist()


def test_log_probabilities_are_the_uncached_models(model):
    prompt, sampling = (
        [*b"Once"],
        {"max_tokens": 6, "temperature": 0.7, "seed": 3, "logprobs": 0, "ignore_eos": True},
    )
    with serving(Engine(model, cache_tokens=256, vocabulary=288), SERVED) as server:
        (sampled,) = call(server.url, TOKENS, {"token_ids": prompt, "sampling_params": sampling})[1][
            "choices"
        ]
        (plain,) = call(server.url, COMPLETIONS, {"prompt": "Once", **sampling})[1]["choices"]
        assert call(server.url, TOKENS, {"token_ids": [320]})[0] == 400
    ids = sampled["token_ids"]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + ids]))[0, 3:-1, :288]
    own, tempered = ((logits / t).log_softmax(1)[range(6), ids].tolist() for t in (1, 0.7))
    assert plain["text"] == BYTES.decode(ids)
    assert plain["logprobs"]["token_logprobs"] == pytest.approx(own, abs=1e-9)
    assert [x["logprob"] for x in sampled["logprobs"]["content"]] == pytest.approx(tempered, abs=1e-9)


async def complete(session, url, body, leaves=False):
    async with session.post(url + COMPLETIONS, json=body, raise_for_status=True) as response:
        if not body["stream"]:
            return (await response.json())["choices"][0]["text"]
        text = ""
        async for line in response.content:
            if line.startswith(b"data: {"):
                text += json.loads(line[6:])["choices"][0]["text"]
                if leaves:
                    response.close()
                    break
        return text


def test_200_clients_get_their_own_replies_and_leak_no_page(model):
    rng, engine = random.Random(0), Engine(model, cache_tokens=8192, vocabulary=288, block=16)
    kinds = [
        {"prompt": "A shared beginning. " * (n % 2) + f"{n:02}", "seed": n, "max_tokens": rng.randint(2, 8)}
        for n in range(50)
    ]
    bodies = [x | {"stream": n < 3, "ignore_eos": True} for x in kinds for n in range(4)]

    async def crowd(url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            # Those that leave ask for so much that their pages can only come back by cancellation.
            asked = [
                (x | {"max_tokens": 8000}, True) if n % 4 == 0 else (x, False) for n, x in enumerate(bodies)
            ]
            return await asyncio.gather(*(complete(session, url, *each) for each in asked))

    with serving(engine, SERVED) as server:
        replies = asyncio.run(crowd(server.url))
        eventually(lambda: not engine.busy)
        assert engine.free_pages == engine.total_pages
    with serving(Engine(model, cache_tokens=64, vocabulary=288), SERVED) as server:
        alone = [call(server.url, COMPLETIONS, x)[1]["choices"][0]["text"] for x in bodies[3::4]]
    assert len(set(alone)) > 40
    for number, text in enumerate(alone):
        early, *others = replies[4 * number : 4 * number + 4]
        assert others == [text] * 3
        assert early and (text.startswith(early) or early.startswith(text.rstrip("\ufffd")))


def replies_under(layout, source):
    with join_job(layout, "cpu") as mesh:
        engine = Engine(
            load_share(open_weights(source), mesh, torch.float64), cache_tokens=1024, vocabulary=288
        )

        def ask(url):
            leaving = send(url, COMPLETIONS, {"prompt": "x", "n": 2, "max_tokens": 999, "ignore_eos": True})
            eventually(lambda: engine.busy)
            leaving.close()
            body = {"prompt": ["a", "bc", "def"], "n": 2, "seed": 0, "max_tokens": 4}
            return [choice["text"] for choice in call(url, COMPLETIONS, body)[1]["choices"]]

        with Server(engine, SERVED) as server, ThreadPoolExecutor() as pool:
            result = server.url and pool.submit(ask, server.url)
            server.run(lambda: bool(result and result.done()))
            return result and result.result(), engine.prefilled, engine.busy


def test_ranks_follow_the_first_and_every_copy_takes_requests(source):
    expected = replies_under(Layout(), source)[0]
    results = run_ranks(4, replies_under, Layout(tp=2, ep=4, dispatch="all-to-all"), source)
    assert [texts for texts, *_ in results] == [expected, None, None, None]
    assert all(prefilled and not busy for _, prefilled, busy in results)


def test_a_conversation_returns_to_its_copy_unless_that_is_crowded():
    copies, texts = Copies(3), [[n] * 300 for n in range(3)]
    assert [copies.place(n, text) for n, text in enumerate(texts)] == [0, 1, 2]
    assert [copies.release(n) for n in (0, 1, 2, 2)] == [0, 1, 2, None]
    assert [copies.place(n, texts[n] + [9] * 200) for n in (2, 1)] == [2, 1]
    homes = [copies.place(n, texts[0]) for n in range(3, 303)]
    assert min(map(homes.count, range(3))) > 60


def test_defaults_come_from_the_models_files(source, tmp_path, caplog):
    def served(**config):
        for path in source.iterdir():
            (tmp_path / path.name).write_bytes(path.read_bytes())
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        (tmp_path / "preprocessor_config.json").write_text('{"media_proc_cfg": {"in_patch_limit": 99}}')
        return Served.of(open_weights(tmp_path), BYTES, name=None)

    own = served(eos_token_id=[257, 262], temperature=0.6, top_k=20, max_new_tokens=7, repetition_penalty=1.1)
    assert own == Served(BYTES, "megak3", {257, 262}, 0.6, 1.0, 20, 7, max_patches=99)
    assert "repetition_penalty=1.1, which is not applied" in caplog.text
    assert served(do_sample=False, temperature=0.6).temperature == 0
    caplog.clear()
    served(suppress_tokens=[], bad_words_ids=None, min_length=0, num_beams=1, presence_penalty=0.0)
    assert not caplog.text
    served(suppress_tokens=[0], stop_strings="END", presence_penalty=1, repetition_penalty=0)
    assert caplog.text.count("which is not applied") == 4
    with pytest.raises(CheckpointError, match="true or false in do_sample"):
        served(do_sample="false")
    with pytest.raises(CheckpointError, match=r"generation_config.json.*`top_p`"):
        served(top_p="high")
    with pytest.raises(CheckpointError, match="`max_new_tokens`"):
        served(max_new_tokens=0)


def test_the_command_serves_until_sigterm(source, capsys):
    command = [sys.executable, "-m", "megak3", "serve", source, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(
        [*command, "--cache-tokens", "9999"], cwd=ROOT, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url, port = re.search(r"(http://127.0.0.1:(\d+))/v1", process.stderr.readline()).groups()
            reply = call(url, COMPLETIONS, {"prompt": "Hi", "temperature": 0, "max_tokens": 5})[1]
            run("generate", source, "--prompt", "Hi", "--max-tokens", 5, "--jsonl", "--device", "cpu")
            assert reply["choices"][0]["text"] == json.loads(capsys.readouterr().out)["content"]
            assert "Address already in use; give another --port" in refusal(
                capsys, "serve", source, "--port", port
            )
            waiting = send(url, COMPLETIONS, {"prompt": "x", "max_tokens": 9000, "ignore_eos": True})
            eventually(lambda: call(url, "/health", method="GET")[1]["open_choices"])
            process.send_signal(signal.SIGTERM)
            assert waiting.getresponse().status == 503
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_the_command_refuses_before_it_loads(source, capsys, monkeypatch):
    for flags, text in [
        (["--host", "0.0.0.0"], "give --api-key"),
        (["--api-key", ""], "not empty"),
        (["--port", 70000], "--port 70000"),
        (["--tp", 2], "--pp × cp × tp"),
        (["--draft", 2], "needs an MTP layer"),
        (["--packed"], "needs MXFP4 experts"),
        (["--pp", 0], "at least 1"),
    ]:
        assert text in refusal(capsys, "serve", source, "--port", 0, *flags)
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    monkeypatch.delitem(sys.modules, "megak3.serve")
    assert "pip install '.[serve]'" in refusal(capsys, "serve", source)
