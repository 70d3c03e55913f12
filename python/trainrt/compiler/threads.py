"""Chooses how many threads a graph gets, and how they run each op that is not split by rows."""

from collections import Counter

from trainrt.compiler import rules
from trainrt.compiler.target import Target
from trainrt.graph import Extent, Graph, Mode, Node, Phase, Value, numel
from trainrt.graph.op import ELEMENT_WORK


def choose_team(graph: Graph, target: Target) -> None:
    counts = Counter(node.op.work(node) for node in graph.nodes)
    work: Extent = sum(amount * count for amount, count in counts.items())
    # Halving keeps down the number of ranges of shapes, each of which is compiled apart.
    threads = target.threads
    while threads > 1 and not graph.env.at_least(work, threads * rules.WORK_PER_THREAD):
        threads = (threads + 1) // 2
    graph.threads = threads


def assign_modes(graph: Graph, target: Target) -> None:
    if graph.threads == 1:
        return
    large: dict[Extent, bool] = {}
    for node in graph.nodes:
        if node.split:
            continue
        if node.op.library_threads:
            node.mode = Mode.LIBRARY
            continue
        work = node.op.work(node)
        if work not in large:
            large[work] = graph.env.at_least(work, rules.WORK_TO_DIVIDE)
        if large[work] or node.op.has_effect or node.phase is Phase.PREPARE:
            node.mode = Mode.TEAM


def mode_for_copy(node: Node, value: Value) -> Mode:
    """How to run a copy of `value` that the node turns out to need."""
    graph = node.graph
    if graph.threads == 1 or node.split:
        return Mode.PRIVATE
    large = graph.env.at_least(ELEMENT_WORK * numel(value.shape), rules.WORK_TO_DIVIDE)
    return Mode.TEAM if large else Mode.PRIVATE
