"""Single kernels against their ceilings, the crossovers behind the thresholds, and tensors of
more than 2^31 elements.

    python -m benchmarks.kernels [--small] [norm] [conv] [grouped] [crossovers] [huge]
"""

import argparse
from functools import partial

import mlx.core as mx
import torch
import torch.nn.functional as F

import mlx_kiln as kiln
from benchmarks import measure
from mlx_kiln.ir import Builder, DType, Graph, TensorType
from mlx_kiln.ir.graph import input_node

ALWAYS = 2**50

DIRECT = {"conv.winograd_channels": float("inf")}


def noise(*shape, deviation=1.0):
    array = (mx.random.normal(shape, mx.float16) * deviation).astype(mx.float16)
    mx.eval(array)
    return array


def to_torch(array):
    return torch.from_numpy(measure.to_numpy(array)).to(measure.TORCH_DEVICE)


def compiled(write, *arrays, **options):
    """`write` builds the graph's output from its inputs."""
    inputs = [input_node(f"x{i}", TensorType(DType.f16, x.shape)) for i, x in enumerate(arrays)]
    graph = Graph(tuple(inputs), (write(Builder(), *inputs),), ("y",))
    return partial(kiln.compile(graph, **options), *arrays)


def milliseconds(call):
    return measure.time_mlx(call, in_a_row=10).median


def norm_silu(build, x):
    affine = (build.full(x.shape[-1:], fill, x.dtype) for fill in (1.5, 0.25))
    return build.emit("silu", build.emit("group_norm", x, *affine, groups=32, eps=1e-6))


def convolving(weight):
    def write(build, x):
        constant = build.constant(measure.to_numpy(weight), x.dtype)
        same = dict.fromkeys(("strides", "dilations", "low", "high"), (1,) * (x.rank - 2))
        groups = x.shape[-1] // weight.shape[-1]
        return build.emit("conv", x, constant, **same, groups=groups, dtype=x.dtype)

    return write


def checked(result, reference):
    decibels = measure.psnr(result, reference)
    if not decibels >= 60:
        raise SystemExit(f"a result is wrong: its PSNR is {decibels:.1f} dB")
    return f"{decibels:.0f}"


def norm(small):
    x = noise(1, *[16 if small else 1024] * 2, 128)
    call = compiled(norm_silu, x)
    reference = F.silu(F.group_norm(to_torch(x).movedim(-1, 1), 32, eps=1e-6) * 1.5 + 0.25)
    ours, copy = milliseconds(call), milliseconds(lambda: -x)
    row = [f"{ours:.3f}", f"{copy:.3f}", f"{ours / copy:.2f}x"]
    row.append(checked(call(), reference.movedim(1, -1)))
    measure.print_table(["norm, ms", "one copy, ms", "ratio", "PSNR, dB"], [row])


def conv(small):
    rows = []
    for channels, side in [(16, 8)] if small else [(128, 1024), (256, 512), (512, 256)]:
        x, weight = noise(1, side, side, channels), noise(channels, 3, 3, channels, deviation=0.02)
        call = compiled(convolving(weight), x, kernels="generated", thresholds=DIRECT)
        times = milliseconds(call), milliseconds(partial(mx.conv2d, x, weight, padding=1))
        ours, stock = (18e-9 * x.size * channels / ms for ms in times)
        reference = F.conv2d(*(to_torch(a).movedim(-1, 1) for a in (x, weight)), padding=1)
        quality = checked(call(), reference.movedim(1, -1))
        rows.append([channels, side, f"{ours:.3g}", f"{stock:.3g}", f"{ours / stock:.2f}", quality])
    columns = ["channels", "side", "generated, TFLOP/s", "stock, TFLOP/s", "ratio", "PSNR, dB"]
    measure.print_table(columns, rows)


def grouped(small):
    x, rows = noise(1, *[4 if small else 64] * 3, 64), []
    for inputs in (1, 2, 4, 8, 16, 32):
        weight = noise(64, 3, 3, 3, inputs, deviation=0.1)
        calls = [compiled(convolving(weight), x, kernels=kind) for kind in ("generated", "stock")]
        operands = (to_torch(a).movedim(-1, 1) for a in (x, weight))
        reference = F.conv3d(*operands, padding=1, groups=64 // inputs).movedim(1, -1)
        times = (f"{milliseconds(call):.3f}" for call in calls)
        rows.append([inputs, *times, checked(calls[0](), reference)])
    measure.print_table(["channels a group", "direct, ms", "stock, ms", "PSNR, dB"], rows)


def crossovers(small):
    def chain(build, x):  # enough norms in one call that the device, and not Python, is timed
        for _ in range(8):
            x = norm_silu(build, x)
        return x

    rows = []
    for side in [4] if small else [16, 32, 48, 64, 96, 128]:
        x = noise(1, side, side, 512)
        limits = ({"group_norm.fused_elements": limit} for limit in (ALWAYS, 0))
        times = (milliseconds(compiled(chain, x, thresholds=limit)) / 8 for limit in limits)
        rows.append([x.size // 32, *(f"{1000 * ms:.1f}" for ms in times)])
    measure.print_table(["elements a group", "fused, us", "two passes, us"], rows)

    def attend(build, x):
        return build.emit("attention", x, x, x, scale=1.0, scores=x.dtype, masked_rows="nan")

    x = noise(1, 64 if small else 16384, 1, 512, deviation=0.1)
    rows = []
    for mib in (16, 32, 64, 128, 256, 512):
        call = compiled(attend, x, thresholds={"attention.score_bytes": mib * 2**20})
        rows.append([mib, f"{milliseconds(call):.2f}"])
    measure.print_table(["MiB of scores a chunk", "attention, ms"], rows)


def huge(small):
    """The tensor repeats one band of rows, so that PyTorch needs only the band."""
    band, repeats = noise(1, 8, 16 if small else 4096, 128), 3 if small else 520
    x, weight = mx.tile(band, (1, repeats, 1, 1)), noise(128, 3, 3, 128, deviation=0.02)
    three = to_torch(band).repeat(1, 3, 1, 1).movedim(-1, 1)
    references = {
        "norm": (norm_silu, F.silu(F.group_norm(three, 32, eps=1e-6) * 1.5 + 0.25)),
        "conv": (convolving(weight), F.conv2d(three, to_torch(weight).movedim(-1, 1), padding=1)),
    }
    rows = []
    for name, (write, reference) in references.items():
        y, reference = compiled(write, x, kernels="generated")(), reference.movedim(1, -1)
        ends = checked(y[:, :16], reference[:, :16]), checked(y[:, -16:], reference[:, -16:])
        rows.append([name, f"{x.size:,}", *ends])
    measure.print_table(["kernel", "elements", "PSNR, first rows", "last rows"], rows)


def main():
    parts = {part.__name__: part for part in (norm, conv, grouped, crossovers, huge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    print(measure.describe_machine(), end="\n\n")
    for name in options.parts:
        parts[name](options.small)


if __name__ == "__main__":
    main()
