"""The processes of an MPI job, and exchanges between them that do not outwait a failed one.

Every exchange starts with a meeting, where each rank posts a note of one fixed size. So whatever
a rank does instead of what the others expect, failing and exiting included, its note matches
theirs, and they all raise.
"""

import atexit
import builtins
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.runtime import threads

# After an uncaught exception, the other ranks have this long to notice before they are killed.
GRACE_SECONDS = 5.0
_SPIN_SECONDS = 0.01  # a longer wait sleeps, and leaves the core to others

_NUMBERS = 5
_NOTE = np.dtype([("topic", "S16"), ("numbers", np.float64, _NUMBERS)])
_FAILED, _EXITED = b"failed", b"exited"

_joined: list[Ranks] = []
_process = os.getpid()  # a forked child inherits MPI's state, but is no rank


class Ranks:
    """All ranks call the same methods in the same order."""

    def __init__(self, comm: Any) -> None:
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._mpi: Any = sys.modules["mpi4py.MPI"]
        self._original = comm
        self._comm = comm.Dup()  # apart from the user's own messages
        self._shared_error: BaseException | None = None  # the last that all ranks raised
        self._exited: int | None = None
        self._pending: tuple[Any, ...] | None = None  # a request and its buffers

    @classmethod
    def of(cls, comm: Any) -> Ranks:
        for ranks in _joined:
            if ranks._original is comm:
                return ranks
        ranks = cls(comm)
        _joined.append(ranks)
        ranks._share_cores()
        return ranks

    def meet(self, topic: str, *numbers: float) -> NDArray[np.float64]:
        """Each rank's numbers, as a row."""
        notes = self._notes(topic.encode(), numbers)
        topics = notes["topic"].tolist()
        if topics.count(topics[0]) < self.size:
            raise self._disagreement(topics, None)
        return notes["numbers"][:, : len(numbers)]

    def gather[Result](self, topic: str, item: Result) -> list[Result]:
        """Each rank's item, on every rank."""
        self.meet(topic)
        return self.exchange(item)

    def exchange[Result](self, item: Result) -> list[Result]:
        """As `gather`. Only directly after a barrier."""
        items: list[Result] = self._comm.allgather(item)
        return items

    def collect[Result](self, topic: str, item: Result) -> list[Result]:
        """Each rank's item, on rank 0. The others get an empty list."""
        self.meet(topic)
        return self._comm.gather(item) or []

    def from_first[Result](self, topic: str, produce: Callable[[], Result]) -> Result:
        """What `produce` returns, or raises, on rank 0."""
        with self.together(topic):
            item = None if self.rank else produce()
        result: Result = self._comm.bcast(item)
        return result

    def copy_first(self, array: NDArray[Any]) -> None:
        """Overwrites the array with rank 0's. Only directly after a barrier."""
        self._finish(self._comm.Ibcast(array.reshape(-1).view(np.uint8)), array)

    def add_up(self, array: NDArray[Any]) -> None:
        """Overwrites the array with the sum of all ranks'. Only directly after a barrier."""
        self._comm.Allreduce(self._mpi.IN_PLACE, array)

    def require_same(self, what: str, settings: dict[str, Any], fix: str) -> None:
        first, *others = self.gather(what, settings)
        for rank, other in enumerate(others, 1):
            for key in first | other:
                if first.get(key) != other.get(key):
                    raise self.shared(
                        ValueError(
                            f"{what}: expected {key} to be the same on every rank, got "
                            f"{first.get(key)} on rank 0 and {other.get(key)} on rank {rank}; {fix}"
                        )
                    )

    @contextmanager
    def together(self, topic: str) -> Iterator[None]:
        """An error within, on any rank, is raised on all. Ends with a meeting."""
        try:
            yield
        except Exception as error:
            self.announce(error)
            raise
        self.meet(topic)

    def announce(self, error: Exception) -> None:
        """Makes the other ranks raise this rank's error at their next meeting."""
        if error is not self._shared_error and self._is_whole():
            self._disagreement(self._notes(_FAILED, ())["topic"].tolist(), error)

    def shared(self, error: Exception) -> Exception:
        """Marks an error that every rank is about to raise."""
        self._shared_error = error
        return error

    def _is_whole(self) -> bool:
        return self._exited is None and self._pending is None and os.getpid() == _process

    def _disagreement(self, topics: list[bytes], own: Exception | None) -> Exception:
        if _EXITED in topics:
            self._exited = topics.index(_EXITED)
            return self.shared(self._broken())
        if _FAILED not in topics:
            doing = ", ".join(f"rank {r} in {topic.decode()}" for r, topic in enumerate(topics))
            message = f"the ranks are out of step ({doing}); make the same calls on every rank"
            return self.shared(RuntimeError(message))
        reports = self._comm.allgather(own and (type(own).__name__, str(own)))
        rank = topics.index(_FAILED)
        return self.shared(own or _error_like(rank, *reports[rank]))

    def _broken(self) -> RuntimeError:
        if self._exited is not None:
            cause = f"rank {self._exited} has exited"
        elif self._pending:
            cause = "an exchange with the other ranks was interrupted"
        else:
            cause = "a forked process is not one of the job's ranks"
        return RuntimeError(f"{cause}, so the job cannot go on; start it again from a checkpoint")

    def _notes(self, topic: bytes, numbers: tuple[float, ...]) -> NDArray[Any]:
        if not self._is_whole():
            raise self._broken()
        request, own, notes = self._post(topic, numbers)
        self._finish(request, own, notes)
        return notes

    def _post(self, topic: bytes, numbers: tuple[float, ...]) -> tuple[Any, Any, NDArray[Any]]:
        own = np.array([(topic, numbers + (0.0,) * (_NUMBERS - len(numbers)))], _NOTE)
        notes = np.empty(self.size, _NOTE)
        return self._comm.Iallgather(own.view(np.uint8), notes.view(np.uint8)), own, notes

    def _finish(self, request: Any, *buffers: Any) -> None:
        self._pending = (request, *buffers)
        _wait(request)
        self._pending = None

    def _share_cores(self) -> None:
        host, cores = os.uname().nodename, os.sched_getaffinity(0)
        places = self.gather("Trainer", (host, cores))
        sharers = sum(name == host and not cores.isdisjoint(used) for name, used in places)
        if "OMP_NUM_THREADS" not in os.environ:
            share = max(1, threads.available_cores() // sharers)
            threads.set_num_threads(min(threads.get_num_threads(), share))


def _wait(request: Any, limit: float = np.inf) -> bool:
    """Polls, since MPI's own wait would hold signals back and keep a shared core busy."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited > limit:
            return False
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 100, 0.01))
    return True


def _error_like(rank: int, name: str, message: str) -> Exception:
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception) and not name.startswith("Unicode"):
        return kind(f"on rank {rank}: {message}")
    return RuntimeError(f"on rank {rank}: {name}: {message}")


@atexit.register
def _leave() -> None:
    """MPI_Finalize would wait for ever for ranks that are themselves waiting for this one."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not mpi.Is_initialized() or mpi.Is_finalized() or os.getpid() != _process:
        return
    has_crashed = hasattr(sys, "last_value")  # the interpreter sets it for an uncaught exception
    posts = [ranks._post(_EXITED, ()) for ranks in _joined if ranks._is_whole()]
    if (
        (has_crashed and not _joined)  # the others may be waiting to make their Trainer
        or any(ranks._pending for ranks in _joined)
        or not all(_wait(post[0], GRACE_SECONDS if has_crashed else np.inf) for post in posts)
    ) and mpi.COMM_WORLD.size > 1:
        sys.stdout.flush()
        time.sleep(0.1)  # for the launcher to pass the traceback on
        mpi.COMM_WORLD.Abort(1)
