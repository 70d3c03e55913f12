"""Lays out a program's arena for one set of shapes.

Threads run through a stage at their own pace. So memory that they share is reused only between
stages, while each thread's private region is reused between kernels.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainrt.compiler.kernels import Buffer, Kernel, Space
from trainrt.compiler.memory_planner import Block, live_bytes, plan_memory
from trainrt.graph import Phase

ALIGNMENT = 64

type _Span = tuple[int, int]  # the first and the last stage
_GROUPINGS: list[Callable[[_Span], _Span]] = [
    lambda span: (-span[1], 0),
    lambda span: (span[0] - span[1], span[0]),
    lambda span: (span[0], 0),
]
_MOST_BUFFERS_TO_GROUP = 500
_GOOD_ENOUGH = 1.05


class Arena(NamedTuple):
    offsets: dict[Buffer, int]  # for a private buffer, of the first thread's copy
    sizes: dict[Buffer, int]
    strides: dict[Buffer, int]  # from one thread's copy to the next; 0 for a shared buffer
    size: int
    peak_live_bytes: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_arena(kernels: Sequence[Kernel], sizes: dict[Buffer, int], threads: int) -> Arena:
    """`sizes` gives the bytes of each private or shared buffer that a kernel uses."""
    if not sizes:
        return Arena({}, {}, {}, 0, 0)
    private: dict[Buffer, Block] = {}
    shared: dict[Buffer, Block] = {}
    for buffer, size in sizes.items():
        first, last = buffer.first, buffer.last
        # A pullback may run again, so it must leave whole whatever forward kept for it.
        if kernels[last].phase is Phase.PULLBACK and kernels[first].phase is not Phase.PULLBACK:
            last = len(kernels) - 1
        if buffer.space is Space.PRIVATE:
            private[buffer] = Block(aligned(size), first, last)
        else:
            shared[buffer] = Block(aligned(size), kernels[first].stage, kernels[last].stage)

    by_stage = live_bytes(list(shared.values()), kernels[-1].stage + 1)
    by_kernel = live_bytes(list(private.values()), len(kernels))
    peak = max(
        by_stage[k.stage] + threads * live for k, live in zip(kernels, by_kernel, strict=True)
    )

    def lay_out(regions: list[_Region]) -> Arena:
        blocks = [Block(threads * region.size, *region.stages) for region in regions]
        whole = plan_memory([*blocks, *shared.values()])
        offsets = dict(zip(shared, whole.offsets[len(regions) :], strict=True))
        strides = dict.fromkeys(shared, 0)
        for region, start in zip(regions, whole.offsets, strict=False):
            for buffer, offset in region.offsets.items():
                offsets[buffer], strides[buffer] = start + offset, region.size
        return Arena(offsets, sizes, strides, whole.size, peak)

    spans = {
        b: (kernels[first].stage, kernels[last].stage) for b, (_, first, last) in private.items()
    }
    best = lay_out([_Region(private, spans)])
    # One region is held from the first stage to the last, though shared buffers could use its tail.
    for key in _GROUPINGS if threads > 1 and len(private) <= _MOST_BUFFERS_TO_GROUP else ():
        if best.size <= peak * _GOOD_ENOUGH:
            break
        best = min(best, lay_out(_grouped(private, spans, key)), key=lambda arena: arena.size)
    return best


class _Region:
    """Private buffers that are laid out together. Each thread has a copy, for a span of stages."""

    def __init__(self, blocks: dict[Buffer, Block], spans: dict[Buffer, _Span]) -> None:
        layout = plan_memory(list(blocks.values()))
        self.blocks, self.size = blocks, layout.size
        self.offsets = dict(zip(blocks, layout.offsets, strict=True))
        busy = [spans[buffer] for buffer, block in blocks.items() if block.size] or [(0, 0)]
        self.stages = (min(first for first, _ in busy), max(last for _, last in busy))

    def adopt(self, buffer: Buffer, block: Block, span: _Span) -> bool:
        """Takes the buffer if it fits in a hole."""
        if span[0] < self.stages[0] or span[1] > self.stages[1] or block.size > self.size:
            return False
        offset = 0
        for start, size in sorted(
            (self.offsets[other], size)
            for other, (size, first, last) in self.blocks.items()
            if first <= block.last and block.first <= last
        ):
            if start >= offset + block.size:
                break
            offset = max(offset, start + size)
        if offset + block.size > self.size:
            return False
        self.blocks[buffer], self.offsets[buffer] = block, offset
        return True


def _grouped(
    private: dict[Buffer, Block], spans: dict[Buffer, _Span], key: Callable[[_Span], _Span]
) -> list[_Region]:
    """A region for each key, holding those of its buffers that fit in no earlier region."""
    regions: list[_Region] = []
    order = sorted(private, key=lambda buffer: (key(spans[buffer]), -private[buffer].size))
    for _, group in itertools.groupby(order, lambda buffer: key(spans[buffer])):
        rest = {
            buffer: private[buffer]
            for buffer in group
            if not any(region.adopt(buffer, private[buffer], spans[buffer]) for region in regions)
        }
        if rest:
            regions.append(_Region(rest, spans))
    return regions
