"""The gradient of an antialiased bicubic resize against PyTorch's, and where the fused and the
separable kernels cross.

    python -m benchmarks.resize [--small]
"""

import argparse
from functools import partial

import mlx.core as mx
import torch
from torch.nn.functional import interpolate

import mlx_kiln as kiln
from benchmarks import measure
from mlx_kiln.compiler.options import Options
from mlx_kiln.frontends.interpolate import Interpolation
from mlx_kiln.ir import DType
from mlx_kiln.resizing import resampler

BICUBIC = {"mode": "bicubic", "antialias": True}
VARIANTS = {"fused": 2**60, "separable": 0}
TOLERANCE = 1e-5


def noise(*shape):
    array = mx.random.normal(shape)
    mx.eval(array)
    return array


def backward_by_torch(g, side):
    shape = (*g.shape[:2], side, side)
    return torch.ops.aten._upsample_bicubic2d_aa_backward(g, g.shape[2:], shape, False)


def backward_kernels(g, side, thresholds):
    shape, size = (*g.shape[:2], side, side), g.shape[2:]
    request = Interpolation.checked(shape, size, None, "bicubic", None, None, True)
    device = Options(thresholds=thresholds).device
    return partial(resampler(request, DType.f32, device).adjoint, g)


def ends(array):
    """The first and last planes, which are all that is read back."""
    planes = array.reshape(-1, 1, *array.shape[2:])
    return torch.from_numpy(measure.to_numpy(mx.stack([planes[0], planes[-1]]))).double()


def checked_error(result, expected):
    error = float((ends(result) - expected).abs().max() / expected.abs().max())
    if not error <= TOLERANCE:
        raise SystemExit(f"the result is {error:.1e} away from PyTorch's in float64")
    return f"{error:.1e}"


def against_torch(planes, side, size):
    """Rows for the resize from `side` to `size`: its gradient, by the backward kernels and
    through `mx.vjp`, and itself. PyTorch's backward kernel is called directly both times."""
    x, g = noise(*planes, side, side), noise(*planes, size, size)
    resize = partial(kiln.resize, size=size, **BICUBIC)
    backward = partial(backward_by_torch, side=side)
    cases = {
        f"backward, {size}^2 to {side}^2": (backward_kernels(g, side, {}), backward, g),
        "the same through mx.vjp": (lambda: mx.vjp(resize, [x], [g])[1][0], backward, g),
        f"forward, {side}^2 to {size}^2": (
            lambda: resize(x),
            partial(interpolate, size=size, **BICUBIC),
            x,
        ),
    }
    for name, (ours, theirs, operand) in cases.items():
        own = measure.time_mlx(ours)
        peer = measure.time_torch(
            partial(theirs, torch.randn(operand.shape, device=measure.TORCH_DEVICE))
        )
        rate = (x.nbytes + g.nbytes) / own.median / 1e6
        error = checked_error(ours(), theirs(ends(operand)))
        yield name, own, peer, f"{peer.median / own.median:.1f}x", f"{rate:.0f}", error


def crossover(counts, side, size):
    """Rows that time each backward variant, from `size` to `side`, on more and more planes."""
    for count in counts:
        g, times = noise(1, count, size, size), {}
        for variant, limit in VARIANTS.items():
            backward = backward_kernels(g, side, {"resize.fused_elements": limit})
            times[variant] = measure.time_mlx(backward, repeats=5, in_a_row=10).median
            if count == counts[0]:
                checked_error(backward(), backward_by_torch(ends(g), side))
        elements = count * max(side, size) ** 2
        cells = (f"{time:.3g}" for time in times.values())
        yield f"{size}^2 to {side}^2", f"{elements:,}", *cells, min(times, key=times.get)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that suit a CPU")
    small = parser.parse_args().small
    planes, sides = ((2, 3), (64, 28)) if small else ((16, 64), (512, 224))
    counts = (1, 4) if small else (1, 2, 4, 8, 16, 32, 64, 128, 256)
    directions = (sides, sides[::-1])
    print(f"{measure.describe_machine()}; float32, {planes[0]}x{planes[1]} planes\n")
    measure.print_table(
        ["Antialiased bicubic", "kiln, ms", "PyTorch, ms", "Speed-up", "GB/s in and out", "Error"],
        [row for pair in directions for row in against_torch(planes, *pair)],
    )
    measure.print_table(
        ["Backward", "Elements", "Fused, ms", "Separable, ms", "Faster"],
        [row for pair in directions for row in crossover(counts, *pair)],
    )


if __name__ == "__main__":
    main()
