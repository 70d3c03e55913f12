"""Tensors that own their data: parameters and buffers."""

import operator
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend import memory_links
from trainrt.frontend.aliasing import Aliased
from trainrt.frontend.arrays import as_array, convert_to_int64, parse_dtype
from trainrt.frontend.buffer_bindings import Binding
from trainrt.frontend.sizes import Size
from trainrt.frontend.state_views import WritableState, find_memory, track_write
from trainrt.frontend.tensor import Tensor
from trainrt.frontend.trace import active_trace, current
from trainrt.frontend.values import Traceable, as_tensor, wrap
from trainrt.graph import Value
from trainrt.runtime import Storage

_detached_aliases: weakref.WeakValueDictionary[Storage, DetachedAlias] = (
    weakref.WeakValueDictionary()
)


class StoredTensor(WritableState, Tensor):
    """Inside a trace it is a tensor, and a write to it takes effect when the call commits.
    Outside one, its operators and methods return arrays, and its views share its storage."""

    storage: Storage
    _requires_grad = False

    @property
    def value(self) -> Value:
        return self.get_tensor().value

    def assign(self, value: Value) -> None:
        self.get_tensor().assign(value)

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @property
    def shape(self) -> Size:
        return Size(self.storage.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.storage.array.dtype

    @property
    def ndim(self) -> int:
        return self.storage.array.ndim

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, source: Any) -> None:
        self._replace_data(source)

    def _replace_data(self, source: Any) -> None:
        raise RuntimeError(
            "assigning a detached tensor's .data does not reach its base; use copy_()"
        )

    def detach(self) -> Tensor:
        return Tensor.detach(self) if current.trace else self

    def numpy(self) -> NDArray[Any]:  # type: ignore[override]
        """A read-only copy of the data."""
        if current.trace:
            Tensor.numpy(self)
        return self.storage.snapshot()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:  # type: ignore[override]
        if current.trace:
            Tensor.numpy(self)
        return np.array(self.storage.array, dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy, so that `torch.tensor(parameter)` does not read element by element."""
        return self.__array__().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.storage.array.__dlpack_device__()

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __float__(self) -> float:  # type: ignore[override]
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:  # type: ignore[override]
        return operator.index(self.numpy())

    def __bool__(self) -> bool:  # type: ignore[override]
        return Tensor.__bool__(self) if current.trace else bool(self.item())

    def open_for_write(self) -> Any:
        return track_write(self.storage, self.storage.array)

    def copy_(self, source: Any, non_blocking: bool = False) -> Self:
        """Overwrite the data with `source`, broadcast to this shape."""
        if current.trace:
            super().copy_(source)
        else:
            self.write_items(..., source)
        return self

    fill_ = copy_

    def __setitem__(self, key: Any, source: Any) -> None:
        return super().__setitem__(key, source) if current.trace else self.write_items(key, source)

    def uniform_(self, a: float = 0.0, b: float = 1.0) -> Self:
        if current.trace:
            super().uniform_(a, b)
        else:
            self.write_random("random", a, b - a)
        return self

    def normal_(self, mean: float = 0.0, std: float = 1.0) -> Self:
        if current.trace:
            super().normal_(mean, std)
        else:
            self.write_random("standard_normal", mean, std)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({np.array2string(self.storage.array, threshold=20)})"


class Buffer(StoredTensor):
    """State that is saved with a module but not trained."""

    persistent = True

    def __init__(self, data: Any, *, persistent: bool = True) -> None:
        name = type(self).__name__
        if isinstance(data, Tensor) and not is_stored(data):
            raise TypeError(f"{name}: cannot be made inside forward; make it in __init__")
        array = as_array(data, name)
        dtype = "float32" if isinstance(self, Parameter) else parse_dtype(array.dtype, name).value
        self.storage = Storage(array.shape, dtype)
        self.storage.array[...] = array
        self._link_to_source(data)
        self._requires_grad = False
        if not persistent:
            self.persistent = False

    def get_tensor(self) -> Aliased:
        tensor: Aliased = self._get_binding().tensor
        return tensor

    def detach(self) -> Tensor:
        if current.trace:
            return Tensor.detach(self)
        alias = _detached_aliases.get(self.storage)
        if alias is None:
            alias = _detached_aliases[self.storage] = DetachedAlias(self)
        return alias

    def _get_binding(self) -> Binding:
        trace = active_trace()
        bindings = trace.buffers.by_storage
        if self.storage not in bindings:
            value = trace.read(self, self.storage, is_parameter=False)
            assert value.placeholder
            bindings[self.storage] = Binding(value.placeholder.name, wrap(value))
        return bindings[self.storage]

    def _replace_data(self, source: Any) -> None:
        """As in PyTorch, what `.data` or `detach()` returned earlier keeps the old values."""
        if current.trace:
            tensor = _as_buffer_value(self, source)
            if tensor.shape != self.shape:
                raise _make_data_shape_error(self, tensor.shape)
            self._get_binding().tensor = tensor.detach()
            return
        alias = _detached_aliases.get(self.storage)
        if source is self or (source is alias and alias is not None):
            return
        array = as_array(source, ".data")
        if array.shape != self.shape and not isinstance(source, int | float):
            raise _make_data_shape_error(self, array.shape)
        if not np.can_cast(array.dtype, self.dtype, "same_kind"):
            raise TypeError(f".data: expected dtype {self.dtype}, got {array.dtype}; convert it")
        if alias is not None:
            alias.set_source(Buffer(self.storage.array))
            del _detached_aliases[self.storage]
        memory_links.unlink_storage(self.storage)
        self.copy_(array)
        self._link_to_source(source)

    def _link_to_source(self, source: Any) -> None:
        memory = find_memory(source)
        if memory and memory[0] is not self.storage and memory[1].dtype == self.dtype:
            memory_links.link_copy(self.storage, *memory)


class Parameter(Buffer):
    """A float32 array that an optimizer can train."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data)
        self.requires_grad = requires_grad

    @property
    def value(self) -> Value:
        return active_trace().read(self, self.storage, is_parameter=True)

    def get_tensor(self) -> Aliased:
        return self

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if current.trace:
            current.trace.guard_requires_grad(self)
        self._requires_grad = bool(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def assign(self, value: Value) -> None:
        raise value.graph.error(
            "assignment",
            "cannot write to a parameter inside traced code; compute with the changed value, or "
            "write it with copy_() between steps",
            RuntimeError,
        )

    def _replace_data(self, source: Any) -> None:
        return self.assign(self.value) if current.trace else super()._replace_data(source)


class DetachedAlias(StoredTensor):
    """What `detach()` and `.data` return outside a trace: the same storage, with no gradient."""

    def __init__(self, source: Buffer) -> None:
        self.set_source(source)
        self._requires_grad = False

    def set_source(self, source: Buffer) -> None:
        self.source, self.storage = source, source.storage

    def get_tensor(self) -> Aliased:
        trace = active_trace()
        if self not in trace.buffers.by_alias:
            trace.guards.watch_item(vars(self), "source")
            trace.buffers.by_alias[self] = self.source.detach()
        tensor: Aliased = trace.buffers.by_alias[self]
        return tensor

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _detached_aliases.setdefault(self.storage, self)

    def _replace_data(self, source: Any) -> None:
        if source is not self:
            super()._replace_data(source)


class _ReboundBuffer(Buffer):
    """Holds a module's attribute from `self.name = tensor` until the trace ends."""

    def __init__(self, tensor: Aliased) -> None:
        self._tensor = tensor
        self._value = tensor.value

    def get_tensor(self) -> Aliased:
        return self._tensor

    shape = property(operator.attrgetter("_tensor.shape"))
    dtype = property(operator.attrgetter("_tensor.dtype"))
    ndim = property(operator.attrgetter("_tensor.ndim"))

    def _replace_data(self, source: Any) -> None:
        self._tensor = _as_buffer_value(self, source).detach()

    def __repr__(self) -> str:
        return repr(self._tensor)


def is_stored(tensor: Traceable) -> bool:
    """Whether the tensor has data, and so may outlive a trace."""
    return hasattr(tensor, "storage")


def rebind_buffer(module: Any, name: str, source: Any) -> None:
    """`module.name = source` inside a trace."""
    old = vars(module)[name]
    if source is None or hasattr(source, "forward"):
        raise TypeError(
            f"buffer '{name}': expected a tensor in traced code, got {type(source).__name__}; to "
            "reset it, assign zeros"
        )
    old.get_tensor()  # the storage needs a placeholder, even if its contents are never read
    replacement = _ReboundBuffer(_as_buffer_value(old, source).get_tensor())
    active_trace().buffers.rebind_attribute(module, name, replacement)


def write_tensors(writes: Sequence[tuple[Buffer, NDArray[Any]]]) -> None:
    """Writes all the arrays or none: the loop runs no bytecode, so no signal can interrupt it."""
    destinations: list[Any] = []
    sources: list[Any] = []
    write_item: Any = operator.setitem
    for tensor, array in writes:
        storage = tensor.storage
        if tensor.dtype.kind == "i":
            array = convert_to_int64(array, "load_state_dict")
        destinations += [storage.array, storage.version]
        sources += [array.reshape(tensor.shape), storage.version + 1]
    with np.errstate(all="ignore"):
        deque(map(write_item, destinations, repeat(...), sources), 0)


def _as_buffer_value(buffer: Buffer, source: Any) -> Tensor:
    """A number or an array takes a float buffer's dtype."""
    tensor = as_tensor(source)
    is_literal = not isinstance(source, Traceable)
    return tensor.float() if is_literal and buffer.is_floating_point() else tensor


def _make_data_shape_error(buffer: Buffer, shape: Any) -> ValueError:
    return ValueError(
        f".data: expected shape {tuple(buffer.shape)}, got {tuple(shape)}; to change the shape, "
        f"assign a new nn.{type(buffer).__name__} to the module's attribute"
    )
