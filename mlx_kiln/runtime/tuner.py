"""Times the candidates for each step on the device at hand, and remembers the winners."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, MutableMapping
from dataclasses import replace
from functools import partial

from rich.console import Console
from rich.progress import track

from mlx_kiln.codegen.lower import lower
from mlx_kiln.ir import Graph, Kind, Node, Settings, kind_of
from mlx_kiln.ir.ops.attention import score_bytes
from mlx_kiln.ir.ops.fused import anchor_of
from mlx_kiln.passes.pipeline import PASSES, optimise
from mlx_kiln.passes.select_conv import generated_variant
from mlx_kiln.passes.verdicts import signature
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.cache import cached
from mlx_kiln.runtime.excerpts import excerpt, seeded_inputs
from mlx_kiln.runtime.executor import Executor
from mlx_kiln.runtime.options import Options
from mlx_kiln.runtime.stepping import seconds

_NAMES = tuple(PASSES)
_NORMALISING = _NAMES[: _NAMES.index("select_conv")]
_STOCK_CHUNKS = 4
"""MLX's own attention may store every score, so it competes only up to this many chunks' worth."""
_Contest = tuple[Node, list[Node], tuple[str, ...]]
"""A node, the nodes to time it among, and its variants."""


def tune(graph: Graph, options: Options, known: MutableMapping[str, str]) -> Settings:
    """Settings with a verdict for every step. `known` gains those that it lacked.

    Convolutions and attention come first, since their verdicts decide what is fused.
    """
    settings, disable = options.settings, options.disable
    chunks = _STOCK_CHUNKS if options.memory_limit is None else 0
    products = partial(_product_contests, chunks * settings.threshold("attention.score_bytes"))
    before_choices = optimise(graph, settings, {*disable, *_NAMES[len(_NORMALISING) :]})
    rounds: list[tuple[Callable[[Graph], Iterator[_Contest]], Collection[str], Collection[str]]] = [
        (products, _NAMES, _NORMALISING),
        (_fused_contests, _NORMALISING, _NAMES[:-1]),
    ]
    for contests_in, already_run, not_for_excerpts in rounds:
        current = optimise(before_choices, settings, {*disable, *already_run})
        contests = {signature(contest[0]): contest for contest in contests_in(current)}
        verdicts = dict(settings.verdicts)
        console = Console(stderr=True)
        for key, (_, nodes, variants) in track(contests.items(), "Tuning", console=console):
            name = f"{targets.device_identity(settings.machine.name)} {key}"
            if known.get(name) not in variants:
                race = partial(_fastest, excerpt(nodes), key, variants, settings, not_for_excerpts)
                known[name] = cached("tuning", f"{name} {variants}", race).decode()
            verdicts[key] = known[name]
        settings = replace(settings, verdicts=verdicts)
    return settings


def _fastest(
    graph: Graph, key: str, variants: tuple[str, ...], settings: Settings, skipped: Collection[str]
) -> bytes:
    target = settings.machine.name
    with targets.running_on(target):
        inputs = seeded_inputs(graph)

    def runner(variant: str) -> Callable[[], object]:
        forced = replace(settings, verdicts={key: variant})
        program = lower(optimise(graph, forced, skipped), forced)
        return partial(Executor(program, target), inputs)

    times = seconds(*map(runner, variants))
    return variants[times.index(min(times))].encode()


def _product_contests(room_for_scores: int, graph: Graph) -> Iterator[_Contest]:
    for node in graph.nodes:
        if node.op == "attention":
            stock = ("stock",) if 0 < score_bytes(node) <= room_for_scores else ()
            yield node, [node], ("fused", "products", *stock)
        elif node.op == "conv" and node.inputs[0].op == "gather_rows":
            continue  # stock MLX would store a row for each tap, and no real map is at hand
        elif node.op == "conv":
            yield node, _with_neighbours(graph, node), ("stock", generated_variant(node))


def _with_neighbours(graph: Graph, conv: Node) -> list[Node]:
    """A convolution's choice also moves work into or out of its gather and the next norm."""
    nodes = [conv]
    while kind_of(nodes[0].inputs[0]) is Kind.INDEX_MAP and nodes[0].inputs[0].op != "transpose":
        nodes.insert(0, nodes[0].inputs[0])
    while nodes[-1].op != "group_norm":
        followers = [
            user
            for user in graph.users[nodes[-1]]
            if user.op in ("group_norm", "interleave")
            or (kind_of(user) is Kind.ELEMENTWISE and user.size == nodes[-1].size)
        ]
        if not followers:
            break
        nodes.append(min(followers, key=lambda user: user.op != "group_norm"))
    return nodes


def _fused_contests(graph: Graph) -> Iterator[_Contest]:
    for node in graph.nodes:
        if node.op != "fused" or node.choice is None:
            continue
        anchor = anchor_of(node.attrs["body"])
        # A norm that is given its moments was timed together with the convolution that gives them.
        if anchor is not None and anchor.op == "resample":
            yield node, [node], ("fused", "separable")
        elif node.choice.variant in ("fused", "two_pass"):
            has_two = anchor is not None and anchor.op == "group_norm"
            yield node, [node], ("stock", "fused", "two_pass") if has_two else ("stock", "fused")
