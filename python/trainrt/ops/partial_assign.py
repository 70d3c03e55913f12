"""Writes of the commit phase that change only a part of a buffer. They run in graph order."""

from trainrt.graph import Extent, Lowering, Node, Shape, numel
from trainrt.ops.effects import Write


class AssignSlice(Write):
    """Inputs: the new elements, the state. `offset` and `strides` locate them in the state."""

    kind = "assign_slice"

    def __init__(self, offset: Extent, strides: Shape) -> None:
        self.offset = offset
        self.strides = strides

    def lower(self, node: Node, kernels: Lowering) -> None:
        source, state = (kernels.read(value) for value in node.operands)
        part = state._replace(offset=self.offset, shape=source.shape, strides=self.strides)
        kernels.copy(source, part)


class AssignElements(Write):
    """Inputs: the new elements, their positions, the state. The positions must have been checked,
    since a commit must not fail halfway."""

    kind = "assign_elements"
    first_written = 2

    def lower(self, node: Node, kernels: Lowering) -> None:
        *inputs, state = (
            kernels.dense(value).regrouped((1, numel(value.shape), 1)) for value in node.operands
        )
        kernels.emit("scatter_elements", inputs, [state], adds=False)
