"""The state of one run of user code that records a graph."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trainrt.compiler.pipeline import FORWARD_PASSES, run_passes
from trainrt.compiler.target import Target
from trainrt.frontend import memory_links
from trainrt.frontend.buffer_bindings import BufferBindings
from trainrt.frontend.nominal_types import NominalTypes
from trainrt.frontend.parameter_reads import ParameterReads
from trainrt.frontend.traced_graph import TracedGraph
from trainrt.graph import DType, Graph, Node, Origin, Role, Shape, Value
from trainrt.ops import effects, views
from trainrt.runtime import Guards, Storage, random


@functools.cache
def _get_dtype(dtype: Any) -> DType:
    """NumPy computes the name of a dtype in Python, which takes microseconds."""
    return DType(dtype.name)


class _Current(threading.local):
    trace: Trace | None = None


current = _Current()


def active_trace(graph: Graph | None = None) -> Trace:
    """The trace that is running, which must be the one that records `graph`, if that is given."""
    trace = current.trace
    if trace is None or (graph is not None and graph is not trace.graph):
        raise RuntimeError(
            "a traced tensor was used after its trace had ended; it holds no data, so return it "
            "from forward (or as the loss's aux) instead of keeping it"
        )
    return trace


class Trace:
    def __init__(self, target: Target) -> None:
        self.graph = TracedGraph()
        self.target = target
        self.guards = Guards()
        self.inspected_constants: set[int] = set()  # whose contents decided what the graph is
        self.names: dict[int, str] = {}  # of modules and their state, by id
        self.trains: Callable[[Any], bool] = lambda parameter: False
        self.parameters: list[tuple[Any, Value]] = []  # with their placeholders
        self.outputs: list[Node] = []
        self.structures: list[Any] = []  # in which the outputs are returned
        self.input_count = 0
        self.arguments: set[int] = set()  # objects other than arrays that were passed in, by id
        self.random_streams = 0
        self.inference_mode = False
        self.nominal_types = NominalTypes(self.graph)
        self.buffers = BufferBindings()
        self.generator: Value
        self._placeholders: dict[Storage, Value] = {}
        self._state_names: dict[Storage, str] = {}  # of the parameters and buffers that were read
        self._parameter_reads = ParameterReads(self.parameters, self._placeholders)
        self._guarded_flags: dict[int, Any] = {}  # tensors by id
        self._named: list[Any] = []  # kept alive, so that their ids stay theirs

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Makes this the current trace. On exit, undoes traced code's rebinding of buffers."""
        outer = current.trace
        try:
            current.trace = self
            with self.graph.follow_torch_grad_mode():
                yield
        finally:
            current.trace = outer
            self.buffers.restore_attributes()

    def add_input(self, shape: Shape, dtype: DType, role: Role = Role.INPUT) -> Value:
        self.input_count += 1
        position = self.input_count - 1
        return self.graph.placeholder(role, position, f"input {position}", shape, dtype)

    def state(self, storage: Storage, name: str) -> Value:
        """The storage's placeholder, which holds what it held before this call."""
        if storage not in self._placeholders:
            array = storage.array
            self._placeholders[storage] = self.graph.placeholder(
                Role.STATE, storage, name, array.shape, _get_dtype(array.dtype)
            )
            self._placeholders[storage].node.detached = False  # even if first read under no_grad
        return self._placeholders[storage]

    def read(self, owner: Any, storage: Storage, *, is_parameter: bool) -> Value:
        """The placeholder of a parameter or a buffer."""
        if storage not in self._placeholders:
            kind = "parameter" if is_parameter else "buffer"
            value = self.state(storage, self.names.get(id(owner), f"{kind}{len(self.parameters)}"))
            self.guard_requires_grad(owner)
            assert value.placeholder
            if not self._state_names:
                memory_links.guard_generation(self.guards)
            self._state_names[storage] = value.placeholder.name
            memory_links.guard_links(storage, value.placeholder.name, self.guards)
            if is_parameter:
                value.placeholder.is_parameter = True
                value.placeholder.is_argument = id(owner) in self.arguments
                value.placeholder.trainable = owner.requires_grad and self.trains(owner)
                self.parameters.append((owner, value))
        if is_parameter and self.trains(owner):
            return self._parameter_reads.get_value(owner)
        return self._placeholders[storage]

    def guard_requires_grad(self, owner: Any) -> None:
        """Guards the flag's value at the start of the call, so call it before a change too."""
        if id(owner) not in self._guarded_flags:
            self._guarded_flags[id(owner)] = owner
            self.guards.watch_item(vars(owner), "_requires_grad")

    def uniform(self, shape: Shape) -> Value:
        self.random_streams += 1
        return views.uniform(self.generator, self.random_streams - 1, shape)

    def name_module(self, module: Any, prefix: str) -> None:
        for named in module.named_modules, module.named_parameters, module.named_buffers:
            for name, member in named(prefix=prefix):
                self.names.setdefault(id(member), name)
        self._named.append(module)

    @contextmanager
    def inside(self, module: Any) -> Iterator[None]:
        """Ops and errors within carry the module's path."""
        if id(module) not in self.names:
            self.name_module(module, type(module).__name__)
        outer, self.graph.scope = self.graph.scope, self.names[id(module)]
        try:
            yield
        finally:
            self.graph.scope = outer

    def add_output(self, value: Value) -> None:
        outer, self.graph.origin = self.graph.origin, Origin("", "output", traced=False)
        effects.output(value)
        self.outputs.append(self.graph.nodes[-1])
        self.graph.origin = outer

    def end_forward(self, *, commit: bool = True) -> None:
        """User code has run. Passes may replace values, so reach results through `outputs`."""
        graph = self.graph
        graph.follows_torch = graph.detached = False
        self._parameter_reads.exclude_frozen_parameters()
        if commit:
            graph.origin = Origin("", "assign", traced=False)
            updates = self.buffers.collect_updates(self._named)
            for placeholder, value in updates:
                effects.assign(placeholder, views.detach(value))
            self._reject_linked_writes([placeholder for placeholder, _ in updates])
            if self.random_streams:
                graph.counters.append(random.state)
        self.buffers.restore_attributes()
        graph.resolve_shapes()
        origins = {node.origin: None for node in graph.nodes if not node.op.is_view}
        graph.traced_ops = [origin for origin in origins if origin.traced]
        run_passes(graph, self.target, FORWARD_PASSES)

    def _reject_linked_writes(self, assigned: list[Value]) -> None:
        trained = [v for _, v in self.parameters if v.placeholder and v.placeholder.trainable]
        written = [value.placeholder.source for value in assigned + trained if value.placeholder]
        memory_links.reject_linked_writes(written, self._state_names)


@contextmanager
def as_one_op(kind: str) -> Iterator[None]:
    """The nodes added within show in plans and errors as one op of this kind."""
    graph = active_trace().graph
    outer = graph.origin
    graph.origin = outer or Origin(graph.scope, kind)
    try:
        yield
    finally:
        graph.origin = outer
