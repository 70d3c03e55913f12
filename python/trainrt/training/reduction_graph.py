"""The two halves of a data-parallel step: before the all-reduce of the gradients, and after it."""

import math
import zlib
from collections.abc import Hashable
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from trainrt.frontend.trace import Trace
from trainrt.graph import Origin
from trainrt.graph.view import Cut
from trainrt.ops import assemble, pointwise, views
from trainrt.training import step_graph
from trainrt.training.batch_reductions import find_differentiable_values
from trainrt.training.metrics import Metrics
from trainrt.training.step_graph import Forward, Gradient
from trainrt.training.totals import Formulas

if TYPE_CHECKING:
    from trainrt.runtime import Storage
    from trainrt.training.trainer import Trainer

INEXACT_LOSS_MESSAGE = (
    "Trainer: with comm, expected loss_fn to be a function of sums and means over rows, got one "
    "that the ranks' shards cannot give exactly, since it compares or normalizes rows across the "
    "batch; reduce the rows to scalars first, and then divide by their count"
)


class Layout(NamedTuple):
    """What the flat buffer holds. Ranks agree on it, and one without rows learns it from them."""

    numbers: tuple[int, ...]  # of the parameters, among the optimizer's
    names: tuple[str, ...]
    has_aux: bool


class ShardOutputs(NamedTuple):
    """The outputs are the objective, the statistics, the aux and the gradients. The objective is
    the weighted sum of the statistics that have a gradient."""

    formulas: Formulas
    differentiable: tuple[int, ...]  # the indices of those statistics
    aux: Hashable | None  # its structure


class ShardResult(NamedTuple):
    outputs: ShardOutputs
    layout: Layout
    key: int  # the layout's checksum


def trace_shard_outputs(
    trace: Trace, trainer: Trainer, forward: Forward, metrics: Metrics | None
) -> ShardOutputs:
    assert trainer.replica
    reductions = step_graph.trace_reductions(trace, forward, metrics or {})
    if not reductions[0].is_exact and trainer.replica.ranks.size > 1:
        raise ValueError(INEXACT_LOSS_MESSAGE)
    statistics, with_gradient = reductions[0].statistics, find_differentiable_values(trace)
    indices = tuple(i for i, value in enumerate(statistics) if value in with_gradient)
    outer, trace.graph.origin = trace.graph.origin, Origin("", "all-reduce", traced=False)
    terms = [views.reshape(statistics[index], ()) for index in indices] or [forward.loss]
    if len(terms) > 1:
        weights = trace.state(trainer.replica.get_term_weights(len(terms)), "the terms' weights")
        terms = [pointwise.mul(t, views.cut(weights, Cut(0, i, None))) for i, t in enumerate(terms)]
    trace.add_output(reduce(pointwise.add, terms))
    trace.graph.origin = outer
    formulas = step_graph.output_statistics(trace, reductions)
    aux = step_graph.trace_aux(trace, forward) if metrics is None else None
    return ShardOutputs(formulas, indices, aux)


def output_gradients(
    trace: Trace,
    trainer: Trainer,
    gradients: list[Gradient],
    outputs: ShardOutputs,
) -> ShardResult:
    """Makes them the last output, as one flat array."""
    numbers = {parameter: n for n, parameter in enumerate(trainer.optimizer.parameters())}
    gradients = sorted(gradients, key=lambda gradient: numbers[gradient.parameter])
    trace.graph.origin = Origin("", "all-reduce", traced=False)
    pieces = [views.reshape(g.value, (math.prod(g.parameter.shape),)) for g in gradients]
    trace.add_output(assemble.concatenate(pieces, 0))
    layout = Layout(
        tuple([numbers[gradient.parameter] for gradient in gradients]),
        tuple([gradient.name for gradient in gradients]),
        outputs.aux is not None,
    )
    return ShardResult(outputs, layout, zlib.crc32(repr(layout).encode()))


def read_gradients(trace: Trace, trainer: Trainer, layout: Layout, flat: Storage) -> list[Gradient]:
    """The parts of the flat buffer, each with its parameter."""
    parameters: list[Any] = trainer.optimizer.parameters()
    whole, start, gradients = trace.state(flat, "the gradients"), 0, []
    for number, name in zip(layout.numbers, layout.names, strict=True):
        parameter = parameters[number]
        trace.graph.origin = Origin(name, "all-reduce", traced=False)
        size = math.prod(parameter.shape)
        value = views.reshape(views.cut(whole, Cut(0, start, size)), tuple(parameter.shape))
        gradients.append(Gradient(name, parameter, trace.state(parameter.storage, name), value))
        start += size
    return gradients
