"""What the compiler may ask of a device, and the answers that all devices share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import mlx.core as mx

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices.chip import Chip
from mlx_kiln.codegen.devices.thresholds import UNLIMITED, Threshold
from mlx_kiln.codegen.devices.tiles import (
    HALF_LANES,
    Tile,
    depth_of,
    has_any_rows,
    has_whole_groups,
    simdgroup_share,
    simdgroup_tile,
)
from mlx_kiln.codegen.work import Unit, Work, traffic
from mlx_kiln.ir import Builder, Node, Shape, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.conv import is_pointwise
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Settings

_LEAST_SHARE = 512
"""The fewest products in one threadgroup's share of a split sum."""


@dataclass(frozen=True, eq=False)
class Device(ABC):
    """A chip, with the settings under which plans are made for it. It need not be present."""

    chip: Chip
    settings: Settings

    name: ClassVar[str]
    """The target that runs its plans."""
    defaults: ClassVar[dict[str, Threshold]]
    chips: ClassVar[dict[str, Chip]]
    """Those that can be planned for by name."""
    usual_chip: ClassVar[str]
    """The chip to plan for when none is present."""
    attention_heads: ClassVar[tuple[int, ...]]
    """The head sizes for which MLX has a one-launch attention kernel."""
    split_depth: ClassVar[int]
    """Products a result from which splitting a sum saves more than a launch."""
    lean_floats: ClassVar[int]
    """The threadgroup memory within which enough groups of 128 threads share a core."""
    unrolled_multiplies: ClassVar[int]
    """The most in one loop's body that the instruction cache holds."""
    shares_widths: ClassVar[bool] = True
    """Whether building fewer kernels is worth more than having channel counts in their text."""
    is_binned: ClassVar[bool] = False
    """Whether chips of one name differ in their cores, so that only their rate tells how many."""
    has_stock_winograd: ClassVar[bool] = False
    multiplies_overlapping_rows: ClassVar[bool] = True
    """Whether MLX's product takes rows that overlap in memory, or that have gaps between them."""
    copies_heads: ClassVar[bool] = False
    """Whether MLX copies each head's rows together before a batched product."""
    imitates_attention_kernel: ClassVar[bool] = False
    """Whether attention is priced as MLX's one-launch kernel, though it stores its scores."""
    rounds_to_pages: ClassVar[bool] = True

    @classmethod
    def under(
        cls, overrides: Mapping[str, float], chip: Chip | None = None, **options: Any
    ) -> Self:
        """Return the device with this chip, or else the one at hand, or else the usual one.

        `options` are fields of `Settings`.
        """
        chip = chip or (cls.chip_at_hand() if cls.is_present() else cls.chips[cls.usual_chip])
        values = {name: each.value for name, each in cls.defaults.items()}
        values |= cls.limits() | cls.thresholds_of(chip)
        narrow = values["index.narrow_elements"]
        values |= {name: int(min(value, UNLIMITED)) for name, value in overrides.items()}
        values["index.narrow_elements"] = min(narrow, values["index.narrow_elements"])
        return cls(chip, Settings(values, frozenset(overrides), **options))

    @classmethod
    @abstractmethod
    def is_present(cls) -> bool:
        """Whether this machine has such a GPU."""

    @classmethod
    @abstractmethod
    def chip_at_hand(cls) -> Chip:
        """Return this machine's GPU, with what it can do. Its rates are a guess until timed."""

    @classmethod
    def limits(cls) -> dict[str, int]:
        """Return the thresholds that follow from this machine's memory."""
        return {"memory.working_set_bytes": mx.get_memory_limit()} if cls.is_present() else {}

    @classmethod
    def thresholds_of(cls, chip: Chip) -> dict[str, int]:
        """Return the thresholds that follow from a chip."""
        return {}

    @property
    def identity(self) -> str:
        """Text that differs between devices whose plans may differ under equal settings."""
        return f"{self.name} {self.chip}"

    def threshold(self, name: str) -> int:
        return self.settings.thresholds[name]

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))

    def with_chip(self, chip: Chip) -> Self:
        settings = self.settings
        for name, value in self.thresholds_of(chip).items():
            settings = settings.with_default(name, value)
        return replace(self, chip=chip, settings=settings)

    def allocation(self, size: int) -> int:
        """Return the most that MLX takes for a buffer. It may hand out a larger, cached one."""
        page = self.settings.thresholds["memory.page_bytes"] or 1
        if self.rounds_to_pages and size > page:
            size += -size % page
        return min(2 * size, size + 2 * page)

    # Our matrix tiles.

    def suits_tensor_tile(self, product: Node) -> bool:
        """Whether our tile for tensor units can run a product's first operand at its full rate."""
        x = product.inputs[0]
        return self.chip.has_tensor_tile and x.dtype.is_half and x.shape[-1] % HALF_LANES == 0

    def takes_tensor_tile(self, conv: Node) -> bool:
        x, weight = conv.inputs
        return self.chip.has_tensor_tile and x.dtype.is_half and x.dtype is weight.dtype

    def tile(self, conv: Node) -> Tile:
        return simdgroup_tile(conv)

    def tile_share(self, conv: Node, staging: float = 0, splits: int = 1) -> float:
        """Return the share of its tile's rate that a convolution reaches.

        `staging` is the instructions for each element of the operand, beyond those of a plain copy.
        """
        outputs = simdgroup_tile(conv).columns if has_whole_groups(conv) else conv.shape[-1]
        return simdgroup_share(outputs, staging) * min(1, splits * self.occupancy(conv))

    def halo_tile(self, conv: Node, most_sums: int = 128) -> Tile | None:
        """Return a tile on tensor units that stages this layer's image with a halo, if any does.

        A thread holds `most_sums` if that is enough, which leaves registers for a long epilogue.
        """
        return None

    def halo_share(self, conv: Node, tile: Tile, staging: float) -> float:
        """Return the share of the tensor tile's rate that a layer reaches on its `halo_tile`.

        `staging` is as for `tile_share`.
        """
        return 1

    def attends_on_tensor_units(self, node: Node) -> bool:
        """Whether our kernel for small windows can take its products there."""
        return False

    @abstractmethod
    def occupancy(self, conv: Node) -> float:
        """Return the share of the device that a convolution's tiles keep busy."""

    def is_deep(self, conv: Node) -> bool:
        """Whether its sums are long enough to be split among threadgroups."""
        return not has_any_rows(conv) and depth_of(conv) >= self.split_depth

    def splits(self, conv: Node) -> int:
        """Return how many threadgroups should share each tile's sums, to occupy the device."""
        if not self.is_deep(conv):
            return 1
        return min(int(1 / self.occupancy(conv)), depth_of(conv) // _LEAST_SHARE)

    def residency(self, floats: int, threads: int) -> float:
        """Return the share of a core's rate that groups with this much memory each can reach."""
        return 1

    # MLX's routes.

    @property
    def slow_pass_share(self) -> float:
        """The share of a simple pass's rate that those of `mlx.nn`'s GroupNorm reach."""
        return 1

    def conv_work(self, conv: Node) -> list[Work]:
        """Return the work of one call to the `conv` op's meaning."""
        (x, weight), groups = conv.inputs, conv.attrs["groups"]
        low, high = conv.attrs["low"], conv.attrs["high"]
        if is_pointwise(weight.shape, conv.attrs["strides"], (*low, *high), groups):
            product = Work(traffic(conv), multiplies(conv), Unit.STOCK_MATMUL, conv.dtype)
            return [replace(product, scratch_bytes=self.threshold("memory.workspace_bytes"))]
        if groups > 1 and conv.rank == 5:  # a call for each group, on copies of its channels
            image = (*x.shape[:-1], weight.shape[-1])
            one = conv_like(conv, image, (weight.shape[0] // groups, *weight.shape[1:]), groups=1)
            return [copying(traffic(conv), groups + 1), *self.conv_work(one) * groups]
        if low != high:
            equal, sides = tuple(map(min, low, high)), zip(x.shape[1:-1], low, high, strict=True)
            image = (x.shape[0], *(n + abs(a - b) for n, a, b in sides), x.shape[-1])
            even = conv_like(conv, image, weight.shape, low=equal, high=equal)
            return [copying(even.inputs[0].type.nbytes, 2), *self.conv_work(even)]
        return self.even_conv_work(conv)

    @abstractmethod
    def even_conv_work(self, conv: Node) -> list[Work]:
        """Return the work of a convolution with equal padding, which MLX is given in one piece."""

    def stock_conv_bounds(self, conv: Node) -> list[Bound]:
        """Return the sizes within which MLX's convolution competes."""
        return []

    def takes_stock_winograd(self, conv: Node) -> bool:
        """Whether MLX would run this convolution by its own Winograd."""
        return False

    def copies_for_groups(self, conv: Node) -> bool:
        """Whether MLX has no kernel for these groups, and so copies windows or channels."""
        return False

    @abstractmethod
    def product_work(self, call: Node, plain: Work) -> Work:
        """Adjust the `plain` work of `mx.matmul` for this device."""

    @abstractmethod
    def packed_product_work(self, call: Node, plain: Work) -> Work:
        """Adjust the `plain` work of `mx.quantized_matmul` for this device."""

    def expansion_scratch(self, size: int, bits: int) -> int:
        """Return the scratch with which MLX expands a quantised weight of `size` elements."""
        return 0

    @abstractmethod
    def streams_attention(self, node: Node) -> bool:
        """Whether MLX's one-launch attention takes these types and masks, given a fitting shape."""

    def attention_work(self, call: Node, plain: Work) -> Work:
        """Adjust the `plain` work of attention's two products for this device."""
        return plain


def conv_like(conv: Node, image: Shape, weight: Shape, **changes: object) -> Node:
    """Return a convolution like this one, on operands of other shapes."""
    attrs = {**conv.attrs, **changes}
    operands = (input_node("", TensorType(attrs["dtype"], shape)) for shape in (image, weight))
    return Builder().emit("conv", *operands, **attrs)


def copying(size: int, launches: int = 1) -> Work:
    """Return the work of a temporary copy."""
    return Work(2 * size, launches=launches, scratch_bytes=size)


def unfolded_size(conv: Node) -> int:
    """Return the elements of all of a convolution's windows."""
    return math.prod((*conv.shape[:-1], *conv.inputs[1].shape[1:-1], conv.inputs[0].shape[-1]))


def conv_product(conv: Node, share: float) -> Work:
    """Return the work of MLX's convolution kernel, at this share of its rate."""
    if conv.inputs[1].shape[-1] == 1 < conv.attrs["groups"]:  # depthwise, with no matrix tile
        return Work(traffic(conv), multiplies(conv))
    return Work(traffic(conv), multiplies(conv), Unit.STOCK_CONV, conv.dtype, share)


def channel_padding(conv: Node, multiple: int) -> list[Work]:
    """Return the copies that bring the operands' and the result's channels to such multiples."""
    x, weight = conv.inputs
    inputs, outputs = (ceil_div(n, multiple) * multiple for n in (weight.shape[-1], conv.shape[-1]))
    if (inputs, outputs) == (weight.shape[-1], conv.shape[-1]) or conv.attrs["groups"] > 1:
        return []
    sizes = [outputs * math.prod(weight.shape[1:-1]) * inputs]
    sizes += [math.prod(x.shape[:-1]) * inputs] * (inputs != x.shape[-1])
    sizes += [math.prod(conv.shape[:-1]) * outputs] * (outputs != conv.shape[-1])
    return [copying(size * conv.dtype.itemsize) for size in sizes]
