"""Tells what a program's arena holds, and draws it over time."""

from typing import Any

from trainrt.compiler.kernels import Buffer, Space
from trainrt.ops.effects import forward_length
from trainrt.runtime.executable import Program

SAVED = "kept for backward"
_COLOURS = {
    "forward only": "#9ecae1",
    SAVED: "#08519c",
    "backward and gradients": "#fd8d3c",
    "scratch": "#bdbdbd",
}
_MIB = 2**20


def copies_of(program: Program, buffer: Buffer) -> int:
    return program.graph.threads if buffer.space is Space.PRIVATE else 1


def buffer_roles(program: Program) -> dict[Buffer, str]:
    """What each buffer in the arena is for."""
    kernels, graph = program.kernels, program.graph
    forward = set(graph.nodes[: forward_length(graph)])

    def role(buffer: Buffer) -> str:
        if buffer.first == buffer.last:
            return "scratch"
        if kernels[buffer.first].node not in forward:
            return "backward and gradients"
        return "forward only" if kernels[buffer.last].node in forward else SAVED

    return {buffer: role(buffer) for buffer in program.arena.sizes}


def draw_arena(program: Program, axes: Any) -> None:
    """Each buffer is a rectangle: from its first kernel to its last, at its offset."""
    kernels, arena = program.kernels, program.arena
    bars: dict[str, list[tuple[float, float, int, int]]] = {label: [] for label in _COLOURS}
    for buffer, label in buffer_roles(program).items():
        size = arena.sizes[buffer]
        for thread in range(copies_of(program, buffer)):
            offset = arena.offsets[buffer] + thread * arena.strides[buffer]
            bars[label].append(
                (offset / _MIB, size / _MIB, buffer.first, buffer.last + 1 - buffer.first)
            )
    for label, rectangles in bars.items():
        if rectangles:
            offsets, sizes, starts, lengths = zip(*rectangles, strict=True)
            style = {"color": _COLOURS[label], "edgecolor": "white", "linewidth": 0.3}
            axes.barh(offsets, lengths, sizes, starts, align="edge", label=label, **style)
    axes.axhline(
        arena.peak_live_bytes / _MIB, color="black", linestyle=":", label="peak of live bytes"
    )
    axes.set(xlabel="kernel", ylabel="arena offset (MiB)", xlim=(0, len(kernels)))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
