"""A table's gradient as only the rows that a look-up touched, and the update that takes it."""

from trainrt.graph import DType, Extent, Lowering, Node, Op, Value, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops.effects import CheckUpdate, Update, Write
from trainrt.ops.indexing import ScatterAdd


class SumRows(Op):
    """From rows [picks..., width] and their indices: each distinct index's sum, and those indices
    in rising order. Both are padded to `picks` entries, the sums with zeros."""

    kind = "sum_rows"

    def __init__(self, table_rows: Extent, wrap_negative: bool, frozen_row: int) -> None:
        self.table_rows = table_rows
        self.wrap_negative = wrap_negative
        self.frozen_row = frozen_row

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.emit(
            "sum_rows",
            [kernels.dense(value) for value in node.operands],
            [kernels.write(value) for value in node.outputs],
            table_rows=self.table_rows,
            wrap_negative=self.wrap_negative,
            skipped_row=self.frozen_row,
        )


class SparseUpdate(Write):
    """Update, with the same result. Inputs: the touched rows, then Update's, with the sums in
    place of the gradient."""

    first_written = 1 + Update.first_written

    def __init__(self, rule: str) -> None:
        self.kind = rule

    def work(self, node: Node) -> Extent:
        return ELEMENT_WORK * sum(numel(value.shape) for value in self.written(node))

    def lower(self, node: Node, kernels: Lowering) -> None:
        views = [kernels.dense(value) if value else None for value in node.inputs]
        first = self.first_written
        kernels.emit("sparse_update", views[:first], views[first:], rule=self.kind, checks=False)


class CheckSparseUpdate(CheckUpdate):
    """Inputs: the touched rows, then CheckUpdate's, with the sums in place of the gradient."""

    takes_partial_sums = False

    def work(self, node: Node) -> Extent:
        return ELEMENT_WORK * numel(node.operands[1].shape)

    def lower(self, node: Node, kernels: Lowering) -> None:
        views = [kernels.dense(value) if value else None for value in node.inputs]
        kernels.emit("sparse_update", views, [], rule=self.rule, checks=True)


def sum_rows(rows: Value, indices: Value, table: Value, like: ScatterAdd) -> tuple[Value, Value]:
    """The sums and the touched rows that stand for `table`, the result of the op `like`."""
    picks = numel(indices.shape)
    sums, touched = rows.graph.add_node(
        SumRows(table.shape[0], like.wrap_negative, like.frozen_row),
        [rows, indices],
        [(picks, numel(table.shape[1:])), (picks,)],
    )
    touched.dtype = DType.INT64
    return sums, touched
