"""Gradients that are summed over several batches before one update."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend.state import Parameter
from trainrt.frontend.trace import Trace
from trainrt.graph import Origin, Value
from trainrt.ops import effects, pointwise, views
from trainrt.runtime import Storage
from trainrt.training.step_graph import Gradient


class Accumulator:
    """A parameter that got a gradient from any of the batches is updated, as in PyTorch, even if
    it has been frozen since. So the program that updates depends on `pending`."""

    def __init__(self) -> None:
        self.batches = 0  # since the last update
        self.pending = 0  # bit i is set if the i-th sum holds a gradient; the others are zero
        self.scale = Storage((), np.float32)  # turns the sums into means
        self._sums: dict[Parameter, tuple[int, Storage]] = {}  # with their bits

    def trace_add(self, trace: Trace, gradients: list[Gradient]) -> int:
        """Adds to the sums when the step commits. Returns their bits."""
        for gradient in gradients:
            state, total = self._trace_total(trace, gradient.name, gradient.parameter, gradient)
            effects.assign(state, total)
        return sum(self._sum(gradient.parameter)[0] for gradient in gradients)

    def trace_drain(self, trace: Trace, gradients: list[Gradient], pending: int) -> list[Gradient]:
        """The sums with this batch's gradients added. They are cleared when the step commits."""
        totals = {gradient.parameter: gradient for gradient in gradients}
        for parameter, (bit, _) in self._sums.items():
            if pending & bit:
                name = trace.names.get(id(parameter), "a parameter")
                state, total = self._trace_total(trace, name, parameter, totals.get(parameter))
                effects.assign(state, views.full(trace.graph, state.shape, 0.0))
                if trace.trains(parameter):
                    placeholder = trace.state(parameter.storage, name)
                    totals[parameter] = Gradient(name, parameter, placeholder, total)
        return list(totals.values())

    def prepare_drain(self, batch_count: int) -> None:
        self.scale.array[...] = 1 / batch_count

    def pending_sums(self) -> dict[Parameter, NDArray[Any]]:
        return {p: total.array for p, (bit, total) in self._sums.items() if self.pending & bit}

    def restore(self, batches: int, sums: Mapping[Parameter, NDArray[Any]]) -> None:
        for array in self.pending_sums().values():
            array[...] = 0
        self.batches, self.pending = batches, 0
        for parameter, array in sums.items():
            bit, total = self._sum(parameter)
            total.write(array)
            self.pending |= bit

    def _sum(self, parameter: Parameter) -> tuple[int, Storage]:
        if parameter not in self._sums:
            total = Storage(tuple(parameter.shape), np.float32)
            self._sums[parameter] = (1 << len(self._sums), total)
        return self._sums[parameter]

    def _trace_total(
        self, trace: Trace, name: str, parameter: Parameter, gradient: Gradient | None
    ) -> tuple[Value, Value]:
        trace.graph.origin = Origin(name, "accumulate", traced=False)
        state = trace.state(self._sum(parameter)[1], f"the summed gradient of {name}")
        if gradient is None:
            return state, state
        total = pointwise.add(state, gradient.value)
        effects.check_finite(total, f"the gradient of '{name}'")
        return state, total
