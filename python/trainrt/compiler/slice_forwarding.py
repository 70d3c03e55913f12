"""Reads a slice of a buffer after a few slice writes, as a key-value cache does, without a log.

The slice of the unchanged buffer is copied, and the parts of the writes that overlap it are applied
to the copy. Slices of the buffer's gradient are read in the same way.
"""

from collections import defaultdict

from trainrt.compiler.state_versions import StateVersions
from trainrt.graph import Cut, Extent, Graph, Node, Phase, Value, Window, numel
from trainrt.ops import pointwise, views
from trainrt.ops.assemble import Assemble

# Each read repeats the writes before it, so many of both would make a quadratic number of nodes.
_MAX_WRITE_COUNT = 8


def forward_written_slices(graph: Graph, found: StateVersions) -> None:
    forwarded: dict[Value, Value | None] = {}
    copied_counts: dict[Value, Extent] = defaultdict(int)  # of elements, for each buffer

    def forward_value(value: Value) -> Value | None:
        node = value.node
        if value not in forwarded:
            if isinstance(node.op, views.Slice):
                forwarded[value] = _read_slice(node.input, node.op.window)
            elif node.op.is_view and (source := forward_value(node.input)):
                forwarded[value] = graph.add(node.op, [source], value.shape, value.dtype)
        return forwarded.get(value)

    def forward_inputs(node: Node) -> None:
        if node.phase is Phase.COMMIT:
            graph.phase = Phase.COMPUTE
        inputs = list(node.inputs)
        for slot, region in found.reads.get(node, {}).items():
            value = inputs[slot]
            if value is None or region.is_gathered_by(node, slot):
                continue
            state = region.version.state
            total = copied_counts[state] + (0 if value in forwarded else numel(value.shape))
            # Beyond that, one copy of the whole buffer is smaller.
            if graph.env.at_least(numel(state.shape), total) and (copy := forward_value(value)):
                inputs[slot], copied_counts[state] = copy, total
        node.inputs = tuple(inputs)

    graph.rewrite(forward_inputs)


def _read_slice(version: Value, window: Window) -> Value | None:
    """None unless `version` is its initial value after a few slice writes, all with steps of 1."""
    writes: list[tuple[Assemble, Window, Value]] = []  # the latest first
    while not (version.placeholder or isinstance(version.node.op, views.Expand)):
        op, pieces = version.node.op, version.node.operands[1:]
        if isinstance(op, Assemble) and len(writes) + len(pieces) <= _MAX_WRITE_COUNT:
            writes += [(op, *pair) for pair in zip(op.windows[1:], pieces, strict=True)][::-1]
        elif not isinstance(op, views.Detach):
            return None
        version = version.node.input
    windows = [window, *[written for _, written, _ in writes]]
    if any(cut.step != 1 for cuts in windows for cut in cuts):
        return None
    result = pointwise.copy(views.cut(version, *window))
    for op, written, piece in reversed(writes):
        if overlap := _find_overlap(version, window, written):
            inputs = [result, views.cut(piece, *overlap[1])]
            update = Assemble(((), overlap[0]), op.how)
            result = version.graph.add(update, inputs, result.shape, result.dtype)
    return result


def _find_overlap(whole: Value, first: Window, second: Window) -> tuple[Window, Window] | None:
    """The intersection of two windows of `whole`, as a window of each. None if it is empty."""
    env = whole.graph.env
    overlaps: tuple[list[Cut], list[Cut]] = ([], [])
    ranks = [0, 0]  # the axes of each window so far
    for axis, extent in enumerate(whole.shape):
        cuts = [
            next((cut for cut in window if cut.axis == axis), Cut(axis, 0, extent))
            for window in (first, second)
        ]
        starts = [cut.start for cut in cuts]
        stops = [cut.start + (1 if cut.size is None else cut.size) for cut in cuts]
        start = starts[0] if env.at_least(*starts) else starts[1]
        stop = stops[1] if env.at_least(*stops) else stops[0]
        if env.at_least(start, stop):
            return None
        size: Extent | None = None if any(cut.size is None for cut in cuts) else stop - start
        for side, cut in enumerate(cuts):
            if cut.size is not None:
                if (start, size) != (cut.start, cut.size):
                    overlaps[side].append(Cut(ranks[side], start - cut.start, size))
                ranks[side] += 1
    return tuple(overlaps[0]), tuple(overlaps[1])
