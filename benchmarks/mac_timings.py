"""Fits the cost model of Apple's chips to half of the published timings, and tests it on the rest.

    python -m benchmarks.mac_timings

It measures nothing. The timings alternate between the halves, in the order in which they stand.
"""

import math
import statistics
from dataclasses import dataclass
from functools import cache

import mlx.core as mx

from benchmarks.stock_model import as_written, stock_work
from mlx_kiln.cli.workloads import WORKLOADS
from mlx_kiln.codegen.devices.apple import Apple
from mlx_kiln.codegen.devices.apple_chips import PEAKS, Shares, apple_chip
from mlx_kiln.codegen.scheduling import scheduled
from mlx_kiln.codegen.variant import work_of
from mlx_kiln.codegen.work import Work
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.ir import Builder, DType, Graph, TensorType
from mlx_kiln.ir.constant import Constant
from mlx_kiln.ir.graph import constant_node, input_node

F32, F16, BF16 = DType.f32, DType.f16, DType.bf16


def operand(dtype, *shape):
    return input_node("", TensorType(dtype, shape))


def of_one_op(name, *operands, **attrs):
    node = Builder().emit(name, *operands, **attrs)
    return lambda device: work_of(node, device)


def product(dtype, rows, depth, columns, *batch):
    left, right = operand(dtype, *batch, rows, depth), operand(dtype, *batch, depth, columns)
    return of_one_op("matmul", left, right)


def packed(dtype, bits, rows, depth, columns, group=64):
    codes = operand(DType.u32, columns, depth * bits // 32)
    scales = operand(dtype, columns, depth // group)
    layout = {"bits": bits, "group_size": group, "mode": "affine", "transpose": True}
    x = operand(dtype, rows, depth)
    return of_one_op("quantised_matmul", x, codes, scales, scales, **layout)


def attention(dtype, heads, tokens, size, variant="fused"):
    x = operand(dtype, 1, tokens, heads, size)
    if variant == "fused":
        return of_one_op("attention", x, x, x, scale=1.0, scores=dtype, masked_rows="nan")
    parts = [
        product(dtype, tokens, size, tokens, heads),
        product(dtype, tokens, tokens, size, heads),
    ]
    softmax = Work(2 * heads * tokens**2 * dtype.itemsize)
    return lambda device: [softmax, *(work for part in parts for work in part(device))]


def conv_node(dtype, image, outputs, padding=1):
    ones = (1,) * (len(image) - 2)
    shape = (outputs, *(3 * n for n in ones), image[-1])
    weight = Constant.borrowed(mx.broadcast_to(mx.array(0.01, dtype.mlx), shape), "weight")
    pads = dict.fromkeys(("low", "high"), tuple(padding * n for n in ones))
    x, window = operand(dtype, *image), {"strides": ones, "dilations": ones, **pads}
    return Builder().emit("conv", x, constant_node(weight), **window, groups=1, dtype=dtype)


def conv(*arguments):
    node = conv_node(*arguments)
    return lambda device: device.conv_general_work(node)


def custom_winograd(*arguments):
    """Another project's fused Winograd, modelled as ours."""
    node = conv_node(*arguments)

    @cache
    def work():
        device = Apple.under({}, Apple.chips["M1 Pro"])
        chooser = Chooser(device, pinned={"conv": "fused_winograd"})
        program = scheduled(chooser.steps(Graph(node.inputs[:1], (node,))), device)
        return [each for step in program.steps for each in step.work]

    return lambda device: work()


def passing(size):
    return lambda device: [Work(size)]


def decoder(name, dtype=mx.float16):
    stage = cache(lambda: as_written(*WORKLOADS[name]._replace(dtype=dtype).made()))
    return lambda device: stock_work(stage(), device)


@dataclass(frozen=True)
class Timing:
    what: str
    chip: str
    ms: float
    work: object
    """From a device to the work that MLX does."""
    source: str
    waits: bool = True
    """Whether it includes one wait for the device."""

    def modelled_ms(self, shares, wait_ms):
        kind = type("Trial", (Apple,), {"shares": shares})
        device = kind.under({}, apple_chip(self.chip, PEAKS[self.chip], shares))
        return 1000 * device.chip.seconds(self.work(device)) + self.waits * wait_ms

    def error(self, *fitted):
        return self.modelled_ms(*fitted) / self.ms - 1


MLX_BENCHMARK = {
    "Linear, 102400x512 to 1024": product(F32, 102400, 512, 1024),
    "1000 products, 1024x64 by 256": product(F32, 1024, 64, 256, 1000),
    "Concatenation of 512 MB": passing(1.024e9),
    "ReLU on 32 MiB": passing(2**26),
    "Layer norm on 32 MiB": passing(2**26),
    "3x3 on 256^2, 128 to 8": conv(F32, (1, 256, 256, 128), 8, 0),
    "32 products, 1x1000 by 128": product(F32, 1, 1000, 128, 32),
}
BY_CHIP = {
    "M1 Ultra 48c": (8.78, 4.6, 1.72, 0.29, 0.3, 0.58, 0.27),
    "M3": (38.09, 16.59, 11.53, 1.02, 1.04, 1.15, 0.39),
    "M4 Pro": (16.65, 8.86, 4.91, 0.43, 0.44, 0.56, 0.19),
    "M4 Max": (8.36, 4.55, 2.82, 0.29, None, 0.36, 0.14),
}
"""TristanBilot/mlx-benchmark, in float32."""
STEEL = "mlx-flashattention-steel"
OTHERS = (
    ("Product, 4096^3", "M2 Ultra", 6.625, product(F32, 4096, 4096, 4096), "mlx#1518"),
    ("Product, 4097^3", "M2 Ultra", 7.725, product(F32, 4097, 4097, 4097), "mlx#1518"),
    ("16 products, 1024^3", "M2 Ultra", 1.705, product(F32, 1024, 1024, 1024, 16), "mlx#1518"),
    ("16 products, 234x3072", "M2 Ultra", 1.335, product(F32, 234, 3072, 768, 16), "mlx#424"),
    ("Product, 4096 rows", "M3 Ultra 60c", 25.452, product(BF16, 4096, 14336, 4096), "mlx#3196"),
    ("Product, 15731 rows", "M3 Ultra 60c", 147.85, product(BF16, 15731, 14336, 5376), "mlx#3196"),
    ("Product, 1280^3", "M5", 0.646, product(BF16, 1280, 1280, 1280), "mlx#3196"),
    ("8 bits, 1024 rows", "M5 Pro", 2.24, packed(F16, 8, 1024, 2560, 10240), "cider"),
    ("4 bits, 1024 rows", "M5 Pro", 2.04, packed(F16, 4, 1024, 2560, 10240), "cider"),
    ("8 bits, 4096 rows", "M5 Pro", 8.12, packed(F16, 8, 4096, 2560, 10240), "cider"),
    ("4 bits, 4096 rows", "M5 Pro", 7.72, packed(F16, 4, 4096, 2560, 10240), "cider"),
    ("8 bits, 8192 rows", "M5 Pro", 17.28, packed(F16, 8, 8192, 10240, 2560), "cider"),
    ("Product, 16 rows", "M3 Ultra", 0.541, product(BF16, 16, 5120, 17408), "mlx#4265", False),
    ("4 bits, 16 rows", "M3 Ultra", 0.26, packed(BF16, 4, 16, 5120, 17408), "mlx#4265", False),
    ("4 bits, 1 row", "M4 Pro", 0.198, packed(F16, 4, 1, 5120, 17408, 128), "mlx#3852", False),
    ("Attention, 8192 tokens", "M3 Ultra", 14.3, attention(BF16, 16, 8192, 72), "mlx#4330"),
    ("The same, unfused", "M3 Ultra", 27.13, attention(BF16, 16, 8192, 72, "whole"), "mlx#4330"),
    ("Attention, 38656 tokens", "M5 Pro", 2581, attention(F16, 56, 38656, 128), "mmh3turbo"),
    ("3x3 on 4x128^2, 64 wide", "M3 Max", 1.013, conv(F32, (4, 128, 128, 64), 64), "mlx#1803"),
    ("3x3 on 4x128^2, 128 wide", "M3 Max", 2.788, conv(F32, (4, 128, 128, 128), 128), "mlx#1803"),
    ("3^3 on 5x64^2, 512 wide", "M5 Max", 19.7, conv(F16, (1, 5, 64, 64, 512), 512), STEEL),
    ("3^3 on 9x128^2, 512 wide", "M5 Max", 136.4, conv(F16, (1, 9, 128, 128, 512), 512), STEEL),
    ("3^3 on 17x256^2, 256 wide", "M5 Max", 255.8, conv(F16, (1, 17, 256, 256, 256), 256), STEEL),
    ("3^3 on 17x256^2, 512 to 256", "M5 Max", 524.5, conv(F16, (1, 17, 256, 256, 512), 256), STEEL),
    ("Layer norm on 1.2 MB", "M3 Pro", 0.06, passing(2.4e6), "kernelopt", False),
    ("Decoder at 1024 px", "M5 Pro 16c", 730, decoder("vae-1024", mx.bfloat16), "zimgturbo"),
    ("A small kernel", "M3 Ultra", 0.25, passing(0), "mlx#4265"),
)
TIMINGS = [
    *(
        Timing(what, chip, ms, work, "mlx-benchmark")
        for chip, times in BY_CHIP.items()
        for (what, work), ms in zip(MLX_BENCHMARK.items(), times, strict=True)
        if ms
    ),
    *(Timing(*row) for row in OTHERS),
]
EARLIER = [
    Timing("Decoder at 1024 px", "M5 Max", 442, decoder("vae-1024"), ""),
    Timing("Decoder at 512 px", "M1 Max", 319, decoder("vae-512"), "IonDen/mlx-taef"),
    Timing("3x3 on 256^2, 128 wide", "M1 Pro", 4.0, conv(F16, (1, 256, 256, 128), 128), ""),
    Timing("3x3 on 128^2, 256 wide", "M1 Pro", 3.05, conv(F16, (1, 128, 128, 256), 256), ""),
    Timing("The first, custom", "M1 Pro", 2.1, custom_winograd(F16, (1, 256, 256, 128), 128), ""),
    Timing("The second, custom", "M1 Pro", 2.0, custom_winograd(F16, (1, 128, 128, 256), 256), ""),
]
"""The model's form was chosen with these in view, so none of them is held out."""
FITTED, HELD_OUT = [*TIMINGS[::2], *EARLIER], TIMINGS[1::2]
WAIT_MS = 0.14


def fit(timings):
    """The shares and the wait with the least squared log errors, by coordinate descent."""

    def loss(values):
        fitted = Shares(*values[:-1]), values[-1]
        return sum(math.log1p(timing.error(*fitted)) ** 2 for timing in timings)

    values = [0.7] * len(Shares._fields) + [0.2]
    for step in (0.08, 0.04, 0.02, 0.02, 0.01, 0.01, 0.01):
        for index, value in enumerate(values):
            nearby = (round(value + n * step, 2) for n in (0, -1, 1, -2, 2, -3, 3))
            trials = ([*values[:index], x, *values[index + 1 :]] for x in nearby if 0 < x <= 1)
            values = min(trials, key=loss)
    return Shares(*values[:-1]), values[-1]


def main():
    fitted = fit(FITTED)
    print(f"Fitted: {fitted[0]}, and a wait of {fitted[1]} ms")
    print(f"In use: {Shares()}, and a wait of {WAIT_MS} ms")
    for title, timings in (("Fitted", FITTED), ("Held out", HELD_OUT)):
        errors = {x: x.error(Shares(), WAIT_MS) for x in timings}
        median = statistics.median(map(abs, errors.values()))
        print(f"\n{title}: {len(timings)} timings, with a median error of {median:.0%}\n")
        print("| Timing | Chip | Source | Published, ms | Error |\n| --- | --- | --- | --- | --- |")
        for x in sorted(timings, key=lambda x: -abs(errors[x])):
            print(f"| {x.what} | {x.chip} | {x.source} | {x.ms} | {errors[x]:+.0%} |")


if __name__ == "__main__":
    main()
