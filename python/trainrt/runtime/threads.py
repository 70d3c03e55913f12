"""How many threads programs may use."""

import math
import operator
import os
from collections.abc import Iterator
from pathlib import Path

from trainrt.runtime.affinity import get_allowed_cpus

MAX_THREADS = 1024


def available_cores() -> int:
    limit = read_thread_count("OMP_THREAD_LIMIT") or MAX_THREADS
    if requested := read_thread_count("OMP_NUM_THREADS"):
        return min(requested, limit)
    # OpenMP knows nothing of a container's CPU quota.
    return min(len(get_allowed_cpus()), limit, *cpu_quotas(Path("/")))


def read_thread_count(variable: str) -> int:
    """The environment variable's first value, at most MAX_THREADS; 0 if it is unset or invalid."""
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return min(int(text), MAX_THREADS) if text.isdecimal() else 0


def cpu_quotas(root: Path) -> Iterator[int]:
    """In whole cores: that of the process's cgroup, and that of each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        memberships = ["0::/", "1:cpu:/"]
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # In a container, the mount may start partway down this path, so some levels are missing.
        group = Path(path.lstrip("/"))
        for level in group, *group.parents:
            folder = root / "sys/fs/cgroup" / mount / level
            try:
                quota, period = " ".join((folder / file).read_text() for file in files).split()
            except OSError:
                continue
            if quota.isdecimal():
                yield math.ceil(int(quota) / int(period))


# A dict, so that guards can watch it.
settings = {"threads": available_cores(), "limit": MAX_THREADS}


def get_num_threads() -> int:
    """The most threads that a program uses. Small ones use fewer."""
    return settings["threads"]


def set_num_threads(threads: int) -> None:
    """Set the most threads that a program uses. PyTorch's own setting is not affected."""
    threads = operator.index(threads)
    if not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"set_num_threads: expected 1 to {MAX_THREADS} threads, got {threads}")
    settings["threads"] = min(threads, settings["limit"])


# OpenMP's workers do not survive a fork, and a child that waited for them would hang.
os.register_at_fork(after_in_child=lambda: settings.update(threads=1, limit=1))
