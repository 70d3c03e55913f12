"""Finds what the formulas of a batch of one row would be in a larger batch.

With one row, `sum() / y.shape[0]` and `sum() / 1` trace alike. So the step is traced once more, on
copies of that row, and is not run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trainrt.frontend import trees
from trainrt.frontend.compiled import Compiled
from trainrt.frontend.recording import Stage
from trainrt.frontend.trace import Trace
from trainrt.training import prefix_graph, step_graph
from trainrt.training.metrics import Metrics
from trainrt.training.totals import Formulas, Totals, is_plain_mean

_PROBE_ROW_COUNT = 11  # unlikely to divide a model's other extents, or a loss's constants


class ProbeResult(NamedTuple):
    formulas: Formulas
    is_exact: bool  # of the loss


class FormulaProbe:
    def __init__(
        self,
        trace_forward: Callable[[Trace, Any], step_graph.Forward],
        metrics: Metrics,
        compile_stage: Callable[[Stage], Compiled],
    ) -> None:
        self._trace_forward, self._metrics = trace_forward, metrics
        self._compiled = compile_stage(self._trace_formulas)
        self._results: dict[Formulas, ProbeResult | None] = {}

    def declare_formulas(self, totals: Totals, formulas: Formulas, x: Any, y: Any) -> None:
        if result := self.find_result(formulas, x, y):
            totals.declare_formulas(result.formulas)

    def find_result(self, formulas: Formulas, x: Any, y: Any) -> ProbeResult | None:
        """None if the model takes no larger batch, or if `formulas` are plain means."""
        if formulas not in self._results:
            is_plain = all(map(is_plain_mean, formulas))
            self._results[formulas] = None if is_plain else self._trace_copies(x, y)
        return self._results[formulas]

    def _trace_copies(self, x: Any, y: Any) -> ProbeResult | None:
        arrays: list[Any] = []
        structure = trees.flatten((x, prefix_graph.target_of(y)), arrays, trees.data_leaf)
        copies = [
            np.broadcast_to(a, (_PROBE_ROW_COUNT, *a.shape[1:])) if a.shape[:1] == (1,) else a
            for a in arrays
        ]
        try:
            batch = trees.unflatten(structure, iter(copies))
            result: ProbeResult = self._compiled.prepare(batch, is_dry_run=True)[0].result
        except Exception:  # the user's code accepts one row only, and may raise anything
            return None
        return result

    def _trace_formulas(self, trace: Trace, batch: Any) -> ProbeResult:
        forward = self._trace_forward(trace, batch)
        reductions = step_graph.trace_reductions(trace, forward, self._metrics)
        trace.graph.nodes = []
        trace.end_forward(commit=False)
        return ProbeResult(tuple(each.formula for each in reductions), reductions[0].is_exact)
