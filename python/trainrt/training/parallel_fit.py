"""The loop over epochs, where several ranks run it together."""

from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from trainrt.runtime import random
from trainrt.training import evaluation, shards
from trainrt.training.batches import Arrays, Batch, Source
from trainrt.training.callbacks import Callback, Checkpoint
from trainrt.training.fit import Run
from trainrt.training.interrupts import DeferredInterrupt
from trainrt.training.programs import Programs
from trainrt.training.totals import Totals

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer


class ParallelRun(Run):
    """Every rank has the same position and history, so callbacks decide alike on all."""

    def __init__(self, trainer: Trainer, programs: Programs, *arguments: Any) -> None:
        super().__init__(trainer, programs, *arguments)
        assert trainer.replica
        self._ranks = trainer.replica.ranks
        self.rank = self._ranks.rank
        self._advance = trainer.replica.advance
        self._interrupt = DeferredInterrupt(needs_agreement=True)
        self._own = shards.with_own_batch_size(self.training, self._ranks)

    def agree(self) -> None:
        """A stop or a signal on any rank holds for all."""
        notes = self._ranks.meet("fit", self.position.stopped, self._interrupt.received)
        stopped, number = notes.max(0)
        self.position.stopped, self._interrupt.waiting = bool(stopped), int(number)

    def _start(self) -> None:
        savers = [each for each in self._callbacks if isinstance(each, Checkpoint)]
        settings = {
            "the number of rows": self.training.rows,
            "the number of validation rows": self._validation and (self._validation.rows or "any"),
            "batch_size": getattr(self.training, "batch_size", None),
            "epochs": self.epochs,
            "shuffle": self._shuffle,
            "the metrics": self.position.names,
            "the Checkpoint callbacks": [(c.every_epochs, c.every_steps, c.resume) for c in savers],
        }
        self._ranks.require_same("fit", settings, "pass each the same arguments, with all the rows")
        place = self._callbacks.index(savers[0]) if savers else len(self._callbacks)
        self._callbacks.insert(place, _Agreement(self))
        assert self.trainer.replica
        self.trainer.replica.follow_new_parameters()
        super()._start()

    def _draw_order(self) -> list[int]:
        return self._ranks.gather("fit's shuffle", super()._draw_order())[0]

    def _array_batches(self, source: Arrays, order: NDArray[Any] | None) -> Iterator[Batch]:
        assert isinstance(self.training, Arrays)
        size, row = self.training.batch_size, self.position.row
        return shards.shares_of_batches(source, size, order, row, self._ranks)

    def _stream_batches(self) -> Iterator[Batch]:
        return shards.until_all_end(self.training.batches(), self._ranks)

    def _record_batch(self, variant: Any, outputs: list[Any], x: Any, y: Any, rows: int) -> None:
        self.position.totals.add_totals(outputs[1])

    def _validate(self, source: Source) -> Totals:
        before, interrupt = random.state.snapshot(), self._interrupt

        def batches() -> Iterator[Batch]:
            whole = shards.whole_batches(source, self._ranks)
            return takewhile(lambda _: not interrupt.received, whole)

        own = evaluation.compute_totals(self.trainer, self._programs, batches)
        parts = self._ranks.gather("validation", (own, interrupt.received))
        interrupt.waiting = max(number for _, number in parts)
        if interrupt.waiting:
            random.state.write(before)  # a resumed run validates again from the start
            interrupt.deliver()
            return self._validate(source)  # the user's own handler chose to go on
        totals = Totals()
        for part, _ in parts:
            totals.add_totals(part)
        return totals


class _Agreement(Callback):
    """Comes after the users' callbacks and before the checkpoints."""

    def __init__(self, run: ParallelRun) -> None:
        self._agree = run.agree

    def on_batch_end(self, run: Run, loss: float) -> None:
        self._agree()

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        self._agree()

    def on_fit_end(self, run: Run) -> None:
        assert run.trainer.replica
        run.trainer.replica.check_consistency()
