"""The folders of paused environments. Each step has its own, which stays while a checkpoint needs it."""

import asyncio
import json
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from megak3.posttrain.problems import Problems
from megak3.posttrain.workers import Workers

logger = logging.getLogger("megak3")

PAUSED = "paused"


def folder_of(batch: int) -> str:
    return f"{PAUSED}/{batch:08d}"


def prune(root: Path, kept: Collection[int], problems: Problems, workers: Workers) -> None:
    """Delete all but these batches' folders, once their environments have discarded what lies elsewhere."""

    async def discard(file: Path) -> None:
        task, number = problems.task, int(file.parent.name.split("-")[0])
        assert task.environment
        timeout = task.harness_of(prompt := task.prompts[problems.index(number)]).timeout
        environment = await workers.call("the environment", timeout, task.environment, prompt)
        await workers.call("discard", timeout, environment.discard, json.loads(file.read_text()))

    async def discard_all(folder: Path) -> list[BaseException | None]:
        return await asyncio.gather(*map(discard, folder.glob("*/state.json")), return_exceptions=True)

    for folder in (root / PAUSED).glob("[0-9]*"):
        if folder.name.isdigit() and int(folder.name) not in kept:
            if errors := [error for error in workers.start(discard_all(folder)).result() if error]:
                logger.warning("%d paused environment(s) could not be discarded: %s", len(errors), errors[0])
            shutil.rmtree(folder)
