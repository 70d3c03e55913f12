"""What a trainer keeps between steps, besides the model's and the optimizer's state."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trainrt.frontend.state import Parameter
from trainrt.nn.eval_mode import EvalMode
from trainrt.runtime import Storage
from trainrt.training.accumulation import Accumulator
from trainrt.training.columns import ColumnNames
from trainrt.training.history import History
from trainrt.training.lineage import Lineage
from trainrt.training.totals import Totals

if TYPE_CHECKING:
    from trainrt.training.fit import Run
    from trainrt.training.replay import ReplayableStream

# With several ranks and iterables, each rank has its own values of these.
PER_RANK_FIELDS = ("fingerprints", "validation_fingerprints", "iterable")
_SAVED_FIELDS = (
    *("rows", "names", "epoch", "row", "order", "totals", "stopped", "history", "callbacks"),
    *("path_reused_at", "pending_callbacks", "arguments", "changes"),
    *("averages_batches", "initial_group_count"),
    *PER_RANK_FIELDS,
)


@dataclass
class Position:
    """How far an unfinished `fit` has come, and what identifies its run."""

    rows: int | None  # of the training data; None for an iterable
    names: list[str]  # the loss and the metrics
    epoch: int = 0  # the number of finished ones
    row: int = 0  # the number of rows done in this epoch
    order: list[int] | None = None  # the seed of this epoch's shuffle, once it is drawn
    totals: Totals = field(default_factory=Totals)  # of the loss and the metrics over those rows
    stopped: bool = False
    # If the run's Checkpoint replaced the file of an earlier `fit`, the step count at its start.
    path_reused_at: int = 0
    history: History = field(default_factory=History)
    # The class names of the callbacks whose `on_epoch_end` is due for the last finished epoch.
    pending_callbacks: list[str] = field(default_factory=list)
    # Release 0.1.0 reported the mean of the batches' values, even of a summed loss. A run that it
    # started continues to, so that new values are comparable with the stored best ones.
    averages_batches: bool = False
    initial_group_count: int | None = None  # of the optimizer, before the run's first step

    # `Resumption.record` updates these. They are empty in a checkpoint of release 0.1.0.
    callbacks: list[list[Any]] = field(default_factory=list)  # each one's class name and state
    arguments: dict[str, Any] = field(default_factory=dict)  # of `fit`
    fingerprints: list[str] = field(default_factory=list)  # the data matches if it has any of them
    validation_fingerprints: list[str] = field(default_factory=list)
    iterable: dict[str, Any] | None = None  # see ReplayableStream.get_state
    changes: dict[tuple[str, str], Any] = field(default_factory=dict)  # see run_settings.py

    # These are not saved.
    loaded_run_id: str | None = None  # set from `load` until the run resumes
    end_reason: str | None = None  # why the run can no longer be resumed
    weight_versions: dict[Parameter, int] = field(default_factory=dict)  # while it is suspended

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        position = cls(**{name: state[name] for name in _SAVED_FIELDS if name in state})
        position.history = History(position.history)
        position.averages_batches |= "statistics" not in state
        position.totals = Totals.from_document(
            state.get("statistics", state["totals"]), position.row
        )
        return position

    def to_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _SAVED_FIELDS}
        statistics = self.totals.to_document()
        # Release 0.1.0 reads `totals` as row-weighted sums.
        values = self.compute_logs(self.totals) if statistics else {}
        totals = [values.get(name, 0.0) * self.row for name in self.names]
        return state | {"totals": totals, "statistics": statistics}

    def compute_logs(self, totals: Totals) -> dict[str, float]:
        """The loss and the metrics, as this run reports them."""
        values = totals.compute_values(self.names)
        if not self.averages_batches:
            return values
        weighted_sums, row_count = np.zeros(len(self.names)), 0
        for formulas, batch_size, batch_count, sums in totals.to_document():
            if batch_count:
                mean_batch = [formulas, batch_size, 1, np.divide(sums, batch_count)]
                means = Totals.from_document([mean_batch], 0).compute_values(self.names)
                weighted_sums += np.multiply(list(means.values()), batch_size * batch_count)
                row_count += batch_size * batch_count
        # A batch whose labels are all ignored has no mean.
        return values | {
            name: float(total / row_count)
            for name, total in zip(self.names, weighted_sums, strict=True)
            if row_count and not np.isnan(total)
        }

    def watch_weights(self, parameters: Iterable[Parameter]) -> None:
        self.weight_versions = {p: int(p.storage.version[0]) for p in parameters}

    def check_weights(self) -> None:
        """Ends the run if a parameter has been written since `watch_weights`."""
        if any(p.storage.version[0] != version for p, version in self.weight_versions.items()):
            self.end_reason = self.end_reason or "has had its weights changed since it stopped"


class TrainerState:
    def __init__(self) -> None:
        self.steps = Storage((), np.int64)  # counted by the commit itself, so never out of step
        self.accumulator = Accumulator()
        self.clips = False
        self.max_norm = Storage((), np.float32)
        self.parameter_names: dict[Parameter, str] = {}  # the model's, when the trainer got it
        self.column_names: ColumnNames = {}
        self.lineage = Lineage()
        self.position: Position | None = None
        self.suspended_stream: ReplayableStream | None = None  # the iterable of `position`'s run
        self.run: Run | None = None  # while `fit` runs
        self.eval_mode: EvalMode | None = None  # while `evaluate` or `predict` runs
        self.is_updating = False  # from a commit until the Python state has caught up with it

    @property
    def is_fitting(self) -> bool:
        """A forked child inherits `run`, but does not execute it."""
        return self.run is not None and self.run.process_id == os.getpid()

    def update_position(self) -> Position | None:
        """Brings the position up to date. Returns it if its run can be resumed."""
        if self.run and self.run.has_started:
            self.run.resumption.record()
        elif self.position:
            self.position.check_weights()
        return None if self.position is None or self.position.end_reason else self.position

    def __getstate__(self) -> dict[str, Any]:
        self.update_position()
        state = vars(self) | dict.fromkeys(["run", "suspended_stream", "eval_mode"])
        return state | {"is_updating": False, "lineage": self.lineage.create_branch()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.position:  # the versions of copied parameters start at 0
            self.position.weight_versions = dict.fromkeys(self.position.weight_versions, 0)
