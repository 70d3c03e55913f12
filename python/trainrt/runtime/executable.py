"""A compiled graph, and the native programs that run it for particular shapes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.compiler.arena import plan_arena
from trainrt.compiler.kernels import Buffer, KernelProgram, Space
from trainrt.graph import DType, Graph, Mode, Phase, Sizes, numel
from trainrt.ops.effects import is_divergence_check, written_state
from trainrt.ops.sharding import FIRST_ROW, OWN_ROWS, THREAD
from trainrt.runtime import _native
from trainrt.runtime.allocation import free_unused_memory, release_callbacks, retry_allocation
from trainrt.runtime.constants import constant_offsets
from trainrt.runtime.faults import UPDATE_RESULT_FAULT, divergence_error, fault_error
from trainrt.runtime.storage import Storage, ThreadArena, numpy_dtype

PROGRAMS_KEPT = 64
MAX_ELEMENTS = 1 << 40  # of one tensor; far below where the extension's arithmetic would overflow

# Given the symbols' values and the inputs of a step that diverged, says where it did.
type Locate = Callable[[tuple[int, ...], list[Any]], str | None]

_EVERY_PHASE, _NO_PHASE = -1, len(Phase)
_arena = ThreadArena()
release_callbacks.append(_arena.release_memory)


def sizes_by_thread(graph: Graph, symbol_values: tuple[int, ...]) -> list[Sizes]:
    common, threads = graph.env.sizes(symbol_values), graph.threads
    batch = common[graph.batch]
    starts = [batch * thread // threads for thread in range(threads + 1)]
    return [
        Sizes({**common, THREAD: t, FIRST_ROW: starts[t], OWN_ROWS: starts[t + 1] - starts[t]})
        for t in range(threads)
    ]


class Executable:
    """Holds what the programs for all shapes have in common.

    Their memory blocks are the arena, the inputs by position, the constants, the outputs, and
    then the persistent arrays.
    """

    def __init__(
        self, compiled: KernelProgram, budget: int | None = None, locate: Locate | None = None
    ) -> None:
        self.budget, self.locate = budget, locate
        self.graph, self.kernels, self.buffers, self.outputs = compiled
        graph = self.graph
        self.steps = [
            (k.kind, k.attributes, k.views, k.mode, k.phase, k.stage) for k in self.kernels
        ]
        self.inputs = sorted(self._in_space(Space.INPUT), key=lambda buffer: buffer.source)
        self.arena_buffers = self._in_space(Space.PRIVATE, Space.SHARED)
        self.shapes = {value.shape for node in graph.nodes for value in node.operands}
        self.scratch: dict[int, Buffer] = {}

        self.addresses = {buffer: (1 + i, 0) for i, buffer in enumerate(self.inputs)}
        *offsets, self.constant_bytes = constant_offsets(graph.constants)
        for buffer, offset in zip(self._in_space(Space.CONSTANT), offsets, strict=True):
            self.addresses[buffer] = (1 + len(self.inputs), offset)

        self.persistent: list[Storage] = []
        self.prepared: list[tuple[Storage, Storage]] = []
        kept = self._in_space(Space.STATE, Space.PREPARED)
        for block, buffer in enumerate(self.outputs + kept, 2 + len(self.inputs)):
            self.addresses[buffer] = (block, 0)
        for buffer in kept:
            storage = buffer.source
            if buffer.space is Space.PREPARED:
                (weight, *others), recipe = buffer.source
                storage = weight.derived((recipe, *others), graph.env.hints.of(buffer.shape))
                self.prepared.append((weight, storage))
                # Each further weight that it is made from needs a version stamp of its own.
                self.prepared += [(w, storage.derived(i, ())) for i, w in enumerate(others)]
            self.persistent.append(storage)

        writes = dict.fromkeys(written_state(graph))
        self.written = [value.placeholder.source for value in writes if value.placeholder]
        self.counters = [storage.array for storage in graph.counters]
        self.counters += [storage.version for storage in self.written]
        self._programs: dict[tuple[int, ...], Program] = {}

    def program(self, symbol_values: tuple[int, ...]) -> Program:
        program = self._programs.pop(symbol_values, None) or retry_allocation(
            Program, self, symbol_values
        )
        self._programs[symbol_values] = program
        if len(self._programs) > PROGRAMS_KEPT:
            del self._programs[next(iter(self._programs))]
        return program

    def admits(self, symbol_values: tuple[int, ...]) -> bool:
        return self.graph.env.admits(symbol_values) and (
            self.budget is None or self.program(symbol_values).arena_bytes <= self.budget
        )

    def scratch_buffer(self, step: int) -> Buffer:
        if step not in self.scratch:
            kernel = self.kernels[step]
            space = Space.SHARED if kernel.mode is Mode.LIBRARY else Space.PRIVATE
            buffer = self.scratch[step] = Buffer(space, (), DType.BOOL, kernel.phase, None)
            buffer.first = buffer.last = step
        return self.scratch[step]

    def _in_space(self, *spaces: Space) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.space in spaces]


class Program:
    """An executable's kernels and arena layout for one set of shapes."""

    def __init__(self, executable: Executable, symbol_values: tuple[int, ...]) -> None:
        self.graph, self.kernels = executable.graph, executable.kernels
        self._locate, self._symbol_values = executable.locate, symbol_values
        thread_sizes = sizes_by_thread(self.graph, symbol_values)
        self.sizes = thread_sizes[-1]  # the last thread has the most rows
        self._check_shapes(executable)
        size_of = {buffer: self._bytes(buffer) for buffer in executable.buffers}
        self._native = _native.Program(executable.steps, list(thread_sizes))
        self._place(executable, size_of)
        self._native.count_runs(Phase.COMMIT, executable.counters)
        self._native.prepare_when_changed(
            [weight.version for weight, _ in executable.prepared],
            [derived.version for _, derived in executable.prepared],
        )

    def run(
        self,
        inputs: list[Any],
        first: int = Phase.PREPARE.value,
        last: int = Phase.COMMIT.value,
        arena: NDArray[Any] | None = None,
        seconds: NDArray[np.float64] | None = None,
    ) -> list[NDArray[Any]]:
        """Run some phases. `inputs` ends with the constants. If `seconds` is given, each kernel's
        time is added to it."""
        if arena is None:
            arena = _arena.reserve(self.arena_bytes)
        try:
            result = self._native.run(arena, inputs, first, last, seconds)
        except MemoryError:  # nothing was committed; retry_allocation would cost every call
            free_unused_memory()
            result = self._native.run(arena, inputs, first, last, seconds)
        if isinstance(result, tuple):
            node = self.kernels[result[0]].node
            if self._locate and is_divergence_check(node) and result[2] != UPDATE_RESULT_FAULT:
                raise divergence_error(node, self._locate(self._symbol_values, inputs))
            raise fault_error(node, *result[1:])
        return result

    def implementation(self, step: int) -> str:
        return self._native.implementation(step)

    def _check_shapes(self, executable: Executable) -> None:
        for shape in executable.shapes:
            sizes = self.sizes.of(shape)
            if math.prod([size or 1 for size in sizes]) > MAX_ELEMENTS:
                raise MemoryError(f"a tensor of shape {sizes} is too large; use a smaller one")

    def _bytes(self, buffer: Buffer) -> int:
        return self.sizes[numel(buffer.shape)] * buffer.dtype.itemsize

    def _place(self, executable: Executable, size_of: dict[Buffer, int]) -> None:
        native = self._native
        scratch_buffers = []
        for step, size in enumerate(native.scratch_bytes()):
            scratch_buffers.append(len(size_of) if size else -1)
            if size:
                size_of[executable.scratch_buffer(step)] = size
        for buffer in executable.arena_buffers:
            if buffer.sized_by is not None:
                size_of[buffer] = native.workspace_bytes(buffer.sized_by)

        addresses = executable.addresses
        in_arena = {
            buffer: size
            for buffer, size in size_of.items()
            if buffer not in addresses and buffer.first >= 0 and buffer.host is None
        }
        self.arena = arena = plan_arena(self.kernels, in_arena, self.graph.threads)
        self.arena_bytes, self.peak_live_bytes = arena.size, arena.peak_live_bytes
        placements = []
        for buffer, size in size_of.items():
            if buffer in addresses:
                placements.append((*addresses[buffer], 0, size))
            elif buffer.first < 0:
                placements.append((0, 0, 0, 0))
            else:
                stride = arena.strides[buffer.host or buffer]
                placements.append((0, arena.offsets[buffer.host or buffer], stride, size))

        def phase(buffer: Buffer) -> int:
            """An input that no kernel reads is not even converted."""
            return _NO_PHASE if buffer.space is Space.INPUT and buffer.first < 0 else buffer.phase

        def specs(buffers: list[Buffer]) -> list[tuple[np.dtype[Any], tuple[int, ...], int]]:
            return [(numpy_dtype(b.dtype), self.sizes.of(b.shape), phase(b)) for b in buffers]

        constants = (np.dtype(np.uint8), (executable.constant_bytes,), _EVERY_PHASE)
        native.place(
            placements,
            scratch_buffers,
            arena.size,
            [*specs(executable.inputs), constants],
            specs(executable.outputs),
            [storage.array for storage in executable.persistent],
        )
