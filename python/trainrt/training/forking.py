"""Gives a forked child consistent, unlocked trainers, whatever other threads were doing."""

import os
import threading
import time
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer

# A fork waits for other threads' steps. The timeout only breaks a deadlock with one of them.
TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.01

_trainers: weakref.WeakValueDictionary[int, Trainer] = weakref.WeakValueDictionary()
_fork = threading.local()  # `locked`: the trainers that this thread has locked for its fork


def register_trainer(trainer: Trainer) -> None:
    _trainers[id(trainer)] = trainer


def _lock_trainers() -> None:
    _fork.locked = []
    deadline = time.monotonic() + TIMEOUT_SECONDS
    for _, trainer in sorted(_trainers.copy().items()):  # the same order in every thread
        while not trainer.lock.acquire(timeout=_POLL_SECONDS):
            # An evaluation may block in a loader for any length of time, and changes no weights.
            if trainer.state.eval_mode is not None or time.monotonic() > deadline:
                break
        else:
            _fork.locked.append(trainer)


def _unlock_trainers() -> None:
    for trainer in vars(_fork).pop("locked", ()):
        trainer.lock.release()


def _reset_trainers() -> None:
    locked = {id(trainer) for trainer in vars(_fork).pop("locked", ())}
    for key, trainer in _trainers.copy().items():
        trainer.reset_after_fork(was_in_use=key not in locked)


os.register_at_fork(
    before=_lock_trainers, after_in_parent=_unlock_trainers, after_in_child=_reset_trainers
)
