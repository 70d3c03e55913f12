"""The base class of layers and models."""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend.arrays import as_array, is_device
from trainrt.frontend.guards import GuardedModule, kept_tensor_error
from trainrt.frontend.inference import inference_runner, kept_with
from trainrt.frontend.state import Buffer, Parameter, is_stored, rebind_buffer, write_tensors
from trainrt.frontend.torch_objects import is_torch_tensor, reject_torch_member
from trainrt.frontend.trace import current
from trainrt.frontend.values import Traceable
from trainrt.nn.checks import check_factory_arguments
from trainrt.nn.state_migration import migrate_state

_UNSUPPORTED_HOOKS = (
    "get_extra_state",
    "set_extra_state",
    "_load_from_state_dict",
    "_save_to_state_dict",
)


class StateDictError(ValueError, RuntimeError):
    """A state dict does not fit the module. PyTorch raises RuntimeError."""


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(GuardedModule):
    """Parameters, buffers and submodules are plain attributes. Subclasses define `forward`."""

    __slots__ = ("__dict__", "__weakref__")
    training = True
    _transient: frozenset[str] = frozenset()  # buffers that state_dict leaves out
    _unset_members: Mapping[str, type] = {}  # the kind of each registered name that holds None
    _added_keys: tuple[str, ...] = ()  # state that state dicts from old PyTorch releases lack

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _UNSUPPORTED_HOOKS:
            if hasattr(cls, name):
                raise TypeError(
                    f"{cls.__name__} defines {name}, which trainrt never calls; keep the state in "
                    "a buffer, or edit the state dict before load_state_dict"
                )

    def __init__(self) -> None:
        self.training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method; define one")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """On traced tensors, run `forward`. On arrays, run it as a compiled inference program."""
        if current.trace:
            with current.trace.inside(self):
                return self.forward(*args, **kwargs)
        try:
            run = self._compiled["call"]
        except AttributeError, KeyError:
            run = kept_with(self, "call", lambda: inference_runner(self))
        return run(args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        reject_torch_member(name, value)
        if is_torch_tensor(value) and getattr(value, "_is_buffer", False):  # torch.nn.Buffer
            value = Buffer(value, persistent=value.persistent)
        old, old_kind = vars(self).get(name), self._get_registered_kind(name)
        if current.trace and old_kind is Buffer and old is not None:
            if value is not old:
                rebind_buffer(self, name, value)
            return
        if isinstance(value, Traceable) and not is_stored(value):
            if old_kind is not Parameter:
                raise kept_tensor_error(name)
            kind = None
        else:
            kind = old_kind if value is None else _get_kind(value)
        if old_kind is Parameter and kind not in (Parameter, Module):
            raise TypeError(
                f"'{name}' is a parameter, but got a {type(value).__name__}; wrap it in "
                f"nn.Parameter, or write into the old one with {name}.copy_()"
            )
        if old_kind is Module and kind not in (Parameter, Module):
            raise TypeError(
                f"'{name}' is a submodule, but got a {type(value).__name__}; assign an nn.Module, "
                "such as nn.Identity(), or None"
            )
        if old_kind is Buffer and kind is None:
            value, kind = _as_buffer(value), Buffer
        self._register(name, value, kind)
        if kind is Buffer and value is not None and not value.persistent:
            self._set_persistent(name, False)

    def __delattr__(self, name: str) -> None:
        if current.trace and self._get_registered_kind(name) is Buffer:
            raise RuntimeError(f"cannot delete buffer '{name}' in traced code; assign to it")
        object.__delattr__(self, name)
        self._forget_unset_member(name)
        self._set_persistent(name, True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        self._check_name(name, Buffer)
        if current.trace and isinstance(vars(self).get(name), Buffer):
            setattr(self, name, tensor)
        else:
            self._register(name, None if tensor is None else _as_buffer(tensor), Buffer)
        self._set_persistent(name, bool(persistent))

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        reject_torch_member(name, param)
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(
                f"'{name}': expected an nn.Parameter or None, got {type(param).__name__}"
            )
        self._check_name(name, Parameter)
        setattr(self, name, param)
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        reject_torch_member(name, module)
        if module is not None and not isinstance(module, Module):
            raise TypeError(f"'{name}': expected an nn.Module, got {type(module).__name__}")
        self._check_name(name, Module)
        setattr(self, name, module)
        self._register(name, module, Module)

    register_module = add_module

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct(self._members(Module))

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        modules = self._walk(prefix, ())
        return _distinct(modules) if remove_duplicate else modules

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        members = self._named(lambda module: module._members(Parameter), prefix, recurse)
        return _distinct(members) if remove_duplicate else members

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Buffer]]:
        members = self._named(Module._own_buffers, prefix, recurse)
        return _distinct(members) if remove_duplicate else members

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        found: dict[int, Module] = {}
        self._collect_modules(found)
        return iter(found.values())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Buffer]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        return self._look_up(self.named_modules(remove_duplicate=False), "submodule", target)

    def get_parameter(self, target: str) -> Parameter:
        return self._look_up(self.named_parameters(remove_duplicate=False), "parameter", target)

    def get_buffer(self, target: str) -> Buffer:
        return self._look_up(self.named_buffers(remove_duplicate=False), "buffer", target)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise TypeError(f"train: expected True or False, got {type(mode).__name__}")
        modules = list(self.modules())
        if not overrides_train(modules[1:]):
            prepare_mode_switch(modules, [mode] * len(modules))()
            return self
        restore_modes = prepare_mode_switch(modules, [module.training for module in modules])
        try:
            self.training = mode
            for child in self.children():
                child.train(mode)
        except BaseException:
            restore_modes()
            raise
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, *args: Any, device: Any = None, dtype: Any = None) -> Self:
        """Accepts only what is so already: the CPU, and float32."""
        for argument in args:
            if is_device(argument):
                device = argument
            else:
                dtype = argument
        check_factory_arguments("to", device, dtype)
        return self

    def cpu(self) -> Self:
        return self

    def float(self) -> Self:
        return self

    def named_state(self) -> dict[str, Buffer]:
        """The parameters and persistent buffers themselves, under their state_dict keys."""

        def own(module: Module) -> Iterator[tuple[str, Buffer]]:
            yield from module._members(Parameter)
            yield from (pair for pair in module._own_buffers() if pair[0] not in module._transient)

        return dict(self._named(own, "", recurse=True))

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Read-only copies of the parameters and persistent buffers."""
        for path, module in self.named_modules():
            if path and type(module).state_dict is not Module.state_dict:
                raise TypeError(
                    f"state_dict: submodule '{path}' overrides state_dict, which trainrt does not "
                    "call for submodules; edit the outermost module's state dict instead"
                )
        return {name: tensor.numpy() for name, tensor in self.named_state().items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy arrays, or PyTorch tensors, in. If any of them is refused, nothing changes."""
        own = self.named_state()
        versions = getattr(state_dict, "_metadata", {})
        migration = migrate_state(self, state_dict, "unknown" if strict else "partial")
        state_dict = migration.arrays
        optional = {
            _joined(path, key)
            for path, module in self.named_modules(remove_duplicate=False)
            for key in module._added_keys
            if versions.get(path, {}).get("version", 1) < 2
        }
        keys = IncompatibleKeys(
            [key for key in own if key not in state_dict and key not in optional],
            [key for key in state_dict if key not in own],
        )
        arrays = {key: as_array(state_dict[key], f"'{key}'") for key in own if key in state_dict}
        problems = [
            f"'{key}' has shape {array.shape}, but the model's is {tuple(own[key].shape)}"
            for key, array in arrays.items()
            if array.shape != own[key].shape and (array.shape, own[key].ndim) != ((1,), 0)
        ]
        if strict and any(keys):
            problems.append(
                f"missing keys {keys.missing_keys}, unexpected keys {keys.unexpected_keys} "
                "(strict=False loads the rest)"
            )
        if problems:
            raise StateDictError(f"load_state_dict: {'; '.join(problems)}")
        if current.trace:
            for key, array in arrays.items():
                own[key].copy_(array)
        else:
            write_tensors([(own[key], array) for key, array in arrays.items()])
        migration.commit()
        return keys

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._members(Module)]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines])).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"

    def _reserve_names(self, kind: type, *names: str) -> None:
        """Registers optional members as None, so that a value assigned later is of that kind."""
        for name in names:
            self._register(name, None, kind)

    def _get_registered_kind(self, name: str) -> type | None:
        member = vars(self).get(name)
        return self._unset_members.get(name) if member is None else _get_kind(member)

    def _register(self, name: str, member: Any, kind: type | None) -> None:
        """As in PyTorch, a name keeps its position only while it stays of the same kind."""
        attributes = vars(self)
        if kind is not self._get_registered_kind(name):
            attributes.pop(name, None)
            self._set_persistent(name, True)
        object.__setattr__(self, name, member)
        if kind and member is None:
            attributes["_unset_members"] = {**self._unset_members, name: kind}
        else:
            self._forget_unset_member(name)

    def _forget_unset_member(self, name: str) -> None:
        if name in self._unset_members:
            others = {key: kind for key, kind in self._unset_members.items() if key != name}
            del vars(self)["_unset_members"]
            if others:
                vars(self)["_unset_members"] = others

    def _set_persistent(self, name: str, persistent: bool) -> None:
        if persistent == (name in self._transient):
            vars(self)["_transient"] = self._transient ^ {name}

    def _check_name(self, name: str, kind: type) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"expected a name without dots, got {name!r}")
        old = getattr(self, name, None)
        if not isinstance(old, kind | None) or (kind is Buffer and isinstance(old, Parameter)):
            raise KeyError(f"{type(self).__name__} already has an attribute '{name}'; use another")

    def _look_up[Member](
        self, members: Iterator[tuple[str, Member]], noun: str, target: str
    ) -> Member:
        for name, member in members:
            if name == target:
                return member
        raise AttributeError(f"{type(self).__name__} has no {noun} '{target}'")

    def _members[Member](self, kind: type[Member]) -> Iterator[tuple[str, Member]]:
        return iter([pair for pair in tuple(vars(self).items()) if isinstance(pair[1], kind)])

    def _collect_modules(self, found: dict[int, Module]) -> None:
        """Adds this module and its descendants, by id, in the order of `named_modules`."""
        found[id(self)] = self
        for _, child in self._members(Module):
            if id(child) not in found:
                child._collect_modules(found)

    def _own_buffers(self) -> Iterator[tuple[str, Buffer]]:
        return (pair for pair in self._members(Buffer) if not isinstance(pair[1], Parameter))

    def _walk(self, path: str, ancestors: tuple[Module, ...]) -> Iterator[tuple[str, Module]]:
        yield path, self
        for name, child in self._members(Module):
            if child is not self and child not in ancestors:
                yield from child._walk(_joined(path, name), (*ancestors, self))

    def _named[Member](
        self, own: Callable[[Module], Iterator[tuple[str, Member]]], prefix: str, recurse: bool
    ) -> Iterator[tuple[str, Member]]:
        for path, module in self._walk(prefix, ()) if recurse else [(prefix, self)]:
            yield from ((_joined(path, name), member) for name, member in own(module))


def new_parameter(*shape: int) -> Parameter:
    return Parameter(np.broadcast_to(np.float32(0), shape))


def overrides_train(modules: Sequence[Module]) -> bool:
    """Whether switching the mode of one of these modules may do more than set `training`."""
    for module in modules:
        kind = type(module)
        if kind.train is not Module.train or kind.eval is not Module.eval:
            return True
        if "train" in module.__dict__:
            return True
    return False


def prepare_mode_switch(modules: Iterable[Module], modes: Iterable[bool]) -> Callable[[], object]:
    """A function that sets the modes, once. It runs no bytecode, so no signal can interrupt it."""
    attributes = list(map(vars, modules))
    writes = map(operator.setitem, attributes, itertools.repeat("training"), modes)
    return functools.partial(deque, writes, 0)


def _get_kind(member: Any) -> type | None:
    for kind in Module, Parameter, Buffer:
        if isinstance(member, kind):
            return kind
    return None


def _as_buffer(data: Any) -> Buffer:
    """Another module's buffer is shared, as in PyTorch."""
    return data if _get_kind(data) is Buffer else Buffer(data)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct[Member](members: Iterator[tuple[str, Member]]) -> Iterator[tuple[str, Member]]:
    seen = set()
    for name, member in members:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member
