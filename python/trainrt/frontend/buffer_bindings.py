"""Tracks the tensor that each buffer stands for during one trace."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from trainrt.graph import Value
from trainrt.runtime import Storage


class Binding:
    def __init__(self, name: str, initial: Any) -> None:
        self.name = name
        self.placeholder: Value = initial.value
        self.initial = initial  # the tensor that holds the buffer's memory when the call starts
        self.tensor = initial  # differs from `initial` after `buffer.data = tensor`


class _Rebinding(NamedTuple):
    attributes: dict[str, Any]
    name: str
    buffer: Any


class BufferBindings:
    """`self.name = tensor` replaces the module's attribute until the trace ends, so other names
    keep the old tensor. The buffer's storage receives the last tensor when the call commits."""

    def __init__(self) -> None:
        self.by_storage: dict[Storage, Binding] = {}
        self.by_alias: dict[Any, Any] = {}  # the tensor for each result of an earlier detach()
        self._rebindings: dict[tuple[int, str], _Rebinding] = {}

    def rebind_attribute(self, module: Any, name: str, replacement: Any) -> None:
        attributes = vars(module)
        rebinding = _Rebinding(attributes, name, attributes[name])
        self._rebindings.setdefault((id(module), name), rebinding)
        attributes[name] = replacement

    def restore_attributes(self) -> None:
        for attributes, name, buffer in self._rebindings.values():
            attributes[name] = buffer
        self._rebindings.clear()

    def collect_updates(self, modules: Iterable[Any]) -> list[tuple[Value, Value]]:
        """The placeholder and the final value of each buffer that has changed."""
        final = {binding: binding.tensor for binding in self.by_storage.values()}
        rebound: dict[Binding, Any] = {}
        for attributes, name, buffer in self._rebindings.values():
            binding, tensor = self.by_storage[buffer.storage], attributes[name].get_tensor()
            if rebound.setdefault(binding, tensor) is not tensor:
                raise _make_shared_buffer_error(binding.name, name)
        for module in modules if rebound else ():
            for path, buffer in module.named_buffers():
                shared = self.by_storage.get(getattr(buffer, "storage", None))  # type: ignore[arg-type]
                if shared and rebound.get(shared, shared.tensor) is not shared.tensor:
                    raise _make_shared_buffer_error(shared.name, path)
        final |= rebound
        _reject_lasting_aliases(final)
        return [
            (binding.placeholder, _check_final_value(binding, tensor.value))
            for binding, tensor in final.items()
            if tensor.value is not binding.placeholder
        ]


def _make_shared_buffer_error(name: str, other_name: str) -> RuntimeError:
    return RuntimeError(
        f"buffer '{name}' was rebound in traced code, but is registered under a second name "
        f"('{other_name}'); write to it with copy_(), or register a clone under each name"
    )


def _reject_lasting_aliases(final: dict[Binding, Any]) -> None:
    """Buffers have separate storage, so a write in a later call would reach only one of them."""
    groups: defaultdict[int, list[Binding]] = defaultdict(list)
    for binding, tensor in final.items():
        root = tensor.get_root()
        if hasattr(root, "storage"):
            raise RuntimeError(
                f"buffer '{binding.name}' was assigned a parameter or a view of one, so it would "
                "change with every update; assign parameter.detach().clone()"
            )
        groups[id(root)].append(binding)
    for group in groups.values():
        if len(group) > 1 and any(b.initial.value is not b.placeholder for b in group):
            raise RuntimeError(
                f"buffers {[binding.name for binding in group]} share memory after this call, and "
                "one of them is written in place; assign a clone()"
            )


def _check_final_value(binding: Binding, value: Value) -> Value:
    placeholder = binding.placeholder
    if not value.graph.env.equal_shapes(value.shape, placeholder.shape):
        raise ValueError(
            f"buffer '{binding.name}' has shape {placeholder.sizes}, but forward assigned "
            f"{value.sizes}; register it with that shape, or return the value instead"
        )
    if value.dtype is not placeholder.dtype:
        raise TypeError(
            f"buffer '{binding.name}' has dtype {placeholder.dtype}, but forward assigned "
            f"{value.dtype}; register it with that dtype, or convert the value"
        )
    return value
