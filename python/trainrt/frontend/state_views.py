"""Views of a parameter or a buffer outside a trace, which pass writes on to its storage."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend.array_methods import TensorMethods
from trainrt.frontend.arrays import as_array, convert_to_int64
from trainrt.frontend.trace import current
from trainrt.frontend.values import Traceable, get_tensor_type
from trainrt.runtime import Storage, random


class WritableState:
    """The writes that parameters, buffers and their views have in common outside a trace."""

    __slots__ = ()

    @property
    def has_storage(self) -> bool:
        return True

    def open_for_write(self) -> Any:
        """A context manager that gives a writable array, and then advances the version."""
        raise NotImplementedError

    def write_items(self, key: Any, source: Any) -> None:
        name = type(self).__name__
        contents = as_array(source, name)
        with self.open_for_write() as array:
            expected = np.shape(array[key])
            try:
                np.broadcast_to(contents, expected)
            except ValueError:
                raise ValueError(
                    f"{name}: expected data that broadcasts to shape {expected}, got "
                    f"{contents.shape}; reshape or transpose it"
                ) from None
            array[key] = convert_to_int64(contents, name) if array.dtype.kind == "i" else contents

    def write_random(self, distribution: str, offset: float, scale: float) -> None:
        """Draws into the array itself if it is contiguous, so that no temporary is allocated."""
        offset, scale = float(offset), float(scale)
        with self.open_for_write() as array:
            if array.dtype.kind != "f":
                raise TypeError(f"a random fill: expected a float tensor, got {array.dtype}")
            draws = array if array.flags.c_contiguous else np.empty(array.shape, np.float32)
            getattr(random.next_generator(), distribution)(dtype=np.float32, out=draws)
            draws *= scale
            np.add(draws, offset, out=array)


@contextmanager
def track_write(storage: Storage | None, array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The version advances even if the write is interrupted, so no packed copy goes stale."""
    try:
        yield array
    finally:
        if storage is not None:
            storage.version += 1


def _make_in_place_operator(name: str) -> Callable[[StateView, Any], Any]:
    def apply_operator(self: StateView, other: Any) -> Any:
        operand = np.asarray(other) if isinstance(other, Traceable) else other
        with self.open_for_write() as array:
            getattr(array, name)(operand)
        return self

    return apply_operator


class StateView(WritableState, TensorMethods, np.ndarray[Any, Any]):
    """A NumPy array on the storage itself, with most of a tensor's methods.

    It is flagged read-only, so a write that would bypass the storage's version raises an error.
    NumPy also gives copies this type; they have no storage, and act as plain arrays.
    """

    _storage: Storage | None = None
    _alias: Any = None  # the detached tensor that it was taken from
    _parameter: Any = None  # the parameter that its gradient would reach

    @classmethod
    def from_layout(
        cls, source: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> StateView:
        """`offset` and `strides` count elements, from the first element of `source`."""
        if isinstance(source, StateView):
            array, links = np.asarray(source), (source._storage, source._alias, source._parameter)
        else:
            array, links = source.storage.array, (source.storage, source.detach(), source)
        storage = links[0]
        assert storage is not None
        start = _get_byte_offset(array, storage) + offset * array.itemsize if all(shape) else 0
        byte_strides = [stride * array.itemsize for stride in strides]
        view = cls(shape, array.dtype, storage.array, start, byte_strides)
        view._storage, view._alias, view._parameter = links
        view.flags.writeable = False
        return view

    def __array_finalize__(self, source: Any) -> None:
        storage = getattr(source, "_storage", None)
        if storage is not None and np.may_share_memory(np.asarray(self), storage.array):
            self._storage, self._alias, self._parameter = storage, source._alias, source._parameter

    def open_for_write(self) -> Any:
        storage = self._storage
        if storage is None:
            return track_write(None, np.asarray(self))
        if current.trace:
            raise RuntimeError(
                "traced code wrote to a view that was taken outside it; take the view of the "
                "buffer inside forward"
            )
        if self._alias.storage is not storage:
            raise RuntimeError(
                "cannot write through a view that was taken before its tensor's .data was "
                "assigned; take the view again"
            )
        if any(n > 1 and not stride for n, stride in zip(self.shape, self.strides, strict=True)):
            raise RuntimeError("cannot write to an expanded tensor; clone() it first")
        start = _get_byte_offset(self, storage) if self.size else 0
        array = np.ndarray(self.shape, self.dtype, storage.array, start, self.strides)
        return track_write(storage, array)

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        if self._storage is not None and isinstance(item, np.generic):
            indices = key if isinstance(key, tuple) else (key,)
            return super().__getitem__((*indices, ...))  # a scalar would lose `item *= 2`
        return item

    def __setitem__(self, key: Any, source: Any) -> None:
        self.write_items(key, source)

    __iadd__ = _make_in_place_operator("__iadd__")
    __isub__ = _make_in_place_operator("__isub__")
    __imul__ = _make_in_place_operator("__imul__")
    __itruediv__ = _make_in_place_operator("__itruediv__")
    __ifloordiv__ = _make_in_place_operator("__ifloordiv__")
    __imod__ = _make_in_place_operator("__imod__")
    __ipow__ = _make_in_place_operator("__ipow__")
    __iand__ = _make_in_place_operator("__iand__")
    __ior__ = _make_in_place_operator("__ior__")
    __ixor__ = _make_in_place_operator("__ixor__")

    def __array_ufunc__(self, ufunc: Any, method: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        """Results are plain arrays."""
        if method == "at" and isinstance(inputs[0], StateView):  # it ignores the read-only flag
            with inputs[0].open_for_write() as array:
                return ufunc.at(array, *inputs[1:])
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_as_plain_array, kwargs["out"]))
        if "where" in kwargs:
            kwargs["where"] = _as_plain_array(kwargs["where"])
        return getattr(ufunc, method)(*map(_as_plain_array, inputs), **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's own code counts on NumPy's methods, as on `flatten` to copy."""
        arrays = tuple(map(_as_plain_array, args))
        options = {name: _as_plain_array(option) for name, option in kwargs.items()}
        return super().__array_function__(function, types, arrays, options)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __getattr__(self, name: str) -> Any:
        method = getattr(get_tensor_type(), name, None)
        if name.startswith("_") or not hasattr(method, "__wrapped__"):
            raise AttributeError(f"a view of a parameter or buffer has no attribute '{name}'")
        assert method is not None
        return functools.partial(method, self)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))

    @property
    def has_storage(self) -> bool:
        return self._storage is not None

    @property
    def requires_grad(self) -> bool:
        return self._parameter is not None and bool(self._parameter.requires_grad)

    @property  # type: ignore[override]
    def data(self) -> Self:
        return self.detach()

    @data.setter
    def data(self, source: Any) -> None:
        if not np.shares_memory(source, self):  # `view.data *= 2` assigns the view to itself
            raise RuntimeError("assigning a view's .data does not reach its base; use copy_()")

    def detach(self) -> Self:
        view: Self = self[...]
        view._parameter = None
        return view

    def cpu(self) -> Self:
        return self

    def contiguous(self) -> Self:
        return self if self.flags.c_contiguous else self.copy()

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.size

    def numpy(self) -> NDArray[Any]:
        """A read-only copy of the data."""
        contents = np.array(self)
        contents.flags.writeable = False
        return contents

    def view(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's method if it is given sizes, and otherwise NumPy's."""
        if args and isinstance(args[0], int | np.integer | tuple | list):
            return get_tensor_type().view(self, *args)
        return super().view(*args, **kwargs)

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's method, which gives a view, unless it is given NumPy's `order`."""
        if "order" in kwargs or (args and isinstance(args[0], str)):
            return super().flatten(*args, **kwargs)
        return get_tensor_type().flatten(self, *args, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return self.swapaxes(*axes) if len(axes) == 2 else super().transpose(*axes)

    def copy_(self, source: Any) -> Self:
        self.write_items(..., source)
        return self

    fill_ = copy_

    def zero_(self) -> Self:
        return self.copy_(0)

    def uniform_(self, a: float = 0.0, b: float = 1.0) -> Self:
        self.write_random("random", a, b - a)
        return self

    def normal_(self, mean: float = 0.0, std: float = 1.0) -> Self:
        self.write_random("standard_normal", mean, std)
        return self


def _as_plain_array(item: Any) -> Any:
    return np.asarray(item) if isinstance(item, StateView) else item


def find_memory(data: Any) -> tuple[Storage, NDArray[Any]] | None:
    """The storage that a parameter, a buffer or a view of one is on, and its region of that."""
    if isinstance(data, StateView):
        storage = data._storage
        if storage is None or not data.size:
            return None
        start = _get_byte_offset(data, storage)
        return storage, np.ndarray(data.shape, data.dtype, storage.array, start, data.strides)
    storage = getattr(data, "storage", None) if isinstance(data, WritableState) else None
    return None if storage is None else (storage, storage.array)


def _get_byte_offset(array: NDArray[Any], storage: Storage) -> int:
    addresses = [each.__array_interface__["data"][0] for each in (array, storage.array)]
    return int(addresses[0] - addresses[1])
