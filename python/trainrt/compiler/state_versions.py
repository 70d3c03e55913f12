"""Finds the values that are parts of a buffer as it stands after some slice and index writes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from trainrt.graph import Extent, Graph, Node, Value, View, numel
from trainrt.ops import assemble, views
from trainrt.ops.elements import GatherElements, ScatterElements
from trainrt.ops.indexing import Gather
from trainrt.ops.positions import make_dense_iota


@dataclass(eq=False)
class Version:
    """The contents of `state` after the writes from its initial value to here."""

    state: Value  # a placeholder, or an expanded scalar
    parent: Version | None = None  # None: nothing has been written
    written_count: Extent = 0  # of elements, by all of those writes


class Region(NamedTuple):
    """A value's elements, in row-major order, are those of `layout` in `version`."""

    version: Version
    layout: View
    sliced_at: Version  # every write since this version lies within `layout`

    @property
    def is_whole(self) -> bool:
        return self.layout.has_same_elements(make_dense_iota(self.version.state.shape))

    def is_gathered_by(self, node: Node, slot: int) -> bool:
        """True if this is input `slot` of `node`, which reads only the elements that it indexes."""
        is_gather = isinstance(node.op, Gather | GatherElements)
        return is_gather and slot == 0 and self.layout.shape == node.input.shape


@dataclass
class StateVersions:
    regions: dict[Value | None, Region] = field(default_factory=dict)
    writes: dict[Node, Version] = field(default_factory=dict)  # each with the version that it makes
    # The inputs, by slot, through which a node needs the elements of a written version.
    reads: dict[Node, dict[int, Region]] = field(default_factory=dict)


def find_state_versions(graph: Graph, states: list[Value]) -> StateVersions:
    found = StateVersions()
    regions = found.regions
    for state in states:
        version = Version(state)
        regions[state] = Region(version, make_dense_iota(state.shape), version)
    for node in graph.nodes:
        if regions.keys().isdisjoint(node.inputs):
            continue
        first_read = 0
        if source := regions.get(node.inputs[0]):
            if region := _follow_view(node, source):
                regions[node.output], first_read = region, 1
            elif region := _follow_write_back(node, source, regions.get(node.inputs[-1])):
                regions[node.output], first_read = region, 2
            elif _is_supported_write(node, source):
                count = source.version.written_count + count_written_elements(node)
                version = found.writes[node] = Version(source.version.state, source.version, count)
                regions[node.output], first_read = source._replace(version=version), 1
        for slot, value in enumerate(node.inputs[first_read:], first_read):
            if value in regions and regions[value].version.parent:
                found.reads.setdefault(node, {})[slot] = regions[value]
    return found


def count_written_elements(node: Node) -> Extent:
    """Of a scatter or an Assemble that updates its input."""
    pieces = node.operands[2 if isinstance(node.op, ScatterElements) else 1 :]
    return sum(numel(piece.shape) for piece in pieces)


def _follow_view(node: Node, source: Region) -> Region | None:
    op, layout = node.op, source.layout
    if isinstance(op, views.Detach):
        return source
    if isinstance(op, views.Reshape):  # if no strides express it, the layout keeps its shape
        return source._replace(layout=layout.reshaped(node.output.shape) or layout)
    if layout.shape != node.input.shape:
        return None
    if isinstance(op, views.Permute):
        return source._replace(layout=op.view(node, layout))
    if isinstance(op, views.Slice):
        return Region(source.version, op.view(node, layout), source.version)
    return None


def _follow_write_back(node: Node, source: Region, piece: Region | None) -> Region | None:
    """A slice that has been written to is assigned to where it came from: nothing more changes."""
    window = assemble.get_overwritten_window(node)
    if window is None or piece is None or source.layout.shape != node.input.shape:
        return None
    if not piece.layout.has_same_elements(source.layout.cut(window)):
        return None
    version = piece.version
    while version is not source.version:
        if version is piece.sliced_at or version.parent is None:
            return None
        version = version.parent
    return source._replace(version=piece.version)


def _is_supported_write(node: Node, source: Region) -> bool:
    is_strided = source.layout.shape == node.input.shape
    if isinstance(node.op, ScatterElements):
        return is_strided or node.input.rank == 1
    return is_strided and isinstance(node.op, assemble.Assemble) and node.op.updates_input
