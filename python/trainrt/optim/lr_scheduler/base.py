"""What all schedulers share."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from trainrt.optim.checks import one_of, real_number, whole_number
from trainrt.optim.optimizer import Optimizer


class LRScheduler:
    """Writes learning rates into an optimizer's groups. Subclasses define `get_lr`.

    A Trainer steps it after each update if `interval` is "batch", and `fit` steps it after each
    epoch if that is "epoch". Either way, `last_epoch` counts the steps. None means that no
    interval was given: `Trainer.step` treats it as "batch", and `fit` rejects it.
    """

    # Every other attribute is saved, so their names are part of the checkpoint format.
    unsaved: ClassVar[Sequence[str]] = ("optimizer", "interval")
    is_step_pending = False  # `commit_step` failed, so the next `prepare_step` repeats the step

    def __init__(
        self, optimizer: Optimizer, last_epoch: int = -1, *, interval: str | None = "batch"
    ) -> None:
        self._attach(optimizer, interval)
        self.last_epoch = whole_number(type(self).__name__, "last_epoch", last_epoch, -1)
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise ValueError(
                    f"{type(self).__name__}: last_epoch={last_epoch} needs 'initial_lr' in each "
                    "group; load the optimizer's state first"
                )
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch += 1
        self._set(self.first_lr())

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method; define one")

    def first_lr(self) -> list[float]:
        """The rates when the scheduler is made."""
        return self.get_lr()

    def restart(self) -> None:
        """Starts the schedule at a milestone of SequentialLR. As in PyTorch, `get_lr` of a
        user's subclass sees the rates that the previous schedule left in the groups."""
        self.last_epoch = 0
        self._set(self.get_lr())

    def step(self) -> None:
        """If it raises, `last_epoch` and the rates are unchanged."""
        self._register_new_groups()
        self.last_epoch += 1
        try:
            self._set(self.get_lr())
        except Exception:
            self.last_epoch -= 1
            raise

    def prepare_step(self) -> None:
        """Called before an update. Raises if the schedule cannot continue after that update."""
        if self.is_step_pending:
            self.step()
            del self.is_step_pending
        self._register_new_groups()
        self._check_step_index(self.last_epoch + 1)

    def commit_step(self) -> None:
        """Called after an update has committed, when an error could no longer cancel it. So an
        error in user code is deferred to the next `prepare_step`."""
        try:
            self.step()
        except Exception:
            self.is_step_pending = True

    def require_interval(self) -> None:
        name = type(self).__name__
        if self.interval is None:
            raise ValueError(
                f"fit: {name} needs an explicit interval, since PyTorch defines StepLR, "
                f'MultiStepLR and ExponentialLR in epochs; pass interval="epoch" to {name} to '
                'step it after each epoch, or interval="batch" to step it after each update'
            )
        one_of(name, "interval", self.interval, "batch", "epoch")

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in self.unsaved})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The rates themselves are the optimizer's state: load that too."""
        if missing := self.state_dict().keys() - state_dict.keys() - {"is_step_pending"}:
            raise ValueError(
                f"{type(self).__name__}: the saved state lacks {sorted(missing)}; load it into "
                "the kind of scheduler that saved it"
            )
        vars(self).pop("is_step_pending", None)
        vars(self).update(
            copy.deepcopy({k: v for k, v in state_dict.items() if k not in self.unsaved})
        )

    def _attach(self, optimizer: Optimizer, interval: str | None) -> None:
        name = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer)
            raise TypeError(
                f"{name}: expected an optimizer from trainrt.optim, got "
                f"{kind.__module__}.{kind.__name__}"
            )
        self.optimizer = optimizer
        if interval is not None:
            one_of(name, "interval", interval, "batch", "epoch")
        self.interval = interval

    def _register_new_groups(self) -> None:
        """A group that was added after this scheduler has its own rate as its base rate."""
        groups = self.optimizer.param_groups
        if len(groups) > len(self.base_lrs):
            self._check_new_groups()
            added = groups[len(self.base_lrs) :]
            self.base_lrs = self.base_lrs + [g.setdefault("initial_lr", g["lr"]) for g in added]

    def _check_new_groups(self) -> None:
        """Raises if a group that was added after this scheduler lacks one of its arguments."""

    def _reject_new_group(self, index: int, argument: str) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__}: parameter group {index} was added after the scheduler was "
            f"created, so it has no {argument}; create the scheduler after add_param_group"
        )

    def _check_step_index(self, step_index: int) -> None:
        """Raises if the schedule has no rate for `last_epoch == step_index`."""

    def _for_each_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(values) != count:
            raise ValueError(
                f"{type(self).__name__}: expected one {name} for each of the optimizer's {count} "
                f"groups, got {len(values)}; make the scheduler after adding all groups"
            )
        return values

    def _numbers_for_each_group(self, name: str, value: Any) -> list[float]:
        return [
            real_number(type(self).__name__, name, v) for v in self._for_each_group(name, value)
        ]

    def _scaled(self, factor: float) -> list[float]:
        """Scaling the current rates lets schedules combine, and keeps a rate set by hand."""
        return [group["lr"] * factor for group in self.optimizer.param_groups]

    def _set(self, rates: list[float]) -> None:
        groups = self.optimizer.param_groups
        for group, rate in zip(groups, self._for_each_group("rate", rates), strict=True):
            group["lr"] = rate
