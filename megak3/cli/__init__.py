"""The `megak3` command. Each subcommand lives in a module that is imported only when it is chosen."""

import argparse
import importlib
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence

import tyro

from megak3.cli.guards import explanation, refuse_an_empty_out, silence_closed_outputs, with_paths_checked
from megak3.engine.launchers import adopt_launcher, without_local_rank
from megak3.errors import Megak3Error

__all__ = ["main"]

# Those that take a recipe parse their own flags, since the recipe supplies the defaults.
RECIPE_COMMANDS = {
    "train": ("train:train", "Train a recipe, or resume it"),
    "doctor": ("doctor:doctor", "Try a cluster before a run, and measure its network"),
    "pack": ("pack:pack", "Pack a run's rows ahead of the job"),
    "plan": ("plan:plan", "Predict memory and speed for each layout, with no GPU"),
    "rehearse": ("plan:rehearse", "Run one rank of a large job on one GPU"),
    "profile": ("profile:profile", "Run layouts for a few steps, and rank them"),
    "sweep": ("sweep:sweep", "Tune a ladder of small models, and fit a scaling law"),
}
COMMANDS = RECIPE_COMMANDS | {
    "calibrate": ("plan:calibrate", "Measure this GPU's kernel rates for `plan`"),
    "curate": ("curate:curate", "Filter, deduplicate and decontaminate documents"),
    "rephrase": ("rephrase:rephrase", "Rewrite documents through a model's endpoint, and check their facts"),
    "synthesize": ("synthesize:synthesize", "Make long documents whose answers need distant evidence"),
    "prepare": ("prepare:prepare", "Turn text into token files"),
    "eval": ("evaluate:evaluate", "Measure a model's loss on token files, or score it on lm-eval's tasks"),
    "generate": ("generate:generate", "Continue a prompt, or answer it as a chat"),
    "serve": ("serve:serve", "Serve a model through OpenAI's HTTP interface"),
    "rollouts": ("rollouts:rollouts", "Read an RL run's episodes as a page, or export them as chats"),
    "export": ("convert:export", "Write weights in the released Hugging Face layout"),
    "import": ("convert:import_", "Turn a Hugging Face directory into a checkpoint"),
}


def main(argv: Sequence[str] | None = None) -> None:
    try:
        try:
            _run(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        if not silence_closed_outputs():
            raise
        _leave(128 + signal.SIGPIPE)


def _run(argv: Sequence[str] | None) -> None:
    argv = without_local_rank(sys.argv[1:] if argv is None else argv)
    adopt_launcher()
    parser = argparse.ArgumentParser("megak3", description="Train Kimi K3 and models of its shape.")
    subcommands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        subcommands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    logging.basicConfig(format="%(message)s")
    logging.getLogger("megak3").setLevel(
        logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING
    )

    module, function = COMMANDS[name][0].split(":")
    command = getattr(importlib.import_module(f"megak3.cli.{module}"), function)
    try:
        refuse_an_empty_out(argv)
        if name in RECIPE_COMMANDS:
            command(argv[1:])
        else:
            tyro.cli(with_paths_checked(command), args=argv[1:], prog=f"megak3 {name}")
    except Megak3Error as error:
        _say(f"megak3 {name}: {error}")
        _fail(error)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and silence_closed_outputs():
            _leave(128 + signal.SIGPIPE)
        if message := explanation(error):
            _say(f"megak3 {name}: {message}")
        elif "RANK" in os.environ:
            sys.excepthook(*sys.exc_info())
        else:
            raise
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(130)


def _say(message: str) -> None:
    from megak3.data.preview import printable  # not at the top, where it would slow `--help`

    print(printable(message, keep="\n\t"), file=sys.stderr)


def _fail(error: Exception) -> None:
    if "RANK" in os.environ and "TORCHELASTIC_ERROR_FILE" in os.environ:
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        get_error_handler().record_exception(error)  # torchrun then names it as the root cause
        # It compares whole seconds, and our exit will make the peers fail too.
        time.sleep(1 - time.time() % 1)
    _leave(1)


def _leave(status: int) -> None:
    """Under torchrun, leave abruptly: an orderly exit would wait for ranks that are waiting for this one."""
    if "RANK" not in os.environ:
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
