"""Random sequences of operations on a Trainer and on a PyTorch twin, which must agree throughout.

TRAINRT_SEQUENCE_SEEDS=0:5000 runs other seeds, or more.
"""

import gc
import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from sequences.driver import Driver

SEEDS = range(*map(int, os.environ.get("TRAINRT_SEQUENCE_SEEDS", "0:100").split(":")))
THREAD_COUNTS = (1, 2, 3, 5)


@pytest.fixture(autouse=True, scope="module")
def _freeze_heap():
    """Otherwise a sixth of the time goes to garbage collections that traverse PyTorch's modules."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def directory():
    """Unlike `tmp_path`, this does not list the directories of all earlier seeds."""
    with TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture(autouse=True)
def _handle_sigint():
    """A shell starts a background job with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("seed", "threads"),
    [(seed, THREAD_COUNTS[seed % len(THREAD_COUNTS)]) for seed in SEEDS],
    indirect=["threads"],
)
def test_a_trainer_agrees_with_its_twin(seed, threads, directory):
    driver = Driver(seed, directory)
    try:
        driver.run_sequence()
    except Exception as error:
        error.add_note(f"To repeat: TRAINRT_SEQUENCE_SEEDS={seed}:{seed + 1}. The operations:")
        error.add_note("\n".join(driver.log))
        raise
