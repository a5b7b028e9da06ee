"""The smallest task that needs a tool: report a code that only the tool knows."""

import itertools
import random
import string
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megak3.errors import ConfigError
from megak3.posttrain import Environment, Prompt, Trajectory
from megak3.posttrain.tools import ToolLike


def lookup_prompts(count: int, seed: int = 0) -> list[Prompt]:
    """Each asks for another key, of three letters. Its `answer` is that key."""
    keys = ["".join(letters) for letters in itertools.product(string.ascii_uppercase, repeat=3)]
    if not 0 < count <= len(keys):
        raise ConfigError(f"count={count} must be from 1 to {len(keys):,}")
    chosen = random.Random(seed).sample(keys, count)
    return [Prompt([{"role": "user", "content": f"What is the code of {key}?"}], key) for key in chosen]


class Lookup(Environment):
    """The reward is 1 for a reply that is the key's code, and nothing else."""

    def tools(self) -> Sequence[ToolLike]:
        return [self.lookup]

    def lookup(self, key: str) -> str:
        """Gives the code of a key."""
        return f"{zlib.crc32(key.encode()) % 1000:03d}"

    def reward(self, trajectory: Trajectory) -> float:
        return float(trajectory.reply.content.strip() == self.lookup(self.prompt.answer))

    def pause(self, folder: Path) -> None:
        """It has no state."""

    def resume(self, state: Any, folder: Path) -> None:
        pass
