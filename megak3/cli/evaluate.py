"""`megak3 eval`."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from tyro.conf import Positional, arg

from megak3.benchmarks.context_plot import check_plot, plot_context
from megak3.benchmarks.positions import DocumentRows, loss_by_position
from megak3.benchmarks.retrieval import score_retrieval
from megak3.benchmarks.run import Benchmark, run_benchmark
from megak3.cli.source import tokenizer_of
from megak3.data import Corpus, DataConfig, FiniteSource, builtin_corpus, load_tokenizer
from megak3.data.agreement import require_tokenizer
from megak3.data.evidence import is_synthetic, warn_of_parted_questions
from megak3.data.mixing import open_corpora, ordered_rows
from megak3.engine import evaluation
from megak3.engine.capacity import host_memory
from megak3.engine.display import PLAIN_INTERVAL
from megak3.engine.feed import validation_batches
from megak3.engine.launch import join_job, pick_device, world_size
from megak3.engine.layouts import check_layout
from megak3.engine.load import load_share
from megak3.engine.recipe import DType, Recipe
from megak3.errors import ConfigError, DataError
from megak3.hf import Weights, open_weights
from megak3.hf.adapter import Merged
from megak3.hf.weights import CheckpointWeights
from megak3.layers import Batch
from megak3.parallel import Group, Layout
from megak3.recipes import load_composition
from megak3.synthesis.probes import Probes

logger = logging.getLogger("megak3")


class _Unset(int):
    """A default that can be told from the same number given as a flag."""


_SEQ_LEN, _TASK_SEQ_LEN = _Unset(2048), 8192
_DEPTHS, _PROBES, _MOST_DEPTHS = _Unset(5), _Unset(20), 100


def evaluate(
    source: Annotated[Positional[Path], arg(metavar="SOURCE")],
    *,
    data: str | None = None,
    sets: tuple[str, ...] = (),
    any_tokenizer: bool = False,
    seq_len: int = _SEQ_LEN,
    micro_batch: int = 1,
    batches: int | None = None,
    dtype: DType | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    layout: Layout = Layout(),  # noqa: B008
    recipe: str | None = None,
    base: Path | None = None,
    positions: bool = False,
    retrieval: tuple[int, ...] = (),
    depths: int = _DEPTHS,
    probes: int = _PROBES,
    plot: Path | None = None,
    tasks: tuple[str, ...] = (),
    fewshot: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    effort: Literal["low", "medium", "high", "max"] | None = None,
    unsafe_code: bool = False,
    tokenizer: str | None = None,
) -> None:
    """Print a model's loss, or its scores on --tasks, as a line of JSON. Large models run under torchrun.

    Args:
        source: A run directory, a checkpoint or a Hugging Face directory.
        data: The PREFIX of token files. Default, with no --sets: what the run validated on, or else the
            built-in corpus's validation split.
        sets: Further corpora, each as NAME=PREFIX. Their results go under "sets".
        any_tokenizer: Only warn if a corpus was prepared with another tokenizer than the model's.
        seq_len: Tokens per sequence. With no --data or --sets, a run's own length is the default.
            With --tasks, it is 8192.
        micro_batch: Sequences per forward pass on one rank.
        batches: Stop after this many batches, spread over the data. Default: all of it.
        dtype: Default: bfloat16 on a GPU, float32 on the CPU.
        device: Where to run.
        layout: How to divide the ranks.
        recipe: The recipe that composed the model, if it is not stock K3: FILE.py or FILE.py:FUNCTION.
        base: Where an adapter's base is now, if it has moved.
        positions: Also give the loss by position in the document, up to --seq-len.
        retrieval: Also test retrieval by depth, in documents of each of these lengths. Their text is the
            first corpus's.
        depths: How many equal stretches of such a document are told apart.
        probes: Documents at each length. Each has one question for every depth.
        plot: Draw --positions and --retrieval into this .png, .svg or .pdf file.
        tasks: Score these lm-eval tasks instead: names, or .yaml files. The flags below belong to it.
        fewshot: Solved examples before each question. Default: the task's own number.
        limit: Take only each task's first this many questions.
        chat: Put each question as a conversation, in the model's chat format.
        effort: With --chat, think before writing an answer, with this reasoning effort.
        unsafe_code: Allow tasks that run the code that the model writes, on rank 0's host.
        tokenizer: As for `prepare`. Default: the one stored with the model.
    """
    names = [name for word in tasks for name in ([word] if Path(word).is_file() else word.split(",")) if name]
    benchmark = Benchmark(names, fewshot, limit, chat, effort, unsafe_code, tokenizer)
    if names and (data or sets or batches is not None):
        raise ConfigError(
            "--tasks goes without --data, --sets and --batches; --limit N takes fewer questions"
        )
    if not names and benchmark != Benchmark(names):
        raise ConfigError("--fewshot, --limit, --chat, --effort, --unsafe-code and --tokenizer need --tasks")
    if batches is not None and batches < 1:
        raise ConfigError(f"--batches {batches} must be at least 1")
    _check_context_flags(bool(names), positions, retrieval, depths, probes, plot)
    weights, ranks = open_weights(source, base=base), world_size()
    own = {} if names or data or sets else _validation_of(weights)
    seq_len = int(own.get("seq_len", _TASK_SEQ_LEN if names else seq_len) if seq_len is _SEQ_LEN else seq_len)
    dtype = dtype or ("bfloat16" if pick_device(device).type == "cuda" else "float32")
    rows_at_once = micro_batch * max(1, layout.dp(ranks)) * layout.pp  # enough to fill the pipeline
    config = DataConfig(valid_sets=sets, seq_len=seq_len, micro_batch=micro_batch, global_batch=rows_at_once)
    if 16 * seq_len * micro_batch > host_memory():  # its tokens and targets, which are padded row by row
        raise ConfigError(f"--micro-batch {micro_batch} of --seq-len {seq_len} does not fit; lower them")
    block, adapt = load_composition(recipe)
    if names and not adapt:  # `adapt` may expect that layer
        weights.drop_mtp()
    settings = Recipe(
        weights.config, config, layout=layout, dtype=dtype, device=device, block=block, adapt=adapt
    )
    check_layout(settings, ranks)
    if names:
        if tokenizer:
            tokenizer_of(source, weights, tokenizer)  # which says if it is not the model's
        if scores := run_benchmark(benchmark, weights, settings):
            print(json.dumps(scores))
        return
    prefixes = own.get("sets") or ({"": str(data)} if data else {}) | config.named_valid
    builtin, prefixes = not prefixes, prefixes or {"": str(builtin_corpus("valid"))}
    try:
        corpora = open_corpora(prefixes.values(), weights.config.vocab_size, weights.config.vision)
        for corpus in corpora.values():
            require_tokenizer(weights.tokenizer_dir, corpus.tokenizer_dir, "--any-tokenizer", any_tokenizer)
    except DataError as error:
        if data or sets:
            raise
        taken = "the built-in corpus" if builtin else "what the run validated on"
        raise DataError(f"with no --data PREFIX, this takes {taken}, but {error}") from None
    vocab_size, packed = weights.config.vocab_size, bool(own.get("whole_documents"))
    rows = {
        prefix: ordered_rows(corpus, seq_len, vocab_size, packed if own else is_synthetic(corpus))
        for prefix, corpus in corpora.items()
    }
    warn_of_parted_questions(rows.values(), "give --data PREFIX, and a --seq-len")
    haystack = next(iter(corpora.values()))
    probe_sets = _probes(weights, haystack, settings, sorted(set(retrieval)), depths, probes)
    results: dict[str, dict[str, Any]] = {}
    with join_job(layout, device) as mesh:
        model = load_share(weights, mesh, getattr(torch, dtype), block, adapt, packed=True)
        for name, prefix in prefixes.items():
            shown, corpus = "the built-in corpus" if builtin else prefix, corpora[prefix]
            rounds = _rounds(rows[prefix], config, mesh.dp, batches, f"{shown} at seq_len {seq_len}")
            if not (means := evaluation.evaluate(model, settings.objective, rounds)):
                raise DataError(f"{prefix} has nothing to predict: it needs a document of two tokens or more")
            results[name] = {"loss": means["loss"], "perplexity": math.exp(min(means["loss"], 700))}
            results[name] |= {"data": shown, "seq_len": seq_len}
            if positions:  # rows of conversations hold whole ones already
                whole = rows[prefix] if corpus.is_chat else DocumentRows(corpus, seq_len, vocab_size)
                rounds = _rounds(whole, config, mesh.dp, batches, f"{shown} by position")
                results[name]["positions"] = loss_by_position(model, rounds, seq_len)
        grid = []
        for each in probe_sets:
            rounds = _rounds(each, config, mesh.dp, None, f"retrieval at {each.length:,} tokens", "--probes")
            grid.append({"length": each.length} | score_retrieval(model, rounds, depths, each.seq_len))
    report: dict[str, Any] = results.pop("", {}) | ({"sets": results} if results else {})
    if grid:
        edges = [number / depths for number in range(depths + 1)]
        report["retrieval"] = {"chance": probe_sets[0].chance, "probes": probes, "depth_edges": edges}
        report["retrieval"]["lengths"] = grid
    if mesh.rank == 0:
        print(json.dumps(report), flush=True)  # before the picture, whose failure must not lose it
        if plot:
            plot_context(report, plot)


def _check_context_flags(
    tasks: bool, positions: bool, lengths: tuple[int, ...], depths: int, probes: int, plot: Path | None
) -> None:
    if tasks and (positions or lengths):
        raise ConfigError("--tasks goes without --positions and --retrieval; run them one after the other")
    if not lengths and (depths is not _DEPTHS or probes is not _PROBES):
        raise ConfigError("--depths and --probes need --retrieval LENGTH...")
    if not 1 <= depths <= _MOST_DEPTHS or min((probes, *lengths)) < 1:
        raise ConfigError(f"--depths must be from 1 to {_MOST_DEPTHS}, and --probes and --retrieval positive")
    if plot and not (positions or lengths):
        raise ConfigError("--plot needs --positions or --retrieval LENGTH...")
    if plot:
        check_plot(plot, writes=os.environ.get("RANK", "0") == "0")


def _probes(
    weights: Weights, corpus: Corpus, settings: Recipe, lengths: list[int], depths: int, count: int
) -> list[Probes]:
    if not lengths:
        return []
    if not (folder := weights.tokenizer_dir or corpus.tokenizer_dir):
        raise ConfigError(
            f"--retrieval must spell its keys, and neither {weights.path} nor {corpus.prefix} has a "
            f"tokenizer; copy its files into {corpus.prefix}.tokenizer/"
        )
    tokenizer, found = load_tokenizer(folder), []
    if tokenizer.vocab_size > weights.config.vocab_size:
        raise ConfigError(
            f"--retrieval needs the model's tokenizer, and {folder} has {tokenizer.vocab_size:,} ids "
            f"to the model's {weights.config.vocab_size:,}"
        )
    for length in lengths:
        if 16 * length * settings.data.micro_batch > host_memory():
            raise ConfigError(f"--retrieval {length} does not fit in memory; lower it, or --micro-batch")
        padded = length + -length % (settings.layout.cp * settings.layout.tp)
        found.append(Probes(corpus, tokenizer, length=length, seq_len=padded, depths=depths, rows=count))
        check_layout(replace(settings, data=replace(settings.data, seq_len=padded)), world_size())
    return found


def _validation_of(weights: Weights) -> dict[str, Any]:
    """The sets and the length that a checkpoint's run validated with, if it says."""
    weights = weights.factors if isinstance(weights, Merged) else weights
    state = weights.checkpoint.meta.get("feed") if isinstance(weights, CheckpointWeights) else None
    return state["valid"] if isinstance(state, dict) and {"valid", "corpora"} <= state.keys() else {}


def _rounds(
    rows: FiniteSource, config: DataConfig, dp: Group, limit: int | None, what: str, flag: str = "--batches"
) -> Iterator[list[Batch]]:
    """`validation_batches`, with lines of progress."""
    whole = -(-rows.rows // config.global_batch)
    rounds, total = validation_batches(rows, config, dp, limit), min(whole, limit or whole)
    logger.info("Evaluating %s: %s batch(es); %s N takes fewer", what, f"{total:,}", flag)
    started = printed = time.monotonic()
    for done, batches in enumerate(rounds, 1):
        yield batches
        if (now := time.monotonic()) - printed >= PLAIN_INTERVAL and done < total:
            logger.info("batch %d/%d, about %.0f s left", done, total, (now - started) * (total / done - 1))
            printed = now
