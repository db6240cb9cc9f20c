"""Forms of ops that have PyTorch's gradient where there is no derivative, since MLX's differs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx

from mlx_kiln.ir import DType, Node
from mlx_kiln.ir.ops.elementwise import is_square, length

_SCALING_OR_MOVING = ("mul", "div", "cast", "reshape", "transpose")


def like_pytorch(node: Node) -> Callable[..., mx.array] | None:
    """What is differentiated in place of the node's meaning, if anything."""
    if len(node.types) > 1 or node.dtype not in (DType.f32, DType.f16, DType.bf16):
        return None
    match node.op:
        case "where":
            return _where
        case "maximum" | "minimum":
            return _extreme(node, mx.less_equal if node.op == "maximum" else mx.greater_equal)
        case "sqrt" if _is_sum_of_powers(node.inputs[0]):
            return length
        case "pow":
            is_root = 0 < (node.inputs[1].scalar or 0) < 1
            return _norm if is_root and _is_sum_of_powers(node.inputs[0]) else _power
    return None


@mx.custom_function
def _select(condition: mx.array, yes: mx.array, no: mx.array) -> mx.array:
    return mx.where(condition, yes, no)


@_select.vjp
def _(operands: Sequence[mx.array], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    """MLX multiplies by the condition, which makes NaN of an infinite cotangent."""
    chosen = operands[0]
    return mx.zeros_like(chosen), mx.where(chosen, cotangent, 0), mx.where(chosen, 0, cotangent)


def _where(condition: mx.array, yes: mx.array, no: mx.array) -> mx.array:
    return cast("mx.array", _select(*mx.broadcast_arrays(mx.stop_gradient(condition), yes, no)))


def _extreme(node: Node, loses: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """Equal operands share the gradient, but a ReLU or a clamp passes none on at its bound."""

    def bounded(x: mx.array, bound: mx.array) -> mx.array:
        return _where(loses(x, bound), bound, x)

    first_is_bound, second_is_bound = (x.is_constant and x.size == 1 for x in node.inputs)
    if first_is_bound or second_is_bound:
        return bounded if second_is_bound else lambda bound, x: bounded(x, bound)
    return lambda x, y: _where(x == y, x / 2 + y / 2, bounded(x, y))


def _is_sum_of_powers(node: Node) -> bool:
    """Whether it is a scaled sum of powers, such as lies under the root of a norm."""
    while node.op in _SCALING_OR_MOVING:
        node = node.inputs[-1 if node.inputs[0].is_constant else 0]
    return node.op == "reduce" and _is_power(node.inputs[0])


def _is_power(node: Node) -> bool:
    """Whether it is a power. A cube has been made the product of a square."""
    return is_square(node) or node.op == "pow" or (node.op == "mul" and is_square(node.inputs[1]))


def _norm(powers: mx.array, exponent: mx.array) -> mx.array:
    is_zero = powers == 0
    return mx.where(is_zero, 0, mx.where(is_zero, 1, powers) ** exponent)


def _power(base: mx.array, exponent: mx.array) -> mx.array:
    """A polynomial's constant term has no slope at zero either."""
    return mx.where((base == 0) & (exponent == 0), 1, base) ** exponent
