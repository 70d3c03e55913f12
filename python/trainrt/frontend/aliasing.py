"""Gives views PyTorch's meaning under in-place writes, in a graph whose values never change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainrt.frontend.layouts import infer_elementwise_layout, make_dense_layout
from trainrt.frontend.trace import active_trace
from trainrt.frontend.values import Traceable
from trainrt.graph import DType, Role, Value, View
from trainrt.ops import assemble, pointwise, views


class Accessors(NamedTuple):
    """How to read and write a view whose position in its base depends on data."""

    read: Callable[[Value], Value]
    write: Callable[
        [Value, Value], Value
    ]  # the base, after the second value is written to the view


class Aliased(Traceable):
    """The part of Tensor that knows which value it stands for, after any writes in place."""

    __slots__ = ("_accessors", "_base", "_base_value", "_layout", "_value", "_view")

    def __init__(
        self, value: Value, base: Aliased | None = None, accessors: Accessors | None = None
    ) -> None:
        """`base` is the tensor that this one is a view of."""
        if not isinstance(value, Value):
            raise TypeError("Tensor is made by tracing; use rt.tensor(data), or pass NumPy arrays")
        if value.graph.detached and _may_carry_gradient(value):
            value = views.detach(value)  # an op that added no node, such as clone, under no_grad
        self._value = value
        self._accessors = accessors
        self._layout: View | None = None  # of a tensor that is no view; None for row-major order
        base = None if base is None else base.get_tensor()
        self._base: Aliased | None = base if base is None or accessors else base._owner()
        self._base_value: Value = value  # as last seen
        if base is not None:
            self._base_value = base.value if self._base is base else base._base_value
        self._view = (value, self._base_value)  # how it derives from its base

    @property
    def value(self) -> Value:
        active_trace(self._value.graph)
        # A parameter has no `_value`. It is never written, so its views keep what they read.
        owner = self._base
        if (
            owner is not None
            and hasattr(owner, "_value")
            and (base := owner.value) is not self._base_value
        ):
            self._value = self._read_from(base)
            self._base_value = base
        return self._value

    def assign(self, value: Value) -> None:
        """From here on, this tensor and its views stand for `value`."""
        old = self.value
        value = active_trace().nominal_types.conform(value, old)
        if self._base is not None:
            base = self._base_value
            if self._accessors:
                self._base.assign(self._accessors.write(base, value))
            else:
                self._base.assign(_written_through(_replayed(*self._view, base), base, value))
            self._base_value = self._base.value
        self._value = _unseen_by_gradients(old, value) if old.graph.detached else value

    def get_root(self) -> Aliased:
        """The tensor that owns this one's memory."""
        tensor = self.get_tensor()
        while (base := getattr(tensor, "_base", None)) is not None:  # parameters have none
            tensor = base
        return tensor

    def get_tensor(self) -> Aliased:
        """The tensor that holds the current value. For a buffer, the trace holds it."""
        return self

    def set_layout(self, layout: View | None) -> None:
        self._layout = layout

    def _read_from(self, base: Value) -> Value:
        """In the gradient mode in which the view was taken."""
        if not self._accessors:
            value = _replayed(*self._view, base)
            # A detached tensor keeps the gradient of what was written to it.
            keeps_gradient = isinstance(value.node.op, views.Detach) and _may_carry_gradient(
                self._value
            )
            return _unseen_by_gradients(self._value, value) if keeps_gradient else value
        graph = base.graph
        outer, graph.detached = graph.detached, self._view[0].node.detached
        value = self._accessors.read(base)
        graph.detached = outer
        return value

    def _owner(self) -> Aliased:
        """The base for a view of this tensor. Skipping plain views keeps chains of them short."""
        base: Aliased | None = getattr(self, "_base", None)  # parameters have none
        if base is None or self._accessors or self.value is not self._view[0]:
            return self
        # What is written to a detached tensor gets gradients through it, but not through its base.
        return self if isinstance(self._value.node.op, views.Detach) else base


def layout_of(tensor: Aliased) -> View:
    """The strides that it would have in PyTorch, which decide whether a reshape is a view."""
    return find_exact_layout(tensor) or make_dense_layout(tensor.value)


def find_exact_layout(tensor: Aliased) -> View | None:
    """None for a view that no strides describe."""
    tensor = tensor.get_tensor()
    base: Aliased | None = getattr(tensor, "_base", None)
    if base is None:
        return getattr(tensor, "_layout", None) or make_dense_layout(tensor.value)
    if tensor._accessors:
        return None
    layout = find_exact_layout(base)
    for step in _steps(*tensor._view):
        op = step.node.op
        assert isinstance(op, views.ViewOp)
        if layout is None:
            break
        is_reshape = isinstance(op, views.Reshape)
        layout = layout.reshaped(step.shape) if is_reshape else op.view(step.node, layout)
    return layout


def inherit_layout[Result: Aliased](result: Result, operands: Sequence[Any]) -> Result:
    """Gives a new tensor the memory order of the operands that it was computed from."""
    if result._value.rank > 1:
        tensors = [operand.get_tensor() for operand in operands if isinstance(operand, Aliased)]
        if any(map(_may_be_permuted, tensors)):
            result.set_layout(
                infer_elementwise_layout(result._value, list(map(layout_of, tensors)))
            )
    return result


def _may_be_permuted(tensor: Aliased) -> bool:
    base: Aliased | None = getattr(tensor, "_base", None)
    if base is None or tensor._accessors:
        return getattr(tensor, "_layout", None) is not None
    steps = _steps(*tensor._view)
    return any(isinstance(step.node.op, views.Permute) for step in steps) or _may_be_permuted(base)


def _replayed(view: Value, old_base: Value, new_base: Value) -> Value:
    """The same view, of a base that has since been written to."""
    if new_base is old_base:
        return view
    result = new_base
    for step in _steps(view, old_base):
        result = view.graph.add(step.node.op, [result], step.shape, step.dtype)
        result.node.detached = step.node.detached
    return result


def _written_through(view: Value, base: Value, new: Value) -> Value:
    """The base, after `new` has been written to a view of it."""
    while view is not base:
        op, source = view.node.op, view.node.input
        if isinstance(op, views.Slice):
            new = assemble.overwrite(source, op.window, new)
        elif isinstance(op, views.Permute):
            new = views.permute(new, op.inverse)
        elif isinstance(op, views.Expand):
            raise view.graph.error(
                "assignment", "cannot write to an expanded tensor; clone() it first", RuntimeError
            )
        elif isinstance(op, views.Detach):
            new = _unseen_by_gradients(source, new)
        else:
            new = views.reshape(new, source.shape)
        view = source
    return new


def _unseen_by_gradients(old: Value, new: Value) -> Value:
    """A write under no_grad or through detach changes the data, but not where gradients go."""
    if not _may_carry_gradient(old):
        return views.detach(new)
    result = pointwise.apply("substitute", old, views.detach(new))
    result.node.detached = False
    return result


def _may_carry_gradient(value: Value) -> bool:
    if value.dtype is not DType.FLOAT32:
        return False
    if placeholder := value.placeholder:
        return placeholder.is_parameter or placeholder.role is Role.INPUT
    return not (value.node.detached or isinstance(value.node.op, views.Detach))


def _steps(view: Value, base: Value) -> list[Value]:
    """The values that lead from the base to the view."""
    steps = []
    while view is not base:
        steps.append(view)
        view = view.node.input
    return steps[::-1]
