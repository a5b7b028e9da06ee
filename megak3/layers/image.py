"""Images and clips as the model sees them: patches, in cells of 2 × 2 that each become one token."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

CELL = 4  # patches of one frame in a cell


class Grid(NamedTuple):
    """An image's or clip's size in patches. Rows and columns are even."""

    frames: int
    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.frames * self.rows * self.columns

    @property
    def cells(self) -> int:
        return self.rows * self.columns // CELL


class Window(NamedTuple):
    """Some of a grid's cells, in raster order. Those past its last are padding."""

    grid: Grid
    cells: range

    @property
    def patches(self) -> int:
        return len(self.cells) * CELL * self.grid.frames


@dataclass(frozen=True)
class Image:
    """An image or clip in a row of tokens. It is encoded whole, even if the row's edge cuts it."""

    patches: Tensor
    """[cells, 4, frames, 3 × patch size²] uint8, from `in_cells`. It stays on the host."""
    shown: Window
    """The cells that lie in the row."""
    start: int
    """The position of the first of those."""


def in_cells(patches: Tensor, grid: Grid) -> Tensor:
    """Reorder the release's [frames × rows × columns, 3, size, size], so that any run of cells is a slice."""
    cells = patches.reshape(grid.frames, grid.rows // 2, 2, grid.columns // 2, 2, -1)
    return cells.permute(1, 3, 2, 4, 0, 5).reshape(grid.cells, CELL, grid.frames, -1)
