"""Finds where a NaN or an infinity arose, after a step has failed on one.

The step's graph is compiled again, with a probe on every value and none of its writes, and run on
the same inputs. A walk back from the failed check then follows only values that are not finite, so
those that the graph handles, such as a mask's, are not blamed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainrt.graph import DType, Graph, Node, Op, Origin, Phase, Role, Shape, Value
from trainrt.graph.ir import describe
from trainrt.ops import effects, pointwise, reduction
from trainrt.runtime.executable import Executable
from trainrt.runtime.storage import aligned_array

_SEE_THE_DATA = "clean or mask the data"
_SEE_THE_OP = "look for a division by zero, a log or root of zero or less, or a high learning rate"


class Locator:
    """Says where a step's NaN or infinity arose. It compiles nothing until it is asked."""

    def __init__(self, graph: Graph, build: Callable[[Graph], Executable]) -> None:
        self._snapshot, self._build = _Snapshot(graph), build
        self._latest: tuple[_Probes, Executable] | None = None

    def __call__(self, symbol_values: tuple[int, ...], inputs: list[Any]) -> str | None:
        if not self._latest or not self._latest[1].admits(symbol_values):
            graph = self._snapshot.replay(symbol_values)
            self._latest = _Probes(graph), self._build(graph)
        probes, executable = self._latest
        try:
            program = executable.program(symbol_values)
            # Zeroed, so that a part of a value that no kernel writes does not look like NaN.
            arena = aligned_array((program.arena_bytes,), np.uint8, zeroed=True)
            return probes.explain(program.run(inputs, arena=arena), inputs)
        except MemoryError:
            return None


class _Step(NamedTuple):
    op: Op
    inputs: tuple[Value | None, ...]
    outputs: list[tuple[Value, Shape]]
    origin: Origin


class _Snapshot:
    """A graph as it was before the compiler's passes changed it."""

    def __init__(self, graph: Graph) -> None:
        self._env, self._placeholders = graph.env, list(graph.placeholders)
        self._constants = list(graph.constants)
        self._steps = [
            _Step(_copied(node.op), node.inputs, [(v, v.shape) for v in node.outputs], node.origin)
            for node in graph.nodes
            if node.phase is not Phase.COMMIT
        ]

    def replay(self, symbol_values: tuple[int, ...]) -> Graph:
        graph = Graph()
        graph.env, graph.constants = self._env.with_hints(symbol_values), list(self._constants)
        values: dict[Value | None, Value | None] = {None: None}
        for old in self._placeholders:
            assert old.placeholder
            new = values[old] = graph.placeholder(Role.INPUT, None, "", old.shape, old.dtype)
            new.node.op = old.placeholder
        for op, inputs, outputs, origin in self._steps:
            graph.origin = origin
            node = Node(graph, _copied(op), tuple([values[value] for value in inputs]))
            node.outputs = tuple([Value(node, shape, old.dtype) for old, shape in outputs])
            values.update(zip([old for old, _ in outputs], node.outputs, strict=True))
            graph.nodes.append(node)
        return graph


class _Probes:
    """Changes a graph so that it returns, for each value, whether it is finite and holds NaN."""

    def __init__(self, graph: Graph) -> None:
        # A buffer can hold an infinity that its check allows, so those checks are suspected last.
        check_nodes = [node for node in graph.nodes if effects.is_divergence_check(node)]
        check_nodes.sort(key=lambda node: isinstance(node.op, effects.CheckAssigned))
        checks = [node.input for node in check_nodes]
        graph.nodes = [node for node in graph.nodes if not node.op.has_effect]
        # Compiling rewires the nodes, so the walk has its own record.
        self._checks = checks
        self._operands = {v: node.operands for node in graph.nodes for v in node.outputs}
        self._origins = {v: node.origin for node in graph.nodes for v in node.outputs}
        self._order = {value: i for i, value in enumerate([*graph.placeholders, *self._operands])}
        self._forward = self._ancestors(checks[:1])  # the loss is checked first
        needed = self._ancestors(checks)

        self._probed: list[Value] = []
        nodes, graph.nodes = graph.nodes, []
        graph.origin = Origin("", "probe", traced=False)
        self._probe(value for value in graph.placeholders if value in needed)
        for node in nodes:
            graph.nodes.append(node)
            self._probe(value for value in node.outputs if value in needed)

    def explain(self, results: Sequence[Any], inputs: Sequence[Any]) -> str | None:
        """Where it arose, and what to do."""
        flags = np.reshape(results, (-1, 2))
        bad = {v for v, (rest, _) in zip(self._probed, flags, strict=True) if np.isnan(rest)}
        nans = {v for v, (_, count) in zip(self._probed, flags, strict=True) if count}
        failed = next((value for value in self._checks if value in bad), None)
        if failed is None:
            return None
        first = self._source(failed, nans if failed in nans else bad)
        cause = self._source(first, bad)
        found = self._describe(cause, cause in nans, inputs)
        if cause is not first:
            found += f", which {self._name(first)} turned into NaN"
        return f"{found}; {self._advice(cause)}"

    def _probe(self, values: Iterable[Value]) -> None:
        for value in values:
            if value.dtype is DType.FLOAT32 or (
                value.placeholder and value.dtype is DType.BFLOAT16
            ):
                x = pointwise.cast(value, DType.FLOAT32)
                is_nan = pointwise.cast(pointwise.apply("ne", x, x), DType.FLOAT32)
                effects.output(reduction.sum_all(pointwise.sub(x, x)))
                effects.output(reduction.sum_all(is_nan))
                self._probed.append(value)

    def _ancestors(self, values: Iterable[Value], within: set[Value] | None = None) -> set[Value]:
        found, pending = set(), list(values)
        while pending:
            value = pending.pop()
            if value not in found and (within is None or value in within):
                found.add(value)
                pending += self._operands.get(value, ())
        return found

    def _source(self, value: Value, among: set[Value]) -> Value:
        """The value at which a chain of those `among` starts. An infinity that the code spells
        out is most likely a mask, and so is the last suspect."""
        chain = self._ancestors([value], among)
        starts = [v for v in chain if chain.isdisjoint(self._operands.get(v, ()))]

        def rank(start: Value) -> tuple[bool, bool, int]:
            given = start.placeholder
            is_constant = bool(given and given.role is Role.CONSTANT)
            return is_constant, bool(given), self._order[start]

        return min(starts, key=rank)

    def _name(self, value: Value) -> str:
        origin = self._origins[value]
        direction = "forward" if value in self._forward else "backward"
        name = describe(origin.name, origin.kind)
        return f"the {direction} pass of {name}" if origin.traced else name

    def _describe(self, value: Value, is_nan: bool, inputs: Sequence[Any]) -> str:
        what, given = "NaN" if is_nan else "an infinity", value.placeholder
        if not given:
            return f"{self._name(value)} first gave {what}"
        if given.role is Role.CONSTANT:
            reader = next(v for v, operands in self._operands.items() if value in operands)
            return f"a number or array that {self._name(reader)} reads holds {what}"
        if given.role is Role.INPUT:
            array, name = inputs[given.source], f"input array {given.source}"
        else:
            array, name = given.source.array, f"'{given.name}'"
        with np.errstate(over="ignore"):
            array = np.asarray(array, np.float32)
        places = np.isnan(array) if is_nan else np.isinf(array)
        index = tuple(map(int, np.unravel_index(places.argmax(), array.shape)))
        return f"{name}, of shape {array.shape}, holds {what} at index {index}"

    def _advice(self, value: Value) -> str:
        role = value.placeholder.role if value.placeholder else None
        if role is Role.STATE:
            return "load or initialise it again"
        if role is Role.CONSTANT:
            return "check that number, and that no mask covers a whole row"
        return _SEE_THE_DATA if role else _SEE_THE_OP


def _copied(op: Op) -> Op:
    """Several times as fast as copy.copy, which matters since every step's graph is recorded."""
    twin = object.__new__(type(op))
    vars(twin).update(vars(op))
    return twin
