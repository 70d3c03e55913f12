"""Indexing by integer arrays: embeddings and advanced indexing."""

from collections.abc import Sequence

from trainrt.graph import Cut, DType, Gradients, Labels, Lowering, Node, Op, Value, View, numel
from trainrt.ops.positions import emit_iota_gather


class _Indexing(Op):
    """A table [n1, ..., nk, width...] and k index arrays [picks...] give rows
    [picks..., width...]."""

    def __init__(self, wrap_negative: bool, frozen_row: int) -> None:
        self.wrap_negative = wrap_negative
        self.frozen_row = frozen_row  # it gets no gradient; -1 for none

    def _grouped(self, node: Node, table: View, rows: View) -> tuple[View, View]:
        count = len(node.inputs) - 1
        picks, width = numel(node.operands[1].shape), numel(table.shape[count:])
        return table.regrouped((*table.shape[:count], width)), rows.regrouped((picks, width))


class Gather(_Indexing):
    kind = "gather"

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        op = ScatterAdd(self.wrap_negative, self.frozen_row)
        indices = node.inputs[1:]
        table = node.graph.add(op, [cotangents[0], *indices], node.input.shape, DType.FLOAT32)
        return [table] + [None] * len(indices)

    def labels(self, node: Node) -> Labels:
        picks = range(node.operands[1].rank)
        return [(), *[picks] * (len(node.inputs) - 1)], [picks]

    def lower(self, node: Node, kernels: Lowering) -> None:
        table = kernels.read(node.input)
        if table.dtype == "iota":
            output, count = kernels.write(node.output), len(node.inputs) - 1
            base = table.cut(tuple([Cut(axis, 0, None) for axis in range(count)]))
            emit_iota_gather(
                kernels,
                table,
                list(enumerate(node.operands[1:])),
                base.expanded(output.shape),
                output,
                wrap_negative=self.wrap_negative,
            )
            return
        table, *indices = (kernels.dense(value) for value in node.operands)
        table, rows = self._grouped(node, table, kernels.write(node.output))
        kernels.emit("gather", [table, *indices], [rows], wrap_negative=self.wrap_negative)


class ScatterAdd(_Indexing):
    """A table of zeros, to which the rows are added."""

    kind = "scatter_add"

    def labels(self, node: Node) -> Labels:
        return [range(node.operands[1].rank)] * len(node.inputs), [()]

    def lower(self, node: Node, kernels: Lowering) -> None:
        rows, *indices = (kernels.dense(value) for value in node.operands)
        table, rows = self._grouped(node, kernels.write(node.output), rows)
        kernels.emit(
            "scatter_add",
            [rows, *indices],
            [table],
            wrap_negative=self.wrap_negative,
            skipped_row=self.frozen_row,
        )


def gather(
    table: Value,
    indices: Sequence[Value],
    *,
    what: str = "gather",
    wrap_negative: bool = False,
    frozen_row: int = -1,
) -> Value:
    """The indices have one shape."""
    for index in indices:
        require_indices(what, "indices", index)
    shape = indices[0].shape + table.shape[len(indices) :]
    op = Gather(wrap_negative, frozen_row)
    op.kind = what
    return table.graph.add(op, [table, *indices], shape, table.dtype)


def require_indices(what: str, name: str, index: Value) -> None:
    if index.dtype is not DType.INT64:
        raise index.graph.error(
            what,
            f"expected integer {name}, got {index.dtype}; convert them with .astype('int64'), or "
            "with .long() inside forward",
            TypeError,
        )
