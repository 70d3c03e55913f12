"""Keeps gradients correct when traced code changes a parameter's `requires_grad`."""

from typing import Any

from trainrt.graph import Node, Value
from trainrt.ops import views
from trainrt.runtime import Storage


class ParameterReads:
    """The values through which a trace reads the parameters that the optimizer holds.

    As in PyTorch, a read passes a gradient to its parameter only if `requires_grad` is set both at
    that read and when forward ends. While the flag does not change, the graph gets no extra node.
    """

    def __init__(
        self, parameters: list[tuple[Any, Value]], placeholders: dict[Storage, Value]
    ) -> None:
        """Both arguments are the trace's own, and are updated in place."""
        self._parameters = parameters
        self._placeholders = placeholders
        self._detached_values: dict[Storage, Value] = {}

    def get_value(self, parameter: Any) -> Value:
        storage = parameter.storage
        value = self._placeholders[storage]
        assert value.placeholder
        if parameter.requires_grad == value.placeholder.trainable:
            return value
        if parameter.requires_grad:
            value.placeholder.trainable = True
            self._detached_values[storage] = value
            replacement = self._placeholders[storage] = _detach_earlier_reads(value)
            self._parameters[:] = [
                (p, replacement if v is value else v) for p, v in self._parameters
            ]
            return replacement
        if storage not in self._detached_values:
            self._detached_values[storage] = views.detach(value)
        return self._detached_values[storage]

    def exclude_frozen_parameters(self) -> None:
        for parameter, value in self._parameters:
            if value.placeholder and not parameter.requires_grad:
                value.placeholder.trainable = False


def _detach_earlier_reads(value: Value) -> Value:
    """Nodes and tensors already hold a placeholder's `value`, so it becomes the output of a detach.
    Returns the placeholder's new value."""
    graph, placeholder_node = value.graph, value.node
    replacement = Value(placeholder_node, value.shape, value.dtype)
    placeholder_node.outputs = (replacement,)
    graph.placeholders[graph.placeholders.index(value)] = replacement
    value.node = Node(graph, views.Detach(), (replacement,))
    value.node.outputs = (value,)
    readers = (index for index, node in enumerate(graph.nodes) if value in node.inputs)
    graph.nodes.insert(next(readers, len(graph.nodes)), value.node)
    return replacement
