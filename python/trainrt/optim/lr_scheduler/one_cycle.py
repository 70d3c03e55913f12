"""The 1cycle policy of Smith and Topin."""

import math
from collections.abc import Sequence

from trainrt.optim.checks import one_of, real_number, whole_number
from trainrt.optim.lr_scheduler.base import LRScheduler
from trainrt.optim.optimizer import Optimizer

# The keys, in a group, of the rate and the momentum at each turning point.
_START = ("initial_lr", "max_momentum")
_PEAK = ("max_lr", "base_momentum")
_END = ("min_lr", "max_momentum")


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and falls far below its start. Momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
        *,
        interval: str = "batch",
    ) -> None:
        name = "OneCycleLR"
        self._attach(optimizer, interval)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError(f"{name}: give total_steps, or both epochs and steps_per_epoch")
            total_steps = whole_number(name, "epochs", epochs)
            total_steps *= whole_number(name, "steps_per_epoch", steps_per_epoch)
        self.total_steps = whole_number(name, "total_steps", total_steps)
        self.pct_start = real_number(name, "pct_start", pct_start, 1)
        self.anneal_strategy = one_of(name, "anneal_strategy", anneal_strategy, "cos", "linear")
        self.three_phase = bool(three_phase)
        self.cycle_momentum = bool(cycle_momentum)
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(
                f"{name}: {type(optimizer).__name__} has no momentum; pass cycle_momentum=False"
            )
        real_number(name, "div_factor", div_factor, positive=True)
        real_number(name, "final_div_factor", final_div_factor, positive=True)
        peaks = self._numbers_for_each_group("max_lr", max_lr)
        lows = self._numbers_for_each_group("base_momentum", base_momentum)
        highs = self._numbers_for_each_group("max_momentum", max_momentum)
        if last_epoch == -1:
            for group, peak, low, high in zip(
                optimizer.param_groups, peaks, lows, highs, strict=True
            ):
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
                if cycle_momentum:
                    group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch, interval=interval)

    def get_lr(self) -> list[float]:
        self._check_step_index(self.last_epoch)
        source, target, done = self._phase()
        if self.anneal_strategy == "cos":
            done = (1 - math.cos(math.pi * done)) / 2
        rates = []
        for group in self.optimizer.param_groups:
            # A linear schedule's step after the last update would overshoot zero.
            rates.append(max(0.0, (1 - done) * group[source[0]] + done * group[target[0]]))
            if self.cycle_momentum:
                momentum = (1 - done) * group[source[1]] + done * group[target[1]]
                if "betas" in group:
                    group["betas"] = (momentum, group["betas"][1])
                else:
                    group["momentum"] = momentum
        return rates

    def _check_new_groups(self) -> None:
        """A new group can give its own turning points, as in PyTorch."""
        groups = self.optimizer.param_groups
        for index in range(len(self.base_lrs), len(groups)):
            keys = {k for point in (_START, _PEAK, _END) for k in point[: 1 + self.cycle_momentum]}
            if missing := keys - groups[index].keys():
                self._reject_new_group(index, ", ".join(sorted(missing)))

    def _check_step_index(self, step_index: int) -> None:
        if step_index > self.total_steps:
            raise ValueError(
                f"OneCycleLR: cannot be stepped {step_index} times, since total_steps is "
                f"{self.total_steps}; make it the number of updates in the whole run"
            )

    def _phase(self) -> tuple[tuple[str, str], tuple[str, str], float]:
        """The turning points before and after this step, and how far it is between them."""
        rise = self.pct_start * self.total_steps - 1
        fall = [(2 * rise, _START)] if self.three_phase else []
        points = [(0.0, _START), (rise, _PEAK), *fall, (self.total_steps - 1, _END)]
        phase = next(
            (i for i in range(1, len(points)) if self.last_epoch <= points[i][0]), len(points) - 1
        )
        (begin, source), (end, target) = points[phase - 1 : phase + 1]
        return source, target, (self.last_epoch - begin) / (end - begin) if end != begin else 1.0
