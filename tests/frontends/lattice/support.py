"""Small point clouds, and what dense PyTorch makes of them in float64."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

import mlx_kiln as kiln
from tests.support import assert_close

ONES, ZEROS = (1, 1, 1), (0, 0, 0)
TOLERANCE = {"f32": 1e-5, "f16": 2e-3}
BATCHES, REACH = 2, 12
"""A dense grid spans -REACH to REACH, which every stride in the tests divides."""


@dataclass
class Cloud:
    cells: np.ndarray
    features: np.ndarray
    stride: tuple = ONES

    def inputs(self, name, spare=5):
        """With junk in the spare rows: NaN, duplicates, and coordinates that no stride divides."""
        junk = np.resize([[0, 2**31 - 1, -(2**31), 7], [0, 1, 1, 1], [0, 0, 0, 0]], (spare, 4))
        coords = np.concatenate([self.cells * (1, *self.stride), junk]).astype(np.int32)
        features = np.pad(self.features, ((0, spare), (0, 0)), constant_values=np.nan)
        parts = {"coords": coords, "features": features, "active": np.int32([len(self.cells)])}
        return {f"{name}_{part}": array for part, array in parts.items()}

    def grid(self, features=None, fill=0.0):
        features = self.features if features is None else features
        dense = np.full((BATCHES, *[2 * REACH] * 3, features.shape[1]), fill)
        dense[*(self.cells + np.array([0, REACH, REACH, REACH])).T] = features
        return torch.tensor(dense).movedim(-1, 1)

    def ones(self, channels=1):
        return self.grid(np.ones((len(self.cells), channels)))


def values(*shape, seed=0):
    """Exact in float16, so that both precisions see the same numbers."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float16).astype(np.float64)


def cloud(rows=60, channels=8, stride=ONES, seed=0):
    """Unsorted cells on both sides of zero."""
    shape = (BATCHES, 6, 6, 6)
    chosen = np.random.default_rng(seed).choice(np.prod(shape), rows, replace=False)
    cells = np.stack(np.unravel_index(chosen, shape), 1) - (0, 3, 3, 3)
    return Cloud(cells, values(rows, channels, seed=seed), stride)


@dataclass
class Geometry:
    kernel_size: tuple
    stride: tuple = ONES
    padding: tuple = ZEROS
    dilation: tuple = ONES
    transposed: bool = False

    def attrs(self, *left_out):
        return {k: v for k, v in vars(self).items() if k not in ("transposed", *left_out)}

    def padded(self, grid, fill=0.0):
        axes = zip(self.kernel_size, self.padding, self.dilation, strict=True)
        before = [p + (k - 1) // 2 * d * (k % 2) for k, p, d in axes]
        return F.pad(grid, [n for low in before[::-1] for n in (low, 0)], value=fill)

    def convolve(self, grid, weight):
        """The weight is [outputs, x, y, z, inputs]."""
        weight, window = torch.tensor(weight), {"stride": self.stride, "dilation": self.dilation}
        if self.transposed:
            return F.conv_transpose3d(grid, weight.permute(4, 0, 1, 2, 3), **window)
        return F.conv3d(self.padded(grid), weight.permute(0, 4, 1, 2, 3), **window)

    def spread(self, grid, taps=1.0):
        """Each channel by itself, with the same weights."""
        weight = np.broadcast_to(taps, self.kernel_size)[None, ..., None]
        return torch.cat([self.convolve(part, weight.copy()) for part in grid.split(1, 1)], 1)

    @property
    def zero(self):
        """Where the output grid has the cell (0, 0, 0, 0)."""
        step = np.array(self.stride)
        return np.array([0, *(REACH * step + self.padding if self.transposed else REACH // step)])

    def cells(self, x):
        if self.transposed:
            return np.argwhere(self.spread(x.ones())[:, 0].numpy()) - self.zero
        return np.unique(x.cells // (1, *self.stride), axis=0)

    def read(self, grid, cells):
        return grid.movedim(1, -1).numpy()[*(cells + self.zero).T]


def run(folder, inputs, **options):
    return {k: np.array(v) for k, v in kiln.compile(folder, **options).run(inputs).items()}


def assert_sparse(outputs, cells, features, dtype="f32", name="y"):
    """The active rows are these, in any order."""
    (active,) = outputs[f"{name}.active"]
    coords, result = outputs[f"{name}.coords"][:active], outputs[f"{name}.features"][:active]
    ours, theirs = np.lexsort(coords.T), np.lexsort(cells.T)
    np.testing.assert_array_equal(coords[ours], cells[theirs])
    assert result.dtype == {"f32": np.float32, "f16": np.float16}[dtype]
    assert_close(result[ours], features[theirs], TOLERANCE[dtype])
