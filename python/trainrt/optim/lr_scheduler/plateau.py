"""Lowers the learning rate when a metric stops improving."""

import math
from collections.abc import Sequence
from typing import SupportsFloat

from trainrt.optim.checks import one_of, real_number, whole_number
from trainrt.optim.lr_scheduler.base import LRScheduler
from trainrt.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """`fit` steps it after each epoch with the history's `monitor`: by default the validation
    loss, or the training loss if there is none. In a loop of your own, call `step(metric)`."""

    unsaved = (*LRScheduler.unsaved, "monitor")

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
        *,
        monitor: str | None = None,
    ) -> None:
        name = "ReduceLROnPlateau"
        self._attach(optimizer, "epoch")
        self.monitor = monitor
        self.mode = one_of(name, "mode", mode, "min", "max")
        self.factor = real_number(name, "factor", factor)
        if factor >= 1:
            raise ValueError(f"{name}: expected factor to be below 1, got {factor}")
        self.patience = whole_number(name, "patience", patience, 0)
        self.threshold = real_number(name, "threshold", threshold)
        self.threshold_mode = one_of(name, "threshold_mode", threshold_mode, "rel", "abs")
        self.cooldown = whole_number(name, "cooldown", cooldown, 0)
        self._numbers_for_each_group("min_lr", min_lr)
        self.min_lr = min_lr
        self.eps = real_number(name, "eps", eps)
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        self._register_new_groups()
        metrics = float(metrics)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(metrics):
            self.best, self.num_bad_epochs = metrics, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        if self.num_bad_epochs > self.patience:
            floors = self._for_each_group("min_lr", self.min_lr)
            for group, floor in zip(self.optimizer.param_groups, floors, strict=True):
                lowered = max(group["lr"] * self.factor, floor)
                if group["lr"] - lowered > self.eps:
                    group["lr"] = lowered
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def _register_new_groups(self) -> None:
        floors = self.min_lr
        if isinstance(floors, list | tuple) and len(self.optimizer.param_groups) > len(floors):
            self._reject_new_group(len(floors), "min_lr")

    def _improves(self, metric: float) -> bool:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric > bar if self.mode == "max" else metric < bar
