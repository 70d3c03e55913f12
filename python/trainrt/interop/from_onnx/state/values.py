"""What a stored tensor's values reveal about where it came from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK_THRESHOLD = -1e4  # no trained weight is this low
_SAMPLE_SIZE = 1024


def is_uniform(array: NDArray[Any]) -> bool:
    """All elements are equal, as in a bias or a norm's scale before training."""
    return array.size == 0 or bool(array.min() == array.max())


def is_additive_mask(array: NDArray[Any]) -> bool:
    return array.size > 0 and not array.min() > _MASK_THRESHOLD


def is_binary_mask(array: NDArray[Any]) -> bool:
    return is_handwritten(array) and bool(((array == 0) | (array == 1)).all())


def is_masked(array: NDArray[Any]) -> bool:
    """An eighth or more is zero, apart from whole rows and columns such as a padding row."""
    if array.ndim < 2 or array.size in array.shape or array.all():
        return False
    is_set = array.reshape(len(array), -1) != 0
    if array.ndim == 2:
        is_set = is_set[is_set.any(1)][:, is_set.any(0)]
    return bool(is_set.any() and is_set.mean() <= 7 / 8)


def is_handwritten(array: NDArray[Any]) -> bool:
    """Multiples of 1/256, as in a blur filter or an adjacency matrix, and not all equal."""
    with np.errstate(invalid="ignore"):
        parts = array.flat[:_SAMPLE_SIZE], array
        return not any(np.fmod(part, 1 / 256).any() for part in parts) and not is_uniform(array)


def is_sinusoidal(array: NDArray[Any]) -> bool:
    """A table of positions: sines and cosines of the same angles, or either from angle 0."""
    if array.ndim < 2 or array.shape[-1] < 2 or array.size <= array.shape[-1]:
        return False
    rows = array.reshape(-1, array.shape[-1])[:_SAMPLE_SIZE]
    if not np.abs(rows).max() <= 1 or is_handwritten(rows) or is_uniform(rows):
        return False
    if np.allclose(np.square(rows).sum(1), rows.shape[1] / 2, rtol=1e-4):
        return True
    if len(rows) < 3 or not is_uniform(rows[0]) or rows[0, 0] not in (0, 1):
        return False
    # The double-angle formulas relate position 2 to position 1.
    first, second = np.square(rows[1]), rows[2]
    if rows[0, 0] == 1:
        return bool(np.allclose(second, 2 * first - 1, atol=1e-5))
    return bool(first.max() > 0.5 and np.allclose(second**2, 4 * first * (1 - first), atol=1e-5))
