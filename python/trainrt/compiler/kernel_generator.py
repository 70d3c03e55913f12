"""Turns each node into configured kernels, and each value into a view of a buffer.

An op's configuration follows from the graph. Backward nodes exist only for the gradients that are
required, and a kernel writes only the outputs that some node reads. So an op that backward does
not need keeps nothing, and one with frozen weights keeps only what its data gradient reads.
"""

from collections.abc import Sequence
from typing import Any

from trainrt.compiler.in_place import Overwrite, reuse_in_place
from trainrt.compiler.in_place_updates import find_updated_value
from trainrt.compiler.kernels import Buffer, Kernel, KernelProgram, Space
from trainrt.compiler.threads import mode_for_copy
from trainrt.graph import DType, Graph, Mode, Node, Op, Phase, Role, Shape, Value, View
from trainrt.graph.view import dense_strides
from trainrt.ops.assemble import Assemble
from trainrt.ops.effects import Output
from trainrt.ops.fused_loop import emit_elementwise
from trainrt.ops.sharding import JoinRows, StackPartialSums
from trainrt.ops.views import Slice

_SPACES = {
    Role.INPUT: Space.INPUT,
    Role.RANDOM: Space.INPUT,
    Role.STATE: Space.STATE,
    Role.CONSTANT: Space.CONSTANT,
}


def generate_kernels(graph: Graph) -> KernelProgram:
    generator = _Generator(graph)
    for node in graph.nodes:
        generator.lower(node)
    return generator.finish()


class _Generator:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._kernels: list[Kernel] = []
        self._buffers: list[Buffer] = []
        self._views: dict[Value, View] = {}
        self._copies: dict[tuple[Value, Mode], View] = {}
        self._read = {value for node in graph.nodes for value in node.inputs}
        self._read_at_each_call = {
            value for n in graph.nodes if n.phase is not Phase.PREPARE for value in n.inputs
        }
        self._takers = _find_takers(graph)
        self._inner_concatenations = _find_inner_concatenations(graph)
        self._indices = {node: index for index, node in enumerate(graph.nodes)}
        self._last_reads = {
            value.root: index
            for node, index in self._indices.items()
            if not node.op.is_view
            for value in node.operands
        }
        # For each buffer, the index of the last node that reads a value in it.
        self._buffer_last_reads: dict[int, int] = {}
        self._overwrites: list[Overwrite] = []
        self._node: Node
        self._mode = Mode.PRIVATE
        self._unsynchronised: set[int] = set()  # shared buffers written in the current stage
        for value in graph.placeholders:
            assert value.placeholder
            space, source = _SPACES[value.placeholder.role], value.placeholder.source
            self._views[value] = self._allocate(space, value.shape, value.dtype, value.node, source)

    def lower(self, node: Node) -> None:
        self._node, self._mode = node, node.mode
        node.op.lower(node, self)

    def finish(self) -> KernelProgram:
        reuse_in_place(self._kernels, self._buffers, self._overwrites)
        results = [node.output for node in self._graph.nodes if isinstance(node.op, Output)]
        outputs = [self._buffers[self._views[value].buffer] for value in results]
        return KernelProgram(self._graph, self._kernels, self._buffers, outputs)

    def read(self, value: Value) -> View:
        return self._views[value]

    def is_read(self, value: Value) -> bool:
        return value in self._read

    def alias(self, value: Value, view: View) -> None:
        self._views[value] = view

    def dense(self, value: Value) -> View:
        view = self._views[value]
        if view.is_dense:
            return view
        mode = mode_for_copy(self._node, value)
        if (value, mode) not in self._copies:
            node_mode, self._mode = self._mode, mode
            self._copies[value, mode] = self.temporary(value.shape, value.dtype)
            self.copy(view, self._copies[value, mode])
            self._mode = node_mode
        return self._copies[value, mode]

    def write(self, value: Value, *, strided: bool = False, rows: bool = False) -> View:
        if value not in self._views:
            view = self._destination(value)
            if view is None or not (strided or view.is_dense or (rows and view.has_dense_rows)):
                view = self._new_view(value)
            self._bind_result(value, view)
        return self._views[value]

    def write_update(self, node: Node, *, strided: bool = False) -> View:
        source = self._views[node.input]
        if not (strided or source.is_dense) or not self._can_update_in_place(node):
            result = self.write(node.output, strided=strided)
            self.copy(source, result)
            return result
        if self._buffers[source.buffer].space is Space.SHARED:
            self._unsynchronised.add(source.buffer)  # other threads may still be reading it
        self._bind_result(node.output, source)
        return source

    def write_if_read(self, value: Value) -> View | None:
        return self.write(value) if self.is_read(value) else None

    def temporary(self, shape: Shape, dtype: DType = DType.FLOAT32) -> View:
        space = Space.PRIVATE if self._mode is Mode.PRIVATE else Space.SHARED
        return self._allocate(space, shape, dtype, self._node)

    def workspace(self, value: Value) -> View:
        view = self._views[value] = self.temporary((0,))
        self._buffers[view.buffer].sized_by = len(self._kernels)
        return view

    def copy(self, source: View, destination: View) -> None:
        if source.has_same_elements(destination):
            return
        node_mode = self._mode
        if node_mode is Mode.LIBRARY:
            self._mode = Mode.TEAM
        emit_elementwise(self, None, [source], destination)
        self._mode = node_mode

    def may_overwrite(self, source: View, result: View) -> None:
        if source.shape == result.shape and source.dtype == result.dtype:
            self._overwrites.append(Overwrite(len(self._kernels) - 1, source, result))

    def emit(
        self,
        kind: str,
        reads: Sequence[View | None],
        writes: Sequence[View | None],
        **attributes: Any,
    ) -> None:
        views, position = (*reads, *writes), len(self._kernels)
        used = [view for view in views if view and view.buffer >= 0]
        for view in used:
            buffer = self._buffers[view.buffer]
            if buffer.first < 0:
                buffer.first = position
            buffer.last = position
        stage = self._stage_for(used)
        if self._graph.threads > 1:
            self._unsynchronised.update(
                [
                    v.buffer
                    for v in writes
                    if v and self._buffers[v.buffer].space is not Space.PRIVATE
                ]
            )
        node = self._node
        self._kernels.append(Kernel(kind, attributes, views, self._mode, node.phase, stage, node))

    def _bind_result(self, value: Value, view: View) -> None:
        self._views[value] = view
        last_read = max(self._buffer_last_reads.get(view.buffer, 0), self._last_reads.get(value, 0))
        self._buffer_last_reads[view.buffer] = last_read

    def _can_update_in_place(self, node: Node) -> bool:
        value = find_updated_value(node)
        if value is None or node.output in self._views:
            return False
        number = self._views[node.input].buffer
        buffer = self._buffers[number]
        last_read = max(self._last_reads[value], self._buffer_last_reads.get(number, 0))
        return (
            last_read == self._indices[node]
            and buffer.space is (Space.SHARED if _writes_shared(node) else Space.PRIVATE)
            and buffer.phase is node.phase  # a pullback may run again, on what forward left
            and all(self._views[other].buffer != number for other in node.operands[1:])
        )

    def _stage_for(self, used: list[View]) -> int:
        """A new stage starts where a thread would touch what another may still be writing."""
        if not self._kernels:
            return 0
        previous = self._kernels[-1]
        if (
            previous.phase is self._node.phase
            and Mode.LIBRARY not in (previous.mode, self._mode)
            and not any(view.buffer in self._unsynchronised and not view.own for view in used)
        ):
            return previous.stage
        self._unsynchronised.clear()
        return previous.stage + 1

    def _destination(self, value: Value) -> View | None:
        """A part of a later node's output, if writing the value there saves that node a copy."""
        if value not in self._takers:
            return None
        # The last of a chain, such as cat in a loop, is placed first, so that recursion is shallow.
        later, chain = value, []
        while later in self._takers and later not in self._views:
            later = self._takers[later][0].output
            chain.append(later)
        for later in reversed(chain):
            if not later.node.op.is_view:
                self.write(later, strided=later in self._inner_concatenations)
        node, slot = self._takers[value]
        output = self._destination(node.output) if node.op.is_view else self.write(node.output)
        return output and node.op.destination(node, slot, output)

    def _new_view(self, value: Value) -> View:
        node, source = value.node, None
        if isinstance(node.op, Output):
            space = Space.OUTPUT
        elif node.phase is Phase.PREPARE and value in self._read_at_each_call:
            space, source = Space.PREPARED, _derivation(value)
        else:
            space = Space.SHARED if _writes_shared(node) else Space.PRIVATE
        return self._allocate(space, value.shape, value.dtype, node, source)

    def _allocate(
        self, space: Space, shape: Shape, dtype: DType, node: Node, source: Any = None
    ) -> View:
        self._buffers.append(Buffer(space, shape, dtype, node.phase, source))
        return View(len(self._buffers) - 1, dtype, 0, shape, dense_strides(shape))


def _derivation(value: Value) -> tuple[tuple[Any, ...], str]:
    """The storage that a prepared value is made from, and how it is made."""
    if value.placeholder:
        return (value.placeholder.source,), "weight"
    node = value.node
    parts = [_derivation(operand) if operand else ((), "") for operand in node.inputs]
    recipe = f"{node.op!r}({', '.join(how for _, how in parts)})[{node.outputs.index(value)}]"
    return tuple(storage for weights, _ in parts for storage in weights), recipe


def _writes_shared(node: Node) -> bool:
    return node.mode is not Mode.PRIVATE or isinstance(node.op, JoinRows | StackPartialSums)


def _find_inner_concatenations(graph: Graph) -> set[Value]:
    """Those that are only sliced or concatenated again, as `out = cat([out, step])` in a loop is.
    They can be strided parts of the outermost one, since no kernel needs them dense."""
    values = {node.output for node in graph.nodes if isinstance(node.op, Assemble)}
    for node in graph.nodes:
        if not isinstance(node.op, Assemble | Slice):
            values.difference_update(node.operands)
    return values


def _find_takers(graph: Graph) -> dict[Value, tuple[Node, int]]:
    """For each value that could be written straight into a later node's output, that node."""
    # A pullback must not depend on an array that the caller has been given.
    kept = {v.root for node in graph.nodes if node.phase is Phase.PULLBACK for v in node.operands}
    takers: dict[Value, tuple[Node, int]] = {}
    for node in reversed(graph.nodes):
        if type(node.op).destination is Op.destination or node.op.updates_input:
            continue
        if node.op.is_view and node.output not in takers:
            continue
        # A view takes on behalf of the node that takes it.
        end = node
        while end.op.is_view:
            end = takers[end.output][0]
        for slot, value in enumerate(node.operands):
            producer = value.node
            if producer.phase is not end.phase or (value in kept and end.phase is Phase.COMPUTE):
                continue
            if producer.op.is_view or _writes_shared(producer) == (end.mode is not Mode.PRIVATE):
                takers[value] = (node, slot)
    return takers
