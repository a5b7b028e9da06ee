"""The activation store: all that backward needs passes through here, under a policy from the config.

The policies are activation checkpointing (`recompute`), selective recomputation (`rebuild`), FP8 storage
and activation offloading.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from megak3.engine.policy import MemoryConfig, Policy
from megak3.errors import ConfigError
from megak3.kernels.quantize import from_fp8_blocks, to_fp8_blocks
from megak3.layers.base import Rebuild

__all__ = ["Blob", "MemoryConfig", "Policy", "Stash"]

SMALLEST = 1024  # elements; a smaller tensor is not worth a kernel launch


class Blob:
    """Bytes that may be moved away between forward and backward, if they are put back."""

    def __init__(self, flat: Tensor) -> None:
        self.data, self._dtype = flat.view(torch.uint8), flat.dtype
        self.parked: list[Callable[[], Tensor]] = []
        """The bytes that were cut from the front of `data`."""

    def get(self) -> Tensor:
        if self.parked:
            pieces = [piece() for piece in self.parked] + [self.data] * bool(len(self.data))
            self.data, self.parked = torch.cat(pieces) if len(pieces) > 1 else pieces[0], []
        return self.data.view(self._dtype)


class _Stored:
    """One storage's contents, as they are or in FP8."""

    def __init__(self, flat: Tensor, fp8: bool) -> None:
        self.dtype, self.fp8 = flat.dtype, fp8
        self.blobs = [Blob(x) for x in (to_fp8_blocks(flat) if fp8 else [flat])]

    def get(self, shape: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
        if self.fp8:
            data, scales = (blob.get() for blob in self.blobs)
            self.blobs, self.fp8 = [Blob(from_fp8_blocks(data, scales, self.dtype))], False
        flat = self.blobs[0].get()
        return flat.as_strided(shape, stride, flat.storage_offset() + offset)


class _Rebuilt:
    """The outputs of a cheap function, made when backward first asks for one."""

    def __init__(self, function: Callable[..., Tensor | tuple[Tensor, ...]], inputs: list["Saved"]) -> None:
        self.function, self.inputs = function, inputs
        self.outputs: tuple[Tensor, ...] = ()

    def get(self, index: int) -> Tensor:
        if not self.outputs:
            with torch.no_grad():
                outputs = self.function(*(load() for load in self.inputs))
            self.outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return self.outputs[index]


Saved = Callable[[], Tensor]


class Stash:
    """What one unit keeps for one micro-batch. Views of one storage are stored once.

    `resident` tensors outlive the unit (weights and closed blocks), so storing a copy would save nothing.
    `custom` names a unit that has a user's code. That may change tensors in place, which autograd does not
    notice under saved-tensor hooks.
    """

    def __init__(
        self,
        policy: Policy,
        dtype: torch.dtype,
        resident: Iterable[Tensor],
        *,
        parks: bool = False,
        custom: str = "",
    ) -> None:
        self.policy, self._dtype, self._moves = policy, dtype, policy.offload or parks
        self._resident = {x.untyped_storage() for x in resident} if policy.fp8 or self._moves else set()
        self._stored: dict[torch.UntypedStorage, _Stored] = {}
        self._rebuilt: dict[Rebuild, _Rebuilt] = {}
        self._custom, self._versions = custom, list[tuple[Tensor, int, torch.Size]]()

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self.save, lambda saved: saved())

    def save(self, x: Tensor) -> Saved:
        storage, geometry = x.untyped_storage(), (x.shape, x.stride(), int(x.storage_offset()))
        if self._custom:
            counter = x.detach()
            counter.data = x.new_empty(0)  # it shares x's version, but no longer its memory
            self._versions.append((counter, x._version, x.shape))
        rebuild, index = vars(storage).get("rebuild", (None, 0))
        if self.policy.rebuild and rebuild and (not self._custom or rebuild.still_gives(index, x)):
            rebuild.used = True
            if rebuild not in self._rebuilt:
                self._rebuilt[rebuild] = _Rebuilt(rebuild.function, [self.save(u) for u in rebuild.inputs])
            rebuilt = self._rebuilt[rebuild]
            return lambda: rebuilt.get(index).as_strided(*geometry)

        fp8 = self.policy.fp8 and x.dtype == self._dtype  # statistics in a wider dtype stay exact
        movable = (
            (x.is_floating_point() or "movable" in vars(storage)) and x.itemsize > 1 and x.numel() >= SMALLEST
        )
        if not (fp8 or self._moves) or not movable or storage in self._resident:
            return x.detach().detach
        if storage not in self._stored:
            self._stored[storage] = _Stored(
                x.detach().as_strided((storage.nbytes() // x.itemsize,), (1,), 0), fp8
            )
        stored = self._stored[storage]
        return lambda: stored.get(*geometry)

    def seal(self) -> list[Blob]:
        """Forward is over. Returns what may be moved."""
        for counter, version, shape in self._versions:
            if counter._version != version:
                raise ConfigError(
                    f"{self._custom} changes a tensor of shape {tuple(shape)} in place, after an operation "
                    "has kept it for backward. Write `x = x + y` for `x += y`, and mul for mul_"
                )
        blobs = [blob for stored in self._stored.values() for blob in stored.blobs]
        self._stored, self._rebuilt = {}, {}
        return blobs
