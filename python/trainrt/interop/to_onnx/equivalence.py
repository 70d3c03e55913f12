"""Compares what two traced graphs compute at concrete sizes."""

from collections.abc import Hashable, Sequence
from typing import Any

from numpy.typing import NDArray

from trainrt.graph import Dim, Node, Placeholder, Role, Shape, Sizes, Value, View
from trainrt.graph.view import dense_strides
from trainrt.ops import views

_IOTA = -1  # in place of a value number: each element is its own offset


class ValueNumbering:
    """Gives equal numbers to values that the same ops compute from the same data.

    Tracing omits a view that has no effect, and a size of 1 is a constant where a larger one is a
    symbol. So views are reduced to their strides, and sizes to numbers.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._constants: dict[int, NDArray[Any]] = {}  # by value number

    def number_outputs(self, outputs: Sequence[Value], sizes: Sizes) -> list[Hashable]:
        graph, known = outputs[0].graph, dict[Value, View]()
        for node in [value.node for value in graph.placeholders] + graph.nodes:
            if node.outputs:
                results = map(self._fold_scalar, self._number_node(node, known, sizes))
                known.update(zip(node.outputs, results, strict=True))
        return [self._get_key(known[value]) for value in outputs]

    def _number_node(self, node: Node, known: dict[Value, View], sizes: Sizes) -> list[View]:
        op, shapes = node.op, [sizes.of(value.shape) for value in node.outputs]
        shape, dtype = shapes[0], node.output.dtype.value
        operands = [known[value] for value in node.operands]
        match op:
            case Placeholder(role=Role.CONSTANT):
                array = node.graph.constants[op.source]
                view = self._make_dense(array.tobytes(), dtype, shape)
                self._constants[view.buffer] = array
                return [view]
            case Placeholder():
                source = op.source if op.role is Role.INPUT else id(op.source)
                return [self._make_dense((op.role, source), dtype, shape)]
            case views.Iota():
                return [View(_IOTA, dtype, sizes[op.start], shape, (1,))]
            case views.Reshape():
                reshaped = operands[0].reshaped(shape)
                return [reshaped or self._make_dense(self._get_key(operands[0]), dtype, shape)]
            case views.Expand():
                return [operands[0].expanded(shape)]
            case views.Slice():
                return [operands[0].cut(_evaluate(op.window, sizes))]
            case views.ViewOp():
                return [op.view(node, operands[0])]
        if op.kind == "to_float" and (number := _get_integer(operands[0])) is not None:
            return [self._make_scalar(number, dtype, shape)]
        inputs = tuple(value and self._get_key(known[value]) for value in node.inputs)
        key: Any = type(op), op.kind, _evaluate(tuple(vars(op).values()), sizes), inputs
        return [self._make_dense((key, index), dtype, each) for index, each in enumerate(shapes)]

    def _fold_scalar(self, view: View) -> View:
        """A view of one element of a constant becomes that number."""
        array = self._constants.get(view.buffer)
        offset: Any = view.offset  # an int, since the sizes are concrete
        if array is None or not _is_uniform(view) or not 0 <= offset < array.size:
            return view
        return self._make_scalar(array.flat[offset], view.dtype, view.shape)

    def _make_dense(self, key: Hashable, dtype: str, shape: Shape) -> View:
        number = self._numbers.setdefault((key, dtype, shape), len(self._numbers))
        return View(number, dtype, 0, shape, dense_strides(shape))

    def _make_scalar(self, number: float, dtype: str, shape: Shape) -> View:
        if dtype == "int64":
            return View(_IOTA, dtype, int(number), shape, (0,) * len(shape))
        return self._make_dense(repr(float(number)), dtype, ()).expanded(shape)

    def _get_key(self, view: View) -> Hashable:
        if 0 in view.shape:
            return view.dtype, view.shape
        return view.expanded(view.shape)  # which zeroes the strides of unit axes


def _get_integer(view: View) -> Any:
    """The one number that the view holds, if it is known."""
    return view.offset if view.buffer == _IOTA and _is_uniform(view) else None


def _is_uniform(view: View) -> bool:
    return not any(view.expanded(view.shape).strides)


def _evaluate(attribute: Any, sizes: Sizes) -> Any:
    if isinstance(attribute, Dim):
        return sizes[attribute]
    if isinstance(attribute, tuple | list):
        return tuple([_evaluate(item, sizes) for item in attribute])
    return attribute
