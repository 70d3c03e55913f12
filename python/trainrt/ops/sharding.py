"""Ops that move a value between its whole form and the threads' own parts of it."""

from trainrt.graph import Cut, Extent, Lowering, Node, Op, Rows, Shape, View
from trainrt.graph.dims import symbol
from trainrt.ops.views import read_as

# Symbols with another value in each thread: its number, its first row, and how many rows it has.
THREAD, FIRST_ROW, OWN_ROWS = symbol("thread"), symbol("first_row"), symbol("own_rows")


class _RowsOp(Op):
    def __init__(self, rows: Rows, batch: Extent) -> None:
        self.rows = rows
        self.batch = batch

    def factored(self, shape: Shape, batch: Extent) -> Shape:
        """With the batch as an axis of its own."""
        axis, outer, inner = self.rows
        return (*shape[:axis], outer, batch, inner, *shape[axis + 1 :])

    def own_part(self, factored: View) -> View:
        return factored.cut((Cut(self.rows.axis + 1, FIRST_ROW, OWN_ROWS),))


class TakeRows(_RowsOp):
    """This thread's rows of a whole value."""

    kind = "take_rows"
    is_view = True

    def lower(self, node: Node, kernels: Lowering) -> None:
        shape = node.output.shape
        part = self.own_part(
            read_as(kernels, node.input, self.factored(node.input.shape, self.batch))
        )
        view = part.reshaped(shape)
        if view is None:
            view = kernels.temporary(shape, node.output.dtype)
            kernels.copy(part, view.regrouped(part.shape))
        kernels.alias(node.output, view)


class JoinRows(_RowsOp):
    """The whole value, of which each thread has its rows."""

    kind = "join_rows"

    def _part(self, output: View) -> View:
        factored = output.regrouped(self.factored(output.shape, self.batch))
        return self.own_part(factored)._replace(own=True)

    def destination(self, node: Node, slot: int, output: View) -> View | None:
        return self._part(output).reshaped(node.input.shape)

    def lower(self, node: Node, kernels: Lowering) -> None:
        part = self._part(kernels.write(node.output, strided=True))
        kernels.copy(read_as(kernels, node.input, part.shape), part)


class StackPartialSums(Op):
    """The threads' partial sums, one after another along a new first axis."""

    kind = "stack_partial_sums"

    def destination(self, node: Node, slot: int, output: View) -> View:
        return output.cut((Cut(0, THREAD, None),))._replace(own=True)

    def lower(self, node: Node, kernels: Lowering) -> None:
        part = self.destination(node, 0, kernels.write(node.output))
        kernels.copy(kernels.read(node.input), part)
