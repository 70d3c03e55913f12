"""Guards for `functools.lru_cache`, whose order and growth change no result."""

import functools
import gc
from typing import Any

from trainrt.frontend.guards.introspection import has_type
from trainrt.frontend.values import Traceable
from trainrt.runtime import Guards

CACHE_TYPE = type(functools.cache(abs))


def watch_cache(guards: Guards, cache: Any) -> list[Any]:
    """The guard holds while the cache keeps its present entries. Returns what it refers to."""
    members = _list_members(cache)
    expected = {id(member): member for member in members}
    guards.watch_check(lambda: expected.keys() <= set(map(id, _list_members(cache))))
    return members


def clear_traced_tensors(cache: Any) -> None:
    """A cached tensor would outlive its trace. The function makes it again in the next one."""
    pending = _list_members(cache)
    while pending:
        member = pending.pop()
        if type(member) is tuple:
            pending += member
        elif has_type(member, Traceable) and not hasattr(member, "storage"):
            cache.cache_clear()
            return


def _list_members(cache: Any) -> list[Any]:
    members = []
    for referent in gc.get_referents(cache):
        if type(referent) is not dict:
            members.append(referent)
        elif referent is not vars(cache):
            members += referent.values()
    return members
