"""Builds the graph of a training step: forward, loss, backward, checks and update."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from trainrt.compiler.autodiff import differentiate
from trainrt.compiler.narrow_rows import check_skipped_rows
from trainrt.frontend.argument_writes import call_with_checked_writes
from trainrt.frontend.boundary import trace_outputs
from trainrt.frontend.derivatives import scalar_result
from trainrt.frontend.grad_mode import no_grad
from trainrt.frontend.inference import name_root
from trainrt.frontend.state import Parameter
from trainrt.frontend.trace import Trace
from trainrt.frontend.values import Traceable
from trainrt.graph import DType, Origin, Value
from trainrt.ops import assemble, effects, pointwise, reduction, views
from trainrt.optim import Optimizer
from trainrt.training.batch_reductions import Reduction, ReductionAnalysis
from trainrt.training.metrics import Metrics
from trainrt.training.totals import Formulas


class Gradient(NamedTuple):
    name: str
    parameter: Parameter
    placeholder: Value
    value: Value


class Forward(NamedTuple):
    batch: Sequence[Any]
    output: Any
    loss: Value
    aux: tuple[Any, ...]  # empty, or what the loss returned beside itself
    first_loss_node: int  # the number of nodes that the model added


def call_model(trace: Trace, model: Callable[..., Any], x: Any) -> Any:
    name_root(trace, model)
    if isinstance(x, Mapping):
        return call_with_checked_writes(model, (), x)
    return call_with_checked_writes(model, x if isinstance(x, tuple) else (x,), {})


def trace_forward(
    trace: Trace, model: Callable[..., Any], loss_fn: Callable[..., Any], batch: Sequence[Any]
) -> Forward:
    output = call_model(trace, model, batch[0])
    first_loss_node = len(trace.graph.nodes)
    result = loss_fn(output, batch[1])
    has_aux = isinstance(result, tuple) and len(result) == 2
    loss = scalar_result(result[0] if has_aux else result, "Trainer", "loss_fn")
    return Forward(batch, output, loss, result[1:] if has_aux else (), first_loss_node)


def trace_results(trace: Trace, forward: Forward, metrics: Metrics | None) -> Hashable | None:
    """Makes the loss the first output. Without `metrics`, the rest are the loss's aux, whose
    structure is returned. With them, the second is the statistics of the formulas returned."""
    trace.add_output(forward.loss)
    if metrics is None:
        return trace_aux(trace, forward)
    return output_statistics(trace, trace_reductions(trace, forward, metrics))


def trace_aux(trace: Trace, forward: Forward) -> Hashable | None:
    return trace_outputs(trace, forward.aux[0]) if forward.aux else None


def trace_metrics(forward: Forward, metrics: Metrics) -> list[Value]:
    with no_grad():
        return [
            _mean_of(name, metric(forward.output, forward.batch[1]))
            for name, metric in metrics.items()
        ]


def trace_reductions(trace: Trace, forward: Forward, metrics: Metrics) -> list[Reduction]:
    """How the loss, and then each metric, combines over batches."""
    values = trace_metrics(forward, metrics)
    analysis = ReductionAnalysis(trace, forward.batch, forward.first_loss_node)
    reductions = [analysis.find_reduction(value) for value in (forward.loss, *values)]
    for name, found in zip(metrics, reductions[1:], strict=True):
        if not found.is_exact and analysis.batch_size > 1:
            raise ValueError(
                f"metric {name!r}: expected one value for each row, or a function of sums and "
                "means over rows, got a result that compares rows with each other, so it would "
                "depend on the batch size; compute it from the outputs of trainer.predict"
            )
    return reductions


def output_statistics(trace: Trace, reductions: list[Reduction]) -> Formulas:
    """Adds one output, which holds the statistics of all the formulas in order."""
    graph = trace.graph
    outer, graph.origin = graph.origin, Origin("", "output", traced=False)
    pieces = [
        views.reshape(pointwise.cast(value, DType.FLOAT32), (1,))
        for found in reductions
        for value in found.statistics
    ]
    trace.add_output(assemble.concatenate(pieces, 0))
    graph.origin = outer
    return tuple(found.formula for found in reductions)


def trace_gradients(trace: Trace) -> list[Gradient]:
    """The loss's gradient for each parameter that trains."""
    gradients = differentiate(trace.graph, [(trace.outputs[0].input, trace.graph.literal(1.0))])
    return [
        Gradient(value.placeholder.name, parameter, value, gradients[value])
        for parameter, value in trace.parameters
        if value.placeholder and value in gradients
    ]


def trace_checks(trace: Trace, gradients: list[Gradient]) -> None:
    trace.graph.origin = Origin("", "check", traced=False)
    effects.check_finite(trace.outputs[0].input, "the loss")
    check_gradients(trace, gradients)
    check_skipped_rows(trace.graph)
    effects.check_assignments(trace.graph, "step")


def check_gradients(trace: Trace, gradients: list[Gradient]) -> None:
    trace.graph.origin = Origin("", "check", traced=False)
    for gradient in gradients:
        effects.check_finite(gradient.value, f"the gradient of '{gradient.name}'")


def trace_update(
    trace: Trace,
    optimizer: Optimizer,
    gradients: list[Gradient],
    scale: Value | None,
    max_norm: Value | None,
) -> None:
    """Updates by `scale` times the gradients, clipped to `max_norm`."""
    graph, norm = trace.graph, None
    optimizer.guard_methods(trace)
    if max_norm:
        norm = _trace_norm(trace, gradients)
        scale = _trace_clipped_scale(norm, scale, max_norm)
    else:
        # An update's check covers its gradient, in the one pass that the plain check would take.
        covered = {gradient.value for gradient in gradients}
        graph.nodes = [
            node
            for node in graph.nodes
            if not (type(node.op) is effects.CheckFinite and node.input in covered)
        ]
    updates = []
    for name, parameter, placeholder, value in gradients:
        graph.origin = Origin(name, "update", traced=False)
        updates.append(optimizer.trace_update(trace, parameter, placeholder, value, scale))
    # After all updates, so that one barrier precedes the checks of all the threads' partial sums.
    graph.origin = Origin("", "check", traced=False)
    for gradient, update in zip(gradients, updates, strict=True):
        effects.check_update(update, gradient.name, norm)


def _trace_norm(trace: Trace, gradients: list[Gradient]) -> Value:
    trace.graph.origin = Origin("", "clip", traced=False)
    squares = [reduction.sum_all(pointwise.mul(g.value, g.value)) for g in gradients]
    norm = pointwise.apply("sqrt", reduce(pointwise.add, squares))
    effects.check_finite(norm, "the gradients' norm")
    return norm


def _trace_clipped_scale(norm: Value, scale: Value | None, max_norm: Value) -> Value:
    """As torch.nn.utils.clip_grad_norm_."""
    if scale:
        norm = pointwise.mul(norm, scale)
    factor = pointwise.apply("minimum", pointwise.div(max_norm, pointwise.add(norm, 1e-6)), 1.0)
    return pointwise.mul(factor, scale) if scale else factor


def _mean_of(name: str, result: Any) -> Value:
    if not isinstance(result, Traceable):
        raise TypeError(
            f"metric {name!r}: expected it to return a tensor, got {type(result).__name__}; "
            "compute it from the traced tensors, with trainrt's functions"
        )
    value = pointwise.cast(result.value, DType.FLOAT32)
    return reduction.mean(value, range(value.rank)) if value.rank else value
