"""A float16 sparse UNet against gather-matmul-scatter in PyTorch, map building included.

python -m benchmarks.sparse [--small]
"""

import argparse
import functools
import itertools
import math
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch

import mlx_kiln as kiln
from benchmarks import measure
from benchmarks.lattice_artifact import Artifact

INPUTS, CLASSES, EPS = 8, 16, 1e-5
MIN_PSNR = 55
ONES, TWOS = (1, 1, 1), (2, 2, 2)


def scene(voxels, seed=0):
    """Rolling ground, one or two voxels thick, in no order."""
    random, side = np.random.default_rng(seed), math.isqrt(voxels) + 1
    x, y = np.indices((side, side)).reshape(2, -1)
    height = 40 + 12 * np.sin(x / 31) * np.cos(y / 23) + 3 * np.sin(x / 7 + y / 11)
    layers = np.stack([height, height + 0.4], 1).astype(np.int32)
    cells = np.stack(np.broadcast_arrays(0, x[:, None], y[:, None], layers), -1)
    distinct = cells[np.stack([x >= 0, layers[:, 0] != layers[:, 1]], 1)]
    coords = random.permutation(distinct[:voxels]).astype(np.int32)
    return coords, random.normal(size=(voxels, INPUTS)).astype(np.float16)


@functools.cache
def parameters(name, taps, inputs, outputs):
    """A layer's weight, and its batch norm's scale, bias, mean and variance."""
    random = np.random.default_rng(list(name.encode()))
    deviation = (inputs * min(taps, 11)) ** -0.5
    weight = random.normal(0, deviation, (outputs, taps, inputs))
    scale, variance = random.uniform(0.8, 1.2, (2, outputs))
    bias, mean = random.normal(0, 0.1, (2, outputs))
    return [part.astype(np.float16) for part in (weight, scale, bias, mean, variance)]


def unet(net, x, widths):
    """The network, in terms that both the artifact's writer and the PyTorch version have."""

    def block(name, x, width):
        y = net.relu(net.layer(f"{name}.a", "same", x, width, width))
        return net.relu(net.add(net.layer(f"{name}.b", "same", y, width, width), x))

    x = block("top", net.relu(net.layer("stem", "same", x, INPUTS, widths[0])), widths[0])
    skips = []
    for fine, coarse in itertools.pairwise(widths):
        skips.append((x, fine, coarse))
        x = block(
            f"enc{coarse}", net.relu(net.layer(f"down{fine}", "down", x, fine, coarse)), coarse
        )
    for skip, fine, coarse in reversed(skips):
        x = net.cat(net.relu(net.layer(f"up{fine}", "up", x, coarse, fine, skip)), skip)
        x = block(f"dec{fine}", net.relu(net.layer(f"mix{fine}", "same", x, 2 * fine, fine)), fine)
    return net.layer("head", "point", x, widths[0], CLASSES)


SIDES = {"same": 3, "down": 2, "up": 2, "point": 1}


class Written(Artifact):
    def layer(self, name, kind, x, inputs, outputs, *target):
        size = (SIDES[kind],) * 3
        weight, *norm = parameters(name, math.prod(size), inputs, outputs)
        weight = self.weight("conv3d", weight.reshape(outputs, *size, inputs))
        op = {"down": "conv3d", "up": "target_conv_transpose3d"}.get(kind, "subm_conv3d")
        strided = {"stride": TWOS, "padding": (0, 0, 0)} if size == TWOS else {}
        y = self.op(op, x, *target, weight, kernel_size=size, dilation=ONES, **strided)
        return self.batch_norm(y, *norm, eps=EPS)

    def add(self, x, y):
        return self.op("sparse.binary", x, y, op="add", join="inner", lhs_fill=0.0, rhs_fill=0.0)

    def cat(self, x, y):
        return self.op("sparse.cat", x, y, join="inner")


class Level:
    """One level's cells, packed into keys, and the maps that its layers share.

    A map is the rows read and the rows written, grouped by tap, and how many each tap has.
    """

    PLACES = (2**40, 2**20, 1)

    def __init__(self, keys):
        self.keys = keys

    @classmethod
    def of(cls, coords):
        return cls((coords[:, 1:] * torch.tensor(cls.PLACES, device=coords.device)).sum(1))

    @functools.cached_property
    def same(self):
        """Half of the taps are searched and the others mirror them. The centre needs no map."""
        ascending, order = self.keys.sort()
        steps = (np.indices((3, 3, 3)).reshape(3, -1).T[:13] - 1) @ self.PLACES
        wanted = ascending + torch.as_tensor(steps, device=order.device)[:, None]
        places = torch.searchsorted(ascending, wanted).clamp_(max=len(order) - 1)
        found = ascending[places] == wanted
        taps, centres = found.nonzero(as_tuple=True)
        read, written, counts = order[places[taps, centres]], order[centres], found.sum(1).tolist()
        mirrored = torch.cat([read, written.flip(0)]), torch.cat([written, read.flip(0)])
        return *mirrored, [*counts, 0, *counts[::-1]]

    @functools.cached_property
    def down(self):
        """The next level, and the map to it."""
        odd = self.keys & sum(self.PLACES)
        keys, parents = torch.unique((self.keys - odd) >> 1, return_inverse=True)
        taps, children = ((odd >> 38 | odd >> 19 | odd) & 7).to(torch.uint8).sort()
        return Level(keys), (children, parents[children], taps.bincount(minlength=8).tolist())


class InTorch:
    """Batch norms are folded into the weights. A value is a level and its features."""

    def __init__(self, dtype, at_once):
        self.dtype, self.at_once, self.folded = dtype, at_once, {}

    def run(self, coords, features, widths):
        return unet(self, (Level.of(coords), features.to(self.dtype)), widths)[1]

    def weights(self, name, *shape):
        if name not in self.folded:
            weight, scale, bias, mean, variance = map(np.float32, parameters(name, *shape))
            gain = scale / np.sqrt(variance + EPS)
            parts = np.ascontiguousarray(weight.transpose(1, 2, 0) * gain), bias - mean * gain
            taps, shift = (torch.tensor(x).to(measure.TORCH_DEVICE, self.dtype) for x in parts)
            self.folded[name] = taps.unbind(), shift
        return self.folded[name]

    def layer(self, name, kind, value, inputs, outputs, target=None):
        (level, x), (taps, shift) = value, self.weights(name, SIDES[kind] ** 3, inputs, outputs)
        if kind == "point":
            return level, torch.addmm(shift, x, taps[0])
        if kind == "same":
            return level, self.scattered(torch.addmm(shift, x, taps[13]), x, taps, *level.same)
        if kind == "down":
            level, (read, written, counts) = level.down
        else:
            level, (written, read, counts) = target[0], target[0].down[1]
        y = shift.repeat(len(level.keys), 1)
        return level, self.scattered(y, x, taps, read, written, counts)

    def scattered(self, y, x, taps, read, written, counts):
        if self.at_once:
            products = y.new_empty(len(read), y.shape[1])
            parts = x.index_select(0, read).split(counts), products.split(counts)
            for tap, rows, product in zip(taps, *parts, strict=True):
                torch.mm(rows, tap, out=product)
            return y.index_add_(0, written, products)
        for tap, rows, places in zip(taps, read.split(counts), written.split(counts), strict=True):
            y.index_add_(0, places, x.index_select(0, rows) @ tap)
        return y

    def relu(self, x):
        return x[0], x[1].relu_()

    def add(self, x, y):
        return x[0], x[1].add_(y[1])

    def cat(self, x, y):
        return x[0], torch.cat([x[1], y[1]], 1)


def arguments(coords, features):
    active = np.int32([len(coords)])
    return [measure.to_mlx(torch.from_numpy(x)) for x in (coords, features, active)]


def compare(model, voxels, widths, repeats):
    """mlx-kiln's timing, and those of the two PyTorch versions."""
    coords, features = scene(voxels)
    ours = arguments(coords, features)
    theirs = [torch.from_numpy(x).to(measure.TORCH_DEVICE) for x in (coords, features)]
    timings = [measure.time_mlx(lambda: model(*ours), repeats)]
    runs = [
        functools.partial(InTorch(torch.float16, at_once).run, *theirs, widths)
        for at_once in (False, True)
    ]
    timings += [measure.time_torch(run, repeats) for run in runs]
    reference = InTorch(torch.float32, at_once=False).run(*theirs, widths)
    scores = [measure.psnr(y, reference) for y in (model(*ours)[1], *(run() for run in runs))]
    if not min(scores) >= MIN_PSNR:
        raise SystemExit(f"at {voxels} voxels, the results are {scores} dB from float32's")
    return timings, scores[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size that suits a CPU")
    small = parser.parse_args().small
    voxels, widths, repeats = (
        (150, (8, 16, 24, 32), 1) if small else (200_000, (32, 64, 128, 256), 10)
    )
    artifact = Written("f16")
    y = unet(artifact, artifact.sparse_input("x", INPUTS), widths)
    with tempfile.TemporaryDirectory() as folder:
        model = kiln.compile(artifact.save(Path(folder), y=y))

    print(measure.describe_machine(), end="\n\n")
    rows, ours = [], []
    for count in (voxels, 10 * voxels):
        (timing, *others), psnr = compare(model, count, widths, repeats)
        best = min(others, key=lambda other: other.median)
        speed_up = f"{best.median / timing.median:.2f}x"
        memory = map(measure.gib, (timing.peak_bytes, best.peak_bytes))
        rows.append([f"{count:,}", timing, *others, speed_up, *memory, f"{psnr:.1f}"])
        ours.append(timing)
    times = ["mlx-kiln, ms", "PyTorch by tap, ms", "PyTorch, one gather and scatter, ms"]
    columns = ["Voxels", *times, "Against the faster", "mlx-kiln, GiB", "PyTorch, GiB", "PSNR, dB"]
    measure.print_table(columns, rows)

    other = arguments(*scene(voxels * 9 // 8, seed=1))
    start = time.perf_counter()
    mx.eval(model(*other))
    first_call = 1000 * (time.perf_counter() - start)
    print(
        f"Ten times the voxels take {ours[1].median / ours[0].median:.1f} times the time and "
        f"{ours[1].peak_bytes / ours[0].peak_bytes:.1f} times the memory. "
        f"The first call with a new number of rows takes {first_call:.0f} ms."
    )


if __name__ == "__main__":
    main()
