"""If, Loop and Scan. A branch is inlined and a loop is unrolled, so both fuse like any graph."""

from __future__ import annotations

from collections.abc import Sequence

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.building.basics import axis_of, concat, select, stack, unsqueeze
from mlx_kiln.frontends.onnx.registry import Ints, converter, defer, later
from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.dialect import MAX_NODES, inline
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.sequences import BUNDLE, bundled, is_sequence
from mlx_kiln.ir.types import require

MAX_ITERATIONS = 10_000
_FOREVER = 2**63 - 1
_RANDOM = ("onnx.Random", "onnx.Bernoulli", "onnx.Multinomial", "onnx.Dropout")


def _call(body: Graph, operands: Sequence[Node]) -> list[Node]:
    require(len(body.inputs) == len(operands), "its body has the wrong number of inputs")
    return inline(body, operands)


@converter("If")
def branch(
    b: Builder, condition: bool, *captured: Node, then_branch: Graph, else_branch: Graph
) -> list[Node]:
    return _call(then_branch if condition else else_branch, captured)


@converter("Loop")
def loop(
    b: Builder,
    trips: int = _FOREVER,
    condition: Node | None = None,
    *operands: Node,
    body: Graph,
    captures: int = 0,
) -> list[Node]:
    carried = len(operands) - captures
    require(len(body.outputs) > carried, "its body has too few outputs")
    require(condition or trips != _FOREVER, "it has no trip count and no condition")
    return defer(
        b,
        _iterate,
        condition or b.constant(True, DType.bool),
        *operands,
        outputs=len(body.outputs) - 1,
        body=body,
        index=0,
        trips=trips,
        conditional=condition is not None,
        carried=carried,
        captures=captures,
    )


@later
def _iterate(
    b: Builder,
    going: bool,
    *operands: Node,
    body: Graph,
    index: int,
    trips: int,
    conditional: bool,
    carried: int,
    captures: int,
) -> list[Node]:
    """The operands are the state, the captured values, and the pieces of what was emitted."""
    operands = tuple(bundled(b, x) if is_sequence(x) else x for x in operands)
    state, outer = operands[:carried], operands[carried : carried + captures]
    emitted, streams = operands[carried + captures :], len(body.outputs) - 1 - carried
    true = b.constant(True, DType.bool)
    again, *results = _call(body, [b.constant(index, DType.i64), true, *state, *outer])
    pieces = [_pieces(b, emitted[stream::streams], index) for stream in range(streams)]
    if not going or index >= trips:
        stacks = [
            concat(b, own, 0) if own else _stacked(b, (), sample, 0)
            for own, sample in zip(pieces, results[carried:], strict=True)
        ]
        return [*state, *stacks]
    unstoppable = not conditional or (index == 1 and _has_fixed_condition(body, carried))
    too_long = trips > MAX_ITERATIONS if unstoppable else index >= MAX_ITERATIONS
    require(not too_long, f"it runs for over {MAX_ITERATIONS:,} iterations")
    return defer(
        b,
        _iterate,
        again if conditional and index + 1 < trips else true,
        *results[:carried],
        *outer,
        *(piece for row in zip(*pieces, strict=True) for piece in row),
        *results[carried:],
        outputs=len(results),
        body=body,
        index=index + 1,
        trips=trips,
        conditional=conditional,
        carried=carried,
        captures=captures,
    )


def _pieces(b: Builder, emitted: Sequence[Node], count: int) -> list[Node]:
    """The pieces of one output after `count` trips, the last of which has no leading axis yet."""
    if not emitted:
        return []
    require(emitted[-1].types, "it can only stack tensors")
    pieces = [*emitted[:-1], unsqueeze(b, emitted[-1], 0)]
    alike = (pieces[0].dtype, pieces[0].shape[1:]) == (emitted[-1].dtype, emitted[-1].shape)
    require(alike, f"trip {count - 1} emits {emitted[-1].type}, unlike the trips before it")
    while count % BUNDLE == 0:
        pieces[-BUNDLE:] = [concat(b, pieces[-BUNDLE:], 0)]
        count //= BUNDLE
    return pieces


def _has_fixed_condition(body: Graph, carried: int) -> bool:
    """Whether a condition that holds once always will, as in a `for` loop that PyTorch exports."""
    changing = {body.inputs[0], *body.inputs[2 : 2 + carried]}
    return not any(
        node in changing or node.op.startswith(_RANDOM) or node.bodies
        for node in ancestors(body.outputs[:1])
    )


def _stacked(b: Builder, values: Sequence[Node], sample: Node, axis: int) -> Node:
    """`sample` gives the type when there are no values."""
    return defer(b, _stack, *(values or [sample]), axis=axis, empty=not values)[0]


@later
def _stack(b: Builder, *values: Node, axis: int, empty: bool) -> Node:
    require(all(value.types for value in values), "it can only stack tensors")
    axis = axis_of(axis, values[0].rank + 1)
    result = stack(b, values, axis)
    return b.slice(result, axis, 0, 0) if empty else result


@converter("Scan")
def scan(
    b: Builder,
    first: Node | None = None,
    *others: Node,
    body: Graph,
    num_scan_inputs: int,
    directions: tuple[bool, ...] = (),
    scan_input_axes: Ints = (),
    scan_input_directions: tuple[bool, ...] = (),
    scan_output_axes: Ints = (),
    scan_output_directions: tuple[bool, ...] = (),
    captures: int = 0,
    opset: int,
) -> list[Node]:
    if opset < 9 and first is not None:
        raise UnsupportedError("sequence_lens")
    operands = [first, *others] if first else list(others)
    own, outer = operands[: len(operands) - captures], operands[len(operands) - captures :]
    carried = len(own) - num_scan_inputs
    require(0 <= carried < len(own) and carried <= len(body.outputs), "num_scan_inputs is wrong")
    streams = len(body.outputs) - carried

    def run(tensors: list[Node]) -> list[Node]:
        state, sequences = tensors[:carried], tensors[carried:]
        given = scan_input_axes or (0,) * num_scan_inputs
        axes = [axis_of(axis, x.rank) for x, axis in zip(sequences, given, strict=True)]
        backwards = scan_input_directions or directions or (False,) * num_scan_inputs
        lengths = {x.shape[axis] for x, axis in zip(sequences, axes, strict=True)}
        require(len(lengths) == 1, "its sequences differ in length")
        length = lengths.pop()
        require(
            length * (len(body.nodes) + 1) <= MAX_NODES, f"it unfolds to over {MAX_NODES:,} nodes"
        )
        steps = []
        for index in range(length):
            items = [
                select(b, x, axis, length - 1 - index if backward else index)
                for x, axis, backward in zip(sequences, axes, backwards, strict=True)
            ]
            results = _call(body, [*state, *items, *outer])
            state = results[:carried]
            steps.append(results[carried:])
        blanks = [
            b.full(x.shape[:axis] + x.shape[axis + 1 :], 0, x.dtype)
            for x, axis in zip(sequences, axes, strict=True)
        ]
        samples = _call(body, [*state, *blanks, *outer])[carried:]
        layouts = zip(
            scan_output_axes or (0,) * streams,
            scan_output_directions or (False,) * streams,
            strict=True,
        )
        return state + [
            _stacked(b, [step[i] for step in steps[:: -1 if backward else 1]], samples[i], axis)
            for i, (axis, backward) in enumerate(layouts)
        ]

    if opset >= 9:
        return run(own)
    # Opset 8 has a batch axis in front of everything.
    batches = [run([select(b, x, 0, index) for x in own]) for index in range(own[0].shape[0])]
    return [_stacked(b, results, results[0], 0) for results in zip(*batches, strict=True)]
