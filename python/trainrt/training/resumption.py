"""Decides whether a call of `fit` continues an unfinished run, and records what that takes."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from trainrt.optim.lr_scheduler import ReduceLROnPlateau
from trainrt.training.batches import Source
from trainrt.training.replay import ReplayableStream
from trainrt.training.run_settings import SettingsSnapshot, apply_settings, find_changes
from trainrt.training.state import Position

if TYPE_CHECKING:
    from trainrt.training.callbacks import Callback
    from trainrt.training.fit import Run

_NO_DATA = "none"


class Resumption:
    """Fingerprints cost a pass over the data, so they are computed when first needed."""

    def __init__(self, run: Run, validation: Source | None, shuffle: bool) -> None:
        self._run = run
        self._sources = run.training, validation
        self._arguments: dict[str, Any] = {}
        if isinstance(run.training, ReplayableStream):
            self._stream: ReplayableStream | None = run.training
        else:
            self._stream = None
            self._arguments = {"batch_size": getattr(run.training, "batch_size", None)}
            self._arguments["shuffle"] = shuffle
        self._fingerprints: list[str] | None = None  # of the sources, as `fit` received them
        self._verified: Position | None = None
        self._callbacks: Sequence[Callback] = ()
        self._may_edit_data = False
        # Before and after the callbacks' `on_fit_start`.
        self._baselines: list[SettingsSnapshot] = []
        self.settings_before_validation: SettingsSnapshot | None = None  # while the run validates

    def find_mismatch(self, saved: Position) -> str | None:
        """Why this call is not the run that stopped at `saved`. If it is that run, a training
        iterable is advanced to the next batch."""
        if saved is self._verified:
            return None
        reason = self._agree_on_reason(self._compare_arguments(saved))
        if reason is None and self._stream:
            reason = self._seek_stream(self._stream, saved)
        self._verified = None if reason else saved
        return reason

    def start_callbacks(self, callbacks: Sequence[Callback], *, has_user_callbacks: bool) -> None:
        """Calls `on_fit_start`, then restores the state and the changes that the run had."""
        run, position = self._run, self._run.position
        self._callbacks, self._may_edit_data = callbacks, has_user_callbacks
        changes = position.changes
        if has_user_callbacks:
            self._get_fingerprints()  # before they can edit the data
        self._baselines = [SettingsSnapshot(run.trainer)]
        if changes and position.loaded_run_id is None:
            current = self._baselines[0].to_settings()  # what the user has set since then stays
            changes = {key: current.get(key, old) for key, old in changes.items()}
        saved = list(position.callbacks)
        for callback in callbacks:
            callback.on_fit_start(run)
            names = [name for name, _ in saved]
            if type(callback).__name__ in names:
                callback.load_state_dict(saved.pop(names.index(type(callback).__name__))[1])
        if has_user_callbacks:
            self._baselines.append(SettingsSnapshot(run.trainer))
        if changes:
            apply_settings(run.trainer, changes)

    def record(self) -> None:
        """Updates the position, for a checkpoint or a copy of the trainer."""
        self._record_run()
        states = [[type(each).__name__, each.state_dict()] for each in self._callbacks]
        self._run.position.callbacks = [pair for pair in states if pair[1]]

    def suspend(self, report_error: Callable[[str], None]) -> None:
        """As `record`, when `fit` exits early. A callback's error must not replace the cause."""
        run, position = self._run, self._run.position
        position.watch_weights(
            [*run.trainer.module.parameters(), *run.trainer.optimizer.parameters()]
        )
        run.trainer.state.suspended_stream = self._stream
        self._record_run(may_be_edited=self._may_edit_data)
        position.callbacks = []
        for callback in self._callbacks:
            name = type(callback).__name__
            try:
                state = callback.state_dict()
            except Exception as error:
                report_error(f"{name}.state_dict raised {error!r}, so its state was not recorded")
                continue
            # `on_fit_start` may clear a container that the state refers to.
            position.callbacks += [[name, _copy_containers(state)]] if state else []

    def reset_fingerprints(self) -> None:
        self._fingerprints = None

    def _record_run(self, *, may_be_edited: bool = False) -> None:
        position = self._run.position
        position.arguments = self._arguments
        training, validation = self._get_fingerprints()
        edited = self._compute_fingerprints() if may_be_edited else (training, validation)
        # The first entry is the data as the run received it; callbacks may have edited it since.
        position.fingerprints = _deduplicate(*position.fingerprints[:1], training, edited[0])
        known = position.validation_fingerprints
        position.validation_fingerprints = _deduplicate(
            *(known[:1] if validation in known else ()), validation, edited[1]
        )
        position.iterable = self._stream.get_state() if self._stream else None
        self._record_settings()

    def _record_settings(self) -> None:
        # A resumed run repeats an unfinished validation, whose eval mode is no callback's change.
        snapshot = self.settings_before_validation or SettingsSnapshot(self._run.trainer)
        position, current = self._run.position, snapshot.to_settings()
        changes = {key: current[key] for key in position.changes if key in current}
        for baseline in self._baselines:
            changes |= find_changes(baseline.to_settings(), current)
        position.changes = changes

    def _get_fingerprints(self) -> list[str]:
        if self._fingerprints is None:
            self._fingerprints = self._compute_fingerprints()
        return self._fingerprints

    def _compute_fingerprints(self) -> list[str]:
        return [source.compute_fingerprint() if source else _NO_DATA for source in self._sources]

    def _compare_arguments(self, saved: Position) -> str | None:
        run = self._run
        if saved.end_reason:
            return saved.end_reason
        if saved.rows != run.training.rows:
            return f"had {saved.rows or 'an iterable of'} rows"
        if saved.names != run.position.names:
            return f"measured {saved.names}"
        if (saved.epoch, saved.row) > (run.epochs, 0):
            return f"is past epochs={run.epochs}"
        for name, value in self._arguments.items():
            if saved.arguments.get(name, value) != value:
                return f"had {name}={saved.arguments[name]!r}"
        training, validation = self._get_fingerprints()
        if saved.fingerprints and training not in saved.fingerprints:
            return "had other training data"
        known = saved.validation_fingerprints
        if saved.epoch and known and validation not in known:
            # Validation may be added or dropped, unless a best value depends on it.
            has_best = saved.callbacks or isinstance(run.trainer.scheduler, ReduceLROnPlateau)
            if has_best or _NO_DATA not in (validation, *known):
                return "had other validation data"
        return None

    def _seek_stream(self, stream: ReplayableStream, saved: Position) -> str | None:
        state = self._run.trainer.state
        if all(self._gather(saved.iterable is not None)) and saved.iterable:
            previous = state.suspended_stream if saved is state.position else None
            is_match = stream.seek(saved.iterable, previous)
        else:
            is_match = stream.skip_rows(saved, lambda rows: sum(self._gather(rows)))
        if all(self._gather(is_match)):
            return None
        stream.rewind()
        return "had other batches, or had them in an order that the iterable does not reproduce"

    def _agree_on_reason(self, reason: str | None) -> str | None:
        return next(filter(None, self._gather(reason)), None)

    def _gather[Item](self, item: Item) -> list[Item]:
        replica = self._run.trainer.replica
        return replica.ranks.gather("fit's resume", item) if replica else [item]


def _deduplicate(*fingerprints: str) -> list[str]:
    return list(dict.fromkeys(fingerprints))


def _copy_containers(state: Any) -> Any:
    """Copies nested lists and dicts, and shares the values in them."""
    if not isinstance(state, dict | list):
        return state
    result = copy.copy(state)
    for key in list(state) if isinstance(state, dict) else range(len(state)):
        result[key] = _copy_containers(state[key])
    return result
