"""A readable account of a program: which configuration each op got, and why."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trainrt.graph import Node, Origin
from trainrt.ops.fused_loop import FusedLoop
from trainrt.runtime.arena_picture import SAVED, buffer_roles, copies_of, draw_arena
from trainrt.runtime.executable import Program
from trainrt.runtime.figures import figure
from trainrt.runtime.tables import format_bytes, format_table


class PlannedOp(NamedTuple):
    name: str  # the path of the module that it belongs to
    kind: str
    config: str  # "inference" or "training"
    backward: frozenset[str]  # out of "data" and "weights"
    reason: str
    implementation: str  # the kernels that compute it, forward and backward
    cached: bool  # `fit` computes it once for each sample, not in every epoch


class Plan:
    """Prints as a table."""

    def __init__(self, program: Program) -> None:
        self.arena_bytes = program.arena_bytes
        self.peak_live_bytes = program.peak_live_bytes
        self.saved_bytes = sum(
            program.arena.sizes[buffer] * copies_of(program, buffer)
            for buffer, role in buffer_roles(program).items()
            if role == SAVED
        )
        self.cached_bytes_per_row = program.graph.cacheable_row_bytes
        self._program = program
        self.threads = program.graph.threads
        self.kernel_count = len(program.kernels)
        self.splits_batch = any(node.split for node in program.graph.nodes)
        kernels: dict[Origin, dict[str, None]] = {}
        for step, kernel in enumerate(program.kernels):
            for member in _members(kernel.node):
                for origin in [part for part, _ in member.origin.parts] or [member.origin]:
                    kernels.setdefault(origin, {})[program.implementation(step)] = None
        self.ops = [
            PlannedOp(
                origin.name,
                origin.kind,
                "training" if origin.backward else "inference",
                origin.backward,
                origin.reason,
                ", ".join(kernels.get(origin, ["no kernel"])),
                origin.cacheable and not origin.backward,
            )
            for origin in program.graph.traced_ops
        ]

    def plot(self, path: Any = None) -> Any:
        """Draws the arena over time. Returns the matplotlib figure, saved to `path` if given."""
        with figure("Plan.plot", path, (9, 4.5)) as drawing:
            draw_arena(self._program, drawing.subplots())
        return drawing

    def __repr__(self) -> str:
        rows = [
            (
                op.name,
                op.kind,
                op.config + ", cached" * op.cached,
                "+".join(sorted(op.backward)) or "-",
                op.reason,
                op.implementation,
            )
            for op in self.ops
        ]
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        summary = (
            f"{self.kernel_count} kernels on {threads}{', batch split' * self.splits_batch}; "
            f"arena {format_bytes(self.arena_bytes)} "
            f"(at most {format_bytes(self.peak_live_bytes)} live)"
        )
        lines = [format_table(PlannedOp._fields[:6], rows), summary]
        if self.cached_bytes_per_row:
            size = format_bytes(self.cached_bytes_per_row)
            lines.append(f"fit runs the cached ops once for each sample, and keeps {size} of each")
        return "\n".join(lines)


def _members(node: Node) -> Sequence[Node]:
    return node.op.members if isinstance(node.op, FusedLoop) else [node]
