"""Traces a model for export, with a symbolic batch size."""

import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrt.compiler.target import Target
from trainrt.frontend import trees
from trainrt.frontend.boundary import trace_inputs, trace_outputs
from trainrt.frontend.guards import guard_trace
from trainrt.frontend.inference import name_root
from trainrt.frontend.trace import Trace, current
from trainrt.graph import Dim, Extent, Graph, Role, ShapeEnv, Value
from trainrt.nn import Module
from trainrt.ops.attention import Attention
from trainrt.ops.recurrent import Recurrent

type Shapes = Sequence[tuple[int, ...]]
type Axis = tuple[int, int]  # an input's index, and one of its axes

_MOST_GUESSES = 32


class Traced(NamedTuple):
    graph: Graph
    shapes: Shapes  # of the arrays that it was traced with
    inputs: list[Value]
    outputs: list[Value]
    structure: Any  # of the outputs
    changed_buffers: list[str]

    @property
    def batch_axis(self) -> int:
        """Of the first input: 1 if a layer takes axis 0 for time, and otherwise 0."""
        lengths = set()
        for node in self.graph.nodes:
            if isinstance(node.op, Recurrent):
                lengths.add(node.input.shape[int(node.op.batch_first)])
            elif isinstance(node.op, Attention):
                lengths.add(node.input.shape[node.op.length_axis])
        shape = self.first_shape
        return int(len(shape) > 1 and isinstance(shape[0], Dim) and shape[0] in lengths)

    @property
    def batch_position(self) -> Axis:
        return next((i for i, value in enumerate(self.inputs) if value.rank), 0), self.batch_axis

    @property
    def first_shape(self) -> tuple[Extent, ...]:
        return next((value.shape for value in self.inputs if value.rank), ())

    @property
    def batch(self) -> Extent | None:
        return self.first_shape[self.batch_axis] if self.first_shape else None


class Tracer:
    def __init__(
        self, model: Any, module: Module, structure: Any, arrays: list[NDArray[Any]]
    ) -> None:
        self._model, self._module = model, module
        self._structure = structure  # of (args, kwargs)
        self._arrays = arrays
        self.example_shapes = [array.shape for array in arrays]

    def trace(self, fixed_axes: Collection[Axis]) -> Traced:
        """With a symbolic batch size, if the model's code and `fixed_axes` allow one."""
        traced = self._trace(self.example_shapes, Trace(Target(1, False)))
        # An extent of 1 is never symbolic, so a batch of one is traced as a batch of two.
        for axis in 0, 1:
            if traced.batch == 1 and traced.batch_axis == axis:
                is_fixed = traced.batch_position in fixed_axes
                traced = traced if is_fixed else self._with_larger_batch(traced, axis) or traced
        for index, axis in fixed_axes:
            traced.graph.env.specialize(traced.inputs[index].shape[axis])
        traced.graph.resolve_shapes()
        return traced

    def try_trace(self, shapes: Shapes) -> tuple[Traced | None, ShapeEnv]:
        """If the model rejects these shapes, the guards that led there are still returned."""
        trace = Trace(Target(1, False))
        try:
            return self._trace(shapes, trace), trace.graph.env
        except Exception:  # the model's own code may reject them in any way
            return None, trace.graph.env

    def _with_larger_batch(self, traced: Traced, axis: int) -> Traced | None:
        """Inputs other than the first may have the batch along either leading axis, or lack it."""
        first = next(position for position, shape in enumerate(traced.shapes) if shape)
        choices: list[list[int | None]] = [
            [*(a for a in (axis, 1 - axis) if shape[a : a + 1] == (1,)), None]
            for shape in traced.shapes
        ]
        choices[first] = [axis]
        for axes in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
            pairs = list(zip(traced.shapes, axes, strict=True))
            shapes = [s if a is None else (*s[:a], 2, *s[a + 1 :]) for s, a in pairs]
            larger, _ = self.try_trace(shapes)
            if larger and self._fits_examples(larger):
                return larger
        return None

    def _fits_examples(self, traced: Traced) -> bool:
        env = traced.graph.env
        extents = zip(
            itertools.chain(*traced.shapes),
            itertools.chain(*self.example_shapes),
            strict=True,
        )
        sizes = env.sizes([example for traced_as, example in extents if traced_as > 1])
        return all(sizes[zero] == 0 for zero, relation in env.guards if relation is operator.eq)

    def _trace(self, shapes: Shapes, trace: Trace) -> Traced:
        if current.trace:
            raise RuntimeError("to_onnx was run inside traced code; call it outside")
        arrays = [
            np.broadcast_to(np.zeros((), array.dtype), shape)
            for array, shape in zip(self._arrays, shapes, strict=True)
        ]
        with guard_trace(trace, [self._model, *trees.statics(self._structure)], is_dry_run=True):
            args, kwargs = trace_inputs(trace, self._structure, arrays)
            name_root(trace, self._model)
            structure = trace_outputs(trace, self._model(*args, **kwargs))
            changed = [n for n, b in self._module.named_buffers() if not b.value.placeholder]
        graph = trace.graph
        graph.resolve_shapes()
        inputs = [
            v for v in graph.placeholders if v.placeholder and v.placeholder.role is Role.INPUT
        ]
        outputs = [node.input for node in trace.outputs]
        return Traced(graph, shapes, inputs, outputs, structure, changed)
