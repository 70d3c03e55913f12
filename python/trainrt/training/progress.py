"""The progress bar."""

import sys
from typing import TYPE_CHECKING, Any

from trainrt.graph import escape_text
from trainrt.training.callbacks import Callback

if TYPE_CHECKING:
    from trainrt.training.fit import Run


def is_watched() -> bool:
    """True in a terminal or a notebook, and false where output goes to a log."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class ProgressBar(Callback):
    """One bar for the whole run, with the latest epoch's figures."""

    def __init__(self) -> None:
        from tqdm import tqdm  # slow to import

        self._make_bar = tqdm
        self._bar: Any = None
        self._unreported = 0

    def on_fit_start(self, run: Run) -> None:
        count, position = run.training.count(), run.position
        total, done = None, 0
        if count:
            total = count * run.epochs
            done = count * (run.epoch + 1) - (run.training.count(position.row) or 0)
        self._bar = self._make_bar(
            total=total, initial=done, desc=_label(run), unit="batch", dynamic_ncols=True
        )

    def on_batch_end(self, run: Run, loss: float) -> None:
        self._unreported += 1
        # tqdm's own estimate of how many batches pass between two redraws.
        if self._unreported >= self._bar.miniters / 4:
            self._report()

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        self._bar.set_description_str(_label(run), refresh=False)
        text = " ".join([f"{name}={value:.4g}" for name, value in logs.items()])
        self._bar.set_postfix_str(escape_text(text), refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._report()
            self._bar.close()

    def _report(self) -> None:
        self._bar.update(self._unreported)
        self._unreported = 0


def _label(run: Run) -> str:
    return f"epoch {min(run.epoch + (not run.position.stopped), run.epochs)}/{run.epochs}"
