"""Runs training steps."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

from numpy import ndarray
from numpy.typing import NDArray

from trainrt.frontend import trees
from trainrt.frontend.compiled import Variant
from trainrt.nn import Module
from trainrt.nn.eval_mode import EvalMode
from trainrt.optim import Optimizer
from trainrt.optim.checks import real_number, whole_number
from trainrt.optim.lr_scheduler import LRScheduler
from trainrt.runtime import Program
from trainrt.runtime.plan import Plan
from trainrt.runtime.profile import Profile, profile
from trainrt.training import batches, checkpoint, evaluation, forking
from trainrt.training.callbacks import Callback
from trainrt.training.columns import ColumnNames, match_batch_columns, may_hold_table
from trainrt.training.fit import Run
from trainrt.training.history import History
from trainrt.training.metrics import named_metrics
from trainrt.training.named_tensors import modules_of
from trainrt.training.parallel_fit import ParallelRun
from trainrt.training.prefix_cache import DEFAULT_BUDGET
from trainrt.training.programs import Programs, Updates
from trainrt.training.replica import Replica
from trainrt.training.signal_handlers import (
    DeferredHandlers,
    defer_keyboard_interrupt,
    deliver_keyboard_interrupt,
    has_custom_handlers,
)
from trainrt.training.state import TrainerState
from trainrt.training.trainer_arguments import check_argument

_COMPILED_IN = ("model", "loss_fn", "optimizer", "memory_budget", "kernels", "comm")
_LARGEST_FLOAT32 = 3e38


class Trainer:
    """Compiles forward, loss, backward and update into one native call.

    A parameter trains when it requires grad, the optimizer holds it and the loss depends on it.
    Each argument is an attribute too, and may be set between steps.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        loss_fn: Callable[..., Any],
        optimizer: Optimizer,
        *,
        scheduler: LRScheduler | None = None,
        clip_grad_norm: float | None = None,
        accumulate: int = 1,
        memory_budget: int | None = None,
        kernels: str = "auto",
        comm: Any = None,
    ) -> None:
        self.replica: Replica | None = None
        self.lock = threading.RLock()
        self.state = TrainerState()
        self.model = model
        self.loss_fn = loss_fn
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.clip_grad_norm = clip_grad_norm
        self.accumulate = accumulate
        self.memory_budget = memory_budget
        self.kernels = kernels
        self._check_scheduler()
        self._forget_programs()
        self.comm = comm
        forking.register_trainer(self)

    @property
    def module(self) -> Module:
        """The model, or the module that it is a method of."""
        return cast(Module, getattr(self.model, "__self__", self.model))

    @property
    def steps(self) -> int:
        """The number of batches trained on, those before a loaded checkpoint included."""
        return int(self.state.steps.array)

    @property
    def column_names(self) -> ColumnNames:
        """The columns of each table that it was trained on, in the model's order."""
        return self.state.column_names

    def step(self, x: Any, y: Any = None) -> Any:
        """Train on one batch. Returns the loss before the update, or (loss, aux).

        With `comm`, x and y are this rank's rows of the batch, and the loss is the whole batch's.
        """
        names = None
        if (type(x) is not ndarray and may_hold_table(x)) or (
            type(y) is not ndarray and may_hold_table(y)
        ):
            names = self.state.column_names.copy()
            x, y = match_batch_columns(x, y, names)
        if self.replica:
            with DeferredHandlers():
                result = self.replica.step(self._programs, x, y)
        else:
            with self.lock:
                # In these cases a step ends with Python code, which a handler must not precede.
                if (
                    self.scheduler or self.accumulate != 1 or self.state.accumulator.batches
                ) and has_custom_handlers():
                    with DeferredHandlers():
                        variant, outputs = self.advance(self._programs, x, y)
                else:
                    variant, outputs = self.advance(self._programs, x, y)
            result = float(outputs[0])
            if variant.result.aux is not None:
                result = result, trees.unflatten(variant.result.aux, iter(outputs[1:]))
        if names:
            self.state.column_names.update(names)
        return result

    def gradients(self, x: Any, y: Any = None) -> tuple[float, dict[str, NDArray[Any]]]:
        """The loss, and the unclipped gradient of each parameter that trains. Changes nothing."""
        with self.lock:
            self.optimizer.refresh()
            variant, program, inputs = self._programs.gradients.prepare(
                self._match_columns(x, y), is_dry_run=True
            )
            loss, *gradients = program.run(inputs)
        return float(loss), dict(zip(variant.result, gradients, strict=True))

    def explain(self, x: Any, y: Any = None) -> Plan:
        """The plan of the program that the next `step` would run on such a batch."""
        with self.lock:
            self.optimizer.refresh()
            return Plan(self._next_program(x, y)[1])

    def profile(self, x: Any, y: Any = None, *, runs: int = 10) -> Profile:
        """The time and speed of each kernel of the next `step` on such a batch. Changes nothing."""
        with self.lock:
            self.optimizer.refresh()
            variant, program, inputs = self._next_program(x, y)
            return profile(
                variant.executable, program, inputs, whole_number("profile", "runs", runs)
            )

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation_data: Any = None,
        validation_split: float | None = None,
        metrics: Any = (),
        callbacks: Iterable[Callback] = (),
        progress: bool | None = None,
        cache_budget: int = DEFAULT_BUDGET,
    ) -> History:
        """Train on arrays, split along axis 0, or on an iterable of (x, y) batches.

        A run that was interrupted, or that a loaded checkpoint was in, goes on up to `epochs` if
        the data and the arguments are the same.
        """
        with self.replica.ranks.together("fit's end") if self.replica else nullcontext():
            epochs = whole_number("fit", "epochs", epochs, 0)
            names = self.state.column_names.copy()
            data = x, y, batch_size, validation_data, validation_split
            read_data = partial(batches.training_and_validation, *data, epochs, names)
            training, validation = read_data()
            programs = self._programs_with(metrics)
            budget = real_number("fit", "cache_budget", cache_budget)
            kind = ParallelRun if self.replica else Run
            run = kind(self, programs, training, validation, epochs, bool(shuffle))
            if epochs > 1 and budget and not self._trains_everything():
                run.cache_prefix(budget)
            return run.train(callbacks, progress, names, read_data)

    def evaluate(
        self, x: Any, y: Any = None, *, batch_size: int | None = None, metrics: Any = ()
    ) -> dict[str, float]:
        """The loss and each metric over all rows, in eval mode."""
        source = batches.source_of("evaluate", x, y, batch_size, self.column_names.copy())
        return evaluation.evaluate(self, self._programs_with(metrics), source)

    def predict(self, x: Any, *, batch_size: int | None = None) -> Any:
        """The model's outputs for all rows, in eval mode."""
        source = batches.source_of("predict", x, None, batch_size, self.column_names.copy())
        return evaluation.predict(self, self._programs, source)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write all that is needed to resume. Without `overwrite`, it replaces only an earlier
        checkpoint of the same run. With `comm`, rank 0 writes and the others do nothing."""
        with self.lock:
            if not (self.replica and self.replica.ranks.rank):
                checkpoint.save(self, path, overwrite)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Return to what `save` wrote. If the file is refused, nothing changes."""
        with self.lock:
            checkpoint.load(self, path)

    def advance(self, programs: Updates, x: Any, y: Any) -> tuple[Variant, list[NDArray[Any]]]:
        """One step of `programs`, and its raw outputs. The caller holds the lock."""
        scheduler, state = self.scheduler, self.state
        batch_count = state.accumulator.batches
        is_plain_update = self.accumulate == 1 and not batch_count
        if scheduler is not None:
            if scheduler.optimizer is not self.optimizer:
                self._check_scheduler()
            if scheduler.interval != "epoch" and batch_count + 1 >= self.accumulate:
                scheduler.prepare_step()
        self.optimizer.refresh()
        if is_plain_update:
            variant, program, inputs = programs.update.prepare((x, y))
            if scheduler is None:
                return variant, program.run(inputs)
        else:
            variant, program, inputs = self._prepare(programs, x, y)
        read_steps = state.steps.array.item
        before = read_steps()
        is_deferred = defer_keyboard_interrupt()
        try:
            return variant, program.run(inputs)
        finally:
            try:
                # A handler can raise as the native call returns, which is after it has committed.
                if read_steps() != before:
                    self._count_batch(variant.result.summed)
            finally:
                if is_deferred:
                    deliver_keyboard_interrupt()

    def apply_leftover_gradients(self) -> None:
        """Updates with the mean of the gradients that have accumulated since the last update."""
        accumulator, scheduler = self.state.accumulator, self.scheduler
        if not accumulator.batches:
            return
        with self.lock, DeferredHandlers():
            if self.replica:
                self.replica.check_consistency()
            self._check_scheduler()
            if scheduler and scheduler.interval == "epoch":
                scheduler = None
            try:
                if scheduler:
                    scheduler.prepare_step()
            except ValueError:  # a schedule of the whole windows has ended, so its last rate stays
                scheduler = None
            self.optimizer.refresh()
            accumulator.prepare_drain(accumulator.batches)
            _, program, inputs = self._programs.flush.prepare(accumulator.pending)
            is_deferred = defer_keyboard_interrupt()
            try:
                program.run(inputs)
                accumulator.batches = accumulator.pending = 0
                if scheduler:
                    scheduler.commit_step()
            finally:
                if is_deferred:
                    deliver_keyboard_interrupt()

    def call_in_eval_mode[Result](self, function: Callable[[], Result]) -> Result:
        """With the lock held, and the model and the loss in eval mode."""
        with self.lock:
            state, eval_mode = self.state, EvalMode(modules_of(self).values())
            outer = state.eval_mode
            try:
                state.eval_mode = outer or eval_mode
                return eval_mode.call(function)
            finally:
                state.eval_mode = outer

    def reset_after_fork(self, *, was_in_use: bool) -> None:
        """Called in a forked child. `was_in_use`: a thread that the child lacks held the lock."""
        self.lock = threading.RLock()
        self.state.lineage = self.state.lineage.create_branch()
        if was_in_use:
            self.state.is_updating = False
            self._forget_programs()  # that thread may have held a program's mutex
            if eval_mode := self.state.eval_mode:
                self.state.eval_mode = None
                eval_mode.restore_modes()

    def __setattr__(self, name: str, value: Any) -> None:
        check_argument(name, value)
        if name in _COMPILED_IN and self.state.is_fitting:
            raise RuntimeError(f"Trainer: cannot replace {name} while fit runs; call fit again")
        if name in ("model", "loss_fn", "optimizer") and value != vars(self).get(name, value):
            if self.state.position:
                self.state.position.end_reason = f"had another {name}"
            if name == "model" and getattr(value, "__self__", value) is not self.module:
                self.state.column_names = {}
        if name == "comm":
            self.replica = None if value is None else Replica(self, value)
        super().__setattr__(name, value)
        if name == "clip_grad_norm":
            self.state.clips = value is not None
            self.state.max_norm.write(min(value or 0, _LARGEST_FLOAT32))
        elif name == "model":
            self.state.parameter_names = {p: key for key, p in self.module.named_parameters()}
        if name in _COMPILED_IN and name != "comm" and "_programs" in vars(self):
            self._forget_programs()

    def __getstate__(self) -> dict[str, Any]:
        transient = ("lock", "_programs", "_with_metrics", "_without_metrics", "comm", "replica")
        return {name: item for name, item in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock(), comm=None, replica=None)
        self._forget_programs()
        forking.register_trainer(self)

    def _forget_programs(self) -> None:
        self._programs = Programs(self)
        self._without_metrics = self._with_metrics = Programs(self, {})
        if self.replica:
            self.replica.forget_programs()

    def _programs_with(self, metrics: Any) -> Programs:
        named = named_metrics(metrics)
        if named and list(named.items()) != list((self._with_metrics.metrics or {}).items()):
            self._with_metrics = Programs(self, named)
        return self._with_metrics if named else self._without_metrics

    def _trains_everything(self) -> bool:
        trained = {p for p in self.optimizer.parameters() if p.requires_grad}
        return trained.issuperset(self.module.parameters())

    def _match_columns(self, x: Any, y: Any) -> tuple[Any, Any]:
        return match_batch_columns(x, y, self.column_names.copy())

    def _next_program(self, x: Any, y: Any) -> tuple[Variant, Program, list[Any]]:
        x, y = self._match_columns(x, y)
        if self.replica:
            return self._programs.shard.prepare((x, y), is_dry_run=True)
        return self._prepare(self._programs, x, y, is_dry_run=True)

    def _prepare(
        self, programs: Updates, x: Any, y: Any, is_dry_run: bool = False
    ) -> tuple[Variant, Program, list[Any]]:
        accumulator = self.state.accumulator
        if accumulator.batches + 1 < self.accumulate:
            return programs.add.prepare((x, y), is_dry_run=is_dry_run)
        if not accumulator.batches:
            return programs.update.prepare((x, y), is_dry_run=is_dry_run)
        accumulator.prepare_drain(accumulator.batches + 1)
        return programs.drain.prepare((x, y, accumulator.pending), is_dry_run=is_dry_run)

    def _count_batch(self, summed: int) -> None:
        accumulator = self.state.accumulator
        if summed:
            accumulator.batches += 1
            accumulator.pending |= summed
            return
        accumulator.batches = accumulator.pending = 0
        if self.scheduler and self.scheduler.interval != "epoch":
            self.scheduler.commit_step()

    def _check_scheduler(self) -> None:
        if self.scheduler and self.scheduler.optimizer is not self.optimizer:
            raise ValueError(
                "Trainer: the scheduler belongs to another optimizer; make it from this trainer's"
            )
