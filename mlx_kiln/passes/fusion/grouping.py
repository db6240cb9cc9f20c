"""Decides which nodes share a step, and says why two neighbours do not.

A *cluster* is elementwise ops over one number of elements, around at most one anchor. Past a gate,
that number is halved. Index maps and widening casts join no cluster: they *float*, and each kernel
that reads one does it itself. So do a chain that only a concat or a gathered prologue reads, and
one addition to a vector that is then broadcast.

Clusters grow in one walk. A cluster is *sealed* when something outside first reads it, and it runs
at that point. Until then nothing depends on it, so it can take in any operand without a cycle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from mlx_kiln.ir import DType, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.elementwise import widens
from mlx_kiln.ir.ops.movement import (
    copies_behind,
    is_long_concat,
    moves_last_axis,
    needs_tiled_copy,
    only_splits,
)
from mlx_kiln.ir.table import multiplies
from mlx_kiln.passes.fusion.gates import Gate, gate_after
from mlx_kiln.passes.matching.rewriter import Declined
from mlx_kiln.settings import KERNEL_TYPES, MAX_BUFFERS, MAX_OPERAND_READS, Fusions

LARGE = 2**18
"""Elements from which a quicker pass is worth compiling a kernel for."""
_MAX_MEMBERS = 48
_MAX_FLOATING = 40
"""Index maps and loads behind one operand. It bounds the text of a kernel."""
_MOVES = ("reshape", "transpose", "concat", "cast")
"""Ops that read each element once, and that usually float."""
_SPARE_BUFFERS = 3
"""For the sizes, and for moments coming in and going out."""
_ANYTHING = Fusions.GATHER | Fusions.PROLOGUE | Fusions.EPILOGUE
_NOUNS = {"conv": "convolution", "matmul": "matrix product"}


@dataclass(eq=False)
class Cluster:
    members: list[Node] = field(default_factory=list)
    anchor: Node | None = None
    sealed: bool = False


class Grouping:
    """The clusters of a graph. `fusions_of` says what each anchor's variant can take in."""

    def __init__(self, graph: Graph, fusions_of: Callable[[Node], Fusions]) -> None:
        self._graph = graph
        self.fuses = {x: fusions_of(x) for x in graph.nodes if kind_of(x) is Kind.ANCHOR}
        self.cluster_of: dict[Node, Cluster] = {}
        self.floating: dict[Node, int] = {}
        """Each floating node, with the size of its expression."""
        self._behind: dict[Node, list[Node]] = {}
        """What some floating nodes read, for as long as no more chains come to float."""
        self.schedule: list[Node | Cluster] = []
        self.refusals: dict[tuple[Node, Node], Declined] = {}
        """By a value and the node that reads it, why they are not in one step."""
        self._gates: dict[Node, tuple[Node, Gate]] = {}
        """By each half, with the layer before it."""
        for layer in (x for x, fusions in self.fuses.items() if Fusions.GATE in fusions):
            if gate := gate_after(graph, layer):
                self._gates |= dict.fromkeys(gate.halves, (layer, gate))
        for node in _deepest_first(graph):
            if node.inputs and node not in self.cluster_of:
                self._place(node)
        self._seal_reads(graph.outputs)

    def reads(self, operands: Sequence[Node]) -> list[Node]:
        """Return the values behind these operands that do not float."""
        found: list[Node] = []
        for x in operands:
            if x not in self.floating:
                found.append(x)
            else:
                found += self._behind.get(x) or self._behind.setdefault(x, self.reads(x.inputs))
        return list(dict.fromkeys(found)) if len(operands) > 1 else found

    def _place(self, node: Node) -> None:
        # A copy of a few rows, such as a cache, computes only those.
        if node.op == "copy" or Fusions.GATHERED_PROLOGUE in self.fuses.get(node, Fusions.NOTHING):
            operands = node.inputs[3:] if node.op == "attention" else node.inputs[:1]
            for chain in self._private_chains(node, operands):
                self._float(chain.members, node)
        if node.op == "interleave" and self._can_scatter(node.inputs[0]):
            self._join(node, [self.cluster_of[node.inputs[0]]])
        elif node in self._gates and self._can_gate(*self._gates[node]):
            layer, gate = self._gates[node]
            for half in gate.halves:
                self._join(half, [self.cluster_of[layer]])
        elif (node.op == "concat" and self._stores_own_parts(node)) or self._is_better_stored(node):
            self._seal_reads(node.inputs)
            self._join(node, [])
        elif (size := self._floating_size(node)) <= _MAX_FLOATING:
            self.floating[node] = size
        elif refusal := self._without_kernel(node) or self._too_large(node, []):
            self._refuse(node, node.inputs, refusal)
            self.schedule.append(node)
        else:
            self._join(node, self._clusters_to_join(node))

    def _private_chains(self, reader: Node, operands: tuple[Node, ...]) -> list[Cluster]:
        """Return the clusters that would be launched only to store these operands of a node."""

        def is_private(cluster: Cluster) -> bool:
            members = cluster.members
            if cluster.anchor or cluster.sealed or any(map(self._graph.is_output, members)):
                return False
            readers = {user for member in members for user in self._graph.users[member]}
            return all(x in members or x in self.floating for x in readers - {reader})

        read = (self.cluster_of[x] for x in self.reads(operands) if x in self.cluster_of)
        return list(filter(is_private, dict.fromkeys(read)))

    def _float(self, chain: list[Node], reader: Node) -> bool:
        """Let a chain float, if its reader has the buffers for that, and return whether it has."""
        if not self._has_buffers_for(chain, reader):
            return False
        self._behind.clear()
        for member in chain:
            self.floating[member] = 1
            del self.cluster_of[member]
            for x in member.inputs:
                self.refusals.pop((x, member), None)
        return True

    def _stores_own_parts(self, concat: Node) -> bool:
        """Let a concat compute the chains that only it reads. Return whether it is then stored.

        It goes on floating if that computes each element once.
        """
        chains = self._private_chains(concat, concat.inputs)
        if not chains or not_generated(concat) or is_long_concat(concat):
            return False
        last, users = concat, self._graph.users
        while self._graph.use_count(last) == len(users[last]) == 1 and users[last][0].op in _MOVES:
            (last,) = users[last]
        gatherers = [x for x in users[last] if Fusions.GATHER in self._fuses(x)]
        is_read_once = self._graph.use_count(last) == 1 and all(
            Fusions.PROLOGUE in self._fuses(x)
            and kind_of(x) is not Kind.INDEX_MAP
            and x.size <= last.size
            for x in gatherers
        )
        # Storing it copies the other parts, which readers that gather would have spared.
        if gatherers and not is_read_once and len(chains) < len(concat.inputs):
            return False
        floats = self._float([x for chain in chains for x in chain.members], concat)
        return floats and not is_read_once and not self._too_large(concat, [])

    def _has_buffers_for(self, chain: list[Node], reader: Node) -> bool:
        """Whether a reader, and all that floats after the chain, could read through it."""

        def floating_users(node: Node) -> Iterator[Node]:
            return (x for x in self._graph.users[node] if x in self.floating)

        readers = (reader, *ancestors(chain, operands_of=floating_users))

        def inner(x: Node) -> tuple[Node, ...]:
            return x.inputs if x in self.floating or x in chain else ()

        behind = ([y for y in ancestors(x.inputs, (), inner) if not inner(y)] for x in readers)
        return all(sum(x.scalar is None for x in each) <= MAX_OPERAND_READS for each in behind)

    def _can_scatter(self, phases: Node) -> bool:
        scatters = phases in self.cluster_of and Fusions.SCATTER in self._fuses(phases)
        return scatters and self._graph.use_count(phases) == 1

    def _can_gate(self, layer: Node, gate: Gate) -> bool:
        """Whether the layer's step has all that comes before the cut, and nothing else to store."""
        if not (cluster := self.cluster_of.get(layer)) or cluster.sealed:
            return False
        is_whole = {*cluster.members} == {layer, *gate.before} - self.floating.keys()
        has_room = not self._too_large(gate.halves[0], [Cluster(gate.halves[1:]), cluster])
        return is_whole and has_room and not any(x in self.floating for x in gate.halves)

    def _is_better_stored(self, node: Node) -> bool:
        """Whether a node that could float is better stored once."""
        return kind_of(node) is Kind.INDEX_MAP and (
            self._is_shared_shuffle(node)
            or self._is_run_of_parts(node)
            or self._is_broadcast_table(node)
        )

    def _is_broadcast_table(self, node: Node) -> bool:
        """Whether it repeats single channels, and is then read many times over by broadcasting."""
        readers, least = self._readers_past(node, ("reshape", "cast")), max(LARGE, 4 * node.size)
        if not self._graph.users[node] or any(
            kind_of(x) is not Kind.ELEMENTWISE or x.size < least for x in readers
        ):
            return False
        maps = ancestors([node], operands_of=lambda x: [y for y in x.inputs if y in self.floating])
        repeats = any(x.op == "upsample" and x.attrs["factors"][-1] > 1 for x in maps)
        return repeats and not (not_generated(node) or self._too_large(node, []))

    def _readers_past(self, node: Node, ops: tuple[str, ...]) -> Iterator[Node]:
        """Yield a node's readers; for one of these ops, its own readers, unless it is an output."""
        for user in self._graph.users[node]:
            is_passed = user.op in ops and not self._graph.is_output(user)
            yield from self._readers_past(user, ops) if is_passed else [user]

    def _is_shared_shuffle(self, node: Node) -> bool:
        """Whether it is better stored once than gathered, an element at a time, by each reader."""
        if node.op != "reshape" or len(self._graph.users[node]) < 2 or only_splits(node):
            return False
        (moved,) = node.inputs
        return moves_last_axis(moved) and moved in self.floating and not self._too_large(node, [])

    def _is_run_of_parts(self, node: Node) -> bool:
        """Whether it is stored so that a longer concat takes one buffer for all its parts."""
        is_run = is_long_concat(node) and any(x.op == "concat" for x in self._graph.users[node])
        return is_run and not (not_generated(node) or self._too_large(node, []))

    def _fuses(self, node: Node | None) -> Fusions:
        """Return what an anchor takes in. Any other op, and no anchor at all, takes anything."""
        return self.fuses.get(node, _ANYTHING) if node else _ANYTHING

    def _without_kernel(self, node: Node) -> Declined | None:
        if kind_of(node) is Kind.ELEMENTWISE:
            return not_generated(node)
        if self.fuses.get(node):
            return None
        copies = copies_behind(node.inputs[0]) if node.inputs else []
        needs = f"needs the {copies[-1]} stored" if copies else "takes no prologue"
        return Declined(f"MLX's own {_NOUNS.get(node.op, node.op)} {needs}{_because(node)}")

    def _floating_size(self, node: Node) -> int:
        kind = kind_of(node)
        floats = kind is Kind.INDEX_MAP or (
            kind is Kind.ELEMENTWISE
            and (self._widens_for_kernels(node) or self._offsets_a_broadcast_vector(node))
        )
        if not floats or not_generated(node) or len(self.reads(node.inputs)) > MAX_OPERAND_READS:
            return _MAX_FLOATING + 1
        return 1 + sum(self.floating.get(x, 1) for x in node.inputs)

    def _widens_for_kernels(self, node: Node) -> bool:
        """Whether it is a cast that each of its readers can do as it loads."""
        if not widens(node) or self._graph.is_output(node):
            return False
        return all(
            Fusions.GATHER in self.fuses[x] if x in self.fuses else not not_generated(x)
            for x in self._graph.users[node]
        )

    def _offsets_a_broadcast_vector(self, node: Node) -> bool:
        """Whether it is like a modulated norm's `1 + scale`: cheaper redone than launched."""
        if node.op not in ("add", "sub") or all(x.scalar is None for x in node.inputs):
            return False
        if any(isinstance(self._link(node, x), Cluster) for x in node.inputs):
            return False
        return not self._graph.is_output(node) and all(
            x.op == "mul" and x.size > node.size and not not_generated(x)
            for x in self._readers_past(node, ("reshape",))
        )

    def _link(self, node: Node, x: Node) -> Cluster | Declined:
        """Return the cluster that `node` reads in order through `x`, or why there is none."""
        is_anchor = kind_of(node) is Kind.ANCHOR
        if is_anchor and not (Fusions.PROLOGUE in self.fuses[node] and x is node.inputs[0]):
            return Declined(f"the {node.op} takes no prologue")
        while x in self.floating and (x.op == "reshape" or widens(x)):
            x = x.inputs[0]
        source = self.reads((x,))[0]
        cluster = self.cluster_of.get(source)
        anchor = cluster.anchor if cluster else source
        if cluster is None and source.op == "transpose":
            return Declined("it reads its operand in another order")
        if cluster is None or Fusions.EPILOGUE not in self._fuses(anchor):
            whose = "the generated" if cluster else "MLX's own"
            name = _NOUNS.get(source.op, source.op)
            return Declined(f"{whose} {name} takes no epilogue{_because(source)}")
        if x is not source:
            return Declined(f"it reads {_before(cluster)} in another order")
        if x.size != (node.inputs[0] if is_anchor else node).size:
            return Declined(f"its size differs from that of {_before(cluster)}")
        return cluster

    def _clusters_to_join(self, node: Node) -> list[Cluster]:
        near: dict[Cluster, Node] = {}
        others: list[Node] = []
        for x, link in {x: self._link(node, x) for x in node.inputs if x.inputs}.items():
            if isinstance(link, Cluster):
                near[link] = x
            else:
                self._refuse(node, (x,), link)
                others.append(x)
        if not near:
            return []
        # A sealed cluster has its place in the schedule, so it can read only what comes before.
        needs_nothing_else = len(near) == 1 and not any(x.inputs for x in self.reads(others))
        joined: list[Cluster] = []
        # A norm's epilogue comes before a product's, since it saves a whole pass over memory.
        latest_first = list(reversed(near))
        for cluster in sorted(latest_first, key=lambda c: not c.anchor or multiplies(c.anchor) > 0):
            if clash := self._clash(node, cluster, joined, needs_nothing_else):
                self._refuse(node, (near[cluster],), clash)
            else:
                joined.append(cluster)
        return joined

    def _clash(
        self, node: Node, cluster: Cluster, joined: list[Cluster], needs_nothing_else: bool
    ) -> Declined | None:
        if cluster.anchor and (node in self.fuses or any(other.anchor for other in joined)):
            return Declined("a step has only one anchor")
        if cluster.sealed and not needs_nothing_else:
            return Declined(f"{_before(cluster)} must run before another operand is ready")
        return self._too_large(node, [*joined, cluster])

    def _too_large(self, node: Node, clusters: list[Cluster]) -> Declined | None:
        members = {node}.union(*[cluster.members for cluster in clusters])
        read = set(self.reads([x for member in members for x in member.inputs])) - members
        if len(read) + len(members) + _SPARE_BUFFERS <= MAX_BUFFERS:  # even if each is stored
            return None
        graph = self._graph
        stored = sum(graph.is_output(x) or not members.issuperset(graph.users[x]) for x in members)
        buffers = sum(x.scalar is None for x in read) + stored + _SPARE_BUFFERS
        if len(members) <= _MAX_MEMBERS and buffers <= MAX_BUFFERS:
            return None
        return Declined(f"{_before(clusters[-1])} is full" if clusters else "it reads too much")

    def _join(self, node: Node, clusters: list[Cluster]) -> None:
        home, *merged = clusters or [Cluster()]
        for member in (*(member for cluster in merged for member in cluster.members), node):
            home.members.append(member)
            self.cluster_of[member] = home
            if member in self.fuses:
                home.anchor = member

    def _refuse(self, node: Node, operands: tuple[Node, ...], refusal: Declined) -> None:
        for x in operands:
            if x.inputs:
                self.refusals[x, node] = refusal
        self._seal_reads(operands)

    def _seal_reads(self, operands: tuple[Node, ...]) -> None:
        for cluster in map(self.cluster_of.get, self.reads(operands)):
            if cluster and not cluster.sealed:
                cluster.sealed = True
                self.schedule.append(cluster)


def _before(cluster: Cluster) -> str:
    return f"the {cluster.anchor.op if cluster.anchor else 'chain'} before it"


def _because(node: Node) -> str:
    return f" ({node.choice.variant}: {node.choice.reason})" if node.choice else ""


def not_generated(node: Node) -> Declined | None:
    """Return why the emitter cannot write an elementwise op or an index map, if it cannot."""
    own = traits(node)
    for x in (node, *(node.inputs[:1] if own.side_operands else node.inputs)):
        if not x.size or x.dtype not in KERNEL_TYPES:
            return Declined("kernels are generated for floats of up to 32 bits")
    if node.op == "transpose":
        is_written = not needs_tiled_copy(node)
    elif node.op == "take":
        table = node.inputs[1]
        is_table = table.is_constant and table.rank == 1 and table.dtype is DType.i32
        is_written = is_table and table.size > 1 and table.constant.numpy().min() >= 0
    else:
        is_written = own.kind is Kind.INDEX_MAP or bool(own.formula)
    return None if is_written else Declined(f"no kernel is generated for {node.op}")


def _deepest_first(graph: Graph) -> Iterator[Node]:
    """Order main branches before shortcuts, so that a value's first reader is usually a norm."""
    depth = graph.depths(bool).__getitem__
    return ancestors(
        graph.outputs, set(graph.inputs), lambda x: sorted(x.inputs, key=depth, reverse=True)
    )
