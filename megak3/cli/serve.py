"""`megak3 serve`."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from megak3.cli.source import layout_of, loader_of, tokenizer_of
from megak3.engine.launch import join_job
from megak3.engine.recipe import DType
from megak3.errors import ConfigError
from megak3.hf import open_weights
from megak3.inference import Engine


def serve(
    source: Annotated[Positional[Path], arg(metavar="SOURCE")],
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    api_key: str | None = None,
    name: str | None = None,
    effort: Literal["low", "medium", "high", "max"] | None = None,
    max_length: int | None = None,
    max_patches: int | None = None,
    cache_tokens: int | None = None,
    host_tokens: int = 0,
    draft: int = 0,
    routes: bool = False,
    tokenizer: str | None = None,
    dtype: DType | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    recipe: str | None = None,
    base: Path | None = None,
    packed: bool = False,
    pp: int = 1,
    tp: int = 1,
    cp: int = 1,
) -> None:
    """Serve a model through OpenAI's interface, until SIGTERM or Ctrl-C. Under torchrun, rank 0 listens.

    Args:
        source: A run directory, a checkpoint or a Hugging Face directory.
        port: 0 takes any that is free.
        host: Any address but loopback needs a key.
        api_key: Clients must send it. Default: $MEGAK3_API_KEY, which `ps` does not show.
        name: What /v1/models calls the model. Default: SOURCE. Requests may use any name.
        effort: Think with this reasoning effort, unless a request says otherwise.
        max_length: The most tokens in a prompt and its reply. Default: the model's limit, or the cache's.
        max_patches: Shrink larger images to about this many patches. Default: the model's own limit.
        cache_tokens: The cache's size. Default: most of the GPU's free memory, or 1 GiB on the CPU.
        host_tokens: Room in host memory for the prefixes that the cache evicts.
        draft: Decode speculatively, with this many tokens at a time from the model's MTP layer.
        routes: Add each token's experts to the token route's replies, for routing replay in RL.
        tokenizer: As for `prepare`. Default: the one stored with the model.
        dtype: Default: bfloat16 on a GPU, float32 on the CPU.
        device: Where to run.
        recipe: The recipe that composed the model, if it is not stock K3: FILE.py or FILE.py:FUNCTION.
        base: Where an adapter's base is now, if it has moved.
        packed: Keep MXFP4 experts packed, and decode them in each pass, for a quarter of the memory.
        pp: Pipeline ranks.
        tp: Tensor-parallel ranks.
        cp: Context-parallel ranks, which divide the heads further.
    """
    from megak3.serve import Served, Server  # here, so that --help works without the extra
    from megak3.serve.address import listen

    sizes = {"max-length": max_length, "max-patches": max_patches, "cache-tokens": cache_tokens}
    for flag, size in sizes.items():
        if size is not None and size < 2:
            raise ConfigError(f"--{flag} {size} must be at least 2")
    if min(draft, host_tokens) < 0:
        raise ConfigError("--draft and --host-tokens must be at least 0")
    api_key = os.environ.get("MEGAK3_API_KEY") if api_key is None else api_key
    if os.environ.get("RANK", "0") == "0":
        listen(host, port, api_key).close()  # a refusal should come before the minutes of loading
    weights = open_weights(source, base=base)
    layout, vocabulary = layout_of(pp, tp, cp), tokenizer_of(source, weights, tokenizer)
    load = loader_of(source, weights, draft=draft, recipe=recipe, packed=packed, dtype=dtype, device=device)
    served = Served.of(weights, vocabulary, name=name or str(source), effort=effort, max_patches=max_patches)

    with join_job(layout, device) as mesh:
        engine = Engine(
            load(mesh),
            cache_tokens=cache_tokens,
            host_tokens=host_tokens,
            vocabulary=vocabulary.vocab_size,
            max_length=max_length,
            draft=draft,
            routes=routes,
        )
        gc.freeze()  # or each full collection would walk through all of torch, and stall the streams
        signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: signals.append(number))
        with Server(engine, served, host=host, port=port, api_key=api_key) as server:
            if server.url:
                limit = f"texts of up to {server.max_length:,} tokens"
                print(f"Serving {served.name} at {server.url}/v1, for {limit}", file=sys.stderr, flush=True)
            server.run(until=lambda: bool(signals))
