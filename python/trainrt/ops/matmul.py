"""Matrix products."""

from collections.abc import Sequence

from trainrt.graph import (
    Dim,
    DType,
    Extent,
    Gradients,
    Labels,
    Lowering,
    Node,
    Op,
    Shape,
    Value,
    View,
    numel,
)
from trainrt.ops import assemble, pointwise, reduction, views
from trainrt.ops.broadcasting import broadcast_labels, broadcast_shapes

PANEL_COLUMNS, PANEL_ROWS = 64, 16  # as in fused/small_gemm.hpp


class Linear(Op):
    """x [..., K] times one matrix, plus a bias. The matrix is [N, K] if `transposed`, or [K, N].

    Inputs: x, the matrix, the bias.
    """

    kind = "linear"

    def __init__(self, transposed: bool, packed: bool = False) -> None:
        self.transposed = transposed
        self.packed = packed  # the matrix has been through Pack

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        (x, matrix, *_), (g,) = node.operands, cotangents
        assert g
        # The bias comes first, so that its sum fuses with whatever computed g.
        bias = reduction.sum_to(g, g.shape[-1:]) if needs[2] else None
        weights = (_outer_sum(g, x) if self.transposed else _outer_sum(x, g)) if needs[1] else None
        data = linear(g, matrix, transposed=not self.transposed) if needs[0] else None
        return [data, weights, bias]

    def labels(self, node: Node) -> Labels:
        rows = range(node.input.rank - 1)
        return [rows, (), ()], [rows]

    def work(self, node: Node) -> Extent:
        # Reading the matrix takes as long as several rows do.
        rows = numel(node.input.shape[:-1]) + 8
        return 2 * rows * node.input.shape[-1] * node.output.shape[-1]

    def flops(self, node: Node) -> Extent:
        return 2 * numel(node.output.shape) * node.input.shape[-1]

    def lower(self, node: Node, kernels: Lowering) -> None:
        x, matrix, bias = node.input, node.operands[1], node.inputs[2]
        a = _rows_matrix(kernels, x)
        b = kernels.read(matrix) if self.packed else _matrix(kernels, matrix, matrix.shape)
        kernels.emit(
            "matmul",
            [
                a,
                b.transposed() if self.transposed and not self.packed else b,
                bias and kernels.dense(bias),
            ],
            [kernels.write(node.output).regrouped((a.shape[0], node.output.shape[-1]))],
            packed=self.packed,
            stock=self.library_threads,
            varying="m" if _varies_widely(a.shape[0]) else "",
        )


class OuterSum(Op):
    """The sum, over all rows, of the outer products of a [..., M] and b [..., N]."""

    kind = "outer_sum"

    def labels(self, node: Node) -> Labels:
        rows = range(node.input.rank - 1)
        return [rows, rows], [()]

    def work(self, node: Node) -> Extent:
        return 2 * numel(node.input.shape) * node.output.shape[1]

    flops = work

    def lower(self, node: Node, kernels: Lowering) -> None:
        a, b = (_rows_matrix(kernels, value) for value in node.operands)
        kernels.emit(
            "matmul",
            [a.transposed(), b, None],
            [kernels.write(node.output)],
            packed=False,
            stock=self.library_threads,
            varying="k" if _varies_widely(a.shape[0]) else "",
        )


class BatchMatmul(Op):
    """a [..., M, K] times b [..., K, N], with the leading axes broadcast."""

    kind = "matmul"

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        (a, b), (g,) = node.operands, cotangents
        assert g
        return [
            reduction.sum_to(matmul(g, views.transpose(b)), a.shape) if needs[0] else None,
            reduction.sum_to(matmul(views.transpose(a), g), b.shape) if needs[1] else None,
        ]

    def labels(self, node: Node) -> Labels:
        leading = tuple(value.shape[:-2] for value in node.operands)
        return broadcast_labels(leading, node.output.shape[:-2])

    def work(self, node: Node) -> Extent:
        return 2 * numel(node.output.shape) * node.input.shape[-1]

    flops = work

    def lower(self, node: Node, kernels: Lowering) -> None:
        batch = node.output.shape[:-2]
        a, b = (_matrix(kernels, v, v.shape).expanded(batch + v.shape[-2:]) for v in node.operands)
        kernels.emit(
            "matmul",
            [a, b, None],
            [kernels.write(node.output)],
            packed=False,
            stock=self.library_threads,
            varying="",
        )


class Pack(Op):
    """A matrix in the layout that oneDNN's matmul reads without copying it at every call."""

    kind = "pack"

    def __init__(self, transposed: bool) -> None:
        self.transposed = transposed

    def lower(self, node: Node, kernels: Lowering) -> None:
        matrix = _matrix(kernels, node.input, node.input.shape)
        source = matrix.transposed() if self.transposed else matrix
        kernels.emit("pack", [source], [kernels.write(node.output)])


def linear(x: Value, matrix: Value, bias: Value | None = None, *, transposed: bool = True) -> Value:
    graph = x.graph
    for name, value in ("input", x), ("weight", matrix), ("bias", bias):
        if value:
            pointwise.require_float("linear", name, value)
    if matrix.rank != 2:
        raise graph.error("linear", f"expected a weight with 2 axes, got shape {matrix.sizes}")
    inner, outer = matrix.shape[::-1] if transposed else matrix.shape
    if x.rank == 0 or not graph.env.equal(x.shape[-1], inner):
        raise graph.error(
            "linear",
            f"expected an input whose last axis is {graph.env.hints[inner]}, got shape {x.sizes}; "
            "reshape the input or change in_features",
        )
    if bias and not graph.env.equal_shapes(bias.shape, (outer,)):
        return pointwise.add(linear(x, matrix, transposed=transposed), bias)
    return graph.add(Linear(transposed), [x, matrix, bias], (*x.shape[:-1], outer), DType.FLOAT32)


def matmul(a: Value, b: Value) -> Value:
    graph = a.graph
    pointwise.require_float("matmul", "left operand", a)
    pointwise.require_float("matmul", "right operand", b)
    if not (a.rank and b.rank and graph.env.equal(a.shape[-1], b.shape[-min(2, b.rank)])):
        raise graph.error(
            "matmul",
            f"cannot multiply {a.sizes} by {b.sizes}: the first one's last axis must equal the "
            "second one's last but one; transpose or reshape an operand",
        )
    if b.rank == 1:
        return views.reshape(matmul(a, views.unsqueeze(b, 1)), a.shape[:-1])
    if b.rank == 2:
        # Seen through, x @ w.T gives w a gradient in its own layout.
        if isinstance(b.node.op, views.Permute) and not b.node.detached:
            return linear(a, b.node.input)
        return linear(a, b, transposed=False)
    if a.rank == 1:
        return views.reshape(matmul(views.unsqueeze(a, 0), b), b.shape[:-2] + b.shape[-1:])
    batch = broadcast_shapes(graph, "matmul", [a.shape[:-2], b.shape[:-2]])
    return graph.add(BatchMatmul(), [a, b], (*batch, a.shape[-2], b.shape[-1]), DType.FLOAT32)


def pack(matrix: Value, transposed: bool) -> Value:
    inner, outer = matrix.shape[::-1] if transposed else matrix.shape
    panels = (outer + PANEL_COLUMNS - 1) // PANEL_COLUMNS
    rows = (inner + PANEL_ROWS - 1) // PANEL_ROWS * PANEL_ROWS
    return matrix.graph.add(Pack(transposed), [matrix], (panels, rows, PANEL_COLUMNS), matrix.dtype)


def is_thin_product(gradient: Value) -> bool:
    """True for a weight gradient from so few rows that writing it out is much of its cost."""
    if not isinstance(gradient.node.op, OuterSum):
        return False
    factors = sum(numel(value.shape) for value in gradient.node.operands)
    return gradient.graph.env.at_least(4 * numel(gradient.shape), factors)


def merge_products(products: Sequence[Value]) -> list[Value]:
    """The same sum in fewer terms. A cell unrolled over time gets one product for all steps."""
    alike: dict[Shape, list[Value]] = {}
    for product in products:
        alike.setdefault(product.node.input.shape, []).append(product)
    merged = []
    for group in alike.values():
        if len(group) <= 2:
            merged += group
            continue
        group[0].graph.origin = group[0].node.origin
        factors = zip(*[product.node.operands for product in group], strict=True)
        merged.append(_outer_sum(*[assemble.concatenate(f, 0, stacked=True) for f in factors]))
    return merged


def _outer_sum(a: Value, b: Value) -> Value:
    return a.graph.add(OuterSum(), [a, b], (a.shape[-1], b.shape[-1]), DType.FLOAT32)


def _varies_widely(extent: Extent) -> bool:
    return isinstance(extent, Dim) and extent.degree > 1


def _rows_matrix(kernels: Lowering, value: Value) -> View:
    return _matrix(kernels, value, (numel(value.shape[:-1]), value.shape[-1]))


def _matrix(kernels: Lowering, value: Value, shape: Shape) -> View:
    """The value reshaped so that it is row-major or column-major along its last two axes."""
    view = kernels.read(value).reshaped(shape)
    if view and view.is_stored:
        steps = [step for n, step in zip(shape[-2:], view.strides[-2:], strict=True) if n != 1]
        if 0 not in steps and (1 in steps or not steps):
            return view
    return kernels.dense(value).regrouped(shape)
