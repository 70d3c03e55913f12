"""The loop over epochs."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainrt.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from trainrt.runtime import random
from trainrt.training import checkpoint, evaluation
from trainrt.training.batches import Arrays, Batch, Source, Stream, shuffled_order
from trainrt.training.callbacks import Callback, Checkpoint, EarlyStopping
from trainrt.training.columns import ColumnNames
from trainrt.training.history import History
from trainrt.training.interrupts import DeferredInterrupt, Terminated
from trainrt.training.lineage import Lineage
from trainrt.training.prefix_cache import CachingArrays, with_caches
from trainrt.training.programs import Programs
from trainrt.training.progress import ProgressBar, is_watched
from trainrt.training.replay import ReplayableStream
from trainrt.training.resumption import Resumption
from trainrt.training.run_settings import SettingsSnapshot
from trainrt.training.state import Position
from trainrt.training.totals import Totals

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer


class Run:
    """One call of `fit`, as callbacks see it."""

    def __init__(
        self,
        trainer: Trainer,
        programs: Programs,
        training: Source,
        validation: Source | None,
        epochs: int,
        shuffle: bool,
    ) -> None:
        self.trainer = trainer
        self.epochs = epochs
        self.position = Position(training.rows, ["loss", *(programs.metrics or ())])
        if isinstance(training, Stream):
            training = ReplayableStream(training, self.position)
        self.training: Source = training
        self.rank = 0
        self.process_id = os.getpid()
        self.has_started = False  # the trainer's position is this run's
        self.random_state_before_validation: NDArray[Any] | None = None  # while it validates
        self.resumption = Resumption(weakref.proxy(self), validation, shuffle)
        self._own: Source = training  # what this process cuts its batches from
        self._advance: Callable[[Programs, Any, Any], tuple[Any, list[Any]]] = trainer.advance
        self._programs = programs
        self._validation = validation
        self._shuffle = shuffle
        self._batch_hooks: list[Callable[[Run, float], None]] = []
        self._callbacks: list[Callback] = []
        self._savers: list[Checkpoint] = []
        self._has_user_callbacks = False
        # The trainer's position and column names, which it gets back if this run trains nothing.
        self._previous: tuple[Position | None, ColumnNames] = None, {}
        self._interrupt = DeferredInterrupt()

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self.position.epoch

    @property
    def history(self) -> History:
        return self.position.history

    @property
    def is_over(self) -> bool:
        return self.position.stopped or self.epoch >= self.epochs

    def stop(self) -> None:
        """End the epoch after this batch, and train no further one."""
        self.position.stopped = True

    def monitored(self, what: str, monitor: str | None) -> str:
        """The key in the history that a `monitor` argument stands for."""
        names = self.position.names
        keys = names + [f"val_{name}" for name in names if self._validation]
        if monitor is None:
            return "val_loss" if self._validation else "loss"
        if monitor not in keys:
            raise ValueError(
                f"{what}: expected monitor to be one of {keys}, got {monitor!r}; give fit that "
                "metric, or validation data"
            )
        return monitor

    def read_monitored(self, what: str, monitor: str | None, logs: dict[str, float]) -> float:
        key = self.monitored(what, monitor)
        if math.isnan(logs[key]):
            raise FloatingPointError(
                f"{what}: {key!r} is NaN in epoch {self.epoch}, so it cannot be compared; check "
                "the data and the metric, or monitor another"
            )
        return logs[key]

    def agree(self) -> None:
        """With several ranks, makes a stop or a signal on any of them hold for all."""

    def require_resumable(self, path: Path, saved: Position, column_names: ColumnNames) -> None:
        """Called before a Checkpoint loads `path`, whose run stopped at `saved`."""
        self._adopt_column_names(column_names)
        if self.trainer.steps < saved.path_reused_at:
            raise ValueError(
                f"Checkpoint: '{path}' was written by a later call of fit that used the same path; "
                "give each fit its own path, or call trainer.load(path) and run only the later fit"
            )
        if reason := self.resumption.find_mismatch(saved):
            raise ValueError(
                f"Checkpoint: cannot resume from '{path}', because its run {reason}; pass the same "
                "data and arguments, or start a new run with another path (after trainer.load, to "
                "keep the training state)"
            )

    def cache_prefix(self, budget: float) -> None:
        self._own, self._validation = with_caches(
            self._programs.prefix, budget, self._own, self._validation, self._interrupt.poll
        )

    def train(
        self,
        callbacks: Iterable[Callback],
        progress: bool | None,
        column_names: ColumnNames,
        read_data: Callable[[], tuple[Source, Source | None]],
    ) -> History:
        """`read_data` made this run's sources, by matching their tables to `column_names`."""
        state, scheduler = self.trainer.state, self.trainer.scheduler
        # With one update in each epoch, the two intervals give the same schedule.
        is_one_update = self._own.count() == 1 and self.trainer.accumulate == 1
        if scheduler and not (scheduler.interval is None and is_one_update):
            scheduler.require_interval()
        if isinstance(scheduler, ReduceLROnPlateau):
            self.monitored("ReduceLROnPlateau", scheduler.monitor)
        self._callbacks = _in_order(callbacks)
        self._column_names, self._read_data = column_names, read_data
        self._configure_sources()
        is_shown = not self.rank and (is_watched() if progress is None else progress)
        bar = ProgressBar() if is_shown else None
        self._callbacks += [bar] if bar else []
        try:
            with self.trainer.lock:
                if state.is_fitting:
                    raise RuntimeError("fit: this trainer is in fit already; wait for it to return")
                state.update_position()  # in a forked child, that of the parent's run
                state.run = self
            self._start()
            with self._interrupt.holding(sigterm=bool(self._savers)):
                self._train_epochs()
                for callback in self._callbacks:
                    callback.on_fit_end(self)
                with self.trainer.lock:
                    state.position = state.suspended_stream = None
                    self.has_started = False
        except BaseException as error:
            if self.has_started:
                self._suspend(error)
            raise
        finally:
            if state.run is self:
                state.run = None
            if bar:
                bar.close()
        return self.history

    def _configure_sources(self) -> None:
        if type(self._own) is Arrays and self._own.is_pair:  # and has no cached results added
            self._programs = self._programs.for_one_pair()
        self._savers = [each for each in self._callbacks if isinstance(each, Checkpoint)]
        user_callbacks = [each for each in self._callbacks if not _is_built_in(each)]
        self._has_user_callbacks = bool(user_callbacks)
        scheduler = self.trainer.scheduler
        runs_user_code = (
            self._has_user_callbacks
            or isinstance(self._validation, Stream)
            or isinstance(scheduler, LambdaLR)
            or (scheduler is not None and not type(scheduler).__module__.startswith("trainrt."))
        )
        for source in self._own, self._validation:
            if isinstance(source, Arrays):
                source.may_change = runs_user_code
        if isinstance(self._own, Arrays) and any(map(_watches_batches, user_callbacks)):
            self._own.disable_prefetch()

    def _adopt_column_names(self, loaded: ColumnNames) -> None:
        """A checkpoint that was loaded after the data was read may have another column order."""
        own = self._column_names
        if not loaded or loaded.items() <= own.items():
            return
        own.clear()
        own.update(loaded)
        for source, matched in zip(
            (self.training, self._validation), self._read_data(), strict=True
        ):
            if isinstance(source, Arrays) and isinstance(matched, Arrays):
                source.arrays[:] = matched.arrays  # shards and caches share this list
        self.resumption.reset_fingerprints()

    def _start(self) -> None:
        trainer, state = self.trainer, self.trainer.state
        for callback in self._callbacks:
            callback.before_fit(trainer)
        self._adopt_column_names(state.column_names)
        saved = state.position
        mismatch = saved and self.resumption.find_mismatch(saved)
        # The files of a run that is abandoned are not the new run's to replace.
        lineage = Lineage() if mismatch else state.lineage
        for saver in self._savers:
            if saver.require_replaceable(trainer, lineage):
                self.position.path_reused_at = trainer.steps
        if mismatch:
            message = f"the unfinished run {mismatch}, so a new one starts from the current weights"
            warnings.warn(f"fit: {message}", skip_file_prefixes=(str(Path(__file__).parent),))
        elif saved:
            self.position = saved
        if isinstance(self.training, ReplayableStream):
            self.training.position = self.position
        self.resumption.start_callbacks(
            self._callbacks, has_user_callbacks=self._has_user_callbacks
        )
        if self.position.initial_group_count is None:
            self.position.initial_group_count = len(trainer.optimizer.param_groups)
        if self._savers:
            checkpoint.require_saveable(trainer, self._callbacks)
        self._batch_hooks = [c.on_batch_end for c in self._callbacks if _watches_batches(c)]
        with trainer.lock:
            self._previous = saved if mismatch else None, state.column_names
            if run_id := self.position.loaded_run_id:
                state.lineage = state.lineage.resume_run(run_id)
            self.position.loaded_run_id, self.position.weight_versions = None, {}
            state.position, state.column_names = self.position, self._column_names
            self.has_started = True

    def _suspend(self, cause: BaseException) -> None:
        state, position = self.trainer.state, self.position
        with self.trainer.lock:
            if not (position.epoch or position.row):  # so there is nothing to resume
                state.position, state.column_names = self._previous
                self.has_started = False
                return
            # Without its fingerprints, the position would match any data.
            position.end_reason = "was interrupted while its position was being recorded"
            self.resumption.suspend(cause.add_note)
            position.end_reason, self.has_started = None, False

    def _train_epochs(self) -> None:
        try:
            if self.position.pending_callbacks:
                self._call_epoch_end({name: values[-1] for name, values in self.history.items()})
            while not self.is_over or self.position.row:
                if not self.is_over:  # or it was interrupted between `stop` and the epoch's end
                    self._train_epoch()
                self._end_epoch()
                self._interrupt.deliver()
            if self.epochs:  # a checkpoint of release 0.1.0 may have ended with some
                self.trainer.apply_leftover_gradients()
        except Terminated:
            for saver in self._savers:
                saver.save(self.trainer)
            raise

    def _batches(self) -> Iterator[Batch]:
        position, source = self.position, self._own
        if not isinstance(source, Arrays):
            return self._stream_batches()
        if self._shuffle and not position.row and position.order is None:
            position.order = self._draw_order()
        if position.order is None:
            return self._array_batches(source, None)
        return self._array_batches(source, shuffled_order(position.order, source.rows))

    def _draw_order(self) -> list[int]:
        key: list[int] = random.state.array.view(np.uint64).tolist()
        random.state.array[0] += 1
        return key

    def _array_batches(self, source: Arrays, order: NDArray[Any] | None) -> Iterator[Batch]:
        return source.batches(order, self.position.row)

    def _stream_batches(self) -> Iterator[Batch]:
        return self._interrupt.allowed_while_waiting(self._own.batches())

    def _fill_cache(self, source: CachingArrays) -> None:
        while True:
            source.refresh()  # it returns early if a signal is received
            self.agree()
            if not self._interrupt.waiting:
                return
            self._interrupt.deliver()

    def _train_epoch(self) -> None:
        position, programs, interrupt = self.position, self._programs, self._interrupt
        trainer, state = self.trainer, self.trainer.state
        if not position.row:
            position.totals = Totals()
        if trainer.scheduler and trainer.scheduler.interval == "epoch":
            trainer.scheduler.prepare_step()
        if isinstance(self._own, CachingArrays):
            self._fill_cache(self._own)
        advance, record_batch, hooks = self._advance, self._record_batch, self._batch_hooks
        lock, read_steps, pending = trainer.lock, state.steps.array.item, interrupt.handlers.pending
        # A small model's step takes tens of microseconds, so every line here counts.
        for x, y, rows in self._batches():
            with lock:  # so that a save in another thread sees the step and the position together
                steps, row = read_steps(), position.row
                try:
                    state.is_updating = True
                    variant, outputs = advance(programs, x, y)
                    position.row = row + rows
                    record_batch(variant, outputs, x, y, rows)
                except BaseException:
                    if position.row == row and read_steps() != steps:  # raised after the commit
                        position.row += rows
                    raise
                finally:
                    state.is_updating = False
            if hooks:
                loss = float(outputs[0])
                for hook in hooks:
                    hook(self, loss)
                if position.stopped:
                    break
            if interrupt.waiting or pending:
                interrupt.deliver()

    def _record_batch(self, variant: Any, outputs: list[Any], x: Any, y: Any, rows: int) -> None:
        self.position.totals.add_batch(variant.result.aux, outputs[1], rows)
        if rows == 1:
            self._programs.probe.declare_formulas(self.position.totals, variant.result.aux, x, y)

    def _end_epoch(self) -> None:
        trainer, position, scheduler = self.trainer, self.position, self.trainer.scheduler
        if position.stopped or position.epoch + 1 >= self.epochs:
            trainer.apply_leftover_gradients()  # so that the final weights are the validated ones
        logs = position.compute_logs(position.totals)
        if self._validation:
            logs |= self._compute_validation_logs(self._validation)
        with trainer.lock:
            # Validation may have been added or dropped on resuming.
            for name in logs:
                if name not in position.history:
                    position.history[name] = [math.nan] * position.epoch
            for name, values in position.history.items():
                values.append(logs.get(name, math.nan))
            position.epoch, position.row, position.order = position.epoch + 1, 0, None
            position.pending_callbacks = [type(each).__name__ for each in self._callbacks]
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(self.read_monitored("ReduceLROnPlateau", scheduler.monitor, logs))
            elif scheduler and scheduler.interval == "epoch":
                scheduler.commit_step()
        self._call_epoch_end(logs)
        if self._savers and position.epoch == 1:  # callbacks now have their usual state
            checkpoint.require_saveable(trainer, self._callbacks)

    def _call_epoch_end(self, logs: dict[str, float]) -> None:
        """If a callback raises or saves, a resumed run calls the callbacks after that one."""
        position = self.position
        remaining = list(position.pending_callbacks)
        callbacks = []
        for callback in reversed(self._callbacks):
            if (name := type(callback).__name__) in remaining:
                remaining.remove(name)
                callbacks.append(callback)
        while callbacks:
            callback = callbacks.pop()
            # Checkpoints come after the user's callbacks, so only built-in ones remain.
            is_saver = isinstance(callback, Checkpoint)
            position.pending_callbacks = [] if is_saver else [type(c).__name__ for c in callbacks]
            if is_saver and self.is_over:
                self.trainer.apply_leftover_gradients()  # if a callback has stopped the run
            callback.on_epoch_end(self, logs)
        position.pending_callbacks = []

    def _compute_validation_logs(self, source: Source) -> dict[str, float]:
        self.resumption.settings_before_validation = settings = SettingsSnapshot(self.trainer)
        self.random_state_before_validation = before = random.state.snapshot()
        try:
            means = self.position.compute_logs(self._validate(source))
            if not math.isfinite(means["loss"]):
                raise FloatingPointError(
                    f"fit: the validation loss is {means['loss']} in epoch {self.epoch + 1}; "
                    "remove NaN and infinity from the validation data, then call fit again"
                )
        except BaseException:
            random.state.write(before)  # a resumed run validates again from the start
            settings.restore()
            raise
        finally:
            self.random_state_before_validation = self.resumption.settings_before_validation = None
        return {f"val_{name}": mean for name, mean in means.items()}

    def _validate(self, source: Source) -> Totals:
        with self._interrupt.allowed():
            return evaluation.compute_totals(self.trainer, self._programs, source.batches)


def _in_order(callbacks: Iterable[Callback]) -> list[Callback]:
    """Checkpoints come last, so that they hold what the others have done."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"fit: expected callbacks to be rt.Callback objects, got {callback!r}; subclass it"
            )
    return sorted(listed, key=lambda callback: isinstance(callback, Checkpoint))


def _is_built_in(callback: Callback) -> bool:
    return type(callback) in (Checkpoint, EarlyStopping)


def _watches_batches(callback: Callback) -> bool:
    if type(callback) is Checkpoint:
        return callback.every_steps is not None
    return getattr(callback.on_batch_end, "__func__", None) is not Callback.on_batch_end
