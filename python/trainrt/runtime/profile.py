"""Times each kernel of a program."""

import time
from typing import Any, NamedTuple

import numpy as np

from trainrt.graph import Node
from trainrt.ops.fused_loop import FusedLoop
from trainrt.runtime.executable import Executable, Program
from trainrt.runtime.tables import format_table


class KernelTime(NamedTuple):
    name: str  # the path of the module that it belongs to
    kind: str  # of the op
    kernel: str
    implementation: str
    seconds: float  # on the first thread
    gflops: float  # of all threads; 0 for a kernel that only moves data


class Profile:
    """The kernels in the order they run. Prints as a table of the slowest."""

    _SHOWN = 30

    def __init__(self, kernels: list[KernelTime], seconds: float) -> None:
        self.kernels = kernels
        self.seconds = seconds  # of the whole step, with the threads' waiting for each other

    def __repr__(self) -> str:
        slowest = sorted(self.kernels, key=lambda kernel: -kernel.seconds)[: self._SHOWN]
        rows = [
            (*k[:4], f"{k.seconds * 1e6:.1f}", f"{k.seconds / self.seconds:.1%}", f"{k.gflops:.1f}")
            for k in slowest
        ]
        table = format_table([*KernelTime._fields[:4], "µs", "share", "GFLOP/s"], rows)
        return (
            f"{table}\n{len(rows)} of {len(self.kernels)} kernels; step {self.seconds * 1e6:.1f} µs"
        )


def profile(executable: Executable, program: Program, inputs: list[Any], runs: int) -> Profile:
    """The medians over several runs, each of which is undone."""
    written = [storage.array for storage in executable.written] + executable.counters
    before = [array.copy() for array in written]
    times, totals = np.zeros((runs + 1, len(program.kernels))), []
    for row in times:
        start = time.perf_counter()
        try:
            program.run(inputs, seconds=row)
            totals.append(time.perf_counter() - start)
        finally:
            for array, contents in zip(written, before, strict=True):
                array[...] = contents

    kernels = []
    for step, (kernel, seconds) in enumerate(
        zip(program.kernels, np.median(times[1:], 0), strict=True)
    ):
        node = kernel.node
        is_copy = kernel.kind == "loop" and not isinstance(node.op, FusedLoop)
        flops = 0 if is_copy else program.sizes[node.op.flops(node)] * _copies(node)
        label = "copy" if is_copy else repr(node.op) if kernel.kind == "loop" else kernel.kind
        where = (node.origin.name, node.origin.kind, label, program.implementation(step))
        kernels.append(KernelTime(*where, float(seconds), float(flops / max(seconds, 1e-9) / 1e9)))
    return Profile(kernels, float(np.median(totals[1:])))


def _copies(node: Node) -> int:
    return node.graph.threads if node.split else 1
