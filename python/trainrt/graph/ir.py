"""Graphs, and the nodes and values in them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum, IntEnum, auto
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from trainrt.graph.dims import Extent, Shape
from trainrt.graph.dtypes import DType
from trainrt.graph.escaping import escape_text
from trainrt.graph.op import Op
from trainrt.graph.shape_env import ShapeEnv


class Phase(IntEnum):
    PREPARE = 0  # depends only on constant weights, so it runs when they have changed
    COMPUTE = 1  # changes nothing that outlives the call
    COMMIT = 2  # writes state, and runs only if no kernel reported a fault
    PULLBACK = 3  # a vjp's backward, which runs later and any number of times


class Mode(IntEnum):
    PRIVATE = 0  # each thread runs it on values of its own: its rows, or a small whole
    TEAM = 1  # the threads divide its work
    LIBRARY = 2  # the calling thread runs it, and it starts the others itself, as oneDNN does


class Role(Enum):
    INPUT = auto()  # an array passed to each call
    STATE = auto()  # memory that outlives calls: a parameter, a buffer, optimizer state
    CONSTANT = auto()  # a number or an array that traced code captured
    RANDOM = auto()  # the random generator's state, passed to each call like an input


class Origin:
    """The traced op that a node implements, and how the compiler configured it."""

    __slots__ = (
        "backward",
        "cacheable",
        "has_weights",
        "kind",
        "name",
        "parts",
        "reason",
        "traced",
    )

    def __init__(self, name: str, kind: str, *, traced: bool = True) -> None:
        self.name = name
        self.kind = kind
        self.traced = traced  # False for what a trainer adds, such as the update
        self.backward: frozenset[str] = frozenset()
        self.cacheable = False  # it is part of a frozen prefix that `fit` would cache
        self.has_weights = False
        self.reason = ""
        # For an op that does the work of a chain of traced ops: each, with the input slots that
        # it takes from outside the chain.
        self.parts: list[tuple[Origin, Sequence[int]]] = []


class Placeholder(Op):
    """Storage. Parameters and inputs are both placeholders, so both can be differentiated."""

    kind = "placeholder"

    def __init__(self, role: Role, source: Any, name: str) -> None:
        self.role = role
        self.source = source  # an input's position, state's storage, or a constant's position
        self.name = name
        self.is_parameter = False
        self.is_argument = False  # a parameter that was passed as an input, so is data to its ops
        self.trainable = False


@final
class Value:
    __slots__ = ("dtype", "graph", "node", "shape")

    def __init__(self, node: Node, shape: Shape, dtype: DType) -> None:
        self.graph = node.graph
        self.node = node
        self.shape = shape
        self.dtype = dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape in the call being traced. For messages only, since it sets no guard."""
        return self.graph.env.hints.of(self.shape)

    @property
    def placeholder(self) -> Placeholder | None:
        return self.node.op if isinstance(self.node.op, Placeholder) else None

    @property
    def root(self) -> Value:
        """The value that this one is a view of."""
        value = self
        while value.node.op.is_view and value.node.inputs:
            value = value.node.input
        return value


class Node:
    __slots__ = ("detached", "graph", "inputs", "mode", "op", "origin", "outputs", "phase", "split")

    def __init__(self, graph: Graph, op: Op, inputs: tuple[Value | None, ...]) -> None:
        self.graph = graph
        self.op = op
        self.inputs = inputs  # None for an optional input that is absent
        self.outputs: tuple[Value, ...] = ()
        self.origin = graph.origin or Origin(graph.scope, op.kind)
        self.phase = graph.phase
        self.detached = graph.detached  # no gradient flows through it
        self.split = False  # each thread runs it on its own rows of the batch
        self.mode = Mode.PRIVATE

    def with_inputs(self, inputs: Iterable[Value | None]) -> Node:
        """A node that does the same to other inputs, and is not yet in the graph."""
        node = Node(self.graph, self.op, tuple(inputs))
        node.outputs = tuple([Value(node, value.shape, value.dtype) for value in self.outputs])
        node.origin, node.phase = self.origin, self.phase
        node.split, node.mode = self.split, self.mode
        return node

    @property
    def input(self) -> Value:
        first = self.inputs[0]
        assert first is not None
        return first

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]


class Graph:
    """Nodes in execution order. New nodes take the graph's current scope, origin and phase."""

    def __init__(self) -> None:
        self.env = ShapeEnv()
        self.nodes: list[Node] = []
        self.placeholders: list[Value] = []
        self.constants: list[NDArray[Any]] = []
        self.counters: list[Any] = []  # storage whose first element a commit increments
        self.traced_ops: list[Origin] = []  # those that compute something, in traced order
        self.cacheable_row_bytes = 0
        self.threads = 1
        self.batch: Extent = 0  # the extent that the threads divide, once the batch is split
        self.scope = ""  # the path of the module being traced
        self.origin: Origin | None = None  # None: each new node is an origin of its own
        self.phase = Phase.COMPUTE
        self.detached = False
        self._literals: dict[tuple[str, DType], Value] = {}

    def add(self, op: Op, inputs: Iterable[Value | None], shape: Shape, dtype: DType) -> Value:
        node = Node(self, op, tuple(inputs))
        node.outputs = (Value(node, shape, dtype),)
        self.nodes.append(node)
        return node.outputs[0]

    def add_node(
        self, op: Op, inputs: Iterable[Value | None], shapes: Iterable[Shape] = ()
    ) -> tuple[Value, ...]:
        """Add a node with any number of float outputs."""
        node = Node(self, op, tuple(inputs))
        node.outputs = tuple([Value(node, shape, DType.FLOAT32) for shape in shapes])
        self.nodes.append(node)
        return node.outputs

    def placeholder(self, role: Role, source: Any, name: str, shape: Shape, dtype: DType) -> Value:
        node = Node(self, Placeholder(role, source, name), ())
        node.outputs = (Value(node, shape, dtype),)
        self.placeholders.append(node.output)
        return node.output

    def constant(self, array: NDArray[Any], dtype: DType) -> Value:
        """An array whose contents may differ between graphs that share one compiled program."""
        with np.errstate(over="ignore"):
            self.constants.append(array.astype(dtype.value))
        position = len(self.constants) - 1
        return self.placeholder(Role.CONSTANT, position, "constant", array.shape, dtype)

    def literal(self, number: float, dtype: DType = DType.FLOAT32) -> Value:
        """A number that is part of a formula."""
        key = (repr(number), dtype)
        if key not in self._literals:
            self._literals[key] = self.constant(np.array(number), dtype)
        return self._literals[key]

    def error[Error: Exception](
        self,
        what: str,
        message: str,
        kind: type[Error] = ValueError,  # type: ignore[assignment]
    ) -> Error:
        return kind(f"{describe(self.scope, what)}: {escape_text(message)}")

    def rewrite(self, rule: Callable[[Node], Sequence[Value | None] | None]) -> None:
        """Show each node to `rule`, which may add nodes, and return values to replace it with."""
        nodes, self.nodes = self.nodes, []
        replaced: dict[Value | None, Value | None] = {}
        for node in nodes:
            if replaced:
                node.inputs = tuple([replaced.get(value, value) for value in node.inputs])
            self.origin, self.phase, self.detached = node.origin, node.phase, node.detached
            outputs = rule(node)
            if outputs is None:
                self.nodes.append(node)
            else:
                replaced.update(zip(node.outputs, outputs, strict=False))
        self.origin, self.phase, self.detached = None, Phase.COMPUTE, False

    def resolve_shapes(self) -> None:
        """Apply every equality learnt while tracing, so that equal extents are identical."""
        shapes: dict[Shape, Shape] = {}
        for node in self.nodes:
            node.op = node.op.resolved(self.env)
        for value in self.placeholders + [value for node in self.nodes for value in node.outputs]:
            if value.shape not in shapes:
                shapes[value.shape] = self.env.resolve_shape(value.shape)
            value.shape = shapes[value.shape]

    def fingerprint(self) -> Hashable:
        """Equal for graphs that differ only in their constants' contents."""
        numbers: dict[Value | None, int] = {None: -1}
        entries: list[Hashable] = [frozenset(self.env.guards), tuple(self.counters)]
        for node in [value.node for value in self.placeholders] + self.nodes:
            entries += (type(node.op), node.phase, node.origin.name, *vars(node.op).values())
            entries += map(numbers.__getitem__, node.inputs)
            for value in node.outputs:
                numbers[value] = len(numbers)
                entries += (value.shape, value.dtype)
        return tuple(entries)


def describe(scope: str, what: str) -> str:
    return escape_text(f"{what} in layer '{scope}'" if scope else what)
