"""Single elements along one axis, each picked by its own index: gather, scatter and scatter_add.

The index has the table's shape, except along that axis.
"""

from collections.abc import Sequence

from trainrt.graph import (
    Cut,
    DType,
    Extent,
    Gradients,
    Labels,
    Lowering,
    Node,
    Op,
    Value,
    View,
    numel,
)
from trainrt.ops import pointwise, views
from trainrt.ops.along_axis import around_axis, labels_except
from trainrt.ops.indexing import require_indices
from trainrt.ops.positions import emit_iota_gather, make_dense_iota


class _Elements(Op):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def labels(self, node: Node) -> Labels:
        axes = labels_except(node.output.rank, self.axis)
        return [axes] * len(node.inputs), [axes]

    def _grouped(self, view: View) -> View:
        return view.regrouped(around_axis(view.shape, self.axis))

    def _emit_iota_gather(self, kernels: Lowering, table: View, index: Value, output: View) -> None:
        base = table.cut((Cut(self.axis, 0, 1),)).expanded(output.shape)
        emit_iota_gather(kernels, table, [(self.axis, index)], base, output)

    def _read_index(self, node: Node, kernels: Lowering) -> View:
        index = node.operands[1]
        if not kernels.read(index).is_stored:  # such as an arange
            return self._grouped(kernels.dense(index))
        return views.read_as(kernels, index, around_axis(index.shape, self.axis))


class GatherElements(_Elements):
    kind = "gather"

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        (table, index), (g,) = node.operands, cotangents
        assert g
        zeros = views.full(node.graph, table.shape, 0.0)
        return [scatter(zeros, self.axis, index, g, adds=True), None]

    def lower(self, node: Node, kernels: Lowering) -> None:
        table = kernels.read(node.input)
        if table.dtype == "iota":
            self._emit_iota_gather(kernels, table, node.operands[1], kernels.write(node.output))
            return
        inputs = [self._grouped(kernels.dense(node.operands[0])), self._read_index(node, kernels)]
        kernels.emit("gather_elements", inputs, [self._grouped(kernels.write(node.output))])


class ScatterElements(_Elements):
    """The table, with the elements written or added where the index points."""

    def __init__(self, axis: int, adds: bool) -> None:
        super().__init__(axis)
        self.kind = "scatter_add" if adds else "scatter"
        self.adds = adds

    @property
    def updates_input(self) -> bool:
        return True

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        (_, index, _), (g,) = node.operands, cotangents
        assert g
        table, elements = g, gather(g, self.axis, index) if needs[2] else None
        if not self.adds and needs[0]:
            table = scatter(g, self.axis, index, views.full(node.graph, index.shape, 0.0))
        if not self.adds and elements:
            elements = pointwise.where(self._is_last_writer(node), elements, 0.0)
        return [table if needs[0] else None, None, elements]

    def _is_last_writer(self, node: Node) -> Value:
        (table, index, _), axis = node.operands, self.axis
        count = index.shape[axis]
        picks = views.reshape(
            views.iota(node.graph, count), (count, *[1] * (index.rank - axis - 1))
        )
        op = _LastWriter(axis, table.shape[axis])
        writers = node.graph.add(
            op, [views.expand(picks, index.shape), index], index.shape, DType.INT64
        )
        return pointwise.apply("eq", writers, picks)

    def lower(self, node: Node, kernels: Lowering) -> None:
        inputs = [self._grouped(kernels.dense(node.operands[2])), self._read_index(node, kernels)]
        output = self._grouped(kernels.write_update(node))
        kernels.emit("scatter_elements", inputs, [output], adds=self.adds)


class _LastWriter(_Elements):
    """Inputs: elements and their index. Each element is replaced by the last with the same index
    into an axis of `length` elements."""

    kind = "last_writer"

    def __init__(self, axis: int, length: Extent) -> None:
        super().__init__(axis)
        self.length = length

    def lower(self, node: Node, kernels: Lowering) -> None:
        elements, index = node.operands
        shape = (*index.shape[: self.axis], self.length, *index.shape[self.axis + 1 :])
        table = make_dense_iota(shape)
        positions, last = (kernels.temporary(index.shape, DType.INT64) for _ in range(2))
        self._emit_iota_gather(kernels, table, index, positions)
        kernels.emit("match_positions", [positions, positions], [last])
        source, last, output = (
            view.regrouped((1, numel(index.shape), 1))
            for view in (kernels.dense(elements), last, kernels.write(node.output))
        )
        kernels.emit("gather_elements", [source, last], [output])


def gather(table: Value, axis: int, index: Value) -> Value:
    require_indices("gather", "indices", index)
    return table.graph.add(GatherElements(axis), [table, index], index.shape, table.dtype)


def scatter(table: Value, axis: int, index: Value, elements: Value, *, adds: bool = False) -> Value:
    """Of several writes to one place, the last wins."""
    op = ScatterElements(axis, adds)
    require_indices(op.kind, "indices", index)
    return table.graph.add(op, [table, index, elements], table.shape, table.dtype)
