"""Runs functions over tensors on arrays, with every op inference-only."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from trainrt.frontend import trees
from trainrt.frontend.argument_writes import call_with_checked_writes
from trainrt.frontend.boundary import trace_outputs
from trainrt.frontend.compiled import Compiled
from trainrt.frontend.guards import GuardedModule
from trainrt.frontend.trace import Trace, current
from trainrt.ops import effects


def name_root(trace: Trace, function: Any) -> None:
    """If the function is a module or a module's method, paths are given from that module."""
    owner = getattr(function, "__self__", function)
    if isinstance(owner, GuardedModule):
        trace.name_module(owner, "")


def kept_with[Result](module: GuardedModule, key: Hashable, make: Callable[[], Result]) -> Result:
    """What `make` returned when this module was first asked for this key."""
    if not hasattr(module, "_compiled"):
        object.__setattr__(module, "_compiled", {})
    if key not in module._compiled:
        module._compiled[key] = make()
    return module._compiled[key]  # type: ignore[no-any-return]


def inference_runner(
    function: Callable[..., Any],
    kernels: str = "auto",
    as_leaf: Callable[[Any], Any] = trees.data_leaf,
) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    def stage(trace: Trace, arguments: Any) -> Any:
        name_root(trace, function)
        result = call_with_checked_writes(function, arguments[0], arguments[1] or {})
        structure = trace_outputs(trace, result)
        trace.end_forward()
        effects.check_assignments(trace.graph)
        return structure

    compiled = Compiled(stage, [function], kernels, as_leaf)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variant, program, inputs = compiled.prepare((args, kwargs or None))
        return trees.unflatten(variant.result, iter(program.run(inputs)))

    return run


def compile(fn: Callable[..., Any], *, kernels: str = "auto") -> Callable[..., Any]:
    """`fn`, a function or method over modules and tensors, as an inference program on arrays."""
    if not callable(fn):
        raise TypeError(f"compile: expected a function or a module, got {type(fn).__name__}")
    run = inference_runner(fn, kernels)

    @functools.wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs) if current.trace else run(args, kwargs)

    return compiled


def traceable[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Lets a function over tensors also be called outside a trace, on arrays."""
    runner = functools.cache(lambda: inference_runner(function, as_leaf=trees.operand_leaf))

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(*args, **kwargs) if current.trace else runner()(args, kwargs)

    return call
