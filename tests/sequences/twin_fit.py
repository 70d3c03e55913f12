"""What the docs say that `fit` does, on a Twin."""

import copy
import warnings
from dataclasses import dataclass, field

import numpy as np

from sequences.fit_calls import VALIDATION_BATCH_SIZE, FitCall, InjectedError, split_batches
from sequences.settings import anneal_temperature, apply_settings, call_module_method, get_settings

SHUFFLE_SEED = 7  # the argument of `rt.manual_seed`


@dataclass
class TwinRun:
    call: FitCall  # the one that started it
    epoch: int = 0
    order: np.ndarray | None = None  # of this epoch's rows
    batch_logs: list = field(default_factory=list)  # (row count, logs) of this epoch's batches
    history: dict = field(default_factory=dict)
    changes: dict = field(default_factory=dict)  # the settings that have changed during the run
    best_state: dict | None = None
    is_stopped: bool = False
    is_resumable: bool = True
    is_loaded: bool = False


class TwinFit:
    """One call of `fit`."""

    def __init__(self, twin, call, architecture):
        self.twin, self.call, self.architecture = twin, call, architecture
        self.names = ["loss", *(metric.__name__ for metric in call.data.metrics)]

    def train(self):
        twin, call = self.twin, self.call
        if call.resume and twin.checkpoints[call.checkpoint_name]["counts"][0] > twin.steps:
            twin.load(call.checkpoint_name)
        previous_run, twin.run = twin.run, None
        self.run = run = self._select_run(previous_run)
        self.initial_settings = get_settings(twin)
        if run.is_loaded:
            apply_settings(twin, run.changes)
            run.is_loaded = False
        try:
            while not self._is_over():
                self._train_epoch()
                self._end_epoch()
        except BaseException:
            self._record_changes()
            twin.run = run if run.epoch or run.batch_logs else previous_run
            raise
        twin.apply_leftover_gradients()
        if run.best_state:
            twin.model.load_state_dict(run.best_state)
        return run.history

    def _select_run(self, run):
        if run is None:
            return TwinRun(self.call)
        is_past_end = (run.epoch, len(run.batch_logs)) > (self.call.epochs, 0)
        if run.is_resumable and run.call.data == self.call.data and not is_past_end:
            return run
        warnings.warn("fit: a new run starts", stacklevel=1)
        return TwinRun(self.call)

    def _is_over(self):
        return self.run.is_stopped or self.run.epoch >= self.call.epochs

    def _draw_order(self):
        data = self.call.data
        if data.source in ("loader", "generator"):
            rng = np.random.default_rng(data.seed)
            return [rng.permutation(data.row_count) for _ in range(self.run.epoch + 1)][-1]
        if not data.shuffle:
            return np.arange(data.row_count)
        # See `order` and `random` in the checkpoint format.
        key = np.array([self.twin.shuffle_count, SHUFFLE_SEED], np.uint64)
        self.twin.shuffle_count += 1
        return np.random.Generator(np.random.Philox(key=key)).permutation(data.row_count)

    def _train_epoch(self):
        twin, call, run = self.twin, self.call, self.run
        if run.order is None:
            run.order = self._draw_order()
        rows = call.data.make_training_rows(self.architecture)
        for x, y in split_batches(*rows, run.order, call.data.batch_size)[len(run.batch_logs) :]:
            if self._is_due("loader"):
                raise InjectedError
            run.batch_logs.append((len(x), twin.train_batch(x, y)))
            if call.anneals:
                anneal_temperature(twin)
            if self._is_due("callback"):
                raise InjectedError
            if self._is_due("sigterm") or (call.every_steps and twin.steps % call.every_steps == 0):
                self._save_checkpoint()
            if self._is_due("sigterm"):
                raise SystemExit
            if self._is_due("sigint"):
                raise KeyboardInterrupt

    def _end_epoch(self):
        twin, call, run = self.twin, self.call, self.run
        if run.epoch + 1 == call.epochs:
            twin.apply_leftover_gradients()
        logs = self._compute_epoch_logs()
        for name, value in logs.items():
            run.history.setdefault(name, []).append(value)
        run.epoch, run.order, run.batch_logs = run.epoch + 1, None, []
        if twin.has_plateau_scheduler:
            twin.scheduler.step(logs.get("val_loss", logs["loss"]))
        elif twin.interval == "epoch":
            twin.scheduler.step()
        if call.first_epoch_change and run.epoch == 1:
            call_module_method(twin, *call.first_epoch_change)
        if call.patience:
            run.best_state = run.best_state or copy.deepcopy(twin.model.state_dict())
            run.is_stopped = run.epoch > call.patience
        if call.checkpoint_name:
            if self._is_over():
                twin.apply_leftover_gradients()
            self._save_checkpoint()
        if call.interrupt == "epoch_sigint" and twin.steps >= call.interrupt_step:
            raise KeyboardInterrupt

    def _compute_epoch_logs(self):
        data, batch_logs = self.call.data, self.run.batch_logs
        logs = {
            name: sum(row_count * each[name] for row_count, each in batch_logs) / data.row_count
            for name in self.names
        }
        if data.has_validation:
            if self.call.interrupt == "validation" and self.twin.steps >= self.call.interrupt_step:
                raise InjectedError  # an unfinished validation has no effect
            rows = data.make_validation_rows(self.architecture)
            batch_size = data.batch_size if data.source == "arrays" else VALIDATION_BATCH_SIZE
            means = self.twin.evaluate(*rows, batch_size=batch_size, metrics=data.metrics)
            logs |= {f"val_{name}": mean for name, mean in means.items()}
        return logs

    def _is_due(self, interrupt):
        return self.call.interrupt == interrupt and self.twin.steps == self.call.interrupt_step

    def _record_changes(self):
        self.run.changes = {
            key: value
            for key, value in get_settings(self.twin).items()
            if key in self.run.changes or value != self.initial_settings[key]
        }

    def _save_checkpoint(self):
        self._record_changes()
        self.twin.save(self.call.checkpoint_name, self.run)
