"""Estimates the work and the memory of a recomputing schedule without building its nodes."""

import sys
from collections.abc import Callable, Collection, Sequence

import numpy as np

from trainrt.graph import Node, Phase, Sizes, Value

_NEVER = sys.maxsize


class RecomputationEstimator:
    """Values are numbered, and time has a slot for each forward node before each node of the step.

    A node that is recomputed runs in its slot before the first backward node that needs it.
    """

    def __init__(
        self,
        forward: Sequence[Node],
        backward: Sequence[Node],
        sizes: Sizes,
        count_bytes: Callable[[Value], int],
    ) -> None:
        nodes = [*forward, *backward]
        self._slot_count = len(forward) + 1
        made = [
            (value, index)
            for index, node in enumerate(nodes)
            if node.phase is not Phase.PREPARE and not node.op.is_view
            for value in node.outputs
        ]
        self._numbers = {value: number for number, (value, _) in enumerate(made)}
        self._producers = [index for _, index in made]
        self._work = [sizes[node.op.work(node)] for node in forward]
        self._sources = [
            [self._numbers[value.root] for value in node.operands if value.root in self._numbers]
            for node in nodes
        ]
        self._starts = [self._get_time(index) for index in self._producers]
        self._ends, self._forward_ends = list(self._starts), list(self._starts)
        self._first_backward_reads = [_NEVER] * len(made)
        for index, sources in enumerate(self._sources):
            for number in sources:
                self._ends[number] = self._get_time(index)
                if index < len(forward):
                    self._forward_ends[number] = self._ends[number]
                elif self._first_backward_reads[number] == _NEVER:
                    self._first_backward_reads[number] = index
        self._bytes = [
            count_bytes(value) if end > start else 0  # an output that nothing reads is not written
            for (value, _), start, end in zip(made, self._starts, self._ends, strict=True)
        ]

    def estimate_cost(self, dropped: Collection[Value]) -> tuple[int, int]:
        """The added work, and the peak of live bytes, if backward recomputes `dropped`."""
        outputs: dict[int, list[int]] = {}
        for number in sorted(map(self._numbers.__getitem__, dropped), reverse=True):
            outputs.setdefault(self._producers[number], []).append(number)
        sizes, starts, ends = list(self._bytes), list(self._starts), list(self._ends)
        first_reads, work = list(self._first_backward_reads), 0
        for index, numbers in outputs.items():  # readers come before what they read
            reader = min([first_reads[number] for number in numbers])
            if reader == _NEVER:
                continue
            time = reader * self._slot_count + index
            work += self._work[index]
            for number in self._sources[index]:
                first_reads[number] = min(first_reads[number], reader)
                ends[number] = max(ends[number], time)
            for number in numbers:
                if first_reads[number] != _NEVER:
                    sizes.append(sizes[number])
                    starts.append(time)
                    ends.append(ends[number])
                    ends[number] = self._forward_ends[number]
        # A stable sort puts the allocations of each time before its releases.
        order = np.argsort(np.array(starts + ends), kind="stable")
        changes = np.array(sizes, np.int64)
        return work, int(np.concatenate([changes, -changes])[order].cumsum().max(initial=0))

    def _get_time(self, index: int) -> int:
        return (index + 1) * self._slot_count - 1
