"""Declares a layer's parameters: their released names, and how they are sharded."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from megak3.errors import ConfigError
from megak3.kernels.backend import wide
from megak3.parallel import Group, Mesh
from megak3.parallel.init import constant, normal
from megak3.parallel.sharding import Init, Part, Rule, Shape, Sharding, sharded_parameter


@dataclass(frozen=True)
class Scope:
    """Where a layer stands in the model and on the mesh. `scope / "mlp"` is the scope of a child."""

    mesh: Mesh
    dtype: torch.dtype
    hidden_size: int
    norm_eps: float
    init_std: float
    prefix: str = ""
    replicas: Group | None = None
    """The ranks that hold every parameter whole, where that is more than one pipeline stage."""

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def share(self, field: str, count: int, group: Group) -> int:
        """How many of the `count` things that config `field` sets fall to each rank of `group`."""
        if count % group.size:
            axes = "cp × tp" if group is self.mesh.heads else group.axis
            raise ConfigError(f"layout.{axes}={group.size} must divide model.{field}={count}")
        return count // group.size

    def matrix(
        self,
        names: str | tuple[str, ...],
        shape: Shape,
        *,
        split: Group | None = None,
        dim: int = 0,
        matrix_rows: tuple[int, ...] = (),
        rule: Rule = "muon",
        init: Init | None = None,
    ) -> nn.Parameter:
        """One `{name}.weight` of `shape` for each name, fused along the rows."""
        names = (names,) if isinstance(names, str) else names
        init = init or normal(self.init_std)
        parts = tuple(Part(f"{self.prefix}{name}.weight", shape, init, matrix_rows) for name in names)
        return sharded_parameter(self._sharding(parts, rule, split, dim), self.dtype)

    def experts(self, names: tuple[str, ...], shape: Shape, count: int) -> nn.Parameter:
        """This rank's `count` experts, stacked, each with its named matrices fused along the rows."""
        mesh, init = self.mesh, normal(self.init_std)
        own = range(mesh.ep.index * count, (mesh.ep.index + 1) * count)
        parts = tuple(Part(f"{self.prefix}{e}.{name}.weight", shape, init) for e in own for name in names)
        sharding = Sharding(parts, "muon", mesh.expert_copies, mesh.single)
        return sharded_parameter(sharding, self.dtype, (count, len(names) * shape[0], shape[1]))

    def vector(
        self,
        names: str | tuple[str, ...],
        shape: Shape,
        init: Init,
        *,
        split: Group | None = None,
        rule: Rule = "adamw-no-decay",
    ) -> nn.Parameter:
        """Small parameters, which stay in float32 in a bfloat16 run."""
        names = (names,) if isinstance(names, str) else names
        parts = tuple(Part(self.prefix + name, shape, init) for name in names)
        return sharded_parameter(self._sharding(parts, rule, split, 0), wide(self.dtype))

    def norm(self, name: str, width: int) -> nn.Parameter:
        return self.vector(f"{name}.weight", (width,), constant(1.0))

    def _sharding(self, parts: tuple[Part, ...], rule: Rule, split: Group | None, dim: int) -> Sharding:
        mesh = self.mesh
        split, (name, shape) = split or mesh.single, (parts[0].name, parts[0].shape)
        if split is mesh.heads or split is mesh.sequence:
            replicas = mesh.dp
        elif split is mesh.tp:
            replicas = mesh.dp_cp
        elif split.size == 1:
            # It meets other tokens or other heads on each tp rank, so those sum its gradient too.
            replicas = mesh.stage
        else:
            raise ConfigError(
                f"{name} has split=mesh.{split.name}; choose mesh.tp, mesh.heads, mesh.sequence or None"
            )
        if split.size > 1 and shape[dim] % split.size:
            raise ConfigError(
                f"layout.{'tp' if split is mesh.tp else 'cp × tp'}={split.size} must divide dimension {dim} "
                f"of {name}, which has shape {shape}; change one of the two, or leave out its `split`"
            )
        return Sharding(parts, rule, self.replicas or replicas, split, dim)
