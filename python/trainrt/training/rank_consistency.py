"""Checks that all ranks hold the same settings, weights and optimizer state.

Ranks that start equal stay equal through their steps. So the settings are compared at each step,
by one checksum, and an array is compared only after something other than a step has written it.
"""

import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend.state import Parameter
from trainrt.runtime import Storage
from trainrt.training.named_tensors import distinct, modules_of, tensors_of
from trainrt.training.ranks import Ranks
from trainrt.training.tensor_files import bytes_of

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer


class ConsistencyCheck:
    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._versions: dict[Storage, int] = {}  # at which the ranks were last known to be equal
        self._shared: list[Storage] = []  # as the last `create_note` found them

    def create_note(self) -> tuple[int, bool]:
        """The settings' checksum, and whether an array has been written since the last step."""
        optimizer = self._trainer.optimizer
        optimizer.refresh()
        modules = [m for root in modules_of(self._trainer).values() for m in root.modules()]
        checksum = zlib.crc32(bytes(bool(module.training) for module in modules))
        checksum = zlib.crc32(repr(self._get_trainer_settings()).encode(), checksum)
        for group, storage in zip(optimizer.param_groups, optimizer.settings, strict=False):
            switches = bytes(bool(group[name]) for name in optimizer.switches)
            checksum = zlib.crc32(storage.array.tobytes() + switches, checksum)
        self._shared = self._list_parameter_storages() + self._list_state_storages()
        return checksum, any(map(self._is_written, self._shared))

    def check_notes(self, notes: NDArray[Any]) -> None:
        """`notes` has each rank's note as a row. Every rank raises if they differ."""
        if (notes[:, 0] != notes[0, 0]).any():
            fix = "change settings and modes alike on all ranks, in callbacks too"
            self._ranks.require_same("step", self._describe_settings(), fix)
            raise self._ranks.shared(ValueError(f"step: the ranks' settings differ; {fix}"))
        if notes[:, 1].any():
            self._compare_written_arrays()
            self.record_versions()

    def record_versions(self) -> None:
        """The arrays are now the same on every rank."""
        self._versions = {storage: storage.version.item() for storage in self._shared}

    def record_copied_parameters(self) -> None:
        self._versions |= {s: s.version.item() for s in self._list_parameter_storages()}

    def _is_written(self, storage: Storage) -> bool:
        return bool(storage.version.item() != self._versions.get(storage, 0))

    def _list_parameter_storages(self) -> list[Storage]:
        parameters = [p for root in modules_of(self._trainer).values() for p in root.parameters()]
        return [p.storage for p in parameters + self._trainer.optimizer.parameters()]

    def _list_state_storages(self) -> list[Storage]:
        return [s for arrays in self._trainer.optimizer.storage.values() for s in arrays.values()]

    def _get_trainer_settings(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "the optimizer's rule": trainer.optimizer.rule,
            "clip_grad_norm": float(trainer.state.max_norm.array) or None,
            "accumulate": int(trainer.accumulate),
            "the number of accumulated batches": trainer.state.accumulator.batches,
        }

    def _describe_settings(self) -> dict[str, Any]:
        settings = self._get_trainer_settings()
        for index, group in enumerate(self._trainer.optimizer.param_groups):
            for key in self._trainer.optimizer.defaults:
                settings[f"{key} of parameter group {index}"] = np.asarray(group[key]).tolist()
        for section, root in modules_of(self._trainer).items():
            for name, module in root.named_modules(prefix=section):
                settings[f"the mode of {name!r}"] = "train" if module.training else "eval"
        return settings

    def _compare_written_arrays(self) -> None:
        """Optimizer state counts only once it has started: `explain` creates it on one rank."""
        optimizer, named = self._trainer.optimizer, {}
        started = optimizer.get_started_state()
        for name, tensor in distinct(tensors_of(self._trainer)).items():
            if isinstance(tensor, Parameter):
                named[repr(name)] = tensor.storage
                for key, storage in optimizer.storage.get(tensor, {}).items():
                    named[f"the optimizer's {key!r} for {name!r}"] = storage
        own = [name for name, storage in named.items() if self._is_written(storage)]
        written = set().union(*self._ranks.gather("written arrays", own))
        in_use = {storage for arrays in started.values() for storage in arrays.values()}
        in_use.update(self._list_parameter_storages())
        checksums = {
            f"the checksum of {name}": f"{zlib.crc32(bytes_of(storage.array).data):08x}"
            for name, storage in named.items()
            if name in written and storage in in_use
        }
        fix = "write or load the same values on every rank"
        self._ranks.require_same("step", checksums, fix)
