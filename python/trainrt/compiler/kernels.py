"""What the kernel generator produces: plain data, with extents still symbolic."""

from enum import Enum, auto
from typing import Any, NamedTuple

from trainrt.graph import DType, Graph, Mode, Node, Phase, Shape, View


class Space(Enum):
    PRIVATE = auto()  # in the arena, one copy for each thread
    SHARED = auto()  # in the arena
    INPUT = auto()
    OUTPUT = auto()
    STATE = auto()
    CONSTANT = auto()
    PREPARED = auto()  # derived from a constant weight, and kept between calls


class Buffer:
    __slots__ = ("dtype", "first", "host", "last", "phase", "shape", "sized_by", "source", "space")

    def __init__(self, space: Space, shape: Shape, dtype: DType, phase: Phase, source: Any) -> None:
        self.space = space
        self.shape = shape
        self.dtype = dtype
        self.phase = phase
        self.source = source  # a placeholder's source, or for PREPARED (storages, recipe)
        self.sized_by: int | None = None  # the kernel whose workspace it is
        self.first = -1  # the first and last kernels that use it
        self.last = -1
        self.host: Buffer | None = None  # the dead buffer whose memory it takes over in place


class Kernel(NamedTuple):
    kind: str
    attributes: dict[str, Any]
    views: tuple[View | None, ...]  # read, then written
    mode: Mode
    phase: Phase
    stage: int  # the threads wait for each other between stages
    node: Node


class KernelProgram(NamedTuple):
    graph: Graph
    kernels: list[Kernel]
    buffers: list[Buffer]
    outputs: list[Buffer]
