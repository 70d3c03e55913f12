"""Chooses each convolution's kernel, how threads share it, and what is prepared only once."""

from collections import Counter
from collections.abc import Sequence

from trainrt.compiler import rules
from trainrt.compiler.convolution_kernels import fastest_kernel
from trainrt.compiler.image_blocks import chained_origin
from trainrt.compiler.target import Target
from trainrt.graph import Cut, Graph, Node, Phase, Role, Value, numel
from trainrt.ops import views
from trainrt.ops.effects import written_state
from trainrt.ops.image.block import FoldNorm
from trainrt.ops.image.convolution import (
    Convolution,
    ConvolutionPass,
    ConvolutionWeights,
    Typical,
    pack_filters,
    zero_padded,
)
from trainrt.ops.image.layout import image_shape
from trainrt.ops.pointwise import Pointwise


def choose_convolution_kernels(graph: Graph, target: Target) -> None:
    if not any(isinstance(node.op, ConvolutionPass) for node in graph.nodes):
        return
    written = set(written_state(graph))

    # A pullback keeps folded filters in its own arena, where a later call cannot change them.
    kept = {v for n in graph.nodes if n.phase is Phase.PULLBACK for v in n.operands}

    def is_constant(value: Value) -> bool:
        if value.placeholder:
            return value.placeholder.role is Role.STATE and value not in written
        return value.node.phase is Phase.PREPARE

    def choose(node: Node) -> Sequence[Value] | None:
        op = node.op
        folds = isinstance(op, FoldNorm) and node.output not in kept
        if folds and all(map(is_constant, node.operands)):
            node.phase = Phase.PREPARE
        if not isinstance(op, ConvolutionPass):
            return None
        # oneDNN would split a weight gradient's batch too, but with a barrier that never yields.
        may_split = not target.stock or isinstance(op, ConvolutionWeights)
        op.splits_batch = may_split and _splits_batch(node, op)
        constant = not isinstance(op, ConvolutionWeights) and is_constant(node.operands[1])
        op.kernel = "convolution" if target.stock else fastest_kernel(node, op, constant)
        if isinstance(op, ConvolutionWeights) and not op.source_has_planes:
            _skip_unread_pixels(node, op)
        if op.kernel == "convolution":
            op.library_threads = not op.splits_batch
            if constant:
                _pack(node, op)
        return None

    graph.rewrite(choose)
    _fuse_rectifiers(graph)


def _fuse_rectifiers(graph: Graph) -> None:
    """Our kernels apply a ReLU as they store. oneDNN's would turn NaN into zero."""
    readers = Counter(value for node in graph.nodes for value in node.inputs)

    def fuse(node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, Pointwise) or node.op.kind != "relu":
            return None
        before = node.input.node
        if not isinstance(before.op, Convolution) or before.op.kernel == "convolution":
            return None
        if readers[node.input] > 1 or before.op.rectifies or before.phase is not node.phase:
            return None
        before.op.rectifies = True
        before.origin = chained_origin(before, range(3), node, ())
        return [node.input]

    graph.rewrite(fuse)


def _splits_batch(node: Node, op: ConvolutionPass) -> bool:
    """Unless the filters are larger than the images: then the threads divide the filters, and need
    no copy each of them or of their gradient."""
    env, threads = node.graph.env, node.graph.threads
    if threads == 1:
        return True
    size = numel(op.geometry.filters)
    moved = sum(numel(image.shape) for image in op.images(node))
    large = env.at_least(size, rules.LARGE_WEIGHT) and env.at_least(threads * size, moved)
    return not large and env.at_least(node.input.shape[0], threads)


def _skip_unread_pixels(node: Node, op: ConvolutionWeights) -> None:
    """A strided 1×1 filter's gradient gets only the pixels that the stride picks. That makes one
    long row for `tap_products`, and oneDNN 3.13 would corrupt memory if there are few channels."""
    (x, g), geometry = node.operands, op.geometry
    if not (geometry.is_pointwise and geometry.is_strided):
        return
    extents = tuple(n + 2 * p for n, p in zip(x.shape[1:-1], geometry.padding, strict=True))
    picks = [Cut(axis, 0, g.shape[axis], step) for axis, step in enumerate(geometry.stride, 1)]
    node.inputs = (views.cut(zero_padded(x, geometry.padding, extents), *picks), g)
    op.geometry = geometry._replace(stride=geometry.kernel, padding=(0,) * len(picks))


def _pack(node: Node, op: ConvolutionPass) -> None:
    graph = node.graph
    x, y = (graph.env.hints.of(image_shape(image.shape)) for image in op.images(node))
    batch = max(x[0] // graph.threads if op.splits_batch else x[0], 1)
    threads = graph.threads if op.library_threads else 1
    op.packed = Typical((batch, *x[1:]), (batch, *y[1:]), threads)
    packed = pack_filters(node.operands[1], op)
    packed.node.phase = Phase.PREPARE
    node.inputs = (node.input, packed, *node.inputs[2:])
