"""Bytes and JSON between ranks. Nothing is pickled."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megak3.inference.stages import largest
from megak3.parallel import Group, Mesh


def from_first(value: Any, mesh: Mesh) -> Any:
    """The list that the first rank of this model copy has, on all its ranks."""
    groups = mesh.sequence, mesh.pp
    if all(group.size == 1 for group in groups):
        return value
    text = json.dumps(value).encode() if value and is_first(mesh) else b""
    if not (size := largest([len(text)], mesh.device, *groups)[0]):
        return []
    shared = _tensor(text.ljust(size, b"\0"), mesh.device)
    for group in groups:
        group.all_reduce(shared, "max").wait()
    return json.loads(shared.cpu().numpy().tobytes())


def is_first(mesh: Mesh) -> bool:
    return mesh.sequence.index == mesh.pp.index == 0


def from_all(value: Any, group: Group, device: torch.device) -> list[Any]:
    """Every member's JSON value, each a copy."""
    text = json.dumps(value).encode()
    if group.size == 1:
        return [json.loads(text)]
    own = _tensor(text.ljust(largest([len(text)], device, group)[0]), device)
    group.all_gather(everyone := own.new_empty(group.size * len(own)), own).wait()
    return [json.loads(row.tobytes()) for row in everyone.cpu().view(group.size, -1).numpy()]


def to_each(parcels: Sequence[bytes], group: Group, device: torch.device) -> list[bytes]:
    """Send each member its parcel, and get one from each."""
    sizes = torch.tensor([len(parcel) for parcel in parcels], device=device)
    group.all_to_all(coming := torch.empty_like(sizes), sizes).wait()
    out = torch.empty(int(coming.sum()), dtype=torch.uint8, device=device)
    group.all_to_all(out, _tensor(b"".join(parcels), device), coming.tolist(), sizes.tolist()).wait()
    return [part.numpy().tobytes() for part in out.cpu().split(coming.tolist())]


def _tensor(data: bytes, device: torch.device) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).to(device)
