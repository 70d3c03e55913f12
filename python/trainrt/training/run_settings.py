"""The flags, modes and plain attributes that callbacks and `forward` may change during a run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trainrt.frontend.state import Parameter
from trainrt.nn import Module
from trainrt.training.named_tensors import modules_of, tensors_of

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer

type Settings = dict[tuple[str, str], Any]  # by the holder's name and the attribute's

_SCALAR_TYPES = (bool, int, float, str, type(None), np.floating, np.integer, np.bool_)
_TRAINER_ARGUMENTS = ("clip_grad_norm", "accumulate")


class SettingsSnapshot:
    """Every `fit` takes one and few read it, so filtering and naming are left to `to_settings`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._arguments = {name: getattr(trainer, name) for name in _TRAINER_ARGUMENTS}
        self._flags = {p: p.requires_grad for p in trainer.optimizer.parameters()}
        self._attributes: dict[int, tuple[Module, dict[str, Any]]] = {}  # by the module's id
        for root in modules_of(trainer).values():
            for module in root.modules():
                attributes = {**vars(module), "training": module.training}
                for name, value in attributes.items():
                    if type(value) is list:
                        attributes[name] = value[:]
                    elif isinstance(value, Parameter):
                        self._flags[value] = value.requires_grad
                self._attributes[id(module)] = module, attributes

    def to_settings(self) -> Settings:
        settings: Settings = {}
        for path, holder in _find_holders(self._trainer).items():
            if holder is self._trainer:
                values = self._arguments
            elif isinstance(holder, Parameter):
                values = {"requires_grad": self._flags[holder]} if holder in self._flags else {}
            else:
                values = self._attributes[id(holder)][1] if id(holder) in self._attributes else {}
            settings |= {(path, name): value for name, value in values.items() if _is_plain(value)}
        return settings

    def restore(self) -> None:
        current = capture_settings(self._trainer)
        apply_settings(self._trainer, find_changes(current, self.to_settings()))


def capture_settings(trainer: Trainer) -> Settings:
    return SettingsSnapshot(trainer).to_settings()


def find_changes(before: Settings, after: Settings) -> Settings:
    return {key: value for key, value in after.items() if key not in before or before[key] != value}


def apply_settings(trainer: Trainer, settings: Mapping[tuple[str, str], Any]) -> None:
    holders = _find_holders(trainer)
    for (path, name), value in settings.items():
        if path in holders:
            setattr(holders[path], name, value[:] if type(value) is list else value)


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(isinstance(item, _SCALAR_TYPES) for item in value)
    return isinstance(value, _SCALAR_TYPES)


def _find_holders(trainer: Trainer) -> dict[str, Any]:
    holders: dict[str, Any] = {"trainer": trainer}
    for section, root in modules_of(trainer).items():
        holders |= {f"{section}/{path}": module for path, module in root.named_modules()}
    return holders | {n: t for n, t in tensors_of(trainer).items() if isinstance(t, Parameter)}
