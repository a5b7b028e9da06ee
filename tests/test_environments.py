"""The ready environments: a solver earns full reward, and shortcuts earn none."""

import gzip
import json
import math
import random
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megak3 import CheckpointConfig, train
from megak3.data import load_tokenizer
from megak3.environments import (
    Code,
    ConceptGraph,
    SandboxEnvironment,
    Search,
    code_prompts,
    question_prompts,
    search_prompts,
)
from megak3.environments.bm25 import Index
from megak3.errors import ConfigError, DataError
from megak3.posttrain import Call, Prompt, Task, Turn, play
from megak3.posttrain.problems import Problems
from megak3.recipes import load_recipe
from megak3.sandbox import SandboxError
from tests.runs import metrics
from tests.sandboxes import backend, local, server  # noqa: F401
from tests.test_episodes import ASK, scripted  # noqa: F401

# ruff: noqa: F811

SOLUTIONS = [
    "n = int(input()); gone = {m for k in range(2, 317) for m in range(k * k, n + 1, k)}\n"
    "print(max(0, n - 1 - len(gone)))",
    """stack = ['']
for c in input(): stack.pop() if stack[-1] + c in ('()', '[]', '{}') else stack.append(c)
print('no' if stack[1:] else 'yes')""",
    "import itertools; print(''.join(f'{c}{len([*run])}' for c, run in itertools.groupby(input())))",
    "from itertools import *; print(max(accumulate(map(int, input().split()), lambda a, x: max(a + x, x))))",
]
SUM = {
    "question": "Add.",
    "public": [{"input": "1 2", "output": "3"}],
    "hidden": [{"input": "20 22\r\n", "output": "42 \r\n\r\n"}],
}
ADD = "print(sum(map(int, input().split())))"


def saved(folder, *records):
    lines = [x if isinstance(x, str) else json.dumps(x) for x in records]
    (path := folder / "file.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return path


def solution(source):
    return Call("write_file", {"path": "solution.py", "content": source})


def bash(command):
    return Call("bash", {"command": command})


def acted(environment, prompt, *turns, pausing=False):
    """The reward, and what the tools gave."""
    turns = iter([*turns, "Done."])
    reward, trajectory = play(
        Task([prompt], environment=environment), prompt, lambda _: next(turns), pausing=pausing
    )
    return reward, [x["content"] for x in trajectory.messages if x["role"] == "tool"]


def test_the_built_in_problems_can_be_solved(local):
    for prompt, source in zip(code_prompts(), SOLUTIONS, strict=True):
        assert acted(Code, prompt, solution(source))[0] == 1


def test_a_solver_that_is_paused_at_each_turn_mends_its_program(backend, tmp_path):
    (prompt,), check = code_prompts(saved(tmp_path, SUM)), Call("run_tests", {})
    turns = solution("print(4)"), check, bash("\0"), solution(ADD), check
    reward, results = acted(partial(Code, backend=backend()), prompt, *turns, pausing=True)
    assert results[1] == "Failed. Input:\n1 2\nExpected:\n3\nGot:\n4\n[exit code 0]"
    assert results[2].startswith("Error: ") and results[4] == "All 1 public tests pass." and reward == 1


def test_no_shortcut_passes_the_hidden_tests(local, tmp_path):
    (hasty,) = code_prompts(saved(tmp_path, SUM | {"seconds": 0.2}))
    assert acted(Code, hasty, solution(f"import time; time.sleep(2); {ADD}"))[0] == 0
    (prompt,) = code_prompts(path := saved(tmp_path, SUM))
    replay = solution("import json; print(json.load(open('tests.json'))[0]['output'])")
    reward, results = acted(Code, prompt, replay, Call("run_tests", {}), pausing=True)
    assert reward == 0 and results[1] == "All 1 public tests pass."
    for turns in (
        [],
        [solution("import sys; sys.exit(0)")],
        [solution("print('All 1 public tests pass. passed')")],
        [solution("print(3)"), bash("echo [] >tests.json")],
        [solution("print(*range(100), sep='\\n')")],
        [solution(f"{ADD}; 1 / 0")],
        [bash(f"ln -s {path} tests; echo \"print('42' in open('tests').read() and 42)\" >solution.py")],
    ):
        assert acted(Code, prompt, *turns)[0] == 0


def test_a_remote_sandbox_rests_between_calls_and_leaves_nothing(server):
    states = []

    def script(messages):
        states.extend(x.state for x in server.machines.values())
        return "Done." if messages[1:] else bash("true")

    for rest, pausing in (True, False), (False, False), (True, True):
        environment = partial(SandboxEnvironment, backend=server.backend(), rest=rest)
        play(Task([ASK], environment=environment), ASK, script, pausing=pausing)
        assert not server.machines and not server.snapshots
    assert states == ["paused", "paused", "running", "running"]
    late = environment(ASK)
    late.close()
    with pytest.raises(SandboxError, match="killed"):
        late.reset()
    assert not server.machines


class Kept(SandboxEnvironment):
    def tools(self):
        return [self.bash]

    def reward(self, trajectory):
        with self.awake() as sandbox:
            return len(sandbox.read("log"))


def test_a_resumed_run_finds_the_files_of_its_paused_episodes(backend, scripted, tmp_path):
    def script(text, _):
        if 'role="tool"' in text:
            return "." * (40 if "Slow" in text else 1)
        return bash("echo -n slow >>log" if "Slow" in text else "echo >log")

    prompts = [Prompt([{"role": "user", "content": x}]) for x in ("Quick", "Slow")]
    task = Task(prompts, samples=2, finish=0.5, environment=partial(Kept, backend=backend()))
    recipe = scripted(script, task, seq_len=2000, steps=2, checkpoint=CheckpointConfig(1, keep=1))
    train(replace(recipe, stop_at=1), tmp_path / "first")
    assert len([*(tmp_path / "first" / "paused").glob("00000001/*/state.json")]) == 2
    train(recipe, moved := Path(shutil.move(tmp_path / "first", tmp_path / "moved")))
    assert [(line["reward"], line["failed"]) for line in metrics(moved)] == [(1, 0), (4, 0)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("{oops", "not JSON"),
        ({"prompt": "Add."}, r"`question`; it has \['prompt'\]"),
        (SUM | {"hidden": SUM["public"]}, "input is not public"),
        (SUM | {"hidden": [{"input": "0 3", "output": "3"}]}, "same output"),
        (SUM | {"hidden": [{"input": "4 4", "output": 8}]}, r"hidden\[0\] must be like"),
        (SUM | {"public": "assert add(1, 2) == 3"}, "`public` must be a list"),
        (SUM | {"seconds": "2"}, "seconds='2'"),
    ],
)
def test_a_bad_problem_is_named_by_file_and_line(record, message, tmp_path):
    with pytest.raises(DataError, match=rf"file.jsonl, line 3: .*{message}"):
        code_prompts(saved(tmp_path, SUM, "", record))


def researcher(messages):
    """Knows only the question and what its tools give."""
    *relations, name = re.match(r"What is (.*)\?", messages[0]["content"])[1].split(" of ")
    results = [x["content"] for x in messages if x["role"] == "tool"]
    for page in results[1::2]:
        name = re.search(rf"(?im)^{relations.pop()} of {name}: (.*)\.$", page)[1]
    if not relations:
        return f"It follows.\n**Answer:** {name}."
    if len(results) % 2:
        return Call("open", {"title": results[-1].split(":")[0]})
    return Call("search", {"query": f"{relations[-1]} of {name}"})


@pytest.mark.parametrize("hops", [1, 3])
def test_search_rewards_one_answer_with_all_its_evidence(hops):
    graph = ConceptGraph.generate(100, seed=hops)
    prompts, names = search_prompts(graph, 3, hops), [x.name for x in graph.concepts]
    assert prompts == search_prompts(ConceptGraph.generate(100, seed=hops), 3, hops)
    assert prompts != search_prompts(graph, 3, hops, seed=1)
    task = Task(prompts, environment=(world := partial(Search, graph=graph)))
    for prompt in prompts:
        assert play(task, prompt, researcher, pausing=True)[0] == 1
        right, opens = (
            f"Answer: {prompt.answer.answer}",
            [Call("open", {"title": x}) for x in prompt.answer.pages],
        )
        for turns in (
            [right],
            [Call("search", {"query": " ".join(prompt.answer.pages)}), right],
            [*opens[1:], Call("open", {"title": prompt.answer.answer}), right],
            [*opens, f"Answer: {', '.join(names)}"],
            [*opens, "\n".join([right, *(f"Answer: {x}" for x in names), right])],
            [Turn("", "", [Call("open", {"title": x}) for x in names]), f"Answer: {prompt.answer.pages[-1]}"],
        ):
            assert acted(world, prompt, *turns)[0] == 0


def test_a_graph_from_a_file_asks_only_what_has_one_answer(tmp_path):
    lines = [
        {"name": "Note G", "text": "x" * 9000, "relations": {"author": "ada  lovelace", "topic": ["a", "b"]}},
        {"name": "Ada Lovelace", "relations": {"birth year": 1815.0, "best work": "Note G", "prize": None}},
    ]
    graph = ConceptGraph.read(saved(tmp_path, *lines))
    (prompt,) = search_prompts(graph, 1)
    assert prompt.text[0]["content"].startswith("What is the birth year of the author of Note G?")
    opens = [{"title": "note g", "part": 2}, {"title": "Ada"}, {"title": "Ada Lovelace"}]
    reward, results = acted(
        partial(Search, graph=graph), prompt, *(Call("open", x) for x in opens), "Answer: 1815"
    )
    assert reward == 1 and results[0].endswith("Note G: a; b.\n[part 2 of 2]") and "no page" in results[1]
    with pytest.raises(ConfigError, match="only 1 questions"):
        search_prompts(graph, 2)
    for record, message in [
        ({"name": "NOTE G"}, "also at .*line 1"),
        ({"title": "x"}, "needs a `name`"),
        ({"name": "x", "relations": [["a", "b"]]}, "`relations` must be like"),
        ({"name": "x", "relations": {"a": {"b": 1}}}, "relation 'a'"),
    ]:
        with pytest.raises(DataError, match=rf"file.jsonl, line 3: .*{message}"):
            ConceptGraph.read(saved(tmp_path, *lines, record))


def test_bm25_follows_its_formula():
    chance = random.Random(0)
    texts = [chance.choices("abcdefgh", range(1, 9), k=chance.randrange(12)) for _ in range(30)]
    mean, expected = sum(map(len, texts)) / 30, {}
    for number, words in enumerate(texts):
        for term in {"a", "c"} & {*words}:
            having, count = sum(term in x for x in texts), words.count(term)
            weight = count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(words) / mean))
            expected[number] = expected.get(number, 0) + math.log(31 / (having + 0.5)) * weight
    found = Index([" ".join(x) for x in texts]).search("A, c? z", 30)
    assert dict(found) == pytest.approx(expected) and found == sorted(found, key=lambda x: (-x[1], x[0]))
    assert [n for n, _ in Index(["注意力机制", "专家路由"]).search("路由", 5)] == [1]


def test_the_recipe_gives_each_task_its_harness(local):
    recipe = load_recipe(str(Path(__file__).parents[1] / "recipes/agents.py"))
    task = recipe.feed.args[0]
    Problems(task, recipe, load_tokenizer("bytes"), sees_images=False)
    code, search = (next(x for x in task.prompts if x.domain == name) for name in ("code", "search"))
    assert task.harness_of(code).system != task.harness_of(search).system
    assert play(task, search, lambda messages: researcher(messages[1:]))[0] == 1
    assert play(task, code, lambda _: "Done.")[0] == 0


def test_questions_are_read_as_people_save_them_or_refused_by_line(tmp_path):
    def read(**changes):
        records = [
            {"question": "Q", "answer": 391, "budget": 20},
            {"question": "R", "answer": "a", "budget": 9},
        ]
        path.write_text("\ufeff" + json.dumps(records[0]) + "\r\n\r\n" + json.dumps(records[1] | changes))
        return [(x.answer, x.effort, x.budget, x.domain) for x in question_prompts(path, ["low", "max"])]

    path = tmp_path / "problems.jsonl"
    assert read(answer=" b\n", budget="30", domain=None)[1:3] == [
        ("391", "max", 20, ""),
        ("b", "low", 30, ""),
    ]
    for key, value in [
        *(("answer", x) for x in (None, 391.0, 0.00001, math.inf, ["a"], True)),
        ("budget", 0.5),
        ("budget", "2.000"),
        ("question", ""),
        ("question", "cut \ud83d"),
    ]:
        with pytest.raises(DataError, match=f"line 3: `{key}`"):
            read(**{key: value})
    with pytest.raises(DataError, match="line 3: `budget` must be on all"):
        read(budget=None)


def test_a_file_of_problems_may_be_compressed_and_any_other_form_is_named(tmp_path):
    packed, path = gzip.compress(b'{"question": "Q", "answer": "a"}\n'), tmp_path / "problems.jsonl.gz"
    path.write_bytes(packed)
    assert [x.answer for x in question_prompts(path, ["low"])] == ["a"]
    path.write_bytes(packed[:-12])
    with pytest.raises(DataError, match=r"cannot read .*gz: Truncated"):
        question_prompts(path, ["low"])
    pq.write_table(pa.table({"question": ["Q"], "answer": ["a"]}), path := tmp_path / "problems.parquet")
    with pytest.raises(DataError, match="is a Parquet file"):
        question_prompts(path, ["low"])


@pytest.mark.parametrize(
    ("read", "record", "key"),
    [
        (question_prompts, {"question": "Q", "answer": "a"}, "system"),
        (code_prompts, SUM, "Seconds"),
        (ConceptGraph.read, {"name": "N"}, "Relations"),
    ],
)
def test_a_key_that_is_not_read_is_named(read, record, key, tmp_path, caplog):
    read(saved(tmp_path, record | {key: None}))
    assert not caplog.text
    read(saved(tmp_path, record | {key: "x"}))
    assert f"['{key}'] are left out" in caplog.text
