"""What the docs say that a Trainer does outside `fit`, in PyTorch and float64."""

import copy
from contextlib import contextmanager

import torch

from oracle import TORCH, to_torch
from sequences.configurations import make_optimizer, make_scheduler
from sequences.models import confidence, make_model
from sequences.settings import apply_settings, get_settings


class Twin:
    def __init__(self, configuration, weight_seed, checkpoints):
        """`checkpoints` maps file names to saved states. It outlives the twin, as files do."""
        self.model = make_model("torch", configuration, weight_seed)
        self.configuration = configuration
        self.run = None  # the unfinished `fit`
        self.replace_optimizer()
        self.has_plateau_scheduler = configuration.scheduler == "ReduceLROnPlateau"
        self.interval = None
        if self.scheduler and not self.has_plateau_scheduler:
            self.interval = configuration.interval
        self.clip_grad_norm = configuration.clip_grad_norm
        self.accumulate = configuration.accumulate
        self.checkpoints = checkpoints
        self.steps = 0
        self.accumulated_count = 0  # of the batches whose gradients are summed in `.grad`
        self.shuffle_count = 0  # the draws from trainrt's random state

    def replace_optimizer(self):
        self.optimizer = make_optimizer(TORCH, self.configuration, self.model)
        self.scheduler = make_scheduler(TORCH, self.configuration, self.optimizer)
        self.invalidate_run()

    def step(self, x, y):
        return self.train_batch(x, y)["loss"]

    def train_batch(self, x, y):
        """Returns the loss and the metric."""
        with self._revert_forward(on_success=False):
            logs, gradients = self._differentiate(x, y, is_step=True)
        for name, parameter in self.model.named_parameters():
            if name in gradients:
                parameter.grad = gradients[name] + (0 if parameter.grad is None else parameter.grad)
        self.steps += 1
        self.accumulated_count += 1
        if self.accumulated_count >= self.accumulate:
            self.apply_leftover_gradients()
        return logs

    def apply_leftover_gradients(self):
        if not self.accumulated_count:
            return
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad /= self.accumulated_count
        if self.clip_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.accumulated_count = 0
        if self.interval == "batch":
            self.scheduler.step()
        self.invalidate_run()

    def invalidate_run(self):
        if self.run:
            self.run.is_resumable = False

    def gradients(self, x, y):
        with self._revert_forward(on_success=True):
            logs, gradients = self._differentiate(x, y, is_step=False)
        return logs["loss"], gradients

    def explain(self, x, y):
        """Raises what `step` would raise, and changes nothing."""
        with self._revert_forward(on_success=True):
            self._differentiate(x, y, is_step=True)

    def call_model(self, x):
        with self._revert_forward(on_success=False), torch.no_grad():
            return self.model(to_torch(x))

    def predict(self, x, *, batch_size):
        with self._use_eval_mode():
            return torch.cat([self.model(batch) for batch in to_torch(x).split(batch_size)])

    def evaluate(self, x, y, *, batch_size, metrics=()):
        logs = _compute_logs(self.predict(x, batch_size=batch_size), to_torch(y))
        return {name: logs[name] for name in ("loss", *(each.__name__ for each in metrics))}

    def save(self, file_name, run):
        self.checkpoints[file_name] = copy.deepcopy(
            {
                "model": self.model.state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "scheduler": self.scheduler and self.scheduler.state_dict(),
                "gradients": [parameter.grad for parameter in self.model.parameters()],
                "counts": (self.steps, self.accumulated_count, self.shuffle_count),
                "run": run if run and run.is_resumable else None,
            }
        )

    def load(self, file_name):
        saved = copy.deepcopy(self.checkpoints[file_name])
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        if self.scheduler:
            self.scheduler.load_state_dict(saved["scheduler"])
        for parameter, gradient in zip(self.model.parameters(), saved["gradients"], strict=True):
            parameter.grad = gradient
        self.steps, self.accumulated_count, self.shuffle_count = saved["counts"]
        self.run = saved["run"]
        if self.run:
            self.run.is_loaded = True

    def _differentiate(self, x, y, *, is_step):
        output, y = self.model(to_torch(x)), to_torch(y)
        if is_step and not output.requires_grad:
            raise ValueError("no parameter trains")
        loss = TORCH.F.cross_entropy(output, y)
        if not loss.isfinite():
            raise FloatingPointError(f"the loss is {loss.item()}")
        trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        gradients = {}
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss, trainable, allow_unused=True)
        used = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        return _compute_logs(output.detach(), y), used

    @contextmanager
    def _revert_forward(self, *, on_success):
        """Reverts what `forward` changes: always after an error, and otherwise if `on_success`."""
        settings = get_settings(self)
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        should_revert = True
        try:
            yield
            should_revert = on_success
        finally:
            if should_revert:
                apply_settings(self, settings)
                self.model.load_state_dict(buffers, strict=False)

    @contextmanager
    def _use_eval_mode(self):
        modes = {key: mode for key, mode in get_settings(self).items() if key[0] == "training"}
        self.model.eval()
        with torch.no_grad():
            yield
        apply_settings(self, modes)


def _compute_logs(output, y):
    return {
        "loss": TORCH.F.cross_entropy(output, y).item(),
        "confidence": confidence(output, y).mean().item(),
    }
