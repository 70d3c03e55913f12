"""Schedules that depend only on the number of steps."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

from trainrt.optim.checks import real_number, whole_number
from trainrt.optim.lr_scheduler.base import LRScheduler
from trainrt.optim.lr_scheduler.plateau import ReduceLROnPlateau
from trainrt.optim.optimizer import Optimizer


class _RelativeLR(LRScheduler):
    """A schedule that computes each rate from the group's current one."""

    def restart(self) -> None:
        self.last_epoch = 0
        self._set(self.base_lrs)
        self._set(self.first_lr())


class StepLR(_RelativeLR):
    """Multiplies by `gamma` every `step_size` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        *,
        interval: str | None = None,
    ) -> None:
        self.step_size = whole_number("StepLR", "step_size", step_size)
        self.gamma = real_number("StepLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch, interval=interval)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._scaled(self.gamma if is_due else 1)


class MultiStepLR(_RelativeLR):
    """Multiplies by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        *,
        interval: str | None = None,
    ) -> None:
        self.milestones = [whole_number("MultiStepLR", "a milestone", m, 0) for m in milestones]
        self.gamma = real_number("MultiStepLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch, interval=interval)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma ** self.milestones.count(self.last_epoch))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.milestones = list(Counter(self.milestones).elements())  # PyTorch saves a Counter


class ExponentialLR(_RelativeLR):
    """Multiplies by `gamma` at every step."""

    def __init__(
        self,
        optimizer: Optimizer,
        gamma: float,
        last_epoch: int = -1,
        *,
        interval: str | None = None,
    ) -> None:
        self.gamma = real_number("ExponentialLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch, interval=interval)

    def first_lr(self) -> list[float]:
        return self.get_last_lr()

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma)


class ConstantLR(_RelativeLR):
    """Uses `factor` times the rate for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
        *,
        interval: str = "batch",
    ) -> None:
        self.factor = real_number("ConstantLR", "factor", factor, 1)
        self.total_iters = whole_number("ConstantLR", "total_iters", total_iters, 0)
        super().__init__(optimizer, last_epoch, interval=interval)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._scaled(self.factor)
        if self.last_epoch != self.total_iters:
            return self.get_last_lr()
        return self._scaled(1 / self.factor) if self.factor else self.base_lrs


class LinearLR(_RelativeLR):
    """Moves the rate's factor from `start_factor` to `end_factor` over `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
        *,
        interval: str = "batch",
    ) -> None:
        self.start_factor = real_number("LinearLR", "start_factor", start_factor, 1, positive=True)
        self.end_factor = real_number("LinearLR", "end_factor", end_factor, 1)
        self.total_iters = whole_number("LinearLR", "total_iters", total_iters, 0)
        super().__init__(optimizer, last_epoch, interval=interval)

    def first_lr(self) -> list[float]:
        return self._scaled(self.start_factor if self.last_epoch == 0 else 1)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_iters:
            return self.get_last_lr()
        return self._scaled(self._factor(self.last_epoch) / self._factor(self.last_epoch - 1))

    def _factor(self, step: int) -> float:
        done = step / self.total_iters
        return (1 - done) * self.start_factor + done * self.end_factor


class CosineAnnealingLR(_RelativeLR):
    """Follows half a cosine down to `eta_min` over `T_max` steps, and then back up."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        *,
        interval: str = "batch",
    ) -> None:
        self.T_max = real_number("CosineAnnealingLR", "T_max", T_max, positive=True)
        self.eta_min = real_number("CosineAnnealingLR", "eta_min", eta_min)
        super().__init__(optimizer, last_epoch, interval=interval)

    def first_lr(self) -> list[float]:
        return self.get_last_lr()

    def get_lr(self) -> list[float]:
        floor, rates = self.eta_min, self.get_last_lr()
        before, now = self._height(self.last_epoch - 1), self._height(self.last_epoch)
        if before == 0:  # at the bottom, there is nothing left to scale
            return [r + (base - floor) * now for r, base in zip(rates, self.base_lrs, strict=True)]
        return [floor + (rate - floor) * now / before for rate in rates]

    def _height(self, step: int) -> float:
        return (1 + math.cos(math.pi * step / self.T_max)) / 2


class LambdaLR(LRScheduler):
    """Uses `lr_lambda(step)` times the initial rate."""

    unsaved = (*LRScheduler.unsaved, "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
        *,
        interval: str = "batch",
    ) -> None:
        self._attach(optimizer, interval)
        self.lr_lambdas = self._for_each_group("lr_lambda", lr_lambda)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"LambdaLR: expected a function as lr_lambda, got {lr_lambda!r}")
        super().__init__(optimizer, last_epoch, interval=interval)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * float(factor(self.last_epoch)) for base, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        """A callable object's attributes are saved. A function is not."""
        attributes = [
            {} if isinstance(factor, FunctionType) else dict(getattr(factor, "__dict__", {}))
            for factor in self.lr_lambdas
        ]
        return {**super().state_dict(), "lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for factor, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(factor).update(attributes)

    def _check_new_groups(self) -> None:
        if len(self.optimizer.param_groups) > len(self.lr_lambdas):
            self._reject_new_group(len(self.lr_lambdas), "lr_lambda")


class SequentialLR(LRScheduler):
    """Hands over to the next of `schedulers` at each milestone."""

    unsaved = (*LRScheduler.unsaved, "schedulers")

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
        *,
        interval: str | None = None,
    ) -> None:
        self.schedulers = list(schedulers)
        self.milestones = [whole_number("SequentialLR", "a milestone", m, 0) for m in milestones]
        if len(milestones) != len(schedulers) - 1 or self.milestones != sorted(self.milestones):
            raise ValueError(
                "SequentialLR: expected rising milestones, one between each two schedulers, got "
                f"{self.milestones} for {len(schedulers)} schedulers"
            )
        for part in self.schedulers:
            if not isinstance(part, LRScheduler) or isinstance(part, ReduceLROnPlateau):
                raise TypeError(
                    "SequentialLR: expected trainrt's schedulers, and none that needs a metric, "
                    f"got a {type(part).__name__}"
                )
            if part.optimizer is not optimizer:
                raise ValueError("SequentialLR: a scheduler has another optimizer; give all one")
        intervals = {part.interval for part in self.schedulers}
        if "epoch" in intervals and "batch" in {interval, *intervals}:
            raise ValueError("SequentialLR: intervals differ; give interval to SequentialLR alone")
        inherited = "epoch" if "epoch" in intervals else None if None in intervals else "batch"
        self._attach(optimizer, inherited if interval is None else interval)
        self._register_new_groups()
        self._set([group["initial_lr"] for group in optimizer.param_groups])
        self._set(self.first_lr())
        self.last_epoch = whole_number("SequentialLR", "last_epoch", last_epoch, -1) + 1

    def first_lr(self) -> list[float]:
        first = self.schedulers[bisect_right(self.milestones, 0)]
        first.last_epoch = 0
        return first.first_lr()

    def restart(self) -> None:
        self.schedulers[bisect_right(self.milestones, 0)].restart()
        self.last_epoch = 0

    def step(self) -> None:
        self._register_new_groups()
        step_index = self.last_epoch + 1
        current = self.schedulers[bisect_right(self.milestones, step_index)]
        if step_index in self.milestones:
            current.restart()
        else:
            current.step()
        self.last_epoch = step_index

    def state_dict(self) -> dict[str, Any]:
        parts = [part.state_dict() for part in self.schedulers]
        return {**super().state_dict(), "schedulers": parts}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if len(state_dict.get("schedulers", ())) != len(self.schedulers):
            raise ValueError(
                f"SequentialLR: expected the saved state of {len(self.schedulers)} schedulers; "
                "build it as it was built then"
            )
        super().load_state_dict(state_dict)
        for part, state in zip(self.schedulers, state_dict["schedulers"], strict=True):
            part.load_state_dict(state)

    def _register_new_groups(self) -> None:
        self._check_new_groups()
        for part in self.schedulers:
            part._register_new_groups()

    def _check_new_groups(self) -> None:
        for part in self.schedulers:
            part._check_new_groups()

    def _check_step_index(self, step_index: int) -> None:
        current = self.schedulers[bisect_right(self.milestones, step_index)]
        current._check_step_index(0 if step_index in self.milestones else current.last_epoch + 1)
