"""Stands in for named tuples, dataclasses and Hugging Face's output classes."""

import collections
import functools
from collections.abc import Iterator
from typing import Any


class Record(tuple[Any, ...]):
    """A named tuple that can also be read by key: `out.logits`, `out["logits"]` or `out[0]`."""

    __slots__ = ()
    _fields: tuple[str, ...]
    _absent: tuple[str, ...]

    def __getitem__(self, key: Any) -> Any:
        return dict(self.items())[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def keys(self) -> tuple[str, ...]:
        return self._fields

    def values(self) -> tuple[Any, ...]:
        return tuple(self)

    to_tuple = values

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self._fields, self, strict=True)

    def get(self, key: str, default: Any = None) -> Any:
        return dict(self.items()).get(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return record, (type(self).__name__, self._fields, self._absent, tuple(self))


def record(name: str, fields: tuple[str, ...], absent: tuple[str, ...], values: Any) -> Any:
    """`absent` names attributes that read as None and take no position."""
    return _record_type(name, fields, absent)(*values)


@functools.cache
def _record_type(name: str, fields: tuple[str, ...], absent: tuple[str, ...]) -> type:
    attributes = {"__slots__": (), "_absent": absent, **dict.fromkeys(absent)}
    return type(name, (collections.namedtuple(name, fields), Record), attributes)
