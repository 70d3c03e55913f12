"""Describes a call of `fit`, and makes that call on a Trainer."""

import signal
from dataclasses import dataclass

import numpy as np

import trainrt as rt
from sequences.models import confidence, make_rows
from sequences.settings import anneal_temperature, call_module_method

VALIDATION_ROW_COUNT, VALIDATION_BATCH_SIZE = 8, 4
_LOADER_INTERRUPTS = ("loader", "validation")


@dataclass(frozen=True)
class FitData:
    """The arguments that must be equal for a call to resume a run."""

    source: str  # "arrays", "list", "loader" or "generator"
    seed: int
    row_count: int
    batch_size: int
    shuffle: bool  # for "arrays"; a "loader" always shuffles
    fault: str | None
    has_metric: bool
    has_validation: bool

    @property
    def metrics(self):
        return [confidence] if self.has_metric else []

    def make_training_rows(self, architecture):
        return make_rows(architecture, self.seed, self.row_count, self.fault)

    def make_validation_rows(self, architecture):
        return make_rows(architecture, self.seed + 1, VALIDATION_ROW_COUNT)


@dataclass(frozen=True)
class FitCall:
    data: FitData
    epochs: int
    anneals: bool  # a callback anneals the temperature after each batch
    first_epoch_change: tuple | None  # a callback's arguments for `call_module_method`
    patience: int | None  # of an EarlyStopping whose best epoch is always the first
    checkpoint_name: str | None = None
    every_steps: int | None = None
    resume: bool = False
    # "sigint", "sigterm", "epoch_sigint", or an error in a "callback", "loader" or "validation".
    interrupt: str | None = None
    interrupt_step: int = 0  # the value of `trainer.steps` from which it is due


class InjectedError(Exception):
    """Raised by a callback or a loader to interrupt `fit`."""


def split_batches(x, y, order, batch_size):
    starts = range(0, len(order), batch_size)
    return [(x[rows], y[rows]) for rows in (order[i : i + batch_size] for i in starts)]


class ShufflingLoader:
    def __init__(self, x, y, data, before_batch):
        self.x, self.y, self.batch_size, self.before_batch = x, y, data.batch_size, before_batch
        self.rng = np.random.default_rng(data.seed)

    def __iter__(self):
        order = self.rng.permutation(len(self.x))
        for batch in split_batches(self.x, self.y, order, self.batch_size):
            self.before_batch()
            yield batch


class ValidationLoader:
    def __init__(self, x, y, before_batch):
        self.x, self.y, self.before_batch = x, y, before_batch

    def __iter__(self):
        batches = split_batches(self.x, self.y, np.arange(len(self.x)), VALIDATION_BATCH_SIZE)
        for index, batch in enumerate(batches):
            self.before_batch(index)
            yield batch


class ScriptedCallback(rt.Callback):
    def __init__(self, call):
        self.call = call

    def on_batch_end(self, run, loss):
        if self.call.anneals:
            anneal_temperature(run.trainer)
        if run.trainer.steps == self.call.interrupt_step:
            match self.call.interrupt:
                case "sigint":
                    signal.raise_signal(signal.SIGINT)
                case "sigterm":
                    signal.raise_signal(signal.SIGTERM)
                case "callback":
                    raise InjectedError

    def on_epoch_end(self, run, logs):
        if self.call.first_epoch_change and run.epoch == 1:
            call_module_method(run.trainer, *self.call.first_epoch_change)
        if self.call.interrupt == "epoch_sigint" and run.trainer.steps >= self.call.interrupt_step:
            signal.raise_signal(signal.SIGINT)


def fit_trainer(trainer, call, architecture, directory):
    data = call.data
    x, y = data.make_training_rows(architecture)

    def fail_if_due():
        if call.interrupt == "loader" and trainer.steps == call.interrupt_step:
            raise InjectedError

    def fail_validation_if_due(batch_index):
        if batch_index and call.interrupt == "validation" and trainer.steps >= call.interrupt_step:
            raise InjectedError

    options = {"epochs": call.epochs, "metrics": data.metrics}
    options["callbacks"] = _make_callbacks(call, directory)
    if data.has_validation:
        rows = data.make_validation_rows(architecture)
        loader = ValidationLoader(*rows, fail_validation_if_due)
        options["validation_data"] = rows if data.source == "arrays" else loader
    if data.source == "arrays":
        return trainer.fit(x, y, batch_size=data.batch_size, shuffle=data.shuffle, **options)
    if data.source == "list":
        return trainer.fit(split_batches(x, y, np.arange(len(x)), data.batch_size), **options)
    loader = ShufflingLoader(x, y, data, fail_if_due)
    return trainer.fit(loader if data.source == "loader" else iter(loader), **options)


def _make_callbacks(call, directory):
    callbacks = []
    if call.anneals or call.first_epoch_change or call.interrupt not in (None, *_LOADER_INTERRUPTS):
        callbacks.append(ScriptedCallback(call))
    if call.patience:
        callbacks.append(rt.EarlyStopping(patience=call.patience, min_delta=99.0))
    if call.checkpoint_name:
        path = directory / call.checkpoint_name
        callbacks.append(rt.Checkpoint(path, every_steps=call.every_steps, resume=call.resume))
    return callbacks
