"""Code that `fit` calls as it goes."""

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainrt.optim.checks import one_of, real_number, whole_number
from trainrt.training import checkpoint, checkpoint_format, files
from trainrt.training.lineage import Lineage
from trainrt.training.named_tensors import distinct, tensors_of

if TYPE_CHECKING:
    from trainrt.training.fit import Run
    from trainrt.training.trainer import Trainer


class Callback:
    """Override any of these. `run` has `trainer`, `epoch`, `history`, `rank` and `stop()`."""

    def before_fit(self, trainer: Trainer) -> None:
        """Before `fit` looks for a run to resume, so a checkpoint can be loaded here."""

    def on_fit_start(self, run: Run) -> None:
        """If the run is being resumed, `load_state_dict` follows."""

    def on_batch_end(self, run: Run, loss: float) -> None:
        pass

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        """`logs` is what has just been added to the history."""

    def on_fit_end(self, run: Run) -> None:
        """Not called after an error or Ctrl-C."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep: numbers, strings and arrays, in lists and dicts."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)


class EarlyStopping(Callback):
    """Stops after `patience` epochs in a row that did not beat the best by more than `min_delta`.

    `monitor` is by default the validation loss, or the training loss if there is none. However
    the run finishes, the model is then given its best epoch's weights and buffers.
    """

    best: float
    best_epoch: int  # counted from 1
    best_weights: dict[str, Any]
    _criterion: list[str] | None = None  # the monitored key in the history, and the mode

    def __init__(
        self,
        monitor: str | None = None,
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best_weights: bool = True,
    ) -> None:
        self.monitor = monitor
        self.patience = whole_number("EarlyStopping", "patience", patience, 0)
        self.min_delta = real_number("EarlyStopping", "min_delta", min_delta)
        if mode is None:
            mode = _known_mode(monitor or "loss")
        self.mode = one_of("EarlyStopping", "mode", mode, "min", "max")
        self.restore_best_weights = restore_best_weights
        self._reset()

    def on_fit_start(self, run: Run) -> None:
        self._criterion = [run.monitored("EarlyStopping", self.monitor), self.mode]
        self._reset()

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        value = run.read_monitored("EarlyStopping", self.monitor, logs)
        gain = self.best - value if self.mode == "min" else value - self.best
        if gain > self.min_delta:
            self.best, self.best_epoch = value, run.epoch
            if self.restore_best_weights:
                tensors = distinct(tensors_of(run.trainer))
                self.best_weights = {name: tensor.numpy() for name, tensor in tensors.items()}
        elif run.epoch - self.best_epoch >= self.patience:
            run.stop()

    def on_fit_end(self, run: Run) -> None:
        if self.restore_best_weights:
            for name, tensor in tensors_of(run.trainer).items():
                if name in self.best_weights:
                    tensor.copy_(self.best_weights[name])

    def state_dict(self) -> dict[str, Any]:
        best = {key: vars(self)[key] for key in ("best", "best_epoch", "best_weights")}
        return best | {"criterion": self._criterion}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        criterion = state.pop("criterion", None)
        # The best value of another quantity cannot be compared with this one's.
        if None in (criterion, self._criterion) or criterion == self._criterion:
            vars(self).update(state)

    def _reset(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.best_epoch = 0
        self.best_weights = {}


class Checkpoint(Callback):
    """Saves the trainer every so many epochs and steps, after the last epoch, and at SIGTERM.

    With `resume`, a file of this run that has trained further is loaded. Without `overwrite`, any
    other file that a save would destroy is rejected before training starts.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every_epochs: int = 1,
        every_steps: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        if resume and overwrite:
            raise ValueError("Checkpoint: got both resume and overwrite; choose one")
        self.path = Path(path)
        self.every_epochs = whole_number("Checkpoint", "every_epochs", every_epochs)
        if every_steps is not None:
            whole_number("Checkpoint", "every_steps", every_steps)
        self.every_steps = every_steps
        self.resume = resume
        self.overwrite = overwrite

    def before_fit(self, trainer: Trainer) -> None:
        run = trainer.state.run
        verify = partial(run.require_resumable, self.path) if run else None
        if _call_on_first_rank(trainer, lambda: self._inspect(trainer)):
            with trainer.lock:
                checkpoint.load(trainer, self.path, verify)

    def require_replaceable(self, trainer: Trainer, lineage: Lineage) -> bool:
        """Raises the FileExistsError that the first save of a run with `lineage` would raise.
        Returns whether that save will replace an earlier checkpoint of this trainer."""

        def check() -> bool:
            checkpoint_format.require_replaceable(self.path, trainer.steps, lineage)
            return bool(checkpoint_format.saved_steps(self.path))

        return not self.overwrite and _call_on_first_rank(trainer, check)

    def on_batch_end(self, run: Run, loss: float) -> None:
        if self.every_steps and run.trainer.steps % self.every_steps == 0:
            self.save(run.trainer)

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        if run.epoch % self.every_epochs == 0 or run.is_over:
            self.save(run.trainer)

    def save(self, trainer: Trainer) -> None:
        if trainer.replica:
            checkpoint.save_together(trainer, self.path, self.overwrite)
        else:
            trainer.save(self.path, overwrite=self.overwrite)

    def _inspect(self, trainer: Trainer) -> bool:
        """Makes the directory, and says whether the file is to be loaded."""
        if self.path.is_dir():
            raise IsADirectoryError(f"Checkpoint: '{self.path}' is a directory; name a file in it")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        files.require_writable(self.path)  # now, and not after an epoch of training
        if self.resume and self.path.exists() and self.path.stat().st_size:
            steps = checkpoint_format.saved_steps(self.path)
            if steps == trainer.steps > 0:  # another process may have saved before its first step
                document, lineage = checkpoint_format.read_with_lineage(self.path)
                return bool(document["fit"]) and lineage.run_id not in trainer.state.lineage.all_ids
            return steps is None or steps > trainer.steps  # loading says what is wrong with a file
        return False


def _call_on_first_rank[Result](trainer: Trainer, function: Callable[[], Result]) -> Result:
    replica = trainer.replica
    return replica.ranks.from_first("Checkpoint", function) if replica else function()


def _known_mode(monitor: str) -> str:
    if monitor.endswith(("loss", "mae", "mse")):
        return "min"
    if monitor.endswith(("accuracy", "accuracy_with_logits")):
        return "max"
    raise ValueError(
        f"EarlyStopping: cannot tell whether '{monitor}' should fall or rise; pass mode='min' or "
        "mode='max'"
    )
