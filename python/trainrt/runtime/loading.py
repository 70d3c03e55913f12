"""Loads the extension. Its private OpenMP runtime reads its settings then, and never again."""

import importlib
import os
import re

from trainrt.runtime.affinity import unbind_calling_thread

# An idle worker spins this often before it sleeps: long enough to span the Python between two
# steps. OpenMP's default holds the core for milliseconds, while a thread with work waits for it.
_SPINS = 3000

# Twice kRequiredStackBytes in runtime/stack.hpp: a worker's thread-local storage shares its stack.
_MIN_WORKER_STACK_BYTES = 2 << 20


def _read_worker_stack_bytes() -> int:
    """The stack size that the environment requests for workers, raised to what kernels need."""
    for variable in "OMP_STACKSIZE", "GOMP_STACKSIZE":
        text = os.environ.get(variable, "").lower()
        if match := re.fullmatch(r"\s*([0-9]{1,18})\s*([bkmg]?)\s*", text):
            size = int(match[1]) << 10 * "bkmg".index(match[2] or "k")
            return min(max(size, _MIN_WORKER_STACK_BYTES), 1 << 48)
    return _MIN_WORKER_STACK_BYTES


def _load() -> None:
    stack_bytes = _read_worker_stack_bytes()
    overrides = dict.fromkeys(["OMP_STACKSIZE", "GOMP_STACKSIZE"], str(stack_bytes >> 10))
    if "GOMP_SPINCOUNT" not in os.environ and "OMP_WAIT_POLICY" not in os.environ:
        overrides["GOMP_SPINCOUNT"] = str(_SPINS)
    previous = {name: os.environ[name] for name in overrides if name in os.environ}
    os.environ.update(overrides)
    try:
        with unbind_calling_thread():
            native = importlib.import_module("trainrt.runtime._native")
    finally:
        # PyTorch and child processes keep their own settings.
        for name in overrides:
            del os.environ[name]
        os.environ.update(previous)
    native.set_worker_stack_bytes(stack_bytes)


_load()
