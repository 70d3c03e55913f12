"""Finds which ops are required for backward, and which of their gradients are needed."""

from collections.abc import Iterable

from trainrt.graph import DType, Graph, Node, Origin, Value

_DIFFERENTIABLE = (DType.FLOAT32, DType.BFLOAT16)
_NOTHING_TRAINS = "nothing at or before it trains"


def find_requirements(graph: Graph, results: Iterable[Value]) -> dict[Node, list[bool]]:
    """For each op on a path from a trainable placeholder to a result, the inputs on such a path.

    Each op's origin records its configuration and the reason.
    """
    varying: set[Value | None] = {
        value for value in graph.placeholders if value.placeholder and value.placeholder.trainable
    }
    candidates: dict[Node, list[bool]] = {}
    for node in graph.nodes:
        origin = node.origin
        if not origin.reason:
            origin.reason = "it runs under no_grad" if node.detached else _NOTHING_TRAINS
        if node.detached or varying.isdisjoint(node.inputs):
            continue
        needs = [v in varying and node.op.differentiable(i) for i, v in enumerate(node.inputs)]
        if any(needs):
            origin.reason = "no gradient reaches it"
            candidates[node] = needs
            varying.update([value for value in node.outputs if value.dtype in _DIFFERENTIABLE])

    wanted: set[Value | None] = varying.intersection(results)
    required = {}
    for node, needs in reversed(candidates.items()):
        if not wanted.isdisjoint(node.outputs):
            required[node] = needs
            wanted.update([value for value, need in zip(node.inputs, needs, strict=True) if need])
    for node in graph.nodes:
        _record_configuration(node, required.get(node))
    return required


def _record_configuration(node: Node, needs: list[bool] | None) -> None:
    """An origin may have several nodes. What counts is the values that they take from outside."""
    chain_varies = False
    for origin, taken in node.origin.parts or [(node.origin, range(len(node.inputs)))]:
        if origin is not node.origin:
            origin.reason = _NOTHING_TRAINS if needs else node.origin.reason
        if chain_varies:
            origin.backward |= {"data"}
        _record_part(origin, taken, node, needs)
        chain_varies = bool(needs and origin.backward)


def _record_part(
    origin: Origin, taken: Iterable[int], node: Node, needs: list[bool] | None
) -> None:
    slots = node.op.weight_slots
    for slot, value in enumerate(node.inputs):
        if slot not in taken or value is None:
            continue
        if value.node.origin is origin and not value.placeholder:
            continue
        is_weight = _is_parameter(value) if slots is None else slot in slots
        origin.has_weights |= is_weight
        if needs and needs[slot]:
            origin.backward |= {"weights" if is_weight else "data"}
    if len(origin.backward) == 2:
        origin.reason = "it trains, and so does something before it"
    elif "weights" in origin.backward:
        origin.reason = "it trains, and nothing before it does"
    elif origin.backward and origin.has_weights:
        origin.reason = "its weights are frozen, but something before it trains"
    elif origin.backward:
        origin.reason = "something before it trains"


def _is_parameter(value: Value) -> bool:
    placeholder = value.root.placeholder
    return placeholder is not None and placeholder.is_parameter and not placeholder.is_argument
