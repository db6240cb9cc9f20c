"""Random choices of shapes, values and attributes."""

import numpy as np


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def flag(self):
        return self.int(0, 1)

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def shape(self, lowest_rank=1, highest_rank=4):
        return self.ints(1, 5, self.int(lowest_rank, highest_rank))

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.int(1, rank)]
        return [int(axis) - rank * self.flag() for axis in chosen]

    def normal(self, *shape):
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def uniform(self, low, high, *shape):
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def integers(self, low, high, shape, dtype=np.int64):
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def bytes(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)

    def window(self, kernel, dilated=True):
        """The attributes of a sliding window. No padding is as wide as the window."""
        attrs = {"strides": self.ints(1, 3, len(kernel))}
        if self.int(0, 3) == 0:
            return attrs | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        if dilated:
            attrs["dilations"] = self.ints(1, 2, len(kernel))
        return attrs | {"pads": [self.int(0, taps - 1) for taps in kernel * 2]}
