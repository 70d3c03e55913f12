"""The one random state: a seed, and a count of the calls that have drawn from it."""

import operator
import os

import numpy as np

from trainrt.runtime.storage import Storage

state = Storage((2,), np.int64)  # count, seed


def manual_seed(seed: int) -> None:
    """Seed initialisation, dropout, sampling and shuffling."""
    state.write(np.array([0, operator.index(seed) % 2**64], np.uint64).view(np.int64))


def next_generator() -> np.random.Generator:
    """A NumPy generator, for one draw that is made outside a program."""
    generator = np.random.default_rng(state.array.view(np.uint64))
    state.array[0] += 1
    return generator


manual_seed(int.from_bytes(os.urandom(8)))
