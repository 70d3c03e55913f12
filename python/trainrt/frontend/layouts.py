"""The strides that PyTorch gives the result of an op.

They decide whether `reshape`, `flatten` and `contiguous` alias the result or copy it.
"""

from collections.abc import Sequence

from trainrt.graph import Value, View
from trainrt.graph.view import dense_strides


def make_dense_layout(value: Value) -> View:
    return View(0, value.dtype.value, 0, value.shape, dense_strides(value.shape))


def infer_elementwise_layout(result: Value, operands: Sequence[View]) -> View | None:
    """Dense, with its axes in the operands' memory order. None stands for row-major order."""
    hints = result.graph.env.hints
    strides = [hints.of(layout.expanded(result.shape).strides) for layout in operands]

    def compare_axes(first: int, second: int) -> int:
        """The first operand that is broadcast along neither axis decides."""
        for each in strides:
            if each[first] and each[second] and each[first] != each[second]:
                return each[first] - each[second]
        return 0

    # An insertion sort, innermost axis first, since the comparison is not a total order.
    order = list(reversed(range(result.rank)))
    for index in range(1, result.rank):
        for earlier in reversed(range(index)):
            difference = compare_axes(order[earlier], order[index])
            if difference < 0:
                break
            if difference > 0:
                order[earlier], order[index] = order[index], order[earlier]
                index = earlier
    order.reverse()
    return None if order == sorted(order) else make_permuted_layout(result, order)


def make_permuted_layout(result: Value, order: Sequence[int]) -> View:
    """Dense, with the axes in `order` from outermost to innermost."""
    shape = tuple([result.shape[axis] for axis in order])
    layout = View(0, result.dtype.value, 0, shape, dense_strides(shape))
    return layout.permuted(sorted(range(result.rank), key=order.__getitem__))
