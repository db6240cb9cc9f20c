"""Rough prices, from a segment's primitives or a call's sizes: planning would cost far more."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from mlx_kiln.codegen.chains import fused_values
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.work import Unit, Work
from mlx_kiln.frontends.mlx.tape import MOVES, Record, Tape, multiplies_of
from mlx_kiln.ir import DType, Shape
from mlx_kiln.ir.graph import ancestors

_VIEWS = MOVES - {"Concatenate", "Full", "Pad", "SliceUpdate"}
_ACROSS_ELEMENTS = {*MOVES, "Softmax"}
_SAVED_OF_PASSES, _SAVED_OF_WINDOWS = 0.6, 0.3
"""The shares that plans save, of the passes over memory and of convolutions with a window."""
_CHAINED = 0.5
"""The share of what fusing chains saves that `mlx.nn` leaves; it compiles its activations."""
_STOCK_WINOGRAD_GAIN, _STOCK_WINOGRAD_CHANNELS = 2, 256
_OP_SECONDS, _KERNEL_SECONDS = 0.0008, 0.1
"""To plan one primitive, and to build and check one kernel."""
_READING_SECONDS = 7.4e-6
_SCRATCH = 3
"""MLX's peak over that of the live values, since its convolutions have scratch."""
_GLANCED_PASSES, _GLANCED_PEAK = 8, 32
"""A saving in passes over the bytes that a glance counts, and a peak in its largest values.

Both err high, since reading corrects them. Tallies of the workloads give 4 to 9, and about 15.
"""
_GLANCED_PRIMITIVES, _GLANCED_KERNELS = 6, 3
"""For each op that a glance counts, and for each distinct one."""


class Appraisal(NamedTuple):
    seconds: float
    """On plain MLX."""
    saving: float
    """By a plan, on each run."""
    planning: float
    building: float
    peak_bytes: float
    """What plain MLX allocates."""
    reading: float = 0
    """What each run by a plan first spends on reading the graph, whatever its sizes."""
    chained: float = 0
    """The part of `seconds`, and of `saving`, that `mx.compile` would save too."""

    @property
    def fused(self) -> Appraisal:
        """The same against MLX under the caller's `mx.compile`, where a graph is read once."""
        seconds, saving = self.seconds - self.chained, self.saving - self.chained
        return self._replace(seconds=seconds, saving=saving, reading=0, chained=0)

    def grown(self, factor: float) -> Appraisal:
        return self._replace(
            seconds=factor * self.seconds,
            saving=factor * self.saving,
            peak_bytes=factor * self.peak_bytes,
            chained=factor * self.chained,
        )


class Glance:
    """The sizes of a call's products, reductions and activations, as its code builds them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.ops = self._moved = self._largest = self._scores = 0
        self._kinds: set[tuple[str, Shape]] = set()

    def add(self, op: str, operands: Sequence[mx.array], result: mx.array) -> None:
        read, written = operands[0].nbytes if operands else 0, result.nbytes
        self.ops += 1
        self._moved += read + written
        self._largest = max(self._largest, read, written)
        self._kinds.add((op, result.shape[-1:]))
        if op == "scaled_dot_product_attention":
            q, k = operands[:2]
            self._scores = max(self._scores, _scores(q.shape, k.shape, q.dtype, self._device))

    def appraised(self) -> Appraisal:
        saving = _GLANCED_PASSES * self._moved / (1e9 * self._device.chip.stock_gigabytes)
        return Appraisal(
            seconds=2 * saving,
            saving=saving,
            planning=_OP_SECONDS * _GLANCED_PRIMITIVES * self.ops,
            building=_KERNEL_SECONDS * _GLANCED_KERNELS * len(self._kinds),
            peak_bytes=_GLANCED_PEAK * self._largest + self._scores,
        )


class Tally:
    """The primitives of a tape that do work. Making one takes a fraction of an outline's time."""

    def __init__(self, tape: Tape) -> None:
        self.primitives, self._outputs = tape.primitives, tape.outputs
        self._makers = makers = {y[0]: x for x in tape.primitives for y in x["outputs"]}
        if tape.unknown:  # then the tape also has what lies behind its cuts
            names = ancestors(tape.outputs, tape.leaves, lambda x: _operands(makers[x]))
            self.primitives = list({id(makers[x]): makers[x] for x in names}.values())
        self.working = [x for x in self.primitives if x["name"] not in _VIEWS or self._copies(x)]
        self.family = _digest([x["name"] for x in self.working if x["outputs"][0][1]])
        """Equal for the same ops at any size. Scalars' own are left out, as equal ones merge."""
        sizes = [(x["inputs"][:1] or x["outputs"])[0][1] + x["outputs"][0][1] for x in self.working]
        types = {x["outputs"][0][2] for x in self.working}
        self.key = _digest((self.family, list(filter(None, sizes)), sorted(map(str, types))))

    def _copies(self, view: Record) -> bool:
        maker = view["name"] in ("Reshape", "Flatten") and self._makers.get(view["inputs"][0][0])
        return bool(maker and maker["name"] in ("Transpose", "Broadcast"))

    def appraised(self, device: Device) -> Appraisal:
        products, windows = list[Work](), list[Work]()
        passes, links = list[int](), list[int]()
        elements, sizes = self._sizes()
        chains, kernels = dict[str, list[str]](), set[tuple[str, Shape]]()
        for record in self.working:
            op, (result, shape, _) = record["name"], record["outputs"][0]
            reads, shapes = self._reads[result], [x[1] for x in record["inputs"]]
            moved = sizes[result] + sum(map(sizes.__getitem__, reads))
            kernels.add((op, shape[-1:]))
            if multiplies := multiplies_of(op, shapes, shape):
                has_window = op == "Convolution" and math.prod(shapes[1][1:-1]) > 1
                work = _product(record, moved, multiplies, device)
                (windows if has_window else products).append(work)
            elif {*shapes} == {shape} and op not in _ACROSS_ELEMENTS:  # MLX broadcasts first
                chains[result] = reads
                links.append(moved)
            else:
                passes.append(moved)
        others = (reads for result, reads in self._reads.items() if result not in chains)
        fused = fused_values(chains, {*self._outputs}.union(*others), elements)
        fused_links = [sum(map(sizes.__getitem__, values)) for values in fused.values()]
        seconds = device.chip.seconds
        least, most = (
            seconds([Work(sum(x), launches=len(x))]) for x in (passes + fused_links, passes + links)
        )
        chained = _CHAINED * max(0, most - least)
        return Appraisal(
            seconds=seconds(products) + seconds(windows) + least + chained,
            saving=_SAVED_OF_PASSES * least + chained + _SAVED_OF_WINDOWS * seconds(windows),
            planning=_OP_SECONDS * len(self.primitives),
            building=_KERNEL_SECONDS * len(kernels),
            peak_bytes=self._peak_bytes(sizes, device),
            reading=_READING_SECONDS * len(self.primitives),
            chained=chained,
        )

    @cached_property
    def _reads(self) -> dict[str, list[str]]:
        """The operands of each primitive, by its first result."""
        return {x["outputs"][0][0]: _operands(x) for x in self.primitives}

    def _sizes(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return each value's elements, and the bytes that lie behind it."""
        values = {x[0]: x for y in self.primitives for x in y["inputs"] + y["outputs"]}.values()
        elements = {name: math.prod(shape) for name, shape, _ in values}
        sizes = {name: elements[name] * dtype.size for name, _, dtype in values}
        for record in self.primitives:
            if record["name"] == "Broadcast":
                sizes[record["outputs"][0][0]] = sizes[record["inputs"][0][0]]
        return elements, sizes

    def _peak_bytes(self, sizes: dict[str, int], device: Device) -> int:
        """A view is counted as a copy, which stands for the buffer that it keeps alive."""
        held, live, peak = dict[str, int](), 0, 0
        last_reader = {x: result for result, reads in self._reads.items() for x in reads}
        last_reader |= dict.fromkeys(self._outputs, "")
        for record, (result, reads) in zip(self.primitives, self._reads.items(), strict=True):
            if record["name"] not in _VIEWS or reads[0] in held:
                live += held.setdefault(result, sizes[result])
                peak = max(peak, _SCRATCH * live + _score_bytes(record, device))
            for name in reads:
                live -= held.pop(name, 0) if last_reader[name] == result else 0
        return peak


def _operands(record: Record) -> list[str]:
    return [x[0] for x in record["inputs"]]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _product(record: Record, moved: int, multiplies: float, device: Device) -> Work:
    unit, weight = Unit.STOCK_MATMUL, record["inputs"][1][1]
    if record["name"] == "Convolution":
        unit, is_wide = Unit.STOCK_CONV, weight[0] + weight[-1] >= _STOCK_WINOGRAD_CHANNELS
        if device.has_stock_winograd and is_wide and weight[1:-1] == (3, 3):
            multiplies /= _STOCK_WINOGRAD_GAIN
    dtype = DType.f16 if record["outputs"][0][2].size == 2 else DType.f32
    work = Work(moved, multiplies, unit, dtype)
    return device.chip.shortened(work) if device.settings.allows_tf32 else work


def _score_bytes(record: Record, device: Device) -> int:
    if record["name"] != "ScaledDotProductAttention":
        return 0
    (_, q, dtype), (_, k, _) = record["inputs"][:2]
    return _scores(q, k, dtype, device)


def _scores(q: Shape, k: Shape, dtype: mx.Dtype, device: Device) -> int:
    """Return the bytes that MLX's attention takes where it has no one-launch kernel."""
    return 0 if q[-1] in device.attention_heads else 2 * math.prod(q[:-1]) * k[-2] * dtype.size
