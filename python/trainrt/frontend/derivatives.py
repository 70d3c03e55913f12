"""Gradients with respect to a function's inputs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.compiler.autodiff import differentiate
from trainrt.frontend import trees
from trainrt.frontend.arrays import as_array
from trainrt.frontend.boundary import narrow_source, trace_outputs
from trainrt.frontend.compiled import Compiled, Variant
from trainrt.frontend.guards import GuardedModule
from trainrt.frontend.inference import kept_with, name_root
from trainrt.frontend.trace import Trace
from trainrt.frontend.values import Traceable
from trainrt.graph import DType, Phase, Value, numel
from trainrt.ops import effects, pointwise, views
from trainrt.runtime import Program, Storage
from trainrt.runtime.storage import aligned_array

_FLOATS = (DType.FLOAT32, DType.BFLOAT16)
_PULLBACK = Phase.PULLBACK.value
FUNCTIONS_KEPT = 16


@dataclass
class _Traced:
    outputs: Hashable
    output_count: int
    gradients: Hashable
    weights: list[tuple[str, Storage]]
    # A fresh one would cost a page fault every 4 KiB.
    spare_arenas: list[NDArray[Any]] = field(compare=False)


def vjp(
    fn: Callable[..., Any],
    *arrays: Any,
    wrt: int | Sequence[int] | None = None,
    kernels: str = "auto",
) -> tuple[Any, Pullback]:
    """Run `fn` in its training configuration, and return its outputs and a pullback.

    `pullback(cotangents)` takes the outputs' gradients and returns a tuple with the gradient of
    each argument whose position is in `wrt` (default: every float argument).
    """
    positions = None
    if wrt is not None:
        positions = _positions(wrt, len(arrays))
        arrays = _with_arrays(arrays, positions)
    variant, program, inputs = _vjp_function(fn, kernels).prepare((arrays, positions))
    pullback = Pullback(variant, program, len(inputs) - 1)
    outputs = pullback.run_forward(inputs)
    return trees.unflatten(variant.result.outputs, iter(outputs)), pullback


class Pullback:
    """Owns the arena of one forward run, and may be called any number of times."""

    def __init__(self, variant: Variant, program: Program, forward_inputs: int) -> None:
        self._traced: _Traced = variant.result
        self._program = program
        self._forward_inputs = forward_inputs
        try:
            arena = self._traced.spare_arenas.pop()
        except IndexError:
            arena = None
        if arena is None or not program.arena_bytes <= len(arena) <= 2 * program.arena_bytes:
            arena = aligned_array((program.arena_bytes,), np.uint8, zeroed=False)
        self._arena = arena

    def __del__(self) -> None:
        if hasattr(self, "_arena"):
            self._traced.spare_arenas[:] = [self._arena]

    def run_forward(self, inputs: list[Any]) -> list[NDArray[Any]]:
        self._constants = inputs[-1]
        inputs[-1:-1] = [None] * self._traced.output_count  # where the cotangents will go
        outputs = self._program.run(inputs, arena=self._arena)
        self._shapes = [output.shape for output in outputs]
        self._versions = self._current_versions()
        return outputs

    def __call__(self, cotangents: Any) -> tuple[Any, ...]:
        """`cotangents` is shaped like the outputs. None stands for zeros."""
        if (versions := self._current_versions()) != self._versions:
            pairs = zip(self._traced.weights, versions, self._versions, strict=True)
            changed = next(name for (name, _), now, then in pairs if now != then)
            raise RuntimeError(
                f"pullback: '{changed}' has changed since vjp ran, so the gradients would be "
                "wrong; call vjp again"
            )
        inputs: list[Any] = [None] * self._forward_inputs
        for position, item in enumerate(_match(self._traced.outputs, cotangents)):
            name, shape = f"pullback: cotangent {position}", self._shapes[position]
            array = np.zeros(shape, np.float32) if item is None else as_array(item, name)
            if array.shape != shape:
                raise ValueError(f"{name}: expected its output's shape {shape}, got {array.shape}")
            inputs.append(array)
        inputs.append(self._constants)
        gradients = self._program.run(inputs, _PULLBACK, _PULLBACK, self._arena)
        return tuple(trees.unflatten(self._traced.gradients, iter(gradients)))

    def _current_versions(self) -> list[int]:
        return [storage.version.item() for _, storage in self._traced.weights]


def value_and_grad(
    fn: Callable[..., Any], wrt: int | Sequence[int] = 0, kernels: str = "auto"
) -> Callable[..., tuple[float, Any]]:
    """A function that returns `fn`'s scalar value, and its gradient for the argument at position
    `wrt`, or a tuple of gradients if `wrt` is a sequence."""

    def stage(trace: Trace, arguments: Any) -> Hashable:
        args, kwargs = arguments
        leaves, structure = _mark_trainable(args, _positions(wrt, len(args)))
        name_root(trace, fn)
        result = scalar_result(fn(*args, **(kwargs or {})), "value_and_grad", "the function")
        trace.add_output(result)
        trace.end_forward()
        effects.check_assignments(trace.graph)
        result = trace.outputs[0].input
        _add_gradients(trace, leaves, [(result, trace.graph.literal(1.0))])
        return structure

    compiled = Compiled(stage, [fn], kernels)
    positions_among = functools.cache(functools.partial(_positions, wrt))
    gives_tuple = isinstance(wrt, Sequence)

    def evaluate(*args: Any, **kwargs: Any) -> tuple[float, Any]:
        args = _with_arrays(args, positions_among(len(args)))
        variant, program, inputs = compiled.prepare((args, kwargs or None))
        value, *flat = program.run(inputs)
        gradients = trees.unflatten(variant.result, iter(flat))
        return float(value), gradients if gives_tuple else gradients[0]

    return evaluate


def scalar_result(result: Any, what: str, source: str) -> Value:
    if not isinstance(result, Traceable):
        raise TypeError(
            f"{what}: expected {source} to return a tensor, got {type(result).__name__}; compute "
            "it from the traced tensors, with trainrt's functions"
        )
    value = result.value
    if value.dtype is not DType.FLOAT32 or not value.graph.env.equal(numel(value.shape), 1):
        raise ValueError(
            f"{what}: expected {source} to return one float, got {value.dtype} of shape "
            f"{value.sizes}; reduce it with .mean() or .sum()"
        )
    return views.reshape(value, ())


def _vjp_function(fn: Callable[..., Any], kernels: str) -> Compiled:
    owner = getattr(fn, "__self__", fn)
    if isinstance(owner, GuardedModule):
        key = (getattr(fn, "__func__", None), kernels)
        return kept_with(owner, key, lambda: _compile_vjp(fn, kernels))
    # A method is a new object each time that it is looked up, and other callables may not hash.
    return _recent_vjp_function(fn if owner is not fn else trees.Static(fn), kernels)


@functools.lru_cache(maxsize=FUNCTIONS_KEPT)
def _recent_vjp_function(key: Any, kernels: str) -> Compiled:
    return _compile_vjp(key.value if isinstance(key, trees.Static) else key, kernels)


def _compile_vjp(fn: Callable[..., Any], kernels: str) -> Compiled:
    if not callable(fn):
        raise TypeError(f"vjp: expected a function or a module, got {type(fn).__name__}")

    def stage(trace: Trace, arguments: Any) -> _Traced:
        args, positions = arguments
        if positions is None:
            positions = [i for i, argument in enumerate(args) if _is_differentiable(argument)]
        leaves, gradients = _mark_trainable(args, positions)
        name_root(trace, fn)
        outputs = trace_outputs(trace, fn(*args))
        trace.end_forward()
        effects.check_assignments(trace.graph)
        trace.graph.phase = Phase.PULLBACK
        seeds = []
        for result in [node.input for node in trace.outputs]:
            seeds.append((result, trace.add_input(result.shape, DType.FLOAT32)))
        _add_gradients(trace, leaves, [seed for seed in seeds if seed[0].dtype in _FLOATS])
        read = {v.root for n in trace.graph.nodes if n.phase is Phase.PULLBACK for v in n.operands}
        weights = [
            (value.placeholder.name, parameter.storage)
            for parameter, value in trace.parameters
            if value.placeholder and value in read
        ]
        return _Traced(outputs, len(seeds), gradients, weights, [])

    return Compiled(stage, [fn], kernels)


def _positions(wrt: int | Sequence[int], count: int) -> tuple[int, ...]:
    positions = tuple(wrt) if isinstance(wrt, Sequence) else (wrt,)
    if not all(isinstance(p, int | np.integer) and -count <= p < count for p in positions):
        raise ValueError(f"wrt: expected positions among the {count} arguments, got {wrt!r}")
    return tuple([int(position) % count for position in positions])


def _with_arrays(args: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    """A number has a gradient only as an array."""
    items = list(args)
    for position in positions:
        if isinstance(items[position], (float, np.floating)):
            items[position] = np.asarray(items[position])
    return tuple(items)


def _tensors_in(tree: Any) -> tuple[list[Any], Hashable]:
    leaves: list[Any] = []
    structure = trees.flatten(tree, leaves, lambda x: x if isinstance(x, Traceable) else None)
    return leaves, structure


def _is_differentiable(argument: Any) -> bool:
    leaves = _tensors_in(argument)[0]
    return bool(leaves) and all(leaf.value.dtype is DType.FLOAT32 for leaf in leaves)


def _mark_trainable(args: Sequence[Any], positions: Sequence[int]) -> tuple[list[Value], Hashable]:
    """The placeholders of the arguments at these positions, and their structure."""
    for position in positions:
        if not _is_differentiable(args[position]):
            raise TypeError(
                f"wrt: argument {position} is not a float array, so it has no gradient; convert it "
                "with .astype('float32'), or leave it out of wrt"
            )
    tensors, structure = _tensors_in(tuple([args[position] for position in positions]))
    leaves = [narrow_source(tensor.value) or tensor.value for tensor in tensors]
    for leaf in leaves:
        assert leaf.placeholder
        leaf.placeholder.trainable = True
    return leaves, structure


def _add_gradients(trace: Trace, leaves: list[Value], seeds: list[tuple[Value, Value]]) -> None:
    gradients = differentiate(trace.graph, seeds)
    for leaf in leaves:
        gradient = gradients.get(leaf) or views.full(trace.graph, leaf.shape, 0.0)
        trace.add_output(pointwise.cast(gradient, leaf.dtype))


def _match(structure: Any, given: Any) -> list[Any]:
    """The cotangent of each output."""
    if structure is trees.LEAF:
        return [given[0] if isinstance(given, tuple) and len(given) == 1 else given]
    if isinstance(structure, trees.Static) or len(structure) == 2:
        return []
    _, keys, children = structure
    if given is None:
        given = [None] * len(children)
    elif keys is not None and isinstance(given, dict) and set(given) <= set(keys):
        given = [given.get(key) for key in keys]
    elif keys is not None or not isinstance(given, tuple | list) or len(given) != len(children):
        expected = f"a dict with keys {list(keys)}" if keys else f"a tuple of {len(children)}"
        raise ValueError(
            f"pullback: expected {expected}, like the outputs, got a {type(given).__name__}; pass "
            "None for an output whose gradient is zero"
        )
    return [
        leaf for child, item in zip(children, given, strict=True) for leaf in _match(child, item)
    ]
