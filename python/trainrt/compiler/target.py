"""What a graph is compiled for."""

from typing import NamedTuple


class Target(NamedTuple):
    threads: int  # at most; a small graph uses fewer
    stock: bool  # oneDNN's own primitives, unfused, instead of the tuned kernels
    memory_budget: int | None = None  # for the arena, in bytes
