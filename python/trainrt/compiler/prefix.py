"""Finds the part of a forward graph that gives each sample the same result in every epoch.

A node belongs to this *prefix* if it is frozen, draws no random numbers and works row by row.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from trainrt.compiler import rules
from trainrt.graph import Dim, Extent, Graph, Node, Role, Rows, Value, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops import views
from trainrt.ops.effects import written_state


class Prefix:
    def __init__(self, graph: Graph, inputs: Sequence[Value]) -> None:
        """`inputs` have one sample in each row."""
        self._graph = graph
        self._batch = inputs[0].shape[0]
        self._batch_symbols = {v.shape[0] for v in inputs if isinstance(v.shape[0], Dim)}
        self._rows: dict[Value | None, Rows] = {value: Rows(0) for value in inputs}
        written = set(written_state(graph))
        self._fixed: set[Value | None] = {None}  # the same for every sample and every step
        self._fixed.update(v for v in graph.placeholders if _is_frozen(v) and v not in written)

        # What the rest of the graph reads of the prefix, without what is only a view of an input.
        frontier: dict[Value, None] = {}
        for node in graph.nodes:
            if not self._absorb(node):
                frontier.update({self._source(v): None for v in node.operands if v in self._rows})
        self.results = [value for value in frontier if not value.root.placeholder]
        self.nodes = self._ancestors()

    @property
    def row_bytes(self) -> int:
        hints = self._graph.env.hints
        total = sum(hints[numel(value.shape)] * value.dtype.itemsize for value in self.results)
        return total // hints[self._batch]

    @property
    def is_worth_caching(self) -> bool:
        hints = self._graph.env.hints
        saved = sum(hints[node.op.work(node)] for node in self.nodes)
        whole = sum(hints[node.op.work(node)] for node in self._graph.nodes)
        reading = ELEMENT_WORK * sum(hints[numel(value.shape)] for value in self.results)
        return saved - rules.CACHE_READ_PASSES * reading > rules.SHARE_TO_CACHE * whole

    def sources(self, role: Role) -> list[Any]:
        """Of what it reads: the storage of state, or the positions of constants."""
        read = [v.placeholder for node in self.nodes for v in node.operands if v.placeholder]
        return [placeholder.source for placeholder in read if placeholder.role is role]

    def key(self) -> bytes:
        """Equal for prefixes, traced apart, that compute the same from the same storage."""
        digest = hashlib.sha256()
        numbers: dict[Value | None, object] = {None: None}
        for node in self.nodes:
            for value in node.operands:
                if placeholder := value.placeholder:
                    numbers[value] = (placeholder.role, placeholder.source)
                    if placeholder.role is Role.CONSTANT:
                        numbers[value] = value.shape
                        digest.update(self._graph.constants[placeholder.source].tobytes())
            inputs = [numbers[value] for value in node.inputs]
            digest.update(repr((node.op, inputs, [v.shape for v in node.outputs])).encode())
            for value in node.outputs:
                numbers[value] = len(numbers)
        digest.update(repr([numbers[value] for value in self.results]).encode())
        return digest.digest()

    def extract(self) -> list[Value]:
        """Leave only the prefix in the graph. Returns its results with one sample in each row."""
        self._graph.nodes = list(self.nodes)
        return [
            views.move_axis(views.reshape(v, self._around_batch(v)), 1, 0) for v in self.results
        ]

    def replace_with(self, cached: Sequence[Value]) -> None:
        """Read the results from inputs that are laid out as `extract` gives them."""
        graph, rest = self._graph, self._graph.nodes
        graph.nodes = []
        stand_ins: dict[Value | None, Value] = {}
        for result, rows in zip(self.results, cached, strict=True):
            before, batch, after = self._around_batch(result)
            graph.env.equal_shapes(rows.shape, (batch, before, after))
            stand_ins[result] = views.reshape(views.move_axis(rows, 0, 1), result.shape)
        for node in rest:
            node.inputs = tuple([stand_ins.get(value, value) for value in node.inputs])
        graph.nodes += rest
        graph.resolve_shapes()

    def _absorb(self, node: Node) -> bool:
        if node.op.has_effect or any(map(self._counts_rows, _extents_in(vars(node.op)))):
            return False
        varying = [slot for slot, value in enumerate(node.inputs) if value not in self._fixed]
        if not varying:
            return self._absorb_fixed(node)
        rows = self._rows.get(node.inputs[varying[0]])
        split = rows and node.op.split(node, varying[0], rows)
        if not split or None in split[1]:
            return False
        for value, needed in zip(node.inputs, split[0], strict=True):
            if value and not (self._rows.get(value) == needed if needed else value in self._fixed):
                return False
        self._rows.update({v: rows for v, rows in zip(node.outputs, split[1], strict=True) if rows})
        return True

    def _absorb_fixed(self, node: Node) -> bool:
        counting = [a for v in node.outputs for a, n in enumerate(v.shape) if self._counts_rows(n)]
        if not counting:
            self._fixed.update(node.outputs)
            return True
        # Such as an initial state of zeros: one copy for each row.
        if not isinstance(node.op, views.Expand) or len(counting) > 1:
            return False
        if node.output.shape[counting[0]] not in self._batch_symbols:
            return False
        self._rows[node.output] = Rows(counting[0])
        return True

    def _counts_rows(self, extent: Extent) -> bool:
        return isinstance(extent, Dim) and not self._batch_symbols.isdisjoint(extent.symbols())

    def _source(self, value: Value) -> Value:
        """What a view shows, unless the view is the smaller."""
        while value.node.op.is_view and not isinstance(value.node.op, views.Slice):
            if value.node.input not in self._rows:
                break
            value = value.node.input
        return value

    def _ancestors(self) -> list[Node]:
        wanted: set[Value | None] = set(self.results)
        nodes = []
        for node in reversed(self._graph.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
                nodes.append(node)
        return nodes[::-1]

    def _around_batch(self, value: Value) -> tuple[Extent, Extent, Extent]:
        axis, outer, inner = self._rows[value]
        return (
            numel(value.shape[:axis]) * outer,
            self._batch,
            inner * numel(value.shape[axis + 1 :]),
        )


def _is_frozen(value: Value) -> bool:
    placeholder = value.placeholder
    assert placeholder
    return placeholder.role in (Role.STATE, Role.CONSTANT) and not placeholder.trainable


def _extents_in(attributes: Any) -> Iterator[Dim]:
    if isinstance(attributes, Dim):
        yield attributes
    elif isinstance(attributes, dict | tuple | list):
        for item in attributes.values() if isinstance(attributes, dict) else attributes:
            yield from _extents_in(item)
