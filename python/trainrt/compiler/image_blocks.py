"""Merges the ops between convolutions, and chooses what backward keeps of them."""

from collections import Counter
from collections.abc import Callable, Sequence

from trainrt.compiler.target import Target
from trainrt.graph import Graph, Node, Origin, Role, Value, numel
from trainrt.ops import views
from trainrt.ops.image.block import ACTIVATION, Block, BlockBackward, FoldNorm, Slot, block
from trainrt.ops.image.convolution import Convolution, ConvolutionWeights, convolve
from trainrt.ops.pointwise import Pointwise

# An activation with this many elements has left the cache by the time that backward reads it.
ELEMENTS_TO_RECOMPUTE = 500_000

# Says whether a node may do the work of the one that computes a value.
type _Absorbs = Callable[[Value], bool]


def fold_norms(graph: Graph, target: Target) -> None:
    """A frozen norm with running statistics becomes part of the frozen convolution before it."""
    _merge(graph, target, _fold)


def fuse_image_blocks(graph: Graph, target: Target) -> None:
    """A norm, a residual, an activation and max pooling become one pass over the image."""
    _merge(graph, target, _fuse)


def recompute_block_outputs(graph: Graph, target: Target) -> None:
    """Backward keeps a block's input anyway, so the next convolution's weight gradient gets the
    block's output by running it again. That halves what a network keeps."""
    kept = {node.input for node in graph.nodes if isinstance(node.op, BlockBackward)}

    def recompute(node: Node) -> None:
        if not isinstance(node.op, ConvolutionWeights):
            return
        y, before = node.input, node.input.node
        if not isinstance(before.op, Block) or before.input not in kept:
            return
        settings = before.op.settings
        if settings.pooling or before.inputs[Slot.RESIDUAL]:
            return
        if graph.env.at_least(numel(y.shape), ELEMENTS_TO_RECOMPUTE):
            graph.origin = before.origin
            node.inputs = (block(before.inputs, settings, y.shape[1:-1]), *node.inputs[1:])

    if kept:
        graph.rewrite(recompute)


def _merge(graph: Graph, target: Target, rule: Callable[[Node, _Absorbs], Value | None]) -> None:
    if target.stock or not any(isinstance(node.op, Block) for node in graph.nodes):
        return
    # Views that nothing reads are left over from moving the permutations.
    readers: Counter[Value | None] = Counter()
    live = []
    for node in reversed(graph.nodes):
        if not node.op.is_view or readers[node.output]:
            readers.update(node.inputs)
            live.append(node)
    graph.nodes = live[::-1]
    absorbed: set[Node] = set()

    def visit(node: Node) -> Sequence[Value] | None:
        candidates: list[Node] = []

        def absorbs(value: Value) -> bool:
            candidates[:] = [value.node]
            return readers[value] == 1 and value.node.detached == node.detached

        merged = rule(node, absorbs)
        if merged is None:
            return None
        absorbed.update(candidates)
        readers[merged] = readers[node.output]
        return [merged]

    graph.rewrite(visit)
    graph.nodes = [node for node in graph.nodes if node not in absorbed]


def _fold(node: Node, absorbs: _Absorbs) -> Value | None:
    if not isinstance(node.op, Block) or node.op.settings.pooling:
        return None
    before = node.input.node
    if not isinstance(before.op, Convolution):
        return None
    weights = [before.inputs[1], *node.inputs[Slot.MEAN : Slot.SLOPE], before.inputs[2]]
    if not all(_is_frozen(v, node) for v in weights if v) or not absorbs(node.input):
        return None
    graph, geometry = node.graph, before.op.geometry
    node.origin.has_weights = bool(node.inputs[Slot.WEIGHT])
    _chain(before, range(3), node, ())
    shapes = [geometry.filters, geometry.filters[:1]]
    origin, graph.origin = graph.origin, before.origin
    filters, bias = graph.add_node(FoldNorm(node.op.settings.eps), weights, shapes)
    graph.origin = origin
    return convolve(before.input, filters, bias, geometry, node.output.shape[1:-1])


def _is_frozen(value: Value, reader: Node) -> bool:
    placeholder = value.placeholder
    if placeholder is None or placeholder.role is not Role.STATE:
        return False
    return reader.detached or not placeholder.trainable


def _fuse(node: Node, absorbs: _Absorbs) -> Value | None:
    if isinstance(node.op, Block):
        return _fuse_pooling(node, node.op, absorbs) if node.op.settings.pooling else None
    if not isinstance(node.op, Pointwise):
        return None
    for position, value in enumerate(node.operands[: 2 if node.op.kind == "add" else 1]):
        before = value.node
        if not isinstance(before.op, Block) or before.op.settings.pooling:
            continue
        inputs = list(before.inputs)
        if any(inputs[ACTIVATION]) or value.shape != node.output.shape or not absorbs(value):
            continue
        taken: Sequence[int]
        if node.op.kind == "add":
            residual = node.operands[1 - position]
            if inputs[Slot.RESIDUAL] or residual.shape != value.shape:
                continue
            inputs[Slot.RESIDUAL], taken = residual, [Slot.RESIDUAL]
        else:
            activation = _activation(node)
            # Backward could not tell the sign of a sum with a residual from a sloped output.
            if not activation or (activation[0] and inputs[Slot.RESIDUAL]):
                continue
            inputs[ACTIVATION], taken = activation, _slope_slots(node)
        _chain(before, range(Slot.SLOPE), node, taken)
        return block(inputs, before.op.settings, value.shape[1:-1])
    return None


def _fuse_pooling(node: Node, op: Block, absorbs: _Absorbs) -> Value | None:
    before = node.input.node
    if not absorbs(node.input):
        return None
    if isinstance(before.op, Block):
        if before.op.settings.pooling or before.inputs[Slot.RESIDUAL]:
            return None
        inputs, settings = before.inputs, before.op.settings._replace(pooling=op.settings.pooling)
        _chain(before, range(Slot.SLOPE), node, ())
    elif activation := _activation(before):
        inputs, settings = (before.input, None, None, None, None, *activation), op.settings
        _chain(before, [Slot.X, *_slope_slots(before)], node, ())
    else:
        return None
    return block(inputs, settings, node.output.shape[1:-1])


def _activation(node: Node) -> list[Value | None] | None:
    """The slope and the bounds with which a block computes the node."""
    if not isinstance(node.op, Pointwise) or node.input.shape != node.output.shape:
        return None
    kind, channels = node.op.kind, node.output.shape[-1:]
    if kind == "relu":
        return [None, node.graph.literal(0.0), None]
    if kind == "hardtanh":
        return [None, *node.operands[1:]]
    if kind in ("prelu", "leaky_relu"):
        slope = node.operands[1]
        if slope.rank <= 1 and numel(slope.shape) in (1, *channels):
            return [views.expand(slope, channels), None, None]
    return None


def _slope_slots(node: Node) -> Sequence[int]:
    return [Slot.SLOPE] if node.op.kind == "prelu" else []


def _chain(first: Node, first_slots: Sequence[int], second: Node, slots: Sequence[int]) -> None:
    """New nodes stand for both ops."""
    second.graph.origin = chained_origin(first, first_slots, second, slots)


def chained_origin(
    first: Node, first_slots: Sequence[int], second: Node, slots: Sequence[int]
) -> Origin:
    """For a node that does the work of two ops, each of which keeps its own row in the plan."""
    origin = Origin(first.origin.name, first.origin.kind, traced=False)
    origin.parts = [*(first.origin.parts or [(first.origin, first_slots)]), (second.origin, slots)]
    return origin
