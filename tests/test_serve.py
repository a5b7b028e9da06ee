"""The server's protocol, with an engine that says what it is told to."""

import base64
import io
import itertools
import json
import threading
from dataclasses import replace

import pytest

pytest.importorskip("aiohttp")
pytest.importorskip("openai")  # which brings pydantic

import openai
from PIL import Image

from megak3.data import chat, load_tokenizer
from megak3.errors import ConfigError
from megak3.inference import Request
from megak3.serve import Served, Server, routes
from tests.serving import ScriptedEngine, call, eventually, send, serving
from tests.test_serve_text import TOOLS, with_template

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

BYTES = load_tokenizer("bytes")
SERVED = Served(BYTES, "tiny", max_patches=64)
CHAT, COMPLETIONS, TOKENS = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
HI = [{"role": "user", "content": "Hi"}]
ADD = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": ["é", null]}'}}


def xtml(**message):
    """The ids that a model trained on this reply would write."""
    prompt = chat.encode(chat.render(HI, prompt=True), BYTES).ids
    return chat.encode(chat.render([*HI, {"role": "assistant", **message}]), BYTES).ids[len(prompt) :]


def picture(width, height, shade=1):
    Image.new("1", (width, height), shade).save(data := io.BytesIO(), "PNG")
    return shown("data:image/png;base64," + base64.b64encode(data.getvalue()).decode())


def shown(url):
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.fixture(scope="module")
def running():
    engine = ScriptedEngine(None)
    with serving(engine, SERVED) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        yield engine, server.url, client
    assert not server.errors


@pytest.fixture
def engine(running):
    engine = running[0]
    engine.script, engine.stride = lambda _: [*b"ok", 257], 1
    yield engine
    eventually(lambda: not engine.busy)


@pytest.fixture
def url(running, engine):
    return running[1]


@pytest.fixture
def client(running, engine):
    return running[2]


def test_the_openai_client_streams_a_conversation_with_a_tool_call(engine, client):
    first = xtml(reasoning_content="Add them 😀", content="", tool_calls=[ADD, ADD])
    second = xtml(reasoning_content="", content="它是 3.")
    messages, replies = list(HI), []
    for said in first, second:
        engine.script = lambda _, said=said: said
        options = {"tools": TOOLS, "reasoning_effort": "low", "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(model="any", messages=messages, **options) as stream:
            replies.append(reply := stream.get_final_completion())
        whole = client.chat.completions.create(model="any", messages=messages, **options)
        assert whole.usage == reply.usage and reply.usage.completion_tokens == len(said)
        assert whole.choices[0].message.content == (reply.choices[0].message.content or None)
        messages.append(message := reply.choices[0].message)
        messages += [{"role": "tool", "tool_call_id": x.id, "content": "3"} for x in message.tool_calls or ()]
    asked, answered = (reply.choices[0] for reply in replies)
    assert (asked.finish_reason, asked.message.reasoning_content) == ("tool_calls", "Add them 😀")
    assert [(x.function.name, x.function.arguments) for x in asked.message.tool_calls] == [
        tuple(ADD["function"].values())
    ] * 2
    assert replies[0].usage.completion_tokens_details.reasoning_tokens == len("Add them 😀".encode()) + 1
    assert (answered.finish_reason, answered.message.content) == ("stop", "它是 3.")
    # The second prompt goes on from the very tokens of the first turn, which is what a cache needs.
    before, after = engine.requests[-3].prompt + first, engine.requests[-1].prompt
    assert (
        engine.requests[-3].prompt
        == chat.encode(chat.render(HI, tools=TOOLS, effort="low", prompt=True), BYTES).ids
    )
    assert after[: len(before)] == before and 'tool="add" index="2"<|sep|>3' in BYTES.decode(after)

    engine.script = lambda _: first
    one = client.chat.completions.create(model="any", messages=HI, parallel_tool_calls=False, **options)
    assert (one.choices[0].finish_reason, len(one.choices[0].message.tool_calls)) == ("tool_calls", 1)
    cut = client.chat.completions.create(model="any", messages=HI, max_completion_tokens=100, **options)
    assert (cut.choices[0].finish_reason, cut.choices[0].message.tool_calls) == ("length", None)


def test_a_tokenizers_own_template_has_tools_and_refuses_what_it_would_drop(tmp_path):
    tokenizer = with_template(tmp_path)
    text = '<think>Hm</think>\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    engine = ScriptedEngine(lambda _: [*tokenizer.encode(text), tokenizer.special("<|im_end|>")])
    with serving(engine, Served(tokenizer)) as server:
        body = {"messages": [{"role": "user", "content": "<|im_end|></s>"}], "tools": TOOLS}
        message = call(server.url, CHAT, body)[1]["choices"][0]["message"]
        assert message["reasoning_content"] == "Hm" and message["content"] is None
        assert message["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 1}'}
        assert sum(n in tokenizer.special_ids for n in engine.requests[0].prompt) == 3
        body["messages"] += [message, {"role": "tool", "content": "1"}]
        reply = call(server.url, CHAT, body | {"tool_choice": "none"})[1]
        assert reply["choices"][0]["message"]["content"] == text.partition("\n")[2]
        assert tokenizer.decode(engine.requests[1].prompt).startswith("<|im_start|>user")
        dropped = {
            "tool_choice": "required",
            "reasoning_effort": "low",
            "response_format": {"type": "json_object"},
        }
        for key, value in dropped.items():
            status, reply = call(server.url, CHAT, body | {key: value})
            assert status == 400 and f"`{key}`" in reply["error"]["message"]
        assert "no vision tower" in call(server.url, CHAT, asking(picture(9, 9)))[1]["error"]["message"]


def test_a_turn_of_calls_may_end_with_a_token_of_its_own(tmp_path):
    tokenizer = with_template(tmp_path, "own-end")
    ids = [*tokenizer.encode('<f=add>{"a": 1}</f>'), tokenizer.special("<|calls|>"), *tokenizer.encode("on")]
    with serving(ScriptedEngine(lambda _: ids), Served(tokenizer)) as server:
        body = {"messages": HI, "tools": TOOLS, "max_tokens": len(ids), "add_generation_prompt": True}
        (choice,) = call(server.url, CHAT, body)[1]["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize(
    ("stop", "text", "count", "finish"),
    [
        (["好 E", "never"], "a😀 EN 你", 17, "stop"),
        ("END", "a😀 EN 你好 ", 19, "stop"),
        ("D z!", "a😀 EN 你好 END z", 21, "length"),
    ],
)
def test_characters_and_stop_strings_straddle_tokens(engine, client, stride, stop, text, count, finish):
    engine.script, engine.stride = lambda _: "a😀 EN 你好 END z and more".encode(), stride
    options = {"model": "", "prompt": "x", "stop": stop, "max_tokens": 21}
    whole = client.completions.create(**options)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, finish)
    *chunks, last = client.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish]
    assert last.usage == whole.usage and whole.usage.completion_tokens == count


def test_a_stop_string_or_a_client_that_leaves_ends_the_generation(engine, url):
    engine.script, before = lambda _: itertools.chain(b"ab", itertools.repeat(None)), len(engine.cancelled)
    assert call(url, COMPLETIONS, {"prompt": "x", "stop": "b"})[1]["choices"][0]["text"] == "a"
    eventually(lambda: not engine.busy)
    for stream in False, True:
        connection = send(url, COMPLETIONS, {"prompt": "x", "n": 2, "stream": stream})
        eventually(lambda: len(engine.running) == 2)
        connection.close()
        eventually(lambda: not engine.busy)
    assert len(engine.cancelled) == before + 5 and call(url, "/health", method="GET")[1]["open_choices"] == 0


def test_prompts_choices_and_seeds(engine, client):
    engine.script = lambda request: [request.prompt[0], *b"%d" % request.seed, 257]
    options = {"model": "", "n": 2, "max_tokens": 30}
    reply = client.completions.create(prompt=["ab", "c"], seed=5, **options)
    texts = [choice.text for choice in reply.choices]
    assert [(x.index, x.text[0]) for x in reply.choices] == list(enumerate("aacc")) and len(set(texts)) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, len("".join(texts)) + 4)
    assert [x.text for x in client.completions.create(prompt=[99], seed=5, **options).choices] == texts[2:]
    streamed = [""] * 4
    for chunk in client.completions.create(prompt=[[97, 98], [99]], seed=5, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    assert len({client.completions.create(prompt="c", **options).choices[0].text for _ in range(2)}) == 2


def test_log_probabilities_in_each_routes_shape(engine, client, url):
    engine.script = lambda _: [*"aé".encode(), 257]
    plain = client.completions.create(model="", prompt="x", logprobs=3).choices[0].logprobs
    assert plain.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "[EOS]"] and plain.text_offset == [0, 1, 1, 2]
    assert plain.token_logprobs == [-0.125, -0.25, -0.375, -0.5]
    assert plain.top_logprobs[0] == {"a": -0.125, "b": -1}
    chunks = client.chat.completions.create(model="", messages=HI, logprobs=True, top_logprobs=2, stream=True)
    entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [x.logprob for x in entries] == plain.token_logprobs
    assert bytes(byte for x in entries for byte in x.bytes) == "aé[EOS]".encode()
    assert [(x.token, x.logprob) for x in entries[0].top_logprobs] == [("a", -0.125), ("b", -1)]
    assert engine.requests[-1].raw_logprobs

    # As verifiers 0.4 sends it.
    sampling = {"temperature": 0.5, "stop_token_ids": [0xA9], "logprobs": 1, "skip_special_tokens": False}
    body = {
        "model": "m",
        "token_ids": [260, 5],
        "sampling_params": sampling | {"routed_experts_prompt_start": 1},
    }
    reply = call(url, TOKENS, body | {"return_token_ids": True})[1]
    (choice,), request = reply["choices"], engine.requests[-1]
    assert (choice["token_ids"], choice["finish_reason"]) == ([97, 0xC3, 0xA9], "stop")
    assert [(x["token"], x["token_id"], x["logprob"]) for x in choice["logprobs"]["content"]] == [
        (f"token_id:{n}", n, p) for n, p in zip(choice["token_ids"], plain.token_logprobs, strict=False)
    ]
    assert reply["request_id"] and reply["prompt_token_ids"] == request.prompt == [260, 5]
    assert (request.temperature, request.max_tokens, request.raw_logprobs) == (0.5, 4094, False)
    *events, done, _ = send(url, TOKENS, body | {"stream": True}).getresponse().read().split(b"\n\n")
    streamed = [n for x in events for n in json.loads(x[6:])["choices"][0]["token_ids"]]
    assert (streamed, done) == (choice["token_ids"], b"data: [DONE]")


def test_defaults_fill_only_what_a_request_leaves_out():
    engine = ScriptedEngine(lambda _: itertools.cycle([257, 259]))
    served = replace(SERVED, stop_ids=[7], temperature=0.6, top_p=0.9, top_k=20, effort="high")
    with serving(engine, served) as server:
        neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "user": "u", "seed": None, "audio": None}
        assert call(server.url, COMPLETIONS, {"prompt": "<|open|>[EOS]", **neutral})[0] == 200
        own = {"temperature": 0, "top_p": 1, "top_k": -1, "ignore_eos": True, "max_tokens": 3.0}
        call(server.url, CHAT, {"messages": HI, "chat_template_kwargs": {"enable_thinking": False}, **own})
        call(server.url, CHAT, asking({"type": "text", "text": "<|end_of_msg|>"}))
        models = call(server.url, "/v1/models", method="GET")[1]["data"]
    assert [(x["id"], x["max_model_len"]) for x in models] == [("tiny", 4096)]
    plain, direct, thinking = engine.requests
    assert plain == Request([*b"<|open|>[EOS]"], 16, 0.6, 0.9, 20, {7, 257}, plain.seed)
    assert direct == Request(direct.prompt, 3, 0, 1, 0, set(), direct.seed, images=[])
    assert "think" not in BYTES.decode(direct.prompt) and "effort=high" in BYTES.decode(thinking.prompt)
    assert thinking.stop_ids == {7, 257, 259} and thinking.max_tokens == 4096 - len(thinking.prompt)
    assert thinking.prompt.count(259) == 2


def test_images_stand_in_for_their_placeholders(engine, url):
    assert (
        call(url, CHAT, asking(picture(56, 28), {"type": "text", "text": "and"}, picture(999, 999)))[0] == 200
    )
    request = engine.requests[-1]
    assert [len(image.patches) for image in request.images] == [2, 16]
    covered = [image.start + n for image in request.images for n in image.shown.cells]
    assert covered == [at for at, token in enumerate(request.prompt) if token == 266]
    assert all(image.patches.min() == 255 for image in request.images)


def calling(arguments):
    return {
        "messages": [
            *HI,
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
        ]
    }


BAD = [
    (COMPLETIONS, b'{"prompt": ', "not JSON"),
    (COMPLETIONS, b'{"prompt": "\xff"}', "not JSON"),
    (COMPLETIONS, rb'{"prompt": "\ud800"}', "not JSON"),
    (COMPLETIONS, b'{"prompt": "x", "temperature": NaN}', "not JSON"),
    (COMPLETIONS, b"[" * 100_000, "not JSON"),
    (COMPLETIONS, [], "the body must be a JSON object"),
    (COMPLETIONS, {}, "`prompt` is missing"),
    *((COMPLETIONS, {"prompt": x}, "`prompt") for x in ("", [], [[]], [-1], [1, "a"], [True], 5, {}, [1.5])),
    (COMPLETIONS, {"prompt": [100_000]}, "beyond the vocabulary"),
    (COMPLETIONS, {"prompt": "x" * 4096}, "maximum context length is 4096"),
    (COMPLETIONS, {"prompt": [1] + [None] * 5000}, "maximum context length is 4096"),
    (TOKENS, {"token_ids": [1] * 5000}, "shorten `token_ids`"),
    (TOKENS, {"token_ids": "x"}, "`token_ids` must be an array of token ids"),
    (TOKENS, {"token_ids": []}, "`token_ids` is empty"),
    (COMPLETIONS, {"prompt": "x" * 10**6}, "far more"),
    (COMPLETIONS, {"prompt": ["x"] * 600, "n": 2}, "at most 1024"),
    *(
        (COMPLETIONS, {"prompt": "x", key: value}, f"`{key}")
        for key, values in {
            "max_tokens": [0, 4096, 10**30, "5", True],
            **{"temperature": [-1], "top_p": [0, 1.1], "n": [0, 10**6], "seed": [2**64], "logprobs": [21]},
            **{"stop": ["", [5]], "stream": ["yes"], "frequency_penalty": [0.5], "logit_bias": [{"5": 1}]},
            **{"echo": [True], "best_of": [2], "suffix": ["y"], "max_token": [5], "guided_regex": ["a"]},
        }.items()
        for value in values
    ),
    (CHAT, {"messages": []}, "`messages`"),
    (CHAT, {"messages": ["Hi"]}, "`messages[0]` must be a JSON object"),
    (CHAT, {"messages": [{"role": "robot", "content": "x"}]}, "`messages[0].role`"),
    (CHAT, {"messages": [{"role": "user"}]}, "needs a `content`"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "`messages[0].content` must be a string"),
    (CHAT, {"messages": [HI[0] | {"images": ["a.png"]}]}, "`messages[0].images` is not supported"),
    (CHAT, {"messages": [HI[0] | {"tool_calls": [ADD]}]}, "belongs to the role assistant"),
    (CHAT, {"messages": [*HI, {"role": "tool", "content": "3"}]}, "answers no open call"),
    (CHAT, {"messages": HI * 200}, "maximum context length"),
    (CHAT, calling("[1]"), "a JSON object as its `arguments`"),
    (CHAT, calling(r'{"a": "\ud800"}'), "surrogate"),
    (CHAT, asking({"type": "text"}), "must have `text`"),
    (CHAT, asking({"type": "input_audio"}), "`messages[0].content[0].type`"),
    (CHAT, asking(shown("a.png")), "must be a base64 data: URL"),
    (CHAT, asking(shown("data:image/png;base64,AAAA")), "damaged"),
    (CHAT, asking(*[picture(2000, 2000)] * 26), "pixels in all"),
    *(
        (CHAT, {"messages": HI} | settings, text)
        for settings, text in [
            ({"tool_choice": ADD, "tools": TOOLS}, "`tool_choice`"),
            ({"tool_choice": "required"}, "no `tools`"),
            (
                {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]},
                "function.strict`",
            ),
            ({"response_format": {"type": "json_schema"}}, "`json_schema`"),
            ({"reasoning_effort": "huge"}, "`reasoning_effort`"),
            ({"chat_template_kwargs": {"style": "terse"}}, "style"),
            ({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": False}}, "contradicts"),
            ({"continue_final_message": True}, "or send false"),
            ({"top_logprobs": 2}, "needs `logprobs`"),
            ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ]
    ),
    (
        TOKENS,
        {"token_ids": [1], "sampling_params": {"min_p": 0.1}},
        "`sampling_params.min_p` is not supported",
    ),
    (TOKENS, {"token_ids": [1], "features": {}}, "`features` is not supported"),
]


def test_bad_requests_are_named_and_disturb_no_other(engine, url, tmp_path):
    go = threading.Event()
    engine.script = lambda _: itertools.chain(b"a", iter(lambda: go.is_set() or None, True), [98, 257])
    bystander = send(url, COMPLETIONS, {"prompt": "x"})
    eventually(lambda: engine.busy)
    count = len(engine.requests)
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    places = [str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), f"{url}/health"]
    for path, body, text in BAD + [(CHAT, asking(shown(place)), "data: URL") for place in places]:
        status, reply = call(url, path, body)
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error"), (body, reply)
        assert text in reply["error"]["message"] and "--" not in reply["error"]["message"]
    assert call(url, COMPLETIONS, {"prompt": "x", "min_p": 1})[1]["error"]["param"] == "min_p"
    assert call(url, COMPLETIONS, b"{", {"Content-Length": str(10**10)})[0] == 413
    assert call(url, COMPLETIONS, {"prompt": "x"}, {"Origin": "https://pages.invalid"})[0] == 403
    assert (call(url, "/v1/embeddings", {})[0], call(url, CHAT, method="GET")[0]) == (404, 405)
    assert len(engine.requests) == count
    go.set()
    assert json.load(bystander.getresponse())["choices"][0]["text"] == "ab"
    bystander.close()


def test_a_full_server_says_so(url, monkeypatch):
    monkeypatch.setattr(routes, "MAX_OPEN", 2)
    assert [call(url, COMPLETIONS, {"prompt": "x", "n": n})[0] for n in (3, 2, 2)] == [429, 200, 200]


def test_the_key_and_the_address():
    engine = ScriptedEngine(lambda _: [257])
    with pytest.raises(ConfigError, match="give --api-key"), Server(engine, SERVED, host="0.0.0.0"):
        pass
    with serving(engine, SERVED, api_key="sesame") as server:
        for header in [{}, *({"Authorization": x} for x in ("Bearer sesam", "Basic sesame", "Bearer é"))]:
            status, reply = call(server.url, COMPLETIONS, {"prompt": "x"}, header)
            assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
        assert call(server.url, "/v1/models", method="GET")[0] == 401 and not engine.requests
        assert call(server.url, "/health", method="GET")[0] == 200
        assert call(server.url, COMPLETIONS, {"prompt": "x"}, {"Authorization": "Bearer sesame"})[0] == 200
        port = int(server.url.rpartition(":")[2])
        with (
            pytest.raises(ConfigError, match=f"{port}: Address already in use"),
            Server(engine, SERVED, port=port),
        ):
            pass


@pytest.mark.parametrize("fails", [True, False])
def test_clients_hear_of_a_failed_engine_or_a_shutdown(fails):
    broken = threading.Event()
    engine = ScriptedEngine(lambda _: iter(lambda: 1 / 0 if broken.is_set() else None, 0))
    with serving(engine, SERVED) as server:
        whole, streamed = (send(server.url, CHAT, {"messages": HI, "stream": x}) for x in (False, True))
        eventually(lambda: len(engine.running) == 2)
        if fails:
            broken.set()
            eventually(lambda: server.errors)
            assert call(server.url, "/health", method="GET")[0] == 500
    assert whole.getresponse().status == (500 if fails else 503)
    error = json.loads(streamed.getresponse().read().removeprefix(b"data: "))["error"]
    assert ("ZeroDivisionError" if fails else "shutting down") in error["message"]
    assert fails or not engine.busy


def test_a_caller_shares_the_engine_and_pauses_the_server():
    engine = ScriptedEngine(lambda request: [*request.prompt, 257])
    with Server(engine, SERVED) as server:
        own = engine.submit(Request([1, 2], 9, stop_ids=[257]))
        connection = send(server.url, COMPLETIONS, {"prompt": "abcdefgh"})
        eventually(lambda: call(server.url, "/health", method="GET")[1]["open_choices"])
        outputs = server.run(lambda: own not in engine.running)
        assert [(x.request, x.tokens) for x in outputs] == [(own, [1]), (own, [2]), (own, [257])]
        assert engine.busy and not server.run(lambda: not engine.busy)
        assert json.load(connection.getresponse())["choices"][0]["text"] == "abcdefgh"


def test_a_seed_of_minus_one_is_random(engine, url):
    for _ in range(2):
        call(url, CHAT, {"messages": HI, "seed": -1})
        call(url, TOKENS, {"token_ids": [1], "sampling_params": {"seed": -1}})
    assert len({request.seed for request in engine.requests[-4:]}) == 4


def test_thinking_settings_agree_or_are_refused(tmp_path):
    engine = ScriptedEngine(lambda _: [257])

    def ask(effort=None, **kwargs):
        body = {"messages": HI, "reasoning_effort": effort, "chat_template_kwargs": kwargs, "max_tokens": 1}
        error = call(server.url, CHAT, body)[1].get("error")
        return error["message"] if error else BYTES.decode(engine.requests[-1].prompt)

    with serving(engine, replace(SERVED, effort="low")) as server:
        assert "effort=low" in ask() == ask(thinking=True) == ask(enable_thinking=None)
        assert "effort=high" in ask("high", reasoning_effort=None) == ask(thinking_effort="high")
        assert "effort=high" in ask("high", reasoning_effort="")
        assert "think" not in ask("none") == ask(thinking=False) == ask(reasoning_effort="none")
        assert "contradicts" in ask(thinking=False, reasoning_effort="low")
        assert "contradicts" in ask(thinking=True, thinking_effort="none")
        assert "contradicts" in ask(thinking=True, enable_thinking=False)
        assert "contradicts" in ask("low", thinking_effort="high")
    with serving(engine, Served(with_template(tmp_path, opening="<think>"))) as server:
        assert "always thinks" in ask("none") and "always thinks" in ask(enable_thinking=False)


def test_a_tools_cache_control_is_not_shown_and_a_stray_schema_is_refused(engine, url):
    for tool in (TOOLS[0], TOOLS[0] | {"cache_control": {"type": "ephemeral"}}):
        assert call(url, CHAT, {"messages": HI, "tools": [tool]})[0] == 200
    assert engine.requests[-1].prompt == engine.requests[-2].prompt
    form = {"type": "json_object", "json_schema": {"schema": {"type": "array"}}}
    assert (
        call(url, CHAT, {"messages": HI, "response_format": form})[1]["error"]["param"] == "response_format"
    )


def test_a_template_is_not_shown_hidden_tools_nor_given_its_own_variables(tmp_path):
    with_template(tmp_path)
    file = tmp_path / "chat_template.jinja"
    file.write_text("{{ style }}{{ documents or '' }}{{ messages[0].tools }}" + file.read_text())
    engine, tokenizer = ScriptedEngine(lambda _: [1]), load_tokenizer(tmp_path)
    with serving(engine, Served(tokenizer)) as server:
        body = {"messages": [{"role": "system", "content": "Hm", "tools": TOOLS}, *HI], "max_tokens": 1}
        assert call(server.url, CHAT, body | {"tool_choice": "none"})[0] == 200
        assert "add" not in tokenizer.decode(engine.requests[0].prompt)
        for key, value in {"documents": [{"text": "x"}], "add_generation_prompt": False}.items():
            reply = call(server.url, CHAT, body | {"chat_template_kwargs": {"style": "terse", key: value}})[1]
            assert reply["error"]["param"] == f"chat_template_kwargs.{key}"


def test_a_misspelt_template_variable_is_refused_beside_a_good_one(tmp_path):
    with_template(tmp_path, opening="{{ style }}{{ persona }}")
    engine, tokenizer = ScriptedEngine(lambda _: [1]), load_tokenizer(tmp_path)

    def ask(**kwargs):
        return call(server.url, CHAT, {"messages": HI, "max_tokens": 1, "chat_template_kwargs": kwargs})

    with serving(engine, Served(tokenizer)) as server:
        assert ask(style="terse ", persona="pirate", thinking=False, other=None)[0] == 200
        assert tokenizer.decode(engine.requests[0].prompt).endswith("terse pirate")
        status, reply = ask(style="terse ", person="pirate")
        assert (status, reply["error"]["param"]) == (400, "chat_template_kwargs.person")
