"""An environment whose state is a sandbox."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megak3.posttrain import Environment, Prompt, ToolError
from megak3.posttrain.environment import Observation
from megak3.posttrain.tools import ToolLike
from megak3.sandbox import Backend, Bubblewrap, RequestError, Sandbox, SandboxError


class SandboxEnvironment(Environment):
    """Offers `bash` and `write_file`. A subclass gives `prepare` and `reward`.

    Args:
        backend: None is `Bubblewrap()`.
        rest: Pause the sandbox while the model generates. What it left running then stands still.
    """

    def __init__(self, prompt: Prompt, backend: Backend | None = None, *, rest: bool = True) -> None:
        super().__init__(prompt)
        self.backend, self.rest = backend or Bubblewrap(), rest
        self.backend.check()
        self._sandbox: Sandbox | None = None
        self._closed = False

    def prepare(self, sandbox: Sandbox) -> Observation | None:
        """Put the task's files into a new sandbox. An observation follows the prompt."""
        return None

    @contextmanager
    def awake(self) -> Iterator[Sandbox]:
        """The episode's sandbox. A bad path or command in here goes back to the model, as a ToolError."""
        if not (sandbox := self._sandbox):
            raise SandboxError("the environment has no sandbox before `reset` or `resume`")
        resting = sandbox.state == "paused"  # not so if this is nested
        sandbox.resume()
        try:
            yield sandbox
        except RequestError as error:
            raise ToolError(str(error)) from None
        finally:
            if resting and sandbox.state == "running":
                sandbox.pause()

    def tools(self) -> Sequence[ToolLike]:
        return [self.bash, self.write_file]

    def bash(self, command: str) -> str:
        """Runs a command in a new shell, in the working folder. The files there stay."""
        with self.awake() as sandbox:
            return str(sandbox.run(command))

    def write_file(self, path: str, content: str) -> str:
        """Makes or replaces a file."""
        with self.awake() as sandbox:
            sandbox.write(path, content)
        return "Written."

    def reset(self) -> Observation | None:
        observation = self.prepare(sandbox := self._own(self.backend.create()))
        if self.rest:
            sandbox.pause()
        return observation

    def pause(self, folder: Path) -> Any:
        with self.awake() as sandbox:
            return sandbox.snapshot(folder)

    def resume(self, state: Any, folder: Path) -> None:
        sandbox = self._own(self.backend.restore(state, folder))
        if self.rest:
            sandbox.pause()

    def discard(self, state: Any) -> None:
        self.backend.delete(state)

    def close(self) -> None:
        self._closed = True
        if self._sandbox:
            self._sandbox.kill()

    def _own(self, sandbox: Sandbox) -> Sandbox:
        self._sandbox = sandbox
        if self._closed:  # its start outlasted the harness's timeout
            sandbox.kill()
        return sandbox
