"""What tells the vision tower where a patch lies: a resized table, sinusoids of time, and 2-D rotation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megak3.kernels.backend import upload, wide
from megak3.layers.image import CELL, Window

_BASE = 10000.0


class Positions:
    """The coordinates of all patches in a pass, whose windows have one number of frames."""

    def __init__(self, windows: Sequence[Window], dtype: torch.dtype, device: torch.device) -> None:
        self.frames, self.dtype, self.device = windows[0].grid.frames, dtype, device
        rows, total = [], 0
        for grid, cells in windows:
            rows.append((grid.rows, grid.columns, cells.start * CELL - total, len(cells) * CELL))
            total += len(cells) * CELL
        table = upload(torch.tensor(rows), device)
        self.height, self.width, shift, _ = table.repeat_interleave(table[:, 3], 0, output_size=total).T
        index = torch.arange(total, device=device) + shift
        cell, corner = index // CELL, index % CELL
        self.row = cell // (self.width // 2) * 2 + corner // 2
        self.column = cell % (self.width // 2) * 2 + corner % 2

    def embedding(self, table: Tensor) -> Tensor:
        """[patches, d]: `table` [rows, columns, d] resized bilinearly to each grid, plus a clip's times.

        One lookup serves all the grids, and its gradient is deterministic, which `F.interpolate`'s is not.
        """
        rows, columns, width = table.shape
        y, y_weight = self._neighbours(self.row, self.height, rows)
        x, x_weight = self._neighbours(self.column, self.width, columns)
        entries = (y[:, :, None] * columns + x[:, None]).flatten(1)
        weights = (y_weight[:, :, None] * x_weight[:, None]).flatten(1)
        space = F.embedding_bag(entries, table.flatten(0, 1), per_sample_weights=weights, mode="sum")
        if self.frames == 1:
            return space
        angles = torch.arange(self.frames, device=self.device)[:, None] * self._frequencies(width // 2)
        return (space[:, None] + torch.cat([angles.sin(), angles.cos()], dim=1)).flatten(0, 1)

    def turns(self, head_dim: int) -> Tensor:
        """[patches, 1, head_dim / 2] complex factors: even channel pairs turn by column, odd ones by row."""
        places = torch.stack([self.column, self.row], dim=1).repeat_interleave(self.frames, 0)
        angles = (places[:, None] * self._frequencies(head_dim // 4)[:, None]).flatten(1)[:, None]
        return torch.complex(angles.cos(), angles.sin())

    def _frequencies(self, count: int) -> Tensor:
        return _BASE ** (-torch.arange(count, dtype=self.dtype, device=self.device) / count)

    def _neighbours(self, place: Tensor, extent: Tensor, entries: int) -> tuple[Tensor, Tensor]:
        centre = ((place.to(self.dtype) + 0.5) * entries / extent - 0.5).clamp(0, entries - 1)
        below, fraction = centre.long(), centre.frac()
        above = (below + 1).clamp(max=entries - 1)
        return torch.stack([below, above], dim=1), torch.stack([1 - fraction, fraction], dim=1)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.to(wide(x.dtype)).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
