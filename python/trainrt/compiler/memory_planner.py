"""Gives blocks with known lifetimes offsets in one arena, so that live ones never overlap."""

import bisect
import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

# Placing by size compares each block with all the others, so it is tried only up to here.
_MOST_BLOCKS_BY_SIZE = 1500
_GOOD_ENOUGH = 1.02


class Block(NamedTuple):
    size: int
    first: int  # it is live from this time to that one, both included
    last: int


class Layout(NamedTuple):
    offsets: list[int]
    size: int


def live_bytes(blocks: Sequence[Block], times: int) -> list[int]:
    """The total size of the blocks that are live at each time."""
    changes = [0] * (times + 1)
    for size, first, last in blocks:
        changes[first] += size
        changes[last + 1] -= size
    for time in range(1, times):
        changes[time] += changes[time - 1]
    return changes[:times]


def plan_memory(blocks: Sequence[Block]) -> Layout:
    """Tries heuristics, cheapest first, until one comes close to the peak of live bytes."""
    if not blocks:
        return Layout([], 0)
    bound = max(live_bytes(blocks, max(block.last for block in blocks) + 1))
    best = _place_in_time_order(blocks)
    for order in _ORDERS if len(blocks) <= _MOST_BLOCKS_BY_SIZE else ():
        if best.size <= bound * _GOOD_ENOUGH:
            break
        best = min(best, _place_in_order(blocks, order), key=lambda layout: layout.size)
    return best


_ORDERS: list[Callable[[Block], tuple[int, int]]] = [
    lambda block: (-block.size, block.first),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (-block.last, -block.size),
    lambda block: (-block.size * (block.last - block.first + 1), block.first),
]


def _place_in_order(blocks: Sequence[Block], order: Callable[[Block], tuple[int, int]]) -> Layout:
    """Each block takes the lowest offset that is free for its whole life."""
    offsets = [0] * len(blocks)
    placed: list[tuple[int, int, int, int]] = []  # offset, end, first, last
    for index in sorted(range(len(blocks)), key=lambda index: order(blocks[index])):
        size, first, last = blocks[index]
        offset = 0
        for start, end, born, dies in placed:
            if born <= last and first <= dies and end > offset:
                if start >= offset + size:
                    break
                offset = end
        offsets[index] = offset
        bisect.insort(placed, (offset, offset + size, first, last))
    return Layout(offsets, max(end for _, end, _, _ in placed))


def _place_in_time_order(blocks: Sequence[Block]) -> Layout:
    """As an allocator would: each block takes the smallest hole that fits when it is born."""
    offsets = [0] * len(blocks)
    holes = _Holes()
    dying: list[tuple[int, int, int]] = []
    for index in sorted(range(len(blocks)), key=lambda i: (blocks[i].first, -blocks[i].last)):
        size, first, last = blocks[index]
        while dying and dying[0][0] < first:
            holes.release(*heapq.heappop(dying)[1:])
        if size:
            offsets[index] = holes.take(size)
            heapq.heappush(dying, (last, offsets[index], offsets[index] + size))
    return Layout(offsets, holes.top)


class _Holes:
    def __init__(self) -> None:
        self.top = 0
        self._by_size: list[tuple[int, int]] = []  # size, start
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        position = bisect.bisect_left(self._by_size, (size, 0))
        if position < len(self._by_size):
            start = self._by_size[position][1]
        else:
            start = self._start_of.get(self.top, self.top)
        end = self._remove(start) if start in self._end_of else start
        if end > start + size:
            self.release(start + size, end)
        self.top = max(self.top, start + size)
        return start

    def release(self, start: int, end: int) -> None:
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if end in self._end_of:
            end = self._remove(end)
        self._end_of[start], self._start_of[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del (
            self._start_of[end],
            self._by_size[bisect.bisect_left(self._by_size, (end - start, start))],
        )
        return end
