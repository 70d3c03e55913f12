"""Makes a write to a part of a large buffer cost what it touches.

As traced, the write makes a new version of the whole buffer, which the commit copies back. Here
the writes become a *log* of positions and elements. The commit applies the log, so the buffer
still changes only if the call succeeds, and a read after a write looks its positions up in the log
first. The gradient of a written buffer, which starts as zeros, is logged in the same way.

Like every pass after `differentiate`, this one adds no constants: variants that share an
executable pack their own constants without running this pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from trainrt.compiler import rules
from trainrt.compiler.simplify import remove_dead_nodes
from trainrt.compiler.slice_forwarding import forward_written_slices
from trainrt.compiler.state_versions import (
    StateVersions,
    Version,
    count_written_elements,
    find_state_versions,
)
from trainrt.compiler.target import Target
from trainrt.graph import DType, Extent, Graph, Node, Phase, Role, Value, View, numel
from trainrt.ops import assemble, elements, pointwise, views
from trainrt.ops.effects import Assign, CheckAssigned, Write
from trainrt.ops.partial_assign import AssignElements, AssignSlice
from trainrt.ops.positions import make_positions, match_positions


def log_partial_writes(graph: Graph, target: Target) -> None:
    if not any(node.op.updates_input for node in graph.nodes):
        return
    states = [value for value in graph.placeholders if _is_large_state(value)]
    written = {version.state for version in find_state_versions(graph, states).writes.values()}
    if not written:
        return
    sizes = {numel(state.shape) for state in written}
    zeros = [
        node.output
        for node in graph.nodes
        if isinstance(node.op, views.Expand)
        and not node.input.rank
        and numel(node.output.shape) in sizes
    ]
    roots = [state for state in states if state in written] + zeros
    forward_written_slices(graph, find_state_versions(graph, roots))
    remove_dead_nodes(graph, target)
    graph.rewrite(_Rewriter(graph, find_state_versions(graph, roots)).rewrite_node)
    remove_dead_nodes(graph, target)


def _is_large_state(value: Value) -> bool:
    assert value.placeholder
    return (
        value.placeholder.role is Role.STATE
        and value.dtype is not DType.BFLOAT16
        and value.graph.env.at_least(numel(value.shape), rules.MIN_LOGGED_STATE_SIZE)
    )


class _Log(NamedTuple):
    positions: Value
    elements: Value  # where a position repeats, its last element counts
    commit_op: Write  # applies the latest write alone
    commit_inputs: tuple[Value, ...]


class _Rewriter:
    def __init__(self, graph: Graph, found: StateVersions) -> None:
        self._graph, self._found = graph, found
        self._logs: dict[Version, _Log] = {}
        # The assignments of a written version to its own buffer, and the checks of those.
        self._commits = {
            node: region.version
            for node, slots in found.reads.items()
            if (region := slots.get(0))
            and region.is_whole
            and (
                isinstance(node.op, CheckAssigned)
                or (isinstance(node.op, Assign) and node.inputs[1] is region.version.state)
            )
        }
        self._logged_states: set[Value] = set()
        self._states_read_from_log: set[Value] = set()
        self._choose_states()

    def rewrite_node(self, node: Node) -> Sequence[Value] | None:
        graph, found = self._graph, self._found
        if node.phase is Phase.COMMIT:
            graph.phase = Phase.COMPUTE
        version = self._commits.get(node)
        if version and version.state in self._logged_states:
            if isinstance(node.op, Assign):
                self._commit_log(version)
                return []
            written = self._read_positions(version, self._logs[version].positions)
            node.inputs = (written, *node.inputs[1:])
            return None

        inputs, gathered = list(node.inputs), None
        for slot, region in found.reads.get(node, {}).items():
            if region.version.state not in self._states_read_from_log:
                continue
            if region.is_gathered_by(node, slot):
                gathered = region
            else:
                value = inputs[slot]
                assert value
                positions = views.reshape(make_positions(graph, region.layout), value.shape)
                inputs[slot] = self._read_positions(region.version, positions)
        node.inputs = tuple(inputs)
        if gathered:
            table = make_positions(graph, gathered.layout)
            positions = graph.add(node.op, [table, *inputs[1:]], node.output.shape, DType.INT64)
            return [self._read_positions(gathered.version, positions)]
        if (version := found.writes.get(node)) and version.state in self._logged_states:
            self._logs[version] = self._extend_log(node, version)
        return None

    def _choose_states(self) -> None:
        """Use a log only where that is cheaper than a copy of the buffer."""
        write_costs: dict[Value, Extent] = defaultdict(int)
        read_costs: dict[Value, Extent] = defaultdict(int)
        for node, version in self._found.writes.items():
            # An addition looks its positions up in the log.
            count = version.written_count if _is_addition(node) else count_written_elements(node)
            write_costs[version.state] += count
        for node, slots in self._found.reads.items():
            if node not in self._commits:
                for slot, region in slots.items():
                    gathers = region.is_gathered_by(node, slot)
                    count = numel(node.output.shape if gathers else region.layout.shape)
                    read_costs[region.version.state] += count + region.version.written_count
        env, factor = self._graph.env, rules.LOGGED_ELEMENT_COST
        for state, cost in write_costs.items():
            if env.at_least(numel(state.shape), factor * cost):
                self._logged_states.add(state)
                if env.at_least(numel(state.shape), factor * read_costs[state]):
                    self._states_read_from_log.add(state)

    def _extend_log(self, node: Node, version: Version) -> _Log:
        assert version.parent
        layout, op = self._found.regions[node.input].layout, node.op
        if isinstance(op, elements.ScatterElements):
            positions = _flatten(_find_scatter_positions(node, op, layout))
            written = _flatten(node.operands[2])
        else:
            assert isinstance(op, assemble.Assemble)
            parts = [make_positions(self._graph, layout.cut(window)) for window in op.windows[1:]]
            positions = assemble.concatenate(list(map(_flatten, parts)), 0)
            written = assemble.concatenate(list(map(_flatten, node.operands[1:])), 0)
        if _is_addition(node):  # every duplicate gets the total, which is summed in the same order
            last = match_positions(positions, positions)
            previous = self._read_positions(version.parent, positions)
            totals = elements.scatter(previous, 0, last, written, adds=True)
            written = elements.gather(totals, 0, last)
        commit_op: Write = AssignElements()
        commit_inputs: tuple[Value, ...] = (written, positions)
        if (window := assemble.get_overwritten_window(node)) is not None:
            part = layout.cut(window)
            commit_op, commit_inputs = AssignSlice(part.offset, part.strides), (node.operands[1],)
        if earlier := self._logs.get(version.parent):
            positions = assemble.concatenate([earlier.positions, positions], 0)
            written = assemble.concatenate([earlier.elements, written], 0)
        return _Log(positions, written, commit_op, commit_inputs)

    def _read_positions(self, version: Version, positions: Value) -> Value:
        queries = _flatten(positions)
        if version.state.placeholder:
            result = elements.gather(_flatten(version.state), 0, queries)
        else:
            result = views.expand(version.state.node.input, queries.shape)
        if version.parent:
            log = self._logs[version]
            candidates = assemble.concatenate([log.elements, result], 0)
            result = elements.gather(candidates, 0, match_positions(queries, log.positions))
        return views.reshape(result, positions.shape)

    def _commit_log(self, version: Version) -> None:
        graph, logs = self._graph, []
        while version.parent:
            logs.append(self._logs[version])
            version = version.parent
        for _, _, op, inputs in reversed(logs):
            # A write must not read state, which another write may have changed.
            graph.phase = Phase.COMPUTE
            sources = [pointwise.copy(v) if v.root.placeholder else v for v in inputs]
            graph.phase = Phase.COMMIT
            graph.add_node(op, [*sources, version.state])


def _is_addition(node: Node) -> bool:
    op = node.op
    if isinstance(op, elements.ScatterElements):
        return op.adds
    return assemble.get_overwritten_window(node) is None


def _flatten(value: Value) -> Value:
    return views.reshape(value, (numel(value.shape),))


def _find_scatter_positions(node: Node, op: elements.ScatterElements, layout: View) -> Value:
    """The positions in the state that a scatter into `layout` writes. This checks the indices."""
    graph, (table, index, _) = node.graph, node.operands
    if layout.shape == table.shape:
        return elements.gather(make_positions(graph, layout), op.axis, index)

    def make_scalar(extent: Extent) -> Value:
        return make_positions(graph, View(-1, "iota", extent, (), ()))

    # The table is a flattened strided view, so the index is unravelled into coordinates.
    rest = elements.gather(views.iota(graph, table.shape[0]), 0, index)
    positions = make_scalar(layout.offset)
    for extent, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        outer = pointwise.apply("floor_divide", rest, make_scalar(extent))
        coordinate = pointwise.sub(rest, pointwise.mul(outer, make_scalar(extent)))
        positions = pointwise.add(positions, pointwise.mul(coordinate, make_scalar(stride)))
        rest = outer
    return positions
