"""Reverse-mode differentiation. It builds only the gradients that are required."""

from collections.abc import Iterable

from trainrt.compiler.requirements import find_requirements
from trainrt.compiler.sparse_accumulation import add_sparse_gradient, is_sparse_gradient
from trainrt.graph import DType, Graph, Patch, Value
from trainrt.ops import assemble, matmul, pointwise, views


class _Gradients:
    """Sums the contributions to each value's gradient as they arrive."""

    def __init__(self) -> None:
        self._whole: dict[Value, Value] = {}
        self._patches: dict[Value, list[Patch]] = {}
        self._products: dict[Value, list[Value]] = {}
        self._sparse: dict[Value, list[Value]] = {}

    def add(self, value: Value, gradient: Value | Patch) -> None:
        if isinstance(gradient, Patch):
            self._patches.setdefault(value, []).append(gradient)
        elif value.placeholder and matmul.is_thin_product(gradient):
            self._products.setdefault(value, []).append(gradient)
        elif value.root.node.op.updates_input and is_sparse_gradient(gradient):
            self._sparse.setdefault(value, []).append(gradient)
        else:
            self._add_whole(value, gradient)

    def take(self, value: Value) -> Value | None:
        for product in matmul.merge_products(self._products.pop(value, [])):
            self._add_whole(value, product)
        whole, patches = self._whole.pop(value, None), self._patches.pop(value, None)
        for gradient in self._sparse.pop(value, ()):
            whole = whole or views.full(value.graph, value.shape, 0.0)
            whole = add_sparse_gradient(whole, gradient)
        return assemble.sum_patches(value.shape, patches, whole) if patches else whole

    def _add_whole(self, value: Value, gradient: Value) -> None:
        earlier = self._whole.get(value)
        self._whole[value] = pointwise.add(earlier, gradient) if earlier else gradient


def differentiate(graph: Graph, seeds: Iterable[tuple[Value, Value]]) -> dict[Value, Value]:
    """Append the backward pass, given (result, its cotangent) pairs.

    Returns the gradient of each trainable placeholder that a result depends on.
    """
    seeds = list(seeds)
    required = find_requirements(graph, [result for result, _ in seeds])
    outer_origin = graph.origin
    gradients = _Gradients()
    for result, cotangent in seeds:
        gradients.add(result, pointwise.cast(cotangent, DType.FLOAT32))
    for node, needs in required.items():
        graph.origin, graph.scope = node.origin, node.origin.name
        cotangents = [gradients.take(value) for value in node.outputs]
        results = node.op.gradient(node, cotangents, needs)
        for value, gradient, need in zip(node.inputs, results, needs, strict=True):
            if need and value and gradient:
                gradients.add(value, gradient)
    totals = {
        value: gradient
        for value in list(graph.placeholders)
        if value.placeholder and value.placeholder.trainable and (gradient := gradients.take(value))
    }
    graph.origin, graph.scope = outer_origin, ""
    return totals
