"""Trades time for memory: backward computes activations again instead of having them kept.

Random numbers are hashed from their positions and state changes only at the commit, so a node
that runs twice gives the same bits twice.
"""

from collections.abc import Iterator
from typing import NamedTuple

from trainrt.compiler.memory_planner import Block, live_bytes
from trainrt.compiler.recompute_costs import RecomputationEstimator
from trainrt.graph import Graph, Mode, Node, Phase, Sizes, Value, numel
from trainrt.ops.effects import forward_length
from trainrt.ops.fused_loop import FusedLoop
from trainrt.ops.sharding import StackPartialSums

# A value this many times smaller than the largest activation is not worth a kernel.
_NEGLIGIBLE = 64
# Into how many parts forward is cut, at most, when choosing how far into it to recompute.
_STEPS = 8


class Candidate(NamedTuple):
    work: int  # that it adds
    peak_bytes: int  # an estimate: kernels' scratch memory is not known yet
    dropped: frozenset[Value]  # the values of forward that are not kept


class RecomputationPlanner:
    """Chooses what backward recomputes, for a finished step."""

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.graph = graph
        self.sizes = sizes
        end = forward_length(graph)
        self.forward, self.backward = graph.nodes[:end], graph.nodes[end:]
        self.saved = {value.root for node in self.backward for value in node.operands}
        self.last_use = {v.root: i for i, node in enumerate(self.forward) for v in node.operands}
        made = [
            (value, position)
            for position, node in enumerate(self.forward)
            if node.phase is Phase.COMPUTE and not (node.op.is_view or node.op.has_effect)
            for value in node.outputs
            if value in self.saved or value in self.last_use
        ]
        least = max((self.bytes(value) for value, _ in made), default=0) / _NEGLIGIBLE
        self.position = {
            value: position
            for value, position in made
            if self.bytes(value) > least and not isinstance(value.node.op, StackPartialSums)
        }

    def bytes(self, value: Value) -> int:
        copies = self.graph.threads if value.node.mode is Mode.PRIVATE else 1
        return self.sizes[numel(value.shape)] * value.dtype.itemsize * copies

    def find_candidates(self) -> list[Candidate]:
        """Each is slower and smaller than the one before. The first recomputes nothing."""
        estimator = RecomputationEstimator(self.forward, self.backward, self.sizes, self.bytes)
        # In a fixed order, so that ties, and with them the least possible budget, are repeatable.
        choices = dict.fromkeys(map(frozenset, [set(), *self._generate_choices()]))
        estimated = [Candidate(*estimator.estimate_cost(dropped), dropped) for dropped in choices]
        candidates = estimated[:1]
        for candidate in sorted(estimated, key=lambda candidate: candidate[:2]):
            if candidate.peak_bytes < candidates[-1].peak_bytes:
                candidates.append(candidate)
        return candidates

    def _generate_choices(self) -> Iterator[set[Value]]:
        """Sets of forward's values not to keep."""
        total = sum(self.bytes(value) for value in self.position if value in self.saved)
        ends = [len(self.forward) * step // _STEPS for step in range(1, _STEPS + 1)]
        cheap = self._cheap()
        for end in ends:
            yield {value for value in cheap if self.position[value] < end}
        segments = 2
        while segments <= 2 * len(self.position) ** 0.5 + 2:
            cuts = self._cuts(total / segments)
            for count in {max(1, len(cuts) * step // _STEPS) for step in range(1, _STEPS + 1)}:
                inside = self._inside(cuts[:count])
                yield inside
                yield inside | {v for v in cheap if cuts and self.position[v] >= cuts[:count][-1]}
            segments += 1 + segments // 4

    def schedule_nodes(self, dropped: frozenset[Value]) -> list[Node]:
        """The step's nodes, with each dropped value recomputed just before backward reads it."""
        nodes = list(self.forward)
        renamed: dict[Value | None, Value] = {}

        def is_missing(value: Value) -> bool:
            return value not in renamed and value.root in dropped

        def copy_node(node: Node) -> None:
            twin = node.with_inputs([renamed.get(value, value) for value in node.inputs])
            nodes.append(twin)
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                if old.root in dropped or node not in forward:
                    renamed[old] = new

        forward = set(self.forward)
        for node in self.backward:
            # Depth first, without recursion: a segment can be thousands of nodes long.
            pending = [value for value in node.operands if value.node in forward]
            while pending:
                producer = pending[-1].node
                if not is_missing(pending[-1]):
                    pending.pop()
                elif missing := [value for value in producer.operands if is_missing(value)]:
                    pending += missing
                else:
                    copy_node(producer)
            copy_node(node)
        return nodes

    def _cheap(self) -> set[Value]:
        """Elementwise results whose inputs are kept anyway, and the steps on the way to them."""
        cheap: set[Value] = set()
        for value in self.position:
            sources = [source.root for source in value.node.operands]
            if isinstance(value.node.op, FusedLoop) and all(
                source not in self.position
                or (source in self.saved) != (source in cheap)  # kept, or only a step on the way
                for source in sources
            ):
                cheap.add(value)
        return cheap

    def _cuts(self, segment_bytes: float) -> list[int]:
        """Where segments end. Each ends, near its full size, where the fewest bytes cross."""
        crossing = live_bytes(
            [
                Block(self.bytes(value), position + 1, self.last_use[value])
                for value, position in self.position.items()
                if value in self.last_use
            ],
            len(self.forward) + 1,
        )
        cuts: list[int] = []
        candidates: list[int] = []
        filled = 0
        for value, position in self.position.items():
            filled += self.bytes(value) if value in self.saved else 0
            if filled >= segment_bytes * 0.7:
                candidates.append(position + 1)
            if filled >= segment_bytes * 1.1:
                cuts.append(min(candidates, key=lambda cut: (crossing[cut], -cut)))
                candidates, filled = [], 0
        return sorted(set(cuts))

    def _inside(self, cuts: list[int]) -> set[Value]:
        """The values before the last cut that forward does not read across any cut."""
        inside = set()
        segment = 0
        for value, position in self.position.items():
            while segment < len(cuts) and position >= cuts[segment]:
                segment += 1
            if segment < len(cuts) and self.last_use.get(value, position) < cuts[segment]:
                inside.add(value)
        return inside
