"""Gives each thread its own rows of the batch, through as much of the step as is proven safe.

A value is *whole*, *split* (each thread holds its rows) or *partial* (each holds a term of a sum).
An op stays split only if it declares its rows independent. Anything else gets whole inputs.
"""

from collections.abc import Sequence
from functools import reduce

from trainrt.compiler import rules
from trainrt.compiler.target import Target
from trainrt.graph import Cut, Dim, Extent, Graph, Node, Role, Rows, Value, exact_quotient, numel
from trainrt.ops import pointwise, views
from trainrt.ops.effects import CheckFinite
from trainrt.ops.image.convolution import ConvolutionWeights
from trainrt.ops.indexing import ScatterAdd
from trainrt.ops.matmul import Linear, OuterSum
from trainrt.ops.sharding import OWN_ROWS, JoinRows, StackPartialSums, TakeRows

type _Split = tuple[list[Rows | None], ...]


def split_batch(graph: Graph, target: Target) -> None:
    if graph.threads == 1:
        return
    if target.stock:
        _split_weight_gradients(graph)
        return
    declaring = [(n, axis) for n in graph.nodes if (axis := n.op.batch_axis(n)) is not None]
    declared = [node.input.shape[axis] for node, axis in declaring]
    leading = [value.shape[0] for value in _inputs(graph) if value.rank]
    batch = next(iter(declared + leading), 1)
    if not graph.env.at_least(batch, graph.threads):
        # An op that declares a batch axis may have no other way to use threads.
        if all(n.op.library_threads for n, _ in declaring) or not graph.env.at_least(batch, 2):
            return
        while not graph.env.at_least(batch, graph.threads):
            graph.threads -= 1
    graph.batch = batch
    _Splitter(graph, batch).run()


def _split_weight_gradients(graph: Graph) -> None:
    """Stock primitives bring their own threads, but for these."""
    nodes = [n for n in graph.nodes if isinstance(n.op, ConvolutionWeights) and n.op.splits_batch]
    if nodes:
        graph.batch = nodes[0].input.shape[0]
        _Splitter(graph, graph.batch, only=set(nodes)).run()


def _inputs(graph: Graph) -> list[Value]:
    return [v for v in graph.placeholders if v.placeholder and v.placeholder.role is Role.INPUT]


class _Splitter:
    def __init__(self, graph: Graph, batch: Extent, only: set[Node] | None = None) -> None:
        self.graph = graph
        self.only = only  # if given, no other node gets its own rows
        self.batch = batch
        self.rows: dict[Value | None, Rows] = {}
        self.partial: set[Value | None] = set()
        self.from_inputs: set[Value | None] = set(_inputs(graph))
        self._whole: dict[Value, Value] = {}
        self._joined_versions: set[Value] = set()  # of tensors whose earlier versions were split
        self._stacked: dict[Value, Value] = {}
        self._taken: dict[tuple[Value, Rows], Value] = {}

    def run(self) -> None:
        self.graph.rewrite(self._visit)
        # Ops judge by whole shapes, so the shapes change last.
        for value, (axis, outer, inner) in self.rows.items():
            assert value
            own = outer * OWN_ROWS * inner
            value.shape = (*value.shape[:axis], own, *value.shape[axis + 1 :])

    def _visit(self, node: Node) -> None:
        if not self.from_inputs.isdisjoint(node.inputs):
            self.from_inputs.update(node.outputs)
        if node.inputs and node.inputs[0] in self.partial and self._keep_partial(node):
            return
        split = self._choose(node)
        if split is None:
            if node.op.updates_input and (node.input in self.rows or self._is_joined(node.input)):
                self._joined_versions.add(node.output)
            node.inputs = tuple([value and self._as_whole(value) for value in node.inputs])
            return
        node.split = True
        node.inputs = tuple(
            [
                value and (self._as_split(value, rows) if rows else self._as_whole(value))
                for value, rows in zip(node.inputs, split[0], strict=True)
            ]
        )
        for value, rows in zip(node.outputs, split[1], strict=True):
            if rows:
                self.rows[value] = rows
            else:
                self.partial.add(value)

    def _keep_partial(self, node: Node) -> bool:
        """Sums over threads are put off for as long as possible, so that there are few."""
        op = node.op
        if op.takes_partial_sums:
            others = [value and self._as_whole(value) for value in node.inputs[1:]]
            node.inputs = (self._as_stacked(node.input), *others)
            return True
        if isinstance(op, CheckFinite):
            op.terms = self.graph.threads
        elif not (op.is_linear or op.kind in ("add", "sub", "neg")):
            return False
        if not self.partial.issuperset(node.inputs):
            return False
        node.split = True
        self.partial.update(node.outputs)
        return True

    def _choose(self, node: Node) -> _Split | None:
        op = node.op
        if op.has_effect or op.library_threads or self._divides_weight(node):
            return None
        if op.updates_input and self._is_joined(node.input):
            return None  # each change between whole and split would copy the tensor
        if self.only is not None and node not in self.only:
            return None
        for slot, value in enumerate(node.inputs):
            if value in self.rows and (split := op.split(node, slot, self.rows[value])):
                return split
        if op.is_view:
            return None
        # Rows of a whole input are there for the taking.
        declared = op.batch_axis(node)
        for slot, value in enumerate(node.inputs):
            if not value or (value in self.rows and declared is None):
                continue
            for rows in self._batch_axes(value):
                if split := op.split(node, slot, rows):
                    return split
        return None

    def _is_joined(self, version: Value) -> bool:
        return version.root in self._joined_versions or (
            version in self._whole and version.root.node.op.updates_input
        )

    def _batch_axes(self, value: Value) -> Sequence[Rows]:
        if isinstance(self.batch, Dim):
            return [
                Rows(axis, 1, inner)
                for axis, extent in enumerate(value.shape)
                if isinstance(extent, Dim) and (inner := exact_quotient(extent, self.batch))
            ]
        if value not in self.from_inputs:
            return []
        return [Rows(axis) for axis, extent in enumerate(value.shape) if extent == self.batch]

    def _divides_weight(self, node: Node) -> bool:
        """True if the threads' copies of a weight would outweigh the rows that it meets."""
        if isinstance(node.op, Linear):
            weight = node.input.shape[-1] * node.output.shape[-1]
            rows = numel(node.input.shape) + numel(node.output.shape)
        elif isinstance(node.op, OuterSum | ScatterAdd):
            weight = numel(node.output.shape)
            rows = sum(numel(value.shape) for value in node.operands)
        else:
            return False
        env, copies = self.graph.env, self.graph.threads * weight
        return env.at_least(copies, 2 * rules.LARGE_WEIGHT) and env.at_least(copies, rows)

    def _as_whole(self, value: Value) -> Value:
        if value not in self.rows and value not in self.partial:
            return value
        if value not in self._whole:
            if value in self.rows:
                whole = self._add(JoinRows(self.rows[value], self.batch), value)
            else:
                stacked = self._as_stacked(value)
                terms = [views.cut(stacked, Cut(0, t, None)) for t in range(self.graph.threads)]
                whole = reduce(pointwise.add, terms)
            self._whole[value] = whole
        return self._whole[value]

    def _as_stacked(self, value: Value) -> Value:
        if value not in self._stacked:
            stacked = self._stacked[value] = self._add(StackPartialSums(), value)
            stacked.shape = (self.graph.threads, *value.shape)
        return self._stacked[value]

    def _as_split(self, value: Value, rows: Rows) -> Value:
        if self.rows.get(value) == rows:
            return value
        if (value, rows) not in self._taken:
            taken = self._add(TakeRows(rows, self.batch), self._as_whole(value))
            self._taken[value, rows], self.rows[taken] = taken, rows
        return self._taken[value, rows]

    def _add(self, op: JoinRows | TakeRows | StackPartialSums, value: Value) -> Value:
        result = self.graph.add(op, [value], value.shape, value.dtype)
        result.node.split = True
        return result
