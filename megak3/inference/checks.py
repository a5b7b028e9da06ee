"""Refuses the models that cached generation would get wrong, and the requests that it cannot serve."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor, nn

from megak3.errors import ConfigError
from megak3.inference.cache import Pass, Row
from megak3.inference.pool import Geometry, Pool
from megak3.inference.prefixes import ids_of
from megak3.inference.request import Request
from megak3.inference.sampling import Sampling
from megak3.inference.stages import largest, peers, specs_in
from megak3.kernels.backend import forced_backend, report_slow_path
from megak3.kernels.packing import Packing
from megak3.layers import Batch, Mixer
from megak3.layers.base import is_stock
from megak3.layers.image import CELL, Image
from megak3.model import K3Config, Model
from megak3.parallel.collectives import all_gather, own_share

MOST_TOP_LOGPROBS = 256
TOLERANCES = {torch.float64: 1e-6, torch.float32: 5e-3}  # of a token's norm; else NARROW_TOLERANCE
NARROW_TOLERANCE = 0.1
LONGEST_TRIAL = 8192  # tokens
_ADVICE = (
    "A layer that mixes tokens must be a megak3.layers.Mixer, declare in cache_spec() all that it remembers, "
    "beyond what its parent class does, and keep that in batch.cache_of(self): see docs/writing-a-layer.md"
)


def check_generation(model: Model, draft: int = 0) -> None:
    """What shows without weights."""
    layout, mtp = model.mesh.layout, model.head.mtp
    if layout.ep > 1 and layout.dispatch == "symmetric":
        raise ConfigError(
            "layout.dispatch=symmetric needs equal token counts on all ranks, which generation lacks; "
            "use balanced"
        )
    if draft < 0 or (draft and not mtp):
        raise ConfigError(f"draft={draft} must be 0, or positive for a model with an MTP layer")
    for place, layer, _ in _layers(model, draft):
        specs = [mixer.cache_spec() for mixer in _mixers(layer)]
        if None in specs or (place.endswith("mixer") and not specs):
            raise ConfigError(f"{type(layer).__name__}, in {place}, declares no cache. {_ADVICE}")
        if place.startswith("head") and any(spec and spec.per_sequence for spec in specs):
            raise ConfigError(
                f"draft={draft} needs an MTP layer that caches per token only, as MLA does, "
                f"and {type(layer).__name__} keeps a state; use draft=0"
            )


def check_request(request: Request, config: K3Config, max_length: int | None) -> None:
    whole = {
        name: getattr(request, name) for name in ("max_tokens", "top_k", "seed", "top_logprobs", "resumed")
    }
    for name, value in whole.items():
        if not isinstance(value, Integral):
            raise ConfigError(f"{name}={value!r} must be an integer")
        if int(value).bit_length() > 1024:
            raise ConfigError(f"{name} must be an integer of at most 1,024 bits")
    if not (isinstance(request.temperature, Real) and isinstance(request.top_p, Real)):
        raise ConfigError(f"temperature={request.temperature!r} and top_p={request.top_p!r} must be numbers")
    Sampling(request.temperature, request.top_p, request.top_k)
    prompt, size = request.prompt, config.vocab_size
    if request.max_tokens < 1:
        raise ConfigError(f"max_tokens={request.max_tokens} must be at least 1")
    if max_length and len(prompt) + request.max_tokens > max_length:
        raise ConfigError(
            f"a prompt of {len(prompt):,} tokens and max_tokens={request.max_tokens:,} exceed the longest "
            f"text, of {max_length:,} tokens; shorten them, or give the engine a larger cache"
        )
    if not _are_ids(prompt, size):
        raise ConfigError(f"a prompt needs at least one token, and all must be integers in 0 to {size - 1}")
    if not (isinstance(request.stop_ids, Collection) and _integers(request.stop_ids)):  # no iterator
        raise ConfigError("stop_ids must be a set or a list of integers")
    if not isinstance(request.images, Sequence):
        raise ConfigError("images must be a list")
    if not 0 <= request.top_logprobs <= MOST_TOP_LOGPROBS:
        raise ConfigError(f"top_logprobs={request.top_logprobs} must lie in 0 to {MOST_TOP_LOGPROBS}")
    if not 0 <= request.resumed <= len(prompt):
        raise ConfigError(f"resumed={request.resumed} must lie in 0 to the prompt's {len(prompt):,} tokens")
    if (start := request.routes_from) is not None and not (_integers([start]) and 0 <= start <= len(prompt)):
        raise ConfigError(
            f"routes_from={start!r} must be an integer in 0 to the prompt's {len(prompt):,} tokens"
        )
    if not isinstance(request.cache_salt, str):
        raise ConfigError("cache_salt must be a string")
    free = 0
    for image in sorted(request.images, key=lambda image: image.start):
        _check_image(image, config)
        end = image.start + len(image.shown.cells)
        if not (_integers([end]) and free <= image.start < end <= len(prompt)):
            raise ConfigError(
                f"an image covers tokens {image.start} to {end - 1}, which must lie in the prompt's "
                f"{len(prompt):,}, clear of other images"
            )
        free = end


def _are_ids(values: Iterable[int], size: int) -> bool:
    try:
        ids = ids_of(values)
    except (TypeError, OverflowError):
        return False
    return bool(len(ids) and 0 <= ids.min() <= ids.max() < size)


def _integers(values: Iterable[object]) -> bool:
    return all(issubclass(kind, Integral) for kind in set(map(type, values)))


def _check_image(image: Image, config: K3Config) -> None:
    if not (vision := config.vision):
        raise ConfigError("the prompt has an image, but this model has no vision tower")
    (grid, cells), patches = image.shown, image.patches
    shape = grid.cells, CELL, grid.frames, 3 * vision.patch_size**2
    if min(grid) < 1 or grid.rows % 2 or grid.columns % 2 or not 0 <= cells.start < cells.stop <= grid.cells:
        raise ConfigError(
            f"an image shows {cells} of {grid}, which needs even sides and must hold those cells"
        )
    if (patches.shape, patches.dtype, patches.device.type) != (shape, torch.uint8, "cpu"):
        raise ConfigError(
            f"an image's patches are {patches.dtype} {tuple(patches.shape)} on {patches.device}; "
            f"expected uint8 {shape} on the host"
        )
    if grid.frames > vision.max_frames:
        raise ConfigError(
            f"a clip has {grid.frames} frames, above model.vision.max_frames={vision.max_frames}"
        )


def is_ragged(model: Model, draft: int) -> bool:
    """Whether one pass can continue sequences by different counts of tokens."""
    if even := [x for _, layer, _ in _layers(model, draft) for x in _mixers(layer) if not _is_ragged(x)]:
        reason = f"{type(even[0]).__name__} is not `ragged`, so pieces of different lengths take a pass each"
        report_slow_path("prefill", reason)
    return not even


def why_not_graphs(model: Model, draft: int) -> str | None:
    mesh = model.mesh
    if max(mesh.pp.size, mesh.sequence.size, mesh.ep.size) > 1:
        return "graphs are captured only where one rank holds the whole model"
    if model.head.weight.dtype == torch.float64 or forced_backend() == "reference":
        return "the reference kernels read from the GPU"
    units = model.units if draft else [*model.units[:-1], model.head.mix]
    if custom := [x for unit in units for x in unit.modules() if not is_stock(x)]:
        return f"{type(custom[0]).__name__} is custom, patched or hooked, and a graph would skip its Python"
    return None


def check_caches(model: Model, draft: int, longest: int) -> None:
    """Decode a few tokens with each layer that is not ours, and compare with its uncached pass.

    Declarations cannot show that a subclass, a wrapper or a feed-forward layer mixes tokens on the side.
    A window shows only in a text that outgrows it, so a second trial ends at this engine's `longest` text.
    """
    custom = [each for each in _layers(model, draft) if not all(map(is_stock, each[1].modules()))]
    if not custom:
        return
    mesh, error = model.mesh, None
    (longest,) = largest([longest], mesh.device, peers(mesh))
    decoded = 11 if draft else 5
    far = min(longest, LONGEST_TRIAL) - decoded
    try:
        for place, layer, unit in custom:
            for prompts in [[2, 3, 5, 6]] + [[far - 1, far]] * (far > 6):
                if unit in model.stages.units_on(mesh.pp.index):
                    name = f"{type(layer).__name__}, in {place},"
                    _try_out(layer, name, model, prompts, prompts[-1] + decoded, bool(draft))
    except ConfigError as refusal:
        error = refusal
    if largest([int(error is not None)], mesh.device, mesh.pp)[0]:
        raise error or ConfigError(f"a layer of another pipeline rank cannot generate. {_ADVICE}")


def _is_ragged(mixer: Mixer) -> bool:
    return bool(vars(type(mixer)).get("ragged"))


def _layers(model: Model, draft: int) -> Iterator[tuple[str, nn.Module, int]]:
    """Each one's name, and the number of its unit."""
    for index, (place, unit) in enumerate(list(model.named_units().items())[1:-1], 1):
        yield place, unit.get_submodule("body"), index
    if draft and (mtp := model.head.mtp):
        yield "head.mtp.mixer", mtp.mixer, model.stages.last_unit
        yield "head.mtp.ffn", mtp.ffn, model.stages.last_unit


def _mixers(layer: nn.Module) -> list[Mixer]:
    return [module for module in layer.modules() if isinstance(module, Mixer)]


def _try_out(
    layer: nn.Module, name: str, model: Model, prompts: list[int], length: int, speculates: bool
) -> None:
    """All ranks draw the same inputs, so they reach the same verdict."""
    device, dtype, random = model.mesh.device, model.head.weight.dtype, torch.Generator().manual_seed(0)
    group, geometry = model.mesh.sequence, Geometry([specs_in(layer)], 0, 3 * speculates)
    prompts = prompts * group.size  # so that the ranks can divide every pass
    own, first = geometry.state_pages + geometry.token_pages(length), geometry.scratch_pages
    pool = Pool(geometry, first + own * len(prompts), device)
    pages = [range(first + n * own, first + (n + 1) * own) for n in range(len(prompts))]
    tokens = torch.randint(model.config.vocab_size, (len(prompts), length), generator=random).to(device)
    x = torch.randn(*tokens.shape, model.config.hidden_size, generator=random).to(device, dtype)

    def run(x: Tensor, batch: Batch) -> Tensor:
        return all_gather(layer(own_share(x, group).clone(), batch), group)

    whole = Batch(tokens.flatten(), tokens.flatten(), Packing([length] * len(prompts), device))
    expected = run(x.flatten(0, 1), whole).unflatten(0, tokens.shape).double()
    lengths, deferred = torch.zeros(2, len(prompts), dtype=torch.int64)

    def errors(counts: Tensor, kept: Tensor | None = None) -> Tensor:
        ahead, tentative = torch.arange(length) - lengths[:, None], kept is not None
        at, packing = (ahead >= 0) & (ahead < counts[:, None]), Packing(counts.tolist(), device)
        rows = [Row(int(lengths[n]), int(deferred[n]), x) for n, x in enumerate(pages)]
        now = Pass.over(pool, rows, packing, prefill=not lengths.any(), tentative=tentative)
        output, wanted = run(x[at], now.batch(tokens[at])), expected[at]
        if unwritten := [each for mixer in _mixers(layer) for each in now.unwritten(mixer)]:
            raise ConfigError(
                f"{name} never updates its cached {unwritten[0]!r}. Call super().forward with the batch "
                f"that was given, or write the cache yourself. {_ADVICE}"
            )
        kept = counts if kept is None else kept
        now.settle(kept.to(device))
        lengths.add_(kept)
        deferred.copy_(kept * tentative)
        return (output - wanted).norm(dim=1) / wanted.norm(dim=1).clamp_min(1e-30)

    ones, uneven = torch.ones_like(lengths), 1 + torch.arange(len(prompts)) % 2
    prefilled, several, single = [errors(torch.tensor(prompts))], [], []
    pieces = [errors(uneven if all(map(_is_ragged, _mixers(layer))) else 2 * ones)]
    for _ in range(3):
        if speculates:
            several.append(errors(3 * ones, uneven))
        single.append(errors(ones))
    # The median, since rounding may send an odd token to another expert.
    kinds = prefilled, pieces, several, single
    error = float(torch.stack([torch.cat(x).median() for x in kinds if x]).max())
    if not error <= TOLERANCES.get(dtype, NARROW_TOLERANCE):
        replay = " With a draft, each `step` must also heed its `counts`." if speculates else ""
        raise ConfigError(
            f"{name} decodes differently from its pass over the whole text, by {error:.2g} of the "
            f"output's norm within {length} tokens. {_ADVICE}.{replay}"
        )
