"""Detects where a copy differs from PyTorch, which would have shared the memory.

`Parameter(v)` and `p.data = v` copy `v`. That equals sharing until one of the two tensors is
written and the other is then read, so a trace that reads the outdated one raises an error.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrt.runtime import Guards, Storage


class _Link(NamedTuple):
    """One storage's record of another that would share its memory."""

    region: NDArray[Any]  # the shared part of the storage that has this record
    version: NDArray[Any]  # the other's counter, which may outlive it
    linked_version: int


# By storage, then by the id of the other storage's counter.
_links: weakref.WeakKeyDictionary[Storage, dict[int, _Link]] = weakref.WeakKeyDictionary()
_generation = {"count": 0}  # advances when the links of a storage that programs may read change


def link_copy(copy: Storage, source: Storage, region: NDArray[Any]) -> None:
    """Records that `copy` was just filled from `region`, a plain view of `source.array`."""
    overlapping = {
        key for key, link in _links.get(source, {}).items() if np.shares_memory(link.region, region)
    }
    others = [each for each in _links if id(each.version) in overlapping] if overlapping else []
    for other in others:
        _add_link(other, copy, _links[other][id(source.version)].region)
        _add_link(copy, other, copy.array)
    _add_link(source, copy, region)
    _add_link(copy, source, copy.array)
    _generation["count"] += 1


def unlink_storage(storage: Storage) -> None:
    """For a tensor that gets new memory in PyTorch."""
    if _links.pop(storage, None) is not None:
        for links in _links.values():
            links.pop(id(storage.version), None)
        _generation["count"] += 1


def guard_generation(guards: Guards) -> None:
    guards.watch_item(_generation, "count")


def guard_links(storage: Storage, name: str, guards: Guards) -> None:
    """Called when a trace reads `storage`. The guards fail when a linked storage is written."""
    for link in _links.get(storage, {}).values():
        if link.version[0] != link.linked_version:
            raise _make_sharing_error(name, "a tensor that has since been written")
        guards.watch_bytes(link.version)


def reject_linked_writes(written: list[Storage], read: dict[Storage, str]) -> None:
    """Rejects a call that writes one of two linked storages, and reads the other."""
    for storage in written if _links else ():
        links = _links.get(storage)
        for other, name in read.items() if links else ():
            if links and id(other.version) in links:
                raise _make_sharing_error(name, f"{read[storage]!r}, which this call updates")


def _add_link(storage: Storage, other: Storage, region: NDArray[Any]) -> None:
    link = _Link(region, other.version, int(other.version[0]))
    _links.setdefault(storage, {})[id(other.version)] = link


def _make_sharing_error(name: str, other: str) -> RuntimeError:
    return RuntimeError(
        f"in PyTorch, {name!r} would share its memory with {other}, but nn.Parameter(v) and "
        "p.data = v copy v; pass v.clone() for an independent tensor, or tie two weights by "
        "assigning the parameter itself, and take any transpose or slice of it in forward"
    )
