"""One `megak3 eval --tasks`, on one rank."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megak3.benchmarks.scorer import Scorer
from megak3.data import load_tokenizer
from megak3.data.chat_format import chat_format
from megak3.engine.launch import join_job
from megak3.engine.load import load_share
from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError
from megak3.hf import Weights
from megak3.hf.side_files import stops_of

JOIN_SECONDS = 3600  # the other ranks wait while rank 0 downloads the tasks' data


@dataclass(frozen=True)
class Benchmark:
    tasks: Sequence[str]
    fewshot: int | None = None
    limit: int | None = None
    chat: bool = False
    effort: str | None = None
    unsafe_code: bool = False
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        if (self.fewshot or 0) < 0 or (self.limit is not None and self.limit < 1):
            raise ConfigError("--fewshot must be at least 0, and --limit at least 1")
        if self.effort and not self.chat:
            raise ConfigError("--effort needs --chat")


def run_benchmark(benchmark: Benchmark, weights: Weights, settings: Recipe) -> dict[str, Any] | None:
    """The results, on rank 0. `settings` give the layout, the lengths, the dtype and the model's code."""
    if not (spec := benchmark.tokenizer or weights.tokenizer_dir):
        raise ConfigError(f"{weights.path} has no tokenizer; name one with --tokenizer")
    tokenizer, data, config = load_tokenizer(spec), settings.data, weights.config
    if tokenizer.vocab_size > config.vocab_size:
        raise ConfigError(
            f"the tokenizer {spec} has {tokenizer.vocab_size:,} ids, and the model {config.vocab_size:,}; "
            "name the model's own with --tokenizer"
        )
    if benchmark.chat:
        chat_format(tokenizer)  # refuses a tokenizer that has none
    stop = {*stops_of(weights), tokenizer.eos_id}
    if leads := (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))) == 0:
        from megak3.benchmarks import harness

        tasks = harness.Tasks(benchmark.tasks, data.seq_len, benchmark.limit, benchmark.unsafe_code)
        tasks.check_flags(benchmark.fewshot, benchmark.effort)
    with join_job(settings.layout, settings.device, timeout=JOIN_SECONDS) as mesh:
        model = load_share(
            weights, mesh, getattr(torch, settings.dtype), settings.block, settings.adapt, packed=True
        )
        scorer = Scorer(
            model, tokenizer, data.seq_len, data.micro_batch, stop, benchmark.chat, benchmark.effort
        )
        if not leads:
            scorer.follow()
            return None
        results = harness.run(tasks, scorer, benchmark.fewshot)
        scorer.lead(None)
    return results
