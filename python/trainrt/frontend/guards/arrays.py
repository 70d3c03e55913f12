"""Guards for the contents of arrays, from which traced code may have computed anything."""

from collections.abc import Buffer
from typing import Any

import numpy as np

from trainrt.frontend.guards.introspection import has_type
from trainrt.frontend.state_views import StateView
from trainrt.runtime import Guards

# A larger array is not copied for comparison. The code that reads it is traced at each call.
LARGEST_COMPARED_BYTES = 256 << 20


def is_array(kind: type) -> bool:
    return issubclass(kind, Buffer) or hasattr(kind, "__array__")


def count_bytes(array: Any) -> int:
    byte_count = getattr(array, "nbytes", 0) if hasattr(type(array), "nbytes") else 0
    return byte_count if isinstance(byte_count, int) else 0


def is_immutable(array: Any) -> bool:
    """A read-only flag proves nothing: it can be set again, and an older view can still write."""
    while has_type(array, np.ndarray):
        array = array.base
    return type(array) is bytes


def watch_array(guards: Guards, array: Any) -> None:
    is_plain = type(array) is np.ndarray or has_type(array, StateView)
    if is_plain and array.flags.forc and not array.dtype.hasobject:
        guards.watch_bytes(array)
    else:
        expected = _read_contents(array)
        guards.watch_check(lambda: _read_contents(array) == expected)


def get_writable_view(array: Any) -> np.ndarray[Any, Any] | None:
    """The array's own memory, if traced code could write to it."""
    try:
        if has_type(array, Buffer):
            view = np.asarray(array if has_type(array, np.ndarray) else memoryview(array))
        elif _is_torch_tensor(array):
            view = array.detach().numpy()
        else:
            return None
    except TypeError, ValueError, RuntimeError:  # an element type or a layout that NumPy lacks
        return None
    return view if view.flags.writeable else None


def _is_torch_tensor(array: Any) -> bool:
    return hasattr(type(array), "is_sparse")


def _read_contents(array: Any) -> Any:
    try:
        if _is_torch_tensor(array):  # NumPy takes no sparse or bfloat16 one
            array = array.detach().to_dense()
            array = array.float() if array.element_size() == 2 else array
        elif not hasattr(type(array), "__array__"):
            return bytes(array)
        array = np.asarray(array)
    except Exception:  # what cannot be read is never taken to be unchanged
        return object()
    contents = repr(array.tolist()) if array.dtype.hasobject else array.tobytes()
    return array.shape, array.dtype, contents
