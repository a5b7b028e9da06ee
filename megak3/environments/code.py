"""Write a program that passes hidden tests. They are judged from outside, by inputs and outputs alone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megak3.environments.files import records
from megak3.environments.sandboxed import SandboxEnvironment
from megak3.errors import ConfigError, DataError
from megak3.posttrain import Prompt, Trajectory
from megak3.posttrain.tools import ToolLike
from megak3.sandbox import Backend, Result, Sandbox

COMMAND = "python3 solution.py"
_BUILT_IN = Path(__file__).with_name("problems.jsonl")
_RULES = (
    "Write solution.py, a Python program that reads its input from stdin and prints the answer. "
    "The public tests are in tests.json. Once you reply, hidden tests judge the program too."
)


class Case(NamedTuple):
    input: str
    output: str

    def passed(self, result: Result) -> bool:
        return result.exit_code == 0 and _lines(result.stdout) == _lines(self.output)


@dataclass(frozen=True)
class Problem:
    public: Sequence[Case]
    hidden: Sequence[Case]
    seconds: float | None = None
    """For each test. None is the sandbox's limit."""


def code_prompts(path: str | Path | None = None) -> list[Prompt]:
    """One for each line of a JSONL file. None gives the few that are built in."""
    prompts, file = [], Path(_BUILT_IN if path is None else path)
    for place, record in records(file, ("question", "public", "hidden", "seconds")):
        try:
            if not (isinstance(question := record.get("question"), str) and question.strip()):
                raise DataError(f"it needs the text of its `question`; it has {list(record)[:12]}")
            message = {"role": "user", "content": f"{question}\n\n{_RULES}"}
            prompts.append(Prompt([message], _problem(record), "code"))
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
    if not prompts:
        raise DataError(f"{file} has no problem; write one on each line")
    return prompts


class Code(SandboxEnvironment):
    """The reward is 1 if solution.py passes every public and hidden test."""

    def __init__(self, prompt: Prompt, backend: Backend | None = None, *, rest: bool = True) -> None:
        if not isinstance(prompt.answer, Problem):
            raise ConfigError("the Code environment needs prompts from code_prompts")
        super().__init__(prompt, backend, rest=rest)
        self.problem = problem = prompt.answer
        longest = max(len(x.output.encode(errors="replace")) for x in (*problem.public, *problem.hidden))
        if longest >= self.backend.limits.output:
            raise ConfigError(f"a test's output has {longest:,} bytes; raise the sandbox's limit on output")

    def prepare(self, sandbox: Sandbox) -> None:
        sandbox.write("tests.json", json.dumps([case._asdict() for case in self.problem.public], indent=1))

    def tools(self) -> Sequence[ToolLike]:
        return [*super().tools(), self.run_tests]

    def run_tests(self) -> str:
        """Runs solution.py on the public tests, and shows the first that fails."""
        if not (failure := self._first_failure(self.problem.public)):
            return f"All {len(self.problem.public)} public tests pass."
        case, result = failure
        return f"Failed. Input:\n{case.input.rstrip()}\nExpected:\n{case.output.rstrip()}\nGot:\n{result}"

    def reward(self, trajectory: Trajectory) -> float:
        return float(not self._first_failure([*self.problem.hidden, *self.problem.public]))

    def _first_failure(self, cases: Sequence[Case]) -> tuple[Case, Result] | None:
        """In a fork, so that the episode's files never hold a trace of a test."""
        with self.awake() as sandbox:
            fork = sandbox.fork()
        with fork:
            for case in cases:
                if not case.passed(result := fork.run(COMMAND, case.input, self.problem.seconds)):
                    return case, result
        return None


def _problem(record: dict[str, Any]) -> Problem:
    public, hidden = (
        _cases(record.get("public") or [], "public"),
        _cases(record.get("hidden") or [], "hidden"),
    )
    seen = {_lines(case.input) for case in public}
    if not any(_lines(case.input) not in seen for case in hidden):
        raise DataError(f"`hidden` needs a test whose input is not public; the keys are {list(record)[:12]}")
    if len({_lines(case.output) for case in (*public, *hidden)}) < 2:
        raise DataError("all its tests have the same output, which a program could just print; add another")
    seconds = record.get("seconds")
    if seconds is not None and not (type(seconds) in (int, float) and 0.001 <= seconds <= 86_400):
        raise DataError(f"seconds={seconds!r:.40} must be a number from 0.001 to 86400")
    return Problem(public, hidden, seconds)


def _cases(items: Any, name: str) -> tuple[Case, ...]:
    for number, item in enumerate(items if isinstance(items, list) else [None]):
        if not (isinstance(item, dict) and all(isinstance(item.get(key), str) for key in Case._fields)):
            place = (
                f"{name}[{number}] must be"
                if isinstance(items, list)
                else f"`{name}` must be a list of tests"
            )
            raise DataError(f'{place} like {{"input": "1 2", "output": "3"}}, with two strings')
    # A file written on Windows would hand its line ends to the program.
    return tuple(Case(x["input"].replace("\r\n", "\n"), x["output"]) for x in items)


def _lines(text: str) -> tuple[str, ...]:
    """Space at the end of a line, or of the text, does not count."""
    return tuple(line.rstrip() for line in text.rstrip().split("\n"))
