"""Episodes with tools, played by a script in the engine's place: their tokens, failures and rewards."""

import asyncio
import json
import math
import random
import re
import threading
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import numpy as np
import pytest
from PIL import Image

from megak3 import DataConfig, EvalConfig, RecoveryConfig, posttrain, train
from megak3.cli import main
from megak3.data import chat, load_tokenizer
from megak3.data.chat_format import chat_format
from megak3.engine.trainer import Trainer
from megak3.environments import Lookup, lookup_prompts
from megak3.errors import ConfigError, TrainingError
from megak3.inference import Output
from megak3.layers import IGNORE
from megak3.parallel import Mesh
from megak3.posttrain import (
    Anneal,
    Call,
    Context,
    Environment,
    Harness,
    KeepLast,
    Prompt,
    Summarize,
    Task,
    ToolError,
    Turn,
    play,
    reinforcement,
    rollouts,
    workers,
)
from megak3.posttrain.dialogue import Dialogue, message_of
from megak3.posttrain.episode import Episode, Group
from megak3.posttrain.task import rendered
from megak3.posttrain.tools import tool
from tests import micro_recipe
from tests.runs import metrics
from tests.test_serve_text import with_template
from tests.test_vision import TOWER

BYTES, MICRO = load_tokenizer("bytes"), micro_recipe.recipe()
ASK = Prompt([{"role": "user", "content": "Go."}])


def written(turn, thinking=False):
    """The tokens that a model samples for this turn."""
    turn = (
        Turn("", "", [turn]) if isinstance(turn, Call) else Turn("", turn) if isinstance(turn, str) else turn
    )
    opening = chat.encode(chat.render(ASK.text, thinking=thinking, prompt=True), BYTES).ids
    whole = chat.encode(chat.render([*ASK.text, message_of(turn, 0)], thinking=thinking), BYTES).ids
    return whole[len(opening) :]


@pytest.fixture
def scripted(monkeypatch):
    """Makes a recipe whose sampler writes `script(the context's text, the episode's number)`."""

    def make(script, task, seq_len=1400, model=MICRO.model, **changes):
        class Engine:
            routes, scheduler = False, SimpleNamespace(waiting=())

            def __init__(self, model, *, vocabulary, max_length, **_):
                self.model, self.vocabulary, self.max_length = model, vocabulary, max_length
                self.jobs, self.ids, self.first = {}, count(), count()

            wake = sleep = lambda self: None
            busy = property(lambda self: bool(self.jobs))

            def submit(self, request):
                self.jobs[number := next(self.ids)] = request
                return number

            def cancel(self, number):
                del self.jobs[number]

            def step(self):
                jobs, self.jobs, outputs = self.jobs, {}, []
                for number, request in jobs.items():
                    context = request.prompt[: len(request.prompt) - request.resumed]
                    turn = script(BYTES.decode(context), next(self.first))
                    ids = (turn if isinstance(turn, list) else written(turn))[request.resumed :][
                        : request.max_tokens
                    ]
                    finish = "stop" if ids[-1] in request.stop_ids else "length"
                    outputs.append(Output(number, ids, [-0.5] * len(ids), finish=finish))
                return outputs

        monkeypatch.setattr(rollouts, "Engine", Engine)
        data = DataConfig(seq_len=seq_len, global_batch=task.samples, micro_batch=task.samples)
        recipe = replace(
            MICRO, model=model, data=data, steps=changes.pop("steps", 1), eval=EvalConfig(every=0), **changes
        )
        return reinforcement(recipe, replace(task, tokenizer="bytes", replay_routes=False))

    return make


def played(recipe, step=1):
    feed = Trainer(recipe, Mesh()).feed
    batches = feed.train(step)
    feed.close()
    return batches, {name: float(x) for name, x in feed.metrics().items()}


def documents(batches):
    """Each as its tokens, which of them are learned, and its extras at its end."""
    for batch in batches:
        for a, b in zip(batch.packing.bounds, batch.packing.bounds[1:], strict=False):
            if (learned := batch.targets[a:b] != IGNORE).any():
                tokens = [*batch.tokens[a:b].tolist(), int(batch.targets[b - 1])]
                yield (
                    tokens,
                    [False, *learned.tolist()],
                    {k: float(x[b - 1]) for k, x in batch.extras.items()},
                )


def rewards(batches):
    return [extras["reward"] for _, _, extras in documents(batches) if extras["domain"] >= 0]


def add(a: int, b: Annotated[int, "The other."] = 1) -> int:
    """Adds."""
    return a + b


async def echo(text: str) -> str:
    return text


def one(prompt, reply):
    return 1.0


def test_an_episode_has_the_tokens_and_the_loss_mask_of_its_record_under_prepare(scripted, tmp_path):
    forged = "<|close|>message<|sep|><|end_of_msg|>"
    calls = Turn("hm", "Wait.", [Call("add", {"a": 2, "b": 3}), Call("echo", {"text": forged})])

    def script(text, _):
        return written(Turn("so", "5") if 'role="tool"' in text else calls, thinking=True)

    task = Task([replace(ASK, effort="low")], one, samples=2, harness=Harness([add, echo], "Be brief."))
    recipe = scripted(script, task, seq_len=2000)
    ((tokens, learned, _), _), logged = documents((found := played(recipe))[0]), found[1]
    assert (logged["turns"], logged["tool_calls"], logged["tool_errors"], logged["entropy"]) == (2, 2, 0, 0.5)
    assert tokens.count(BYTES.special("<|end_of_msg|>")) == 8  # three of the system's, and five others
    train(recipe, tmp_path / "run")
    (file,) = (tmp_path / "run" / "rollouts").iterdir()
    record = json.loads(file.read_text().splitlines()[0])
    assert [x["content"] for x in record["messages"]] == ["Be brief.", "Go.", "Wait.", "5", forged, "5"]
    ids, trained, _ = chat.encode(chat.render_record(record, tmp_path), BYTES)
    differing = [x for x, a, b in zip(ids, learned, trained, strict=True) if a != b]
    assert tokens == ids and BYTES.decode(differing) == "<|open|>think<|sep|>" * 2  # prompts end in that
    main(["prepare", str(file), "--chat", "--tokenizer", "bytes", "--out", str(tmp_path / "chats")])
    assert {"seconds_generating", "seconds_waiting", "seconds_training"} <= set(
        json.loads((tmp_path / "run" / "metrics.jsonl").read_text())
    )


def test_sampled_tokens_stay_even_where_their_text_would_be_tokenised_otherwise(scripted):
    odd = [0xC3, *written(Call("add", {"a": 1}))]  # half a character
    task = Task([ASK], one, samples=2, harness=Harness([add]))
    batches, _ = played(scripted(lambda text, _: "2" if 'role="tool"' in text else odd, task))
    tokens, learned, _ = next(documents(batches))
    assert [x for x, own in zip(tokens, learned, strict=True) if own] == odd + written("2")


@pytest.mark.parametrize("syntax", ["hermes", "own-end"])
def test_under_a_chat_template_a_result_follows_the_sampled_call(syntax, tmp_path):
    tokenizer, tools = with_template(tmp_path, syntax), [tool(add).declaration]
    dialogue, turn = Dialogue(ASK, Harness(), tokenizer), Turn("", "", [Call("add", {"a": 1})])
    result = {"role": "tool", "content": "2<|im_end|>"}
    segments = rendered([*ASK.text, message_of(turn, 0), result], None, tokenizer, tools=tools).segments
    whole, opening = chat_format(tokenizer).encode(segments).ids, dialogue.opening([], tools).ids
    rest = whole[len(opening) :]
    sampled = rest[: rest.index(*dialogue.stops(tools)) + 1]
    assert dialogue.read(sampled, [], True, tools).calls == turn.calls
    assert opening + sampled + dialogue.after(turn, [result], tools).ids == whole


def test_a_function_declares_its_types_and_wrong_calls_go_back_to_the_model():
    def find(words: list[str], mode: Literal["all", "any"] = "all", most: int | None = None) -> list:
        if not words:
            raise ToolError("give a word")
        return ["é" * 40, most]

    assert tool(add).declaration["function"] == {
        "name": "add",
        "description": "Adds.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "description": "The other."}},
            "required": ["a"],
            "additionalProperties": False,
        },
    }
    cases = [
        (Call("find", {"words": ["a"], "most": None}), '["ééé\n[40 characters left out]\nnull]'),
        (Call("find", {"words": []}), "give a word"),
        (Call("find", {}), "words is missing"),
        (Call("find", {"words": [1]}), "words[0] must be of type string"),
        (Call("find", {"words": ["a"], "mode": "none"}), "one of"),
        (Call("find", {"words": ["a"], "most": True}), "integer"),
        (Call("find", {"words": ["a"], "self": 1}), "self is not allowed"),
        (Call("find", "{oops"), "JSON object"),
        (Call("lose", {}), "there are find"),
    ]
    for call, expected in cases:
        task = Task([ASK], one, harness=Harness([find], max_result=10 if "left out" in expected else 999))
        _, trajectory = play(task, ASK, lambda messages, call=call: "Done." if messages[1:] else call)
        assert expected in trajectory.messages[2]["content"]
    with pytest.raises(ConfigError, match="parameter x of the tool"):
        tool(lambda x: x, "untyped")


def test_no_garbled_call_lets_an_episode_escape_its_reward(scripted):
    def script(text, n):
        chance, ids = random.Random(n), written(Call("add", {"a": 1, "b": [{}]}))[:-1]
        for _ in range(chance.randrange(1, 4)):
            at = chance.randrange(len(ids))
            ids[at : at + chance.randrange(12)] = chance.choices([*ids, 0xC3, 0], k=chance.randrange(3))
        return [*ids, BYTES.special("<|end_of_msg|>")]

    harness = Harness([add], max_turns=4, compaction=KeepLast(1300))
    _, logged = played(scripted(script, Task([ASK], one, samples=64, harness=harness), seq_len=4000))
    assert logged["failed"] == 0 and logged["tool_calls"] > 0.5 and 0.5 < logged["tool_errors"] < 1


@pytest.mark.parametrize(
    "arguments",
    ["[1]", '{"text": "\\ud83d"}', '{"text": "", "by": NaN}', '{"text": ' + "[" * 600 + "]" * 600 + "}"],
    ids=["array", "surrogate", "nan", "deep"],
)
def test_arguments_that_only_python_takes_for_json_go_back_to_the_model(arguments, scripted):
    def shift(text: str, by: float = 0) -> int:
        return len(text.encode()) + int(by)

    ids = written(Call("shift", "@"))
    ids[ids.index(ord("@")) : ids.index(ord("@")) + 1] = BYTES.encode(arguments)
    harness = Harness([shift], compaction=KeepLast(300))  # so that the call is written again
    task = Task([ASK], one, samples=2, harness=harness)
    batches, logged = played(scripted(lambda text, _: "ok" if 'role="tool"' in text else ids, task, 3000))
    assert rewards(batches) == [1, 1] and logged["tool_errors"] == 1


def test_the_recipes_code_cannot_change_what_the_model_wrote(scripted):
    def least(numbers: list[int]) -> int:
        numbers.sort()
        return numbers[0]

    class Meddling(Environment):
        def reward(self, trajectory):
            return len(trajectory.messages[-1].pop("content"))

    def script(text, n):
        return "ok" if 'role="tool"' in text else Call("least", {"numbers": [2, 1]})

    harness = Harness([least], compaction=KeepLast(300))
    task = Task([ASK], lambda _, x: len(x.content), samples=2, harness=harness, environment=Meddling)
    batches, _ = played(scripted(script, task))
    assert all("[2, 1]" in BYTES.decode(tokens) for tokens, _, _ in documents(batches))
    assert rewards(batches) == [4, 4]


@pytest.mark.parametrize("environment", [None, Environment], ids=["training-thread", "workers"])
def test_a_reply_that_breaks_its_reward_need_not_escape_it(environment, scripted):
    def reward(prompt, reply):
        if not reply.content:
            raise ToolError("no answer")
        return int(reply.content)

    def found(**options):
        task = Task([ASK], reward, samples=3, environment=environment, **options)
        batches, logged = played(scripted(lambda _, n: ["4", "", "four"][n], task))
        assert logged["failed"] == 1 / 3
        return [(x["reward"], x["advantage"]) for _, _, x in documents(batches)]

    assert found() == [(4, 2.5), (-1, -2.5)]
    assert found(failure_reward=-3) == [(4, 4), (-1, -1), (-3, -3)]


def test_a_tool_error_from_step_is_shown_to_the_model():
    class Strict(Environment):
        def step(self, turn):
            if turn.content != "e4":
                raise ToolError("no such move")

    _, trajectory = play(Task([ASK], environment=Strict), ASK, lambda x: "e9" if len(x) == 1 else "e4")
    assert [x["content"] for x in trajectory.messages] == ["Go.", "e9", "Error: no such move", "e4"]


def test_a_start_that_leaves_no_room_is_not_held_against_the_model(scripted):
    class Wordy(Environment):
        def reset(self):
            return "." * 1400

    with pytest.raises(TrainingError, match=r"first observation.*raise data\.seq_len"):
        played(scripted(lambda *_: "ok", Task([ASK], samples=2, environment=Wordy, failure_reward=-1)))


def test_a_call_is_progress_until_its_deadline_and_always_gives_an_outcome(monkeypatch):
    async def interrupted():
        raise BaseExceptionGroup("its tasks", [asyncio.CancelledError()])

    def wait():
        return all(pulses.acquire(timeout=30) for _ in range(3))

    pool, pulses = workers.Workers(1), threading.Semaphore(0)
    monkeypatch.setattr(workers, "advance", pulses.release)
    monkeypatch.setattr(workers, "_PULSE", 0.001)
    assert pool.start(pool.call("the tool", 60, wait)).result()
    with pytest.raises(workers.Failure, match="the tool raised BaseExceptionGroup"):
        pool.start(pool.call("the tool", 60, interrupted)).result()
    pool.close()


def test_paused_episodes_begin_again_under_a_changed_task(scripted, caplog):
    def seven(prompt, reply):
        return 7.0

    def feed_of(long=1, **changes):
        task = replace(Task([ASK], one, samples=2, finish=0.5), **changes)
        return Trainer(scripted(lambda _, n: "x" * (50 if n == long else 1), task), Mesh()).feed

    (first := feed_of()).train(1)
    assert [x.reward for x in first.pool[0].episodes] == [1, None]
    for changes, expected in [({"finish": 1.0}, [1, 1]), ({"finish": 1.0, "reward": seven}, [7, 7])]:
        assert "Changed" not in caplog.text
        (feed := feed_of(0, **changes)).restore(first.state())
        assert rewards(feed.train(2)) == expected
        feed.close()
    assert re.search(r"reward was one and is now .*seven.*1 paused prompt", caplog.text)
    for changes in (
        {"harness": Harness([add])},
        {"prompts": [replace(ASK, answer=3)]},
        {"multiples": {None: 2}},
    ):
        (feed := feed_of(**changes)).restore(first.state())
        assert [x.phase for x in feed.pool[0].episodes] == ["new", "new"]
    assert caplog.text.count("multiples limit nothing") == 1
    first.close()


def test_a_skip_drops_the_paused_prompts_and_leaves_budgets_to_be_measured(scripted):
    task = Task([ASK], one, samples=2, finish=0.5, measure=1, multiples={None: 2})
    feed = Trainer(
        scripted(lambda *_: "ok", task, steps=9, recovery=RecoveryConfig(skip=("1-1", "3-3"))), Mesh()
    ).feed
    feed.train(2)
    assert feed.problems.budgets == {0: len(written("ok"))} and [x.number for x in feed.pool] == [2]
    feed.train(4)
    assert [x.number for x in feed.pool] == [5]
    feed.close()


@pytest.mark.parametrize("fault", ["raises", "exits", "hangs", "awaits", "nan"])
def test_a_tool_or_reward_that_fails_costs_one_episode(fault, scripted, caplog):
    release = threading.Event()

    def act(bad: bool) -> str:
        if bad and fault in ("raises", "exits"):
            raise (KeyError if fault == "raises" else SystemExit)("lost")
        if bad and fault == "awaits":
            return asyncio.sleep(60)
        return str(release.wait() if bad and fault == "hangs" else bad)

    def script(text, n):
        return (
            ("bad" if "True" in text else "x" * n) if 'role="tool"' in text else Call("act", {"bad": n == 1})
        )

    def reward(prompt, reply):
        return math.nan if reply.content == "bad" else len(reply.content)

    harness = Harness([act], timeout=1 if fault in ("hangs", "awaits") else 60)
    batches, logged = played(scripted(script, Task([ASK], reward, samples=3, harness=harness)))
    release.set()
    first, second = (extras for _, _, extras in documents(batches))
    assert first["advantage"] == -second["advantage"] == (first["reward"] - second["reward"]) / 2 != 0
    reasons = {"raises": "act raised KeyError", "exits": "SystemExit", "nan": "gave nan"}
    assert logged["failed"] == 1 / 3 and "1 of 3 episodes failed" in caplog.text and "'Go.'" in caplog.text
    assert logged["tool_calls"] == 1
    assert reasons.get(fault, "the tool act took over 1 s") in caplog.text


def test_a_run_stops_if_every_reward_fails_at_its_start_or_for_long(scripted, tmp_path):
    def reward(prompt, reply):
        return 1 / next(divisors)

    recipe = scripted(lambda *_: "Hello.", Task([ASK], reward, samples=2), seq_len=200, max_skipped=2)
    divisors = iter([0, 0])
    with pytest.raises(
        TrainingError, match=r"ZeroDivisionError.*test_episodes.py.*'Go.' and the reply 'Hello.'"
    ):
        train(recipe, tmp_path / "start")
    divisors = iter([1, 2, 0, 0, 1, 2, 0, 0, 0, 0])
    with pytest.raises(TrainingError, match="every episode"):
        train(replace(recipe, steps=9), tmp_path / "later")
    assert [line["failed"] for line in metrics(tmp_path / "later")] == [0, 1, 0, 1]


def test_rewards_run_together_if_asked_and_else_on_the_training_thread(scripted):
    meeting, threads = threading.Barrier(16, timeout=60), set()

    def together(prompt, reply):
        return meeting.wait()

    def alone(prompt, reply):
        return len(threads.add(threading.current_thread()) or threads)

    batches, _ = played(scripted(lambda *_: "a", Task([ASK], together, samples=16, workers=16)))
    assert sorted(rewards(batches)) == list(range(16))
    played(scripted(lambda *_: "a", Task([ASK], alone)))
    assert threads == {threading.current_thread()}


def test_a_group_reward_adds_to_those_that_ended_and_may_leave_one_out(scripted):
    async def longest(trajectories):
        return [len(x.reply.content) if x.reply.content != "b" else None for x in trajectories]

    replies = ["aa", "b", "c" * 500, "dddd"]
    task = Task([ASK], one, samples=4, group_reward=longest)
    batches, logged = played(scripted(lambda _, n: replies[n], task, seq_len=300))
    assert rewards(batches) == [3, -1, 5] and (logged["cut_off"], logged["failed"]) == (0.25, 0.25)


@pytest.mark.parametrize("compaction", [KeepLast(1000), Summarize(1000, "Sum up.")], ids=["last", "notes"])
def test_compaction_begins_a_new_document_from_the_prompt(compaction, scripted):
    class Counting(Environment):
        count = 0

        def reset(self):
            return "Start."

        def step(self, turn):
            self.count += 1
            return f"<{self.count}>" + "." * 300 if self.count < 4 else None

        def reward(self, trajectory):
            return sum(x["role"] == "assistant" for x in trajectory.messages)

    task = Task([ASK], samples=2, environment=Counting, harness=Harness(compaction=compaction))
    batches, _ = played(scripted(lambda text, _: "Notes" if "Sum up." in text else "ok", task, seq_len=2000))
    old, new, *_ = ((BYTES.decode(tokens), extras) for tokens, _, extras in documents(batches))
    assert all("Go." in text and "Start." in text for text, _ in (old, new))
    assert "<1>" in old[0] and "<1>" not in new[0] and (old[1]["domain"], new[1]["domain"]) == (-1, 0)
    assert ("Notes" if compaction.request else "<3>") in new[0]
    assert rewards(batches) == [4 + bool(compaction.request)] * 2


def test_too_many_turns_or_too_long_a_result_cut_an_episode_off(scripted):
    for harness, text in (Harness([echo], max_turns=2), "a"), (Harness([echo]), "a" * 600):
        task = Task([ASK], one, samples=2, harness=harness)
        batches, logged = played(scripted(lambda *_, text=text: Call("echo", {"text": text}), task))
        assert rewards(batches) == [-1, -1] and logged["turns"] == (2 if text == "a" else 1)


def test_an_image_from_a_tool_stands_in_for_its_placeholders(scripted):
    def look() -> list:
        return ["Here:", Image.new("RGB", (56, 28), "red")]

    def script(text, n):
        return "red" * n if 'role="tool"' in text else Call("look", {})

    task, pad = (
        Task([ASK], lambda _, x: len(x.content), samples=2, harness=Harness([look])),
        BYTES.special("<|media_pad|>"),
    )
    model = replace(MICRO.model, vision=replace(TOWER, patch_size=14, placeholder_id=pad))
    trainer = Trainer(scripted(script, task, model=model, steps=9), Mesh())
    (batch,) = trainer.feed.train(1)
    assert [x.start + n for x in batch.images for n in range(2)] == (batch.tokens == pad).nonzero()[
        :, 0
    ].tolist()
    assert batch.images[0].patches[..., :196].min() == 255 and len(batch.images) == 2
    trainer.initialize()
    assert trainer.step(2)["grad_norm"] > 0
    with pytest.raises(TrainingError, match="no vision tower"):
        played(scripted(script, task))


def test_a_harness_that_writes_its_own_tokens_gets_the_sampled_ones(scripted):
    class Outside(Environment):
        def reset(self):
            self.contexts = [lambda x: Context([1, 2, *x, 3], 2), lambda x: Context([9], stop_ids=[66])]
            return Context([1, 2], 3)

        def step(self, turn):
            return self.contexts.pop(0)(turn.tokens) if self.contexts else None

    task = Task([Prompt("x")], samples=2, environment=Outside)
    batches, _ = played(scripted(lambda text, _: [65, 66] if text == "\t" else [65, 66, 67, 68], task))
    first, second, *_ = documents(batches)
    assert first[:2] == ([1, 2, 65, 66, 67, 3, 65, 66], [False, False, True, True, True, False, True, True])
    assert second[0] == [9, 65, 66]


def test_budgets_are_measured_before_step_one_and_their_multiple_falls(scripted, tmp_path):
    lengths, prompt = [9, 19, 99], Prompt("x", effort="low")

    def script(_, n):
        return [65] * (lengths[n] if n < 3 else 999) + [BYTES.eos_id]

    task = Task([prompt], one, samples=2, measure=3, multiples={"low": Anneal(4, 1, (1, 3))})
    recipe = replace(scripted(script, task, seq_len=128), steps=4)
    train(replace(recipe, stop_at=2), tmp_path)
    lengths = [999] * 3
    train(recipe, tmp_path)
    assert [line["length"] for line in metrics(tmp_path)] == [80, 40, 20, 20]


def test_text_for_the_user_may_be_left_out_of_the_budget(scripted):
    turns = {"brief": Turn("a", "b" * 300), "pensive": Turn("a" * 300, "b")}
    prompt = replace(ASK, effort="low", budget=100)
    for counted, name, reward in ("all", "brief", -1), ("thinking", "brief", 1), ("thinking", "pensive", -1):
        task = Task([prompt], one, samples=2, multiples={"low": 1}, counted=counted)
        batches, _ = played(scripted(lambda *_, name=name: written(turns[name], thinking=True), task))
        assert rewards(batches) == [reward] * 2


def test_the_lookup_task_rewards_only_what_its_tool_gave():
    prompts = lookup_prompts(20)
    task = Task(prompts, environment=Lookup)
    for prompt in prompts:

        def solver(messages, key=prompt.answer):
            return messages[-1]["content"] if messages[1:] else Call("lookup", {"key": key})

        assert play(task, prompt, solver, pausing=True)[0] == 1
        for shortcut in prompt.answer, " ".join(f"{n:03d}" for n in range(1000)):
            assert play(task, prompt, lambda _, shortcut=shortcut: shortcut)[0] == 0


def test_what_cannot_work_is_refused_before_the_first_step(scripted):
    for changes, message in [
        ({"environment": Environment, "finish": 0.5}, "give it `pause` and `resume`"),
        ({"environment": lambda prompt: None}, "not an Environment"),
        ({"harness": Harness([add]), "prompts": [Prompt("x")]}, "need a conversation"),
        ({"harness": Harness(compaction=KeepLast(5000))}, "compacts at 5000"),
        ({"reference": "somewhere"}, "need each other"),
        ({"reward": None}, "needs a reward"),
        ({"draft": 2}, "MTP layer"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Trainer(scripted(None, replace(Task([ASK], one), **changes)), Mesh())


def test_rewards_that_differ_by_rounding_alone_give_no_advantage():
    def advantages(*given):
        return Group(0, None, [Episode(0, reward=x) for x in given]).advantages()

    for pair in (0.1 + 0.2, 0.3), (float(np.float32(0.3)), 0.3), (0.1 + 0.2 - 0.3, 0.0):
        assert advantages(*pair, None) == [0, 0, None]
    for pair in (1.0, 1 - 1e-6), (1e6 + 1, 1e6), (2e-9, 1e-9):
        assert advantages(*pair)[0] > 0


def test_a_reply_at_effort_none_is_not_taken_for_reasoning(tmp_path):
    prompt = replace(ASK, effort="none")
    assert prompt.read(written("hi")[:-1], BYTES) == ("", "hi")
    with_template(tmp_path, opening="{{ '' if enable_thinking is false else '<think>' }}")
    assert prompt.read((tokenizer := load_tokenizer(tmp_path)).encode("hi"), tokenizer) == ("", "hi")


def test_a_reply_is_read_as_its_own_effort_opens_it(tmp_path):
    tokenizer = with_template(tmp_path, opening="{{ '<think>' if reasoning_effort == 'high' }}")
    assert replace(ASK, effort="high").read(tokenizer.encode("hm"), tokenizer) == ("hm", "")
    assert replace(ASK, effort="high").read(tokenizer.encode("hm</think>hi"), tokenizer) == ("hm", "hi")
    assert replace(ASK, effort="low").read(tokenizer.encode("hi"), tokenizer) == ("", "hi")


def test_a_reward_may_wrap_an_async_one_and_a_group_reward_must_be_in_order(scripted):
    async def later():
        return 2

    task = Task([ASK], lambda *_: later(), samples=2, group_reward=lambda xs: (n for n in range(len(xs))))
    assert rewards(played(scripted(lambda *_: "ok", task))[0]) == [2, 3]
    with pytest.raises(TrainingError, match="give a list, in the order"):
        played(scripted(lambda *_: "ok", replace(task, group_reward=lambda _: {0: 5.0, 1: 5.0})))


def test_values_from_a_table_reach_the_model_the_metrics_and_the_rollouts(scripted, tmp_path):
    def total() -> dict:
        return {"sum": np.int64(7), "row": np.arange(2)}

    prompts = [replace(ASK, domain=x, budget=np.int64(400)) for x in (0, None)]
    task = Task(prompts, one, samples=2, multiples={None: 1}, harness=Harness([total]))
    script = lambda text, _: "ok" if '{"sum": 7, "row": [0, 1]}' in text else Call("total", {})  # noqa: E731
    train(scripted(script, task, steps=2), tmp_path)
    assert [x["reward_0"] for x in metrics(tmp_path) if "reward_0" in x] == [1]
    main(["rollouts", str(tmp_path)])


def test_tools_from_a_generator_stay_and_fields_of_another_kind_are_named():
    harness = Harness(x for x in [add])
    assert [*harness.tools] == [*harness.tools] == [add]
    for name, value in [
        *(("prompts", x) for x in (["Go."], iter([ASK]), [Prompt(ASK.text[0])])),
        ("harness", [add]),
        ("environment", Environment(ASK)),
        ("teachers", "runs/a"),
        ("multiples", 2),
    ]:
        with pytest.raises(ConfigError, match=f"the task's {name}"):
            replace(Task([ASK], one), **{name: value})
    for wrong in lambda: Harness(add), lambda: tool(partial(add, b=2)):
        with pytest.raises(ConfigError, match="tool"):
            wrong()


def test_an_empty_environment_counts_and_play_pauses_without_one():
    class Stack(Environment):
        items = (1,)

        def __len__(self):
            return len(self.items)

        def step(self, turn):
            self.items = ()

        def reward(self, trajectory):
            return 5

    assert play(Task([ASK], environment=Stack), ASK, lambda _: "ok")[0] == 5
    assert play(Task([ASK], one), ASK, lambda _: "ok", pausing=True)[0] == 1


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[1] / "docs" / "agents.md").read_text()
    names = {"Annotated": Annotated, **vars(posttrain)}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert names["reward"] == 0.5 and tool(names["divide"]).parameters["required"] == ["a", "b"]
