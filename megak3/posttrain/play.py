"""Plays an episode with a script in the model's place, to try an environment and its rewards."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from megak3.data import load_tokenizer
from megak3.data.conversation import Call, Json
from megak3.errors import TrainingError
from megak3.posttrain.actor import Actor
from megak3.posttrain.dialogue import Dialogue, message_of
from megak3.posttrain.environment import Trajectory, Turn
from megak3.posttrain.episode import CUT_OFF, Episode, Rules
from megak3.posttrain.task import Prompt, Task
from megak3.posttrain.workers import Workers

Script = Callable[[Sequence[Json]], str | Call | Turn]


def play(task: Task, prompt: Prompt, script: Script, *, pausing: bool = False) -> tuple[float, Trajectory]:
    """The reward, and what happened. `script` gets the messages so far, and gives the next turn.

    With `pausing`, the environment is paused and resumed before each turn. No tokens are counted, so no
    budget or compaction applies. What would cost an episode in training raises TrainingError here.
    """
    rules = Rules(Dialogue(prompt, task.harness_of(prompt), load_tokenizer("bytes")), seq_len=0)
    episode, workers, states = Episode(0), Workers(1), []
    actor = Actor(task, rules, episode, workers, vocabulary=0)

    def ask(job: object) -> Json:
        if "error" in (event := workers.start(actor.guarded(job)).result()):  # type: ignore[arg-type]
            raise TrainingError(event["error"])
        return event

    with tempfile.TemporaryDirectory() as folder:
        try:
            event = ask(actor.begin())
            episode.tools = event["tools"]
            while "messages" in event and episode.turns < rules.dialogue.harness.max_turns:
                episode.messages += event["messages"]
                if pausing and task.environment:
                    episode.paused = ask(actor.pause(Path(folder), str(episode.turns)))["paused"]
                    states.append(episode.paused[0])
                    ask(actor.close())
                    actor = Actor(task, rules, episode, workers, vocabulary=0)
                episode.turn = _turn(script(rules.trajectory(episode).messages))
                episode.messages.append(message_of(episode.turn, episode.turns))
                episode.turns += 1
                event = ask(actor.answer(Path(folder)))
            return ask(actor.score())["reward"] if "end" in event else CUT_OFF, rules.trajectory(episode)
        finally:
            try:
                ask(actor.close())
                for state in states:
                    ask(actor.discard(state))
            finally:
                workers.close()


def _turn(written: str | Call | Turn) -> Turn:
    if isinstance(written, Call):
        return Turn("", "", [written])
    return Turn("", written) if isinstance(written, str) else written
