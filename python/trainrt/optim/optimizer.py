"""What all optimizers share: parameter groups, settings and state."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend.arrays import as_array
from trainrt.frontend.state import Parameter
from trainrt.frontend.trace import Trace
from trainrt.graph import Node, Value
from trainrt.ops import effects
from trainrt.optim.bound_record import BoundRecord
from trainrt.runtime import Guards, Storage

_SETTINGS = 7  # lr, weight_decay, the gradient's sign, and up to four of the rule's own
_NUMBER = (float, int, np.floating, np.integer)

# Programs always have room for this array, so that momentum can be switched on without compiling.
# Until then nothing touches its pages, and they take no memory.
MOMENTUM_BUFFER = "momentum_buffer"

type _Layout = dict[Parameter, tuple[int, Sequence[str | None]]]  # its group, and its state's names


class Optimizer:
    """Describes an update to the Trainer, which compiles it into the step.

    The numbers in `param_groups` are read at every step, and changing them recompiles nothing.
    """

    rule: ClassVar[str]  # the update kernel's name for it
    switches: ClassVar[Sequence[str]] = ()  # the settings that `state_names` depends on
    fixed_settings: ClassVar[Mapping[str, Any]] = {}  # those that a loaded state cannot change
    _guards: Guards | None
    _layout_guards: Guards | None
    _group_copies: dict[Storage, dict[str, Any]]  # as each group was when its settings were written
    _bound_records: dict[Storage, BoundRecord]  # by the parameter's storage
    _layout: _Layout  # all that programs depend on

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        name = type(self).__name__
        if not hasattr(self, "rule"):
            raise TypeError(
                f"{name}: a custom optimizer's step() cannot be compiled; use SGD, Adam, AdamW, "
                "RMSprop or Adagrad, or apply trainer.gradients(x, y) with copy_()"
            )
        if isinstance(params, Parameter | Mapping | set) or not isinstance(params, Iterable):
            raise TypeError(
                f"{name}: expected parameters or a list of groups, got a {type(params).__name__}; "
                "pass model.parameters()"
            )
        groups = list(params)
        if not groups:
            raise ValueError(f"{name}: got no parameters; pass model.parameters()")
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.storage: dict[Parameter, dict[str, Storage]] = {}  # "step", and the rule's arrays
        self.settings: list[Storage] = []  # each group's numbers, as the kernel reads them
        self.has_had_momentum = False  # until it has, the momentum buffers are known to be zero
        self._forget_programs()
        for group in groups if isinstance(groups[0], Mapping) else [{"params": groups}]:
            self.add_param_group(group)

    def own_settings(self, group: Mapping[str, Any]) -> Sequence[float]:
        """The rule's own numbers, in the kernel's order. Raises if one is out of range."""
        raise NotImplementedError

    def state_names(self, group: Mapping[str, Any]) -> Sequence[str | None]:
        """The arrays that the rule keeps for a parameter, in the kernel's order."""
        raise NotImplementedError

    def initial_state(self, group: Mapping[str, Any]) -> float:
        return 0.0

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(
                f"{type(self).__name__}: expected each group to be a dict with 'params', as in "
                "{'params': layer.parameters(), 'lr': 0.01}"
            )
        members = param_group["params"]
        if isinstance(members, set | frozenset):
            raise TypeError(
                f"{type(self).__name__}: expected a group's 'params' to be ordered, since saved "
                "state is matched by position, got a set; pass a list"
            )
        members = [members] if isinstance(members, Parameter) else list(members)
        members = [member[1] if isinstance(member, tuple) else member for member in members]
        group = {**self.defaults, **param_group, "params": members}
        self._layout_of([*self.param_groups, group])
        self._settings_of(group)
        self.param_groups.append(group)

    def parameters(self) -> list[Parameter]:
        """All that it holds. `state_dict` numbers them in this order."""
        return [member for group in self.param_groups for member in group["params"]]

    @property
    def layout(self) -> _Layout:
        """A new object whenever the parameters that it holds have changed."""
        self.refresh()
        return self._layout

    @property
    def state(self) -> Mapping[Parameter, Mapping[str, Any]]:
        """Read-only copies of the state of each parameter that has been updated."""
        return MappingProxyType(
            {
                parameter: MappingProxyType({name: s.snapshot() for name, s in arrays.items()})
                for parameter, arrays in self.get_started_state().items()
            }
        )

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """The settings and the state, laid out as PyTorch's. Without `copy`, the next step
        overwrites the arrays."""
        numbers = {parameter: number for number, parameter in enumerate(self.parameters())}
        return {
            "state": {
                numbers[parameter]: {
                    name: storage.snapshot() if copy else storage.array
                    for name, storage in arrays.items()
                }
                for parameter, arrays in self.get_started_state().items()
            },
            "param_groups": [
                {**group, "params": [numbers[member] for member in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take settings and state, PyTorch's too. If any of it is refused, nothing changes."""
        self._prepare_load(state_dict)()

    def prepare_load(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        """Checks a state dict, and returns the function that loads it."""
        load = self._prepare_load(state_dict)
        if type(self).load_state_dict is Optimizer.load_state_dict:
            return load
        return lambda: self.load_state_dict(state_dict)

    def _prepare_load(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        name = type(self).__name__
        if not isinstance(state_dict, Mapping) or {"state", "param_groups"} - set(state_dict):
            raise ValueError(f"{name}: expected a dict with 'state' and 'param_groups'")
        saved_groups = state_dict["param_groups"]
        own, saved = ([len(g["params"]) for g in gs] for gs in (self.param_groups, saved_groups))
        if own != saved:
            raise ValueError(
                f"{name}: its groups hold {own} parameters, but the saved ones hold {saved}; "
                "build the optimizer as it was built then"
            )
        groups, states = [], {}
        for own_group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            group = {**self.defaults, **saved_group, "params": own_group["params"]}
            group |= self.fixed_settings
            self._settings_of(group)
            groups.append(group)
            for parameter, number in zip(group["params"], saved_group["params"], strict=True):
                if entry := state_dict["state"].get(number):
                    states[parameter] = self._checked_state(entry, group, parameter, number)

        def load() -> None:
            for own_group, group in zip(self.param_groups, groups, strict=True):
                own_group.clear()
                own_group.update(group)
            self.refresh()
            self._invalidate_bounds()
            for parameter, (position, _) in self._layout.items():
                arrays, initial = states.get(parameter, {}), self.initial_state(groups[position])
                for key, storage in self.storage.get(parameter, {}).items():
                    if key not in arrays and (initial or not self._is_zero(key, storage)):
                        storage.write(0 if key == "step" else initial)
                for key, array in arrays.items():
                    self.state_storage(parameter, key).write(array)
                self.has_had_momentum |= MOMENTUM_BUFFER in arrays

        return load

    def step(self, closure: Any = None) -> NoReturn:
        raise RuntimeError(
            "an optimizer has no step() or zero_grad() of its own; "
            "rt.Trainer(model, loss_fn, optimizer).step(x, y) runs forward, backward and the update"
        )

    zero_grad = step

    def reject_overrides(self) -> None:
        """The update is compiled, so a replacement of `step` or `zero_grad` would never run."""
        for name, original in _COMPILED_METHODS.items():
            if name in vars(self) or getattr(type(self), name) is not original:
                raise TypeError(
                    f"{type(self).__name__}: its {name}() is overridden, but the Trainer compiles "
                    f"the update and never calls {name}(); run that code after trainer.step(), or "
                    "in a Callback's on_batch_end"
                )

    def refresh(self) -> None:
        """Pass any change in `param_groups` on to the programs."""
        if self._guards is not None and self._guards.hold():
            return
        # A scheduler brings every step here, so the parameters are walked only if they changed.
        if self._layout_guards is None or not self._layout_guards.hold():
            self._refresh_layout()
        guards = Guards()
        guards.watch_item(vars(self), "param_groups")
        guards.watch_contents(self.param_groups)
        for group, storage in zip(self.param_groups, self.settings, strict=False):
            guards.watch_contents(group)
            copy = self._group_copies.get(storage)
            if copy and len(copy) == len(group):
                copy["lr"] = group["lr"]
                if all(map(operator.is_, copy.values(), map(group.get, copy), strict=True)):
                    storage.array[0] = self.checked("lr", group["lr"])  # all that has changed
                    guards.watch_contents(group["params"])
                    continue
            numbers = self._settings_of(group)
            self.before_change(group, storage.array[3:])
            self.has_had_momentum |= bool(group.get("momentum"))
            storage.array[: len(numbers)] = numbers
            lists = [item for item in group.values() if type(item) is list]
            for item in lists:
                guards.watch_contents(item)
            has_only_params = len(lists) == 1 and lists[0] is group["params"]
            self._group_copies[storage] = dict(group) if has_only_params else {}
        self._guards = guards

    def before_change(self, group: Mapping[str, Any], old_settings: NDArray[Any]) -> None:
        """Called when a group's numbers may have changed, with its former `own_settings`."""

    def begin_trace(self, trace: Trace) -> None:
        """Makes the parameters that this optimizer holds trainable."""
        self.refresh()
        trace.guards.watch_item(vars(self), "_layout")
        trace.trains = self._layout.__contains__

    def guard_methods(self, trace: Trace) -> None:
        """Rejects an override of `step` or `zero_grad`, now or when one is assigned later."""
        self.reject_overrides()
        classes = type(self).__mro__
        for name in _COMPILED_METHODS:
            trace.guards.watch_item(vars(self), name)
            for owner in classes[: classes.index(Optimizer) + 1]:
                trace.guards.watch_item(owner, name)

    def trace_update(
        self, trace: Trace, parameter: Parameter, value: Value, gradient: Value, scale: Value | None
    ) -> Node:
        """Adds the update of one parameter, by `scale` times `gradient`, to the graph."""
        position, names = self._layout[parameter]
        steps = self.state_storage(parameter, "step")
        trace.graph.counters.append(steps)
        if parameter.storage not in self._bound_records:
            self._bound_records[parameter.storage] = BoundRecord(parameter.storage)
        record = self._bound_records[parameter.storage]
        return effects.update(
            self.rule,
            value,
            gradient,
            scale=scale,
            settings=trace.state(self.settings[position], "settings"),
            steps=trace.state(steps, "step"),
            version=trace.state(record.version, "version"),
            bound_record=trace.state(record.fields, "bound record"),
            states=[trace.state(self.state_storage(parameter, n), n) if n else None for n in names],
        )

    def state_storage(self, parameter: Parameter, name: str) -> Storage:
        """One array of a parameter's state, made in its initial value if it is not there yet."""
        arrays = self.storage.setdefault(parameter, {"step": Storage((), np.int64)})
        if name not in arrays:
            arrays[name] = Storage(tuple(parameter.shape), np.float32)
            if initial := self.initial_state(self.param_groups[self._layout[parameter][0]]):
                arrays[name].write(initial)
        return arrays[name]

    def checked(self, name: str, number: Any, below: float = math.inf) -> float:
        if not isinstance(number, _NUMBER) or not 0 <= number < below:
            bound = "a finite number" if below == math.inf else f"below {below}"
            raise ValueError(
                f"{type(self).__name__}: expected {name} to be at least 0 and {bound}, "
                f"got {number!r}"
            )
        return float(number)

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_programs()

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({groups})"

    def _forget_programs(self) -> None:
        self._guards = None
        self._layout_guards = None
        self._group_copies = {}
        self._layout = {}
        self._bound_records = {}

    def _invalidate_bounds(self) -> None:
        """For when the updates will read state that the previous update did not store."""
        for record in self._bound_records.values():
            record.invalidate()

    def _refresh_layout(self) -> None:
        for group in self.param_groups:
            if type(group["params"]) is not list:
                group["params"] = list(group["params"])
        layout = self._layout_of(self.param_groups)
        if layout != self._layout:
            self._layout = layout
            self._invalidate_bounds()
        while len(self.settings) < len(self.param_groups):
            self.settings.append(Storage((_SETTINGS,), np.float64))
        self._layout_guards = guards = Guards()
        guards.watch_item(vars(self), "param_groups")
        guards.watch_contents(self.param_groups)
        for group in self.param_groups:
            guards.watch_contents(group["params"])
            for key in "params", *self.switches:
                guards.watch_item(group, key)

    def get_started_state(self) -> dict[Parameter, dict[str, Storage]]:
        self.refresh()
        started = {}
        for parameter, (position, _) in self._layout.items():
            arrays = dict(self.storage.get(parameter, {}))
            buffer = arrays.get(MOMENTUM_BUFFER)
            if (
                buffer
                and not self.param_groups[position]["momentum"]
                and self._is_zero(MOMENTUM_BUFFER, buffer)
            ):
                del arrays[MOMENTUM_BUFFER]
            if len(arrays) > 1 and arrays["step"].array > 0:
                started[parameter] = arrays
        return started

    def _is_zero(self, name: str, storage: Storage) -> bool:
        return (name == MOMENTUM_BUFFER and not self.has_had_momentum) or not storage.array.any()

    def _checked_state(
        self, entry: Mapping[str, Any], group: Mapping[str, Any], parameter: Parameter, number: int
    ) -> dict[str, NDArray[Any]]:
        what = f"{type(self).__name__}: the saved state of parameter {number}"
        arrays = {key: as_array(item, what) for key, item in entry.items() if item is not None}
        needed = set(self.state_names(group)) - {None, MOMENTUM_BUFFER}
        possible = self.state_names({**group, **dict.fromkeys(self.switches, True)})
        if not needed <= set(arrays) <= {"step", *possible}:
            raise ValueError(
                f"{what} has {sorted(arrays)}, but expected {list(filter(None, possible))}; "
                "load it into the kind of optimizer that saved it"
            )
        for key, array in arrays.items():
            expected = () if key == "step" else tuple(parameter.shape)
            if array.shape != expected:
                raise ValueError(
                    f"{what} has '{key}' of shape {array.shape}, but expected {expected}; pass "
                    "the same parameters in the same order"
                )
        return {"step": np.array(1), **arrays} if arrays else {}  # PyTorch's SGD keeps no count

    def _settings_of(self, group: Mapping[str, Any]) -> list[float]:
        common = [self.checked(name, group[name]) for name in ("lr", "weight_decay")]
        return [*common, -1.0 if group["maximize"] else 1.0, *self.own_settings(group)]

    def _layout_of(self, groups: Sequence[Mapping[str, Any]]) -> _Layout:
        layout: _Layout = {}
        for position, group in enumerate(groups):
            entry = (position, self.state_names(group))
            for member in group["params"]:
                if not isinstance(member, Parameter):
                    raise TypeError(
                        f"{type(self).__name__}: expected trainrt's nn.Parameter, got "
                        f"{type(member).__module__}.{type(member).__name__}; build the model "
                        "from trainrt.nn, and pass model.parameters()"
                    )
                if member in layout:
                    is_same_group = layout[member][0] == position
                    raise ValueError(
                        f"{type(self).__name__}: a parameter is "
                        + (f"twice in group {position}" if is_same_group else "in two groups")
                        + "; list each parameter once, as model.parameters() does"
                    )
                layout[member] = entry
        return layout


_COMPILED_METHODS = {"step": Optimizer.step, "zero_grad": Optimizer.zero_grad}
