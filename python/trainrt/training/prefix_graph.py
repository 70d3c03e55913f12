"""Cuts a traced step in two at its frozen prefix."""

from typing import Any, NamedTuple

from trainrt.compiler.prefix import Prefix
from trainrt.frontend import Tensor, trees
from trainrt.frontend.trace import Trace
from trainrt.graph import Role
from trainrt.runtime import Storage


class WithCached(NamedTuple):
    """Stands in for a batch's y. Its arrays then come last, and the others keep their symbols."""

    y: Any
    results: tuple[Any, ...]
    key: bytes  # of the prefix that they came from


class Cacheable(NamedTuple):
    key: bytes
    row_bytes: int
    state: list[Storage]


def target_of(y: Any) -> Any:
    return y.y if isinstance(y, WithCached) else y


def keep_only_prefix(trace: Trace, x: Any) -> Cacheable | None:
    """The graph's outputs become the prefix's results, if it is worth caching."""
    prefix, graph = _find(trace, x), trace.graph
    graph.counters.clear()
    if prefix is None or not prefix.is_worth_caching:
        graph.nodes = []
        return None
    cacheable = Cacheable(prefix.key(), prefix.row_bytes, prefix.sources(Role.STATE))
    for result in prefix.extract():
        trace.add_output(result)
    return cacheable


def skip_prefix(trace: Trace, x: Any, y: Any) -> None:
    """Read cached results where they are this graph's own. If the model has changed, they are
    not, and the step computes everything."""
    if isinstance(y, WithCached):
        prefix = _find(trace, x)
        if prefix and prefix.key() == y.key:
            trace.inspected_constants.update(prefix.sources(Role.CONSTANT))
            prefix.replace_with([result.value for result in y.results])
    elif (prefix := _find(trace, x)) and prefix.is_worth_caching:
        trace.graph.cacheable_row_bytes = prefix.row_bytes
        for node in prefix.nodes:
            node.origin.cacheable = True


def _find(trace: Trace, x: Any) -> Prefix | None:
    graph = trace.graph
    if all(value.placeholder and value.placeholder.trainable for _, value in trace.parameters):
        return None
    inputs = [v for v in graph.placeholders if v.placeholder and v.placeholder.role is Role.INPUT]
    of_x: list[Any] = []  # its arrays are the first inputs
    trees.flatten(x, of_x, lambda item: item if type(item) is Tensor else None)
    samples = [value for value in inputs[: len(of_x)] if value.rank]
    counts = {value.sizes[0] for value in samples}
    return Prefix(graph, samples) if len(counts) == 1 and counts != {0} else None
