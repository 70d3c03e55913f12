"""The CPUs that the process may use, which OpenMP's thread binding hides."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def get_allowed_cpus() -> set[int]:
    """The calling thread's affinity, before an OpenMP runtime such as PyTorch's narrowed it.

    With a binding variable set, libgomp binds the thread that loads it to the first of its places.
    """
    cpus = os.sched_getaffinity(0)
    if _is_binding_requested():
        for library in _find_loaded_libgomps():
            places = _get_places(library)
            if places and places[0] == cpus:
                return cpus.union(*places)
    return cpus


@contextmanager
def unbind_calling_thread() -> Iterator[None]:
    """For loading libgomp: it sees all allowed CPUs, and its binding of this thread is undone."""
    if not _is_binding_requested():
        yield
        return
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, get_allowed_cpus())
    try:
        yield
    finally:
        os.sched_setaffinity(0, affinity)


def _is_binding_requested() -> bool:
    return any(name in os.environ for name in _BINDING_VARIABLES)


def _find_loaded_libgomps() -> list[ctypes.CDLL]:
    libraries = []
    with suppress(OSError):
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        for path in sorted({line.split(maxsplit=5)[-1] for line in mappings}):
            if Path(path).name.startswith("libgomp"):
                with suppress(OSError):
                    libraries.append(ctypes.CDLL(path, mode=os.RTLD_NOLOAD))
    return libraries


def _get_places(library: ctypes.CDLL) -> list[set[int]]:
    """The CPUs of each OpenMP place; no places if the library binds no threads."""
    places = []
    for index in range(library.omp_get_num_places()):
        cpus = (ctypes.c_int * library.omp_get_place_num_procs(index))()
        library.omp_get_place_proc_ids(index, cpus)
        places.append(set(cpus))
    return places
