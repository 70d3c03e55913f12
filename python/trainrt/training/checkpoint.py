"""What a checkpoint holds, and how it is checked against the trainer that loads it."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainrt.frontend.state import Buffer, Parameter
from trainrt.optim.lr_scheduler import LRScheduler
from trainrt.runtime import random
from trainrt.training import checkpoint_format
from trainrt.training.added_groups import restore_added_groups
from trainrt.training.checkpoint_migration import migrate_document
from trainrt.training.columns import ColumnNames
from trainrt.training.interrupts import DeferredInterrupt
from trainrt.training.lineage import Lineage
from trainrt.training.named_tensors import (
    buffers_of,
    check_ties,
    distinct,
    tensors_of,
    transient_of,
)
from trainrt.training.signal_handlers import DeferredHandlers
from trainrt.training.state import PER_RANK_FIELDS, Position

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer

_SECTIONS = ("model", "loss", "other")

# Called with the saved position and column names before a load changes anything. It may raise.
type Verifier = Callable[[Position, ColumnNames], None]


def save_together(trainer: Trainer, path: Path, overwrite: bool) -> None:
    """Every rank calls this, and the file has the buffers of each."""
    assert trainer.replica
    ranks = trainer.replica.ranks
    with trainer.lock:
        buffers = {name: buffer.storage.array for name, buffer in buffers_of(trainer).items()}
        own: dict[str, Any] = {"random": random.state.snapshot(), "buffers": buffers}
        if ranks.rank and (position := trainer.state.update_position()):
            own["fit"] = {name: getattr(position, name) for name in PER_RANK_FIELDS}
        others = ranks.collect("save", own if ranks.rank else None)[1:]
        ranks.from_first("save", lambda: save(trainer, path, overwrite, others))


def save(
    trainer: Trainer, path: str | os.PathLike[str], overwrite: bool, ranks: list[Any] | None = None
) -> None:
    state = trainer.state
    if state.is_updating:
        raise RuntimeError(
            "save: a step is in progress in this thread, so the state is inconsistent; save from a "
            "callback, or install the signal handler that saves before calling fit"
        )
    with DeferredHandlers():
        document = _build_document(trainer, ranks)
        position = state.update_position()
        document["fit"] = position and position.to_state()
        checkpoint_format.write(Path(path), document, state.lineage, overwrite=overwrite)


def require_saveable(trainer: Trainer, callbacks: Iterable[Any]) -> None:
    """Raises the TypeError that a later `save` would raise."""
    states = {}
    for index, callback in enumerate(callbacks):
        with suppress(Exception):  # its state may exist only after the first epoch
            states[f"{index} ({type(callback).__name__})"] = callback.state_dict()
    scheduler, groups = trainer.scheduler, trainer.optimizer.param_groups
    checkpoint_format.require_encodable(
        {
            "optimizer": {"param_groups": [{**group, "params": None} for group in groups]},
            "scheduler": scheduler and scheduler.state_dict(),
            "callbacks": states,
        }
    )


def _build_document(trainer: Trainer, ranks: list[Any] | None) -> dict[str, Any]:
    state, optimizer, tensors = trainer.state, trainer.optimizer, tensors_of(trainer)
    document: dict[str, Any] = {"steps": trainer.steps, **{section: {} for section in _SECTIONS}}
    for name, tensor in tensors.items():
        section, _, key = name.partition("/")
        document[section][key] = tensor.storage.array
    document["transient"] = {
        key: b.storage.array for key, b in transient_of(trainer, tensors).items()
    }
    document["optimizer"] = {
        "rule": optimizer.rule,
        "parameters": _parameter_names(trainer, tensors),
        **optimizer.state_dict(copy=False),
    }
    document["scheduler"] = trainer.scheduler and {
        "class": type(trainer.scheduler).__name__,
        "state": trainer.scheduler.state_dict(),
    }
    sums = state.accumulator.pending_sums()
    document["accumulated"] = {
        "batches": state.accumulator.batches,
        "sums": {number: sums[p] for number, p in enumerate(optimizer.parameters()) if p in sums},
    }
    document["columns"] = state.column_names
    # A run that is saved in mid-validation repeats it from the start.
    before_validation = state.run and state.run.random_state_before_validation
    document["random"] = random.state.snapshot() if before_validation is None else before_validation
    if ranks is None and trainer.replica and trainer.replica.random_states is not None:
        ranks = [{"random": each, "buffers": {}} for each in trainer.replica.random_states[1:]]
    if ranks:
        document["ranks"] = ranks
    return document


def load(trainer: Trainer, path: str | os.PathLike[str], verify: Verifier | None = None) -> None:
    path, state = Path(path), trainer.state
    if state.is_updating or (state.is_fitting and state.run and state.run.has_started):
        raise RuntimeError("load: fit is running; load before it, or in a callback's before_fit")

    read = partial(checkpoint_format.read_with_lineage, path)
    # With several ranks, only rank 0 needs to see the file.
    document, lineage = (
        trainer.replica.ranks.from_first("load", read) if trainer.replica else read()
    )
    # What is kept as it is must not hold views of the file.
    optimizer = document["optimizer"]
    optimizer["param_groups"] = copy.deepcopy(optimizer["param_groups"])
    document["scheduler"] = copy.deepcopy(document["scheduler"])
    position = _read_position(trainer, document, lineage.run_id)
    if position and verify:
        verify(position, document.get("columns", {}))
    with DeferredInterrupt().holding(sigterm=False):  # or Ctrl-C would leave half of each state
        try:
            with restore_added_groups(trainer, document):
                commit = _prepare_load(trainer, document, position, lineage)
        except ValueError as error:
            raise ValueError(f"'{path}' does not match this trainer: {error}") from None
        commit()


def _read_position(trainer: Trainer, document: dict[str, Any], run_id: str) -> Position | None:
    if not (saved := document["fit"]):
        return None
    if rank := trainer.replica and trainer.replica.ranks.rank:
        others = document.get("ranks", [])
        own = others[rank - 1].get("fit", {}) if rank <= len(others) else {}
        saved = {key: item for key, item in saved.items() if key not in PER_RANK_FIELDS} | own
    position = Position.from_state(copy.deepcopy(saved))
    position.loaded_run_id = run_id
    return position


def _prepare_load(
    trainer: Trainer, document: dict[str, Any], position: Position | None, lineage: Lineage
) -> Callable[[], None]:
    """Everything that can be refused is refused here. The function returned cannot fail."""
    state, optimizer, tensors = trainer.state, trainer.optimizer, tensors_of(trainer)
    migration_commits = migrate_document(trainer, document, position)
    arrays = {f"{s}/{key}": array for s in _SECTIONS for key, array in document[s].items()}
    _check_tensors(tensors, arrays)
    saved = document["optimizer"]
    if saved["rule"] != optimizer.rule:
        raise ValueError(
            f"its optimizer is {saved['rule']}, but this one is {optimizer.rule}; use the same, or "
            "take the weights alone with rt.load_weights"
        )
    load_optimizer = optimizer.prepare_load(saved)
    for then, now in zip(saved["parameters"], _parameter_names(trainer, tensors), strict=True):
        if tensors[then] is not tensors[now]:
            raise ValueError(
                f"its optimizer holds '{then}' where this one holds '{now}'; pass the same "
                "parameters in the same order"
            )
    parameters, accumulated = optimizer.parameters(), document["accumulated"]
    sums = {parameters[number]: array for number, array in accumulated["sums"].items()}
    _load_scheduler(trainer.scheduler, document["scheduler"])

    def commit() -> None:
        for name, tensor in distinct(tensors).items():
            tensor.storage.write(arrays[name])
        _load_what_fits(transient_of(trainer, tensors), document["transient"])
        for commit_migration in migration_commits:
            commit_migration()
        load_optimizer()
        state.accumulator.restore(accumulated["batches"], sums)
        state.steps.write(document["steps"])
        random.state.write(document["random"])
        if trainer.replica:
            _load_own_state(trainer, document.get("ranks", []))
        if position:
            position.watch_weights(t for t in tensors.values() if isinstance(t, Parameter))
        state.position, state.suspended_stream = position, None
        state.run = state.run if state.is_fitting else None
        state.column_names = document["columns"]
        state.lineage = state.lineage.merge_loaded(lineage)

    return commit


def _load_own_state(trainer: Trainer, others: list[Any]) -> None:
    """A rank that the saved job did not have keeps what it has just got from rank 0."""
    assert trainer.replica
    trainer.replica.random_states = np.array([random.state.array, *[o["random"] for o in others]])
    rank = trainer.replica.ranks.rank
    if 0 < rank <= len(others):
        own = others[rank - 1]
        random.state.write(own["random"])
        _load_what_fits(buffers_of(trainer), own["buffers"])


def _load_what_fits(buffers: Mapping[str, Buffer], arrays: Mapping[str, Any]) -> None:
    for name, buffer in buffers.items():
        if name in arrays and arrays[name].shape == tuple(buffer.shape):
            buffer.storage.write(arrays[name])


def _check_tensors(tensors: Mapping[str, Buffer], arrays: Mapping[str, Any]) -> None:
    problems = [f"it lacks '{name}'" for name in tensors if name not in arrays]
    for name, array in arrays.items():
        own = tensors[name].storage.array if name in tensors else None
        if own is None:
            problems.append(f"it has an unexpected '{name}'")
        elif (array.shape, array.dtype) != (own.shape, own.dtype):
            problems.append(
                f"its '{name}' is {array.dtype} of shape {array.shape}, but expected {own.dtype} "
                f"of shape {own.shape}"
            )
    if problems:
        more = f" (and {len(problems) - 5} more)" * (len(problems) > 5)
        raise ValueError(f"{'; '.join(problems[:5])}{more}; build the model as it was built then")
    check_ties(tensors, arrays)


def _load_scheduler(scheduler: LRScheduler | None, saved: Mapping[str, Any] | None) -> None:
    """A user's scheduler cannot be asked beforehand, so it is put back if it refuses."""
    then, now = saved and saved["class"], scheduler and type(scheduler).__name__
    if then != now:
        raise ValueError(
            f"its scheduler is {then}, but this trainer's is {now}; load with the same, and set "
            "trainer.scheduler afterwards"
        )
    if scheduler and saved:
        before = scheduler.state_dict()
        try:
            scheduler.load_state_dict(saved["state"])
        except BaseException:
            scheduler.load_state_dict(before)
            raise


def _parameter_names(trainer: Trainer, tensors: Mapping[str, Buffer]) -> list[str]:
    names = {tensor: name for name, tensor in distinct(tensors).items()}
    return [names[parameter] for parameter in trainer.optimizer.parameters()]
