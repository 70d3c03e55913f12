"""Lays a graph's constants out in the one array that a program takes them in."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 8


def pack_constants(constants: Sequence[NDArray[Any]]) -> NDArray[np.uint8]:
    pieces = [array.tobytes() + bytes(-array.nbytes % _ALIGNMENT) for array in constants]
    return np.frombuffer(bytearray().join(pieces), np.uint8)


def constant_offsets(constants: Sequence[NDArray[Any]]) -> list[int]:
    """Where each starts once they are packed, and then where the last one ends."""
    sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in constants]
    return list(itertools.accumulate(sizes, initial=0))
