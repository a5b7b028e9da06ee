"""Reads the released processor's vision inputs."""

import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.layers.batch import VisualTokens
from megak3.layers.image import Grid, Window, in_cells
from megak3.layers.vision import VisionTower


def place_images(
    tower: VisionTower | None, input_ids: Tensor, pixel_values: Tensor | None, grid_thws: Tensor | None
) -> tuple[Tensor, list[int], VisualTokens]:
    """The packed tokens with one placeholder for each visual token, each row's length, and those tokens."""
    if tower is None:
        raise ConfigError("pixel_values or grid_thws were given, but this model has no vision tower")
    if pixel_values is None or grid_thws is None:
        raise ConfigError("pixel_values and grid_thws must be given together")
    grids = _grids(pixel_values, grid_thws, tower.config.patch_size)
    cells = torch.tensor([grid.cells for grid in grids], device=input_ids.device)
    placeholder = tower.config.placeholder_id
    found, repeats = input_ids == placeholder, torch.ones_like(input_ids)
    if (count := int(found.sum())) == len(grids):
        repeats[found] = cells
    elif count != cells.sum():
        raise ConfigError(
            f"input_ids holds the placeholder {placeholder} {count} time(s); expected {len(grids)}, "
            f"one for each item, or {int(cells.sum())}, one for each visual token"
        )
    tokens = input_ids.flatten().repeat_interleave(repeats.flatten())
    items = zip(pixel_values.to(tokens.device).split([grid.patches for grid in grids]), grids, strict=True)
    features = [tower(in_cells(patches, grid), [Window(grid, range(grid.cells))]) for patches, grid in items]
    positions = (tokens == placeholder).nonzero()[:, 0]
    return tokens, repeats.sum(1).tolist(), VisualTokens(positions, torch.cat(features))


def _grids(pixel_values: Tensor, grid_thws: Tensor, side: int) -> list[Grid]:
    if grid_thws.shape[1:] != (3,) or not len(grid_thws) or grid_thws.is_floating_point():
        raise ConfigError(f"grid_thws has shape {tuple(grid_thws.shape)}; expected integers, [items, 3]")
    grids = [Grid(*row) for row in grid_thws.tolist()]
    if bad := [tuple(grid) for grid in grids if min(grid) < 1 or grid.rows % 2 or grid.columns % 2]:
        raise ConfigError(f"grid_thws holds {bad[0]}; t, h and w must be positive, and h and w even")
    if pixel_values.shape != (shape := (sum(grid.patches for grid in grids), 3, side, side)):
        raise ConfigError(f"pixel_values has shape {tuple(pixel_values.shape)}; grid_thws implies {shape}")
    return grids
