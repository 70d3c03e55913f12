"""Lets a kernel write its result over an input that dies there: less memory, and warmer."""

from collections.abc import Sequence
from typing import NamedTuple

from trainrt.compiler.kernels import Buffer, Kernel, Space
from trainrt.graph import Phase, View, numel


class Overwrite(NamedTuple):
    step: int
    source: View
    result: View


def reuse_in_place(
    kernels: Sequence[Kernel], buffers: Sequence[Buffer], offers: Sequence[Overwrite]
) -> None:
    """`offers` come in the order of the kernels."""
    for step, source, result in offers:
        if not source.is_stored:
            continue
        dying, born = buffers[source.buffer], buffers[result.buffer]
        host = dying.host or dying
        if (
            dying.last == host.last == born.first == step
            # A result that nothing reads would leave the host free for the kernel's next result.
            and born.last > step
            and born.host is None
            and dying.space is born.space
            and dying.space in (Space.PRIVATE, Space.SHARED)
            and _fills(source, dying)
            and _fills(result, born)
            and _has_one_reader(kernels, step, source.buffer, dying.space)
            # A pullback may run again, on what forward left.
            and (kernels[step].phase is Phase.PULLBACK) == (host.phase is Phase.PULLBACK)
        ):
            born.host, host.last = host, born.last


def _fills(view: View, buffer: Buffer) -> bool:
    return view.is_dense and view.offset == 0 and numel(view.shape) == numel(buffer.shape)


def _has_one_reader(kernels: Sequence[Kernel], step: int, buffer: int, space: Space) -> bool:
    """Other threads may still be in any earlier kernel of the stage, reading what they share."""
    first = step
    while space is Space.SHARED and first and kernels[first - 1].stage == kernels[step].stage:
        first -= 1
    views = [view for kernel in kernels[first : step + 1] for view in kernel.views]
    return sum(view is not None and view.buffer == buffer for view in views) == 1
