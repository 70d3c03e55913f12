"""Draws random operations, and applies each to a Trainer and to its twin."""

import copy
import warnings
from dataclasses import replace
from random import Random

import numpy as np

import trainrt as rt
from oracle import TRAINRT, normal
from sequences.comparison import assert_results_close, assert_states_close
from sequences.configurations import (
    ACCUMULATE_COUNTS,
    CLIP_NORMS,
    draw_configuration,
    make_optimizer,
    make_scheduler,
)
from sequences.fit_calls import FitCall, FitData, InjectedError, fit_trainer
from sequences.models import confidence, make_model, make_rows, write_tensor
from sequences.settings import anneal_temperature, apply_settings, call_module_method
from sequences.twin import Twin
from sequences.twin_fit import SHUFFLE_SEED, TwinFit

OPERATION_COUNT = 8
SOURCES = ("arrays", "arrays", "arrays", "list", "loader", "loader", "generator")
# ValueError: no parameter trains, or batch norm trains on one row.
EXPECTED_ERRORS = (
    *(ValueError, IndexError, FloatingPointError),
    *(InjectedError, KeyboardInterrupt, SystemExit),
)


class Driver:
    def __init__(self, seed, directory):
        self.random = Random(seed)
        self.directory = directory
        self.configuration = draw_configuration(self.random)
        self.architecture = self.configuration.architecture
        self.log = [repr(self.configuration)]
        self.checkpoints = {}
        self.file_count = 0
        self._create_trainers()

    def run_sequence(self):
        for _ in range(OPERATION_COUNT):
            weights = self._get_operation_weights()
            (operation,) = self.random.choices(list(weights), list(weights.values()))
            operation()
            assert_states_close(self.trainer, self.twin)

    def _get_operation_weights(self):
        has_run, has_checkpoint = self.twin.run is not None, bool(self.checkpoints)
        return {
            self._train_batches: 3 if has_run else 6,
            self._train_invalid_batch: 2,
            self._start_fit: 1 if has_run else 5,
            self._resume_fit: 12 * has_run,
            self._restart_job: 4 * bool(self._list_checkpoints_with_runs()),
            self._apply_leftover_gradients: 1 * bool(self.twin.accumulated_count),
            self._change_module: 4,
            self._change_setting: 2,
            self._change_learning_rate: 1,
            self._change_thread_count: 0.5,
            self._write_tensor: 1.5,
            self._explain_step: 1,
            self._compute_gradients: 1,
            self._evaluate_rows: 1,
            self._predict_rows: 1,
            self._call_model: 1,
            self._copy_trainer: 2 if has_run else 0.5,
            self._replace_optimizer: 0.5 * (not self.twin.accumulated_count),
            self._save_checkpoint: 3 if has_run else 2,
            self._move_to_new_trainer: 6 if has_run else 1,
            self._load_checkpoint: 5 * has_checkpoint,
        }

    def _train_batches(self):
        anneals = self.random.random() < 0.3
        for _ in range(self.random.randint(1, 4)):
            if anneals:
                self._call_both("anneal_temperature", anneal_temperature)
            self._call_with_batch("step")

    def _train_invalid_batch(self):
        self._call_with_batch("step", fault=self.random.choice(["nan", "label"]))

    def _compute_gradients(self):
        self._call_with_batch("gradients")

    def _explain_step(self):
        self._call_with_batch("explain")

    def _evaluate_rows(self):
        metrics = self.random.choice([[], [confidence]])
        self._call_with_batch("evaluate", batch_size=3, metrics=metrics)

    def _predict_rows(self):
        x, _ = self._draw_rows()
        self._call_both(f"predict, {len(x)} rows", lambda each: each.predict(x, batch_size=3))

    def _call_model(self):
        x, _ = self._draw_rows()
        self._compare_calls(
            f"model, {len(x)} rows", lambda: self.trainer.model(x), lambda: self.twin.call_model(x)
        )

    def _copy_trainer(self):
        self.log.append("deepcopy")
        self.trainer = copy.deepcopy(self.trainer)

    def _replace_optimizer(self):
        self.log.append("replace the optimizer")
        self.trainer.optimizer, self.trainer.scheduler = self._make_optimization(self.trainer.model)
        self.twin.replace_optimizer()

    def _apply_leftover_gradients(self):
        self._call_both("apply_leftover_gradients", lambda each: each.apply_leftover_gradients())

    def _change_module(self):
        change = self._draw_module_change()
        self._call_both(f"module {change}", lambda each: call_module_method(each, *change))

    def _change_setting(self):
        choices = {
            ("attribute", "temperature"): [0.5, 0.75, 1],
            ("attribute", "call_count"): [0, 3, 10],
            ("attribute", "is_initialized"): [False, True],
            ("trainer", "accumulate"): ACCUMULATE_COUNTS,
            ("trainer", "clip_grad_norm"): CLIP_NORMS,
        }
        key = self.random.choice(list(choices))
        settings = {key: self.random.choice(choices[key])}
        self._call_both(f"set {settings}", lambda each: apply_settings(each, settings))

    def _change_learning_rate(self):
        index = self.random.randrange(2)

        def scale_learning_rate(trainer):
            trainer.optimizer.param_groups[index]["lr"] *= 0.75

        self._call_both(f"scale lr of group {index}", scale_learning_rate)

    def _change_thread_count(self):
        thread_count = self.random.choice([1, 2, 3, 5])
        self.log.append(f"set_num_threads({thread_count})")
        rt.set_num_threads(thread_count)

    def _write_tensor(self):
        buffers = [n for n, b in self.twin.model.named_buffers() if b.is_floating_point()]
        name = self.random.choice([*buffers, "encoder"])
        rng = np.random.default_rng(self._draw_seed())
        self.log.append(f"write {name}")
        tensors = [
            dict(model.named_buffers()).get(name, next(model.encoder.parameters()))
            for model in (self.trainer.model, self.twin.model)
        ]
        array = 0.5 * np.abs(normal(rng, *tensors[0].shape))  # a variance is not negative
        for tensor in tensors:
            write_tensor(tensor, array)
        if name == "encoder":
            self.twin.invalidate_run()

    def _save_checkpoint(self):
        name = self._create_file_name()
        self.log.append(f"save {name}")
        self.trainer.save(self.directory / name)
        self.twin.save(name, self.twin.run)
        return name

    def _load_checkpoint(self):
        name = self.random.choice(list(self.checkpoints)[-2:])
        if self.random.random() < 0.25:
            self._create_trainers()
        self._load_file(name)

    def _move_to_new_trainer(self):
        name = self._save_checkpoint()
        self._create_trainers()
        self._load_file(name)

    def _load_file(self, name):
        self.log.append(f"load {name}")
        self.trainer.load(self.directory / name)
        self.twin.load(name)

    def _start_fit(self):
        random = self.random
        source = random.choice(SOURCES)
        data = FitData(
            source=source,
            seed=self._draw_seed(),
            row_count=random.choice([6, 8, 8, 10]),
            batch_size=random.choice([3, 4, 4]),
            shuffle=source == "arrays" and random.random() < 0.5,
            fault=random.choices([None, "nan", "label"], [14, 1, 1])[0],
            has_metric=random.random() < 0.25,
            has_validation=random.random() < 0.35,
        )
        call = FitCall(
            data=data,
            epochs=1 if source == "generator" else random.randint(1, 3),
            anneals=random.random() < 0.2,
            first_epoch_change=self._draw_module_change() if random.random() < 0.2 else None,
            patience=random.choice([None, None, None, None, 1, 2]),
        )
        self._call_fit(self._add_checkpoint(call), self.twin.steps, interrupt_probability=0.7)

    def _resume_fit(self):
        """Mostly with the same arguments; otherwise with one that may prevent resuming."""
        call = self.twin.run.call
        data = call.data
        variants = [
            replace(call, data=replace(data, seed=self._draw_seed(), fault=None)),
            replace(call, data=replace(data, batch_size=7 - data.batch_size)),
            replace(call, data=replace(data, has_metric=not data.has_metric)),
        ]
        if data.source == "arrays":
            variants.append(replace(call, data=replace(data, shuffle=not data.shuffle)))
        if data.source != "generator":
            variants += [replace(call, epochs=epochs) for epochs in (1, call.epochs + 1)]
        if self.random.random() < 0.25:
            call = self.random.choice(variants)
        self._call_fit(self._add_checkpoint(call), self.twin.steps, interrupt_probability=0.3)

    def _restart_job(self):
        """A new process runs the same script, whose Checkpoint has `resume=True`."""
        name = self.random.choice(self._list_checkpoints_with_runs())
        saved = self.checkpoints[name]
        call = saved["run"].call
        epochs = max(call.epochs, saved["run"].epoch + bool(saved["run"].batch_logs))
        self._create_trainers()
        call = replace(call, epochs=epochs, checkpoint_name=name, resume=True)
        self._call_fit(call, saved["counts"][0], interrupt_probability=0.3)

    def _add_checkpoint(self, call):
        if self.random.random() < 0.7:
            return replace(call, checkpoint_name=None, every_steps=None, resume=False)
        name, every_steps = self._create_file_name(), self.random.choice([None, 2, 3])
        return replace(call, checkpoint_name=name, every_steps=every_steps, resume=False)

    def _call_fit(self, call, first_step, interrupt_probability):
        interrupts = ["sigint", "sigint", "callback", "epoch_sigint"]
        interrupts += ["sigterm"] * 2 * bool(call.checkpoint_name)
        if call.data.has_validation and call.data.source != "arrays":
            interrupts += ["validation"] * 6
        interrupts += ["loader"] * 6 * (call.data.source in ("loader", "generator"))
        call = replace(call, interrupt=None, interrupt_step=0)
        if self.random.random() < interrupt_probability:
            step = first_step + self.random.randint(1, 2 * call.epochs)
            call = replace(call, interrupt=self.random.choice(interrupts), interrupt_step=step)
        self._compare_calls(
            repr(call),
            lambda: fit_trainer(self.trainer, call, self.architecture, self.directory),
            TwinFit(self.twin, call, self.architecture).train,
        )

    def _create_trainers(self):
        configuration, weight_seed = self.configuration, self._draw_seed()
        self.log.append("create a trainer")
        self.twin = Twin(configuration, weight_seed, self.checkpoints)
        model = make_model("trainrt", configuration, weight_seed)
        optimizer, scheduler = self._make_optimization(model)
        self.trainer = rt.Trainer(
            model,
            TRAINRT.F.cross_entropy,
            optimizer,
            scheduler=scheduler,
            clip_grad_norm=configuration.clip_grad_norm,
            accumulate=configuration.accumulate,
            kernels=configuration.kernels,
        )
        rt.manual_seed(SHUFFLE_SEED)

    def _make_optimization(self, model):
        """Returns the optimizer and the scheduler."""
        configuration, interval = self.configuration, self.configuration.interval
        optimizer = make_optimizer(TRAINRT, configuration, model)
        return optimizer, make_scheduler(TRAINRT, configuration, optimizer, interval=interval)

    def _list_checkpoints_with_runs(self):
        return [name for name, saved in self.checkpoints.items() if saved["run"]]

    def _create_file_name(self):
        self.file_count += 1
        return f"{self.file_count}.safetensors"

    def _draw_seed(self):
        return self.random.getrandbits(32)

    def _draw_rows(self, fault=None):
        (row_count,) = self.random.choices([1, 4, 6], [1, 16, 3])
        return make_rows(self.architecture, self._draw_seed(), row_count, fault)

    def _draw_module_change(self):
        names = [name for name, _ in self.twin.model.named_children()]
        if self.random.random() < 0.5:
            return self.random.choice(names), "requires_grad_", self.random.random() < 0.25
        return self.random.choice(["", "", *names]), "train", self.random.random() < 0.35

    def _call_with_batch(self, method_name, fault=None, **options):
        x, y = self._draw_rows(fault)
        description = f"{method_name}, {len(x)} rows, fault={fault}"
        self._call_both(description, lambda each: getattr(each, method_name)(x, y, **options))

    def _call_both(self, description, function):
        self._compare_calls(
            description, lambda: function(self.trainer), lambda: function(self.twin)
        )

    def _compare_calls(self, description, call_trainer, call_twin):
        self.log.append(description)
        expected, expected_error, expected_warning_count = _capture_outcome(call_twin)
        actual, error, warning_count = _capture_outcome(call_trainer)
        if expected_error:
            self.log[-1] += f" -> {type(expected_error).__name__}"
        if not isinstance(error, type(expected_error)):
            raise AssertionError(f"expected {expected_error!r}, got {error!r}") from error
        assert warning_count == expected_warning_count, (
            f"expected {expected_warning_count} warnings of a new run, got {warning_count}"
        )
        assert_results_close(actual, expected, self.twin.steps, "result")


def _capture_outcome(function):
    """Returns the result, the error and the number of warnings that `fit` starts a new run."""
    result = error = None
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = function()
        except EXPECTED_ERRORS as raised:
            error = raised
    return result, error, sum(str(each.message).startswith("fit:") for each in caught)
