"""One rank's part in data-parallel steps."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend import trees
from trainrt.frontend.state import Buffer, Parameter
from trainrt.graph import Phase
from trainrt.runtime import Storage, random
from trainrt.runtime.storage import ThreadArena
from trainrt.training import prefix_graph
from trainrt.training.formula_probe import ProbeResult
from trainrt.training.named_tensors import buffers_of, distinct, tensors_of
from trainrt.training.programs import Programs, ReducedUpdates
from trainrt.training.rank_consistency import ConsistencyCheck
from trainrt.training.ranks import Ranks
from trainrt.training.reduction_graph import INEXACT_LOSS_MESSAGE, Layout, ShardResult
from trainrt.training.totals import Formulas, Totals

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer

LAYOUTS_KEPT = 4
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between ranks; odd, and far from any difference of users' seeds

_arena = ThreadArena()  # a paused step's, which the update that runs meanwhile must not touch


class Replica:
    def __init__(self, trainer: Trainer, comm: Any) -> None:
        self.ranks = Ranks.of(comm)
        # Each rank's, after the last step. With them, rank 0 can save without asking the others.
        self.random_states: NDArray[np.int64] | None = None
        self._trainer = trainer
        self._seed_offset = np.array([0, self.ranks.rank * _SEED_STRIDE % 2**64], np.uint64)
        self._updates: dict[int, ReducedUpdates] = {}  # by key; the same keys on every rank
        self._held: object = None  # the optimizer's layout when parameters were last copied
        self._term_weights: dict[int, Storage] = {}
        self._consistency = ConsistencyCheck(trainer, self.ranks)
        self._copy_first(tensors_of(trainer) | buffers_of(trainer))

    def forget_programs(self) -> None:
        """The next step takes rank 0's parameters again, since some may be new."""
        self._held = None

    def step(self, programs: Programs, x: Any, y: Any) -> Any:
        (layout, aux), (loss, _, *aux_arrays) = self.advance(programs, x, y)
        if aux is not None:
            return loss, trees.unflatten(aux, iter(aux_arrays))
        return (loss, None) if layout.has_aux else loss

    def advance(
        self, programs: Programs, x: Any, y: Any
    ) -> tuple[tuple[Layout, Hashable | None], list[Any]]:
        """As the trainer's. Returns the layout and the aux's structure, then the loss and the
        `Totals` of all ranks' rows together, followed by this rank's aux."""
        trainer, ranks = self._trainer, self.ranks
        with trainer.lock:
            try:
                self.follow_new_parameters()
                self._prepare_scheduler()
                shard = _Shard(programs, x, y, self._seed_offset)
                state_note = self._consistency.create_note()
            except Exception as error:
                ranks.announce(error)
                raise
            notes = ranks.meet("step", *state_note, *shard.note())
            summaries = ranks.exchange(shard.summarize())
            updates = self._updates_for(shard.result, notes[:, 2].tolist())
            self._consistency.check_notes(notes[:, :2])
            totals = self._add_summaries([summary for summary in summaries if summary])
            loss = totals.compute_values(["loss"])["loss"]
            if not math.isfinite(loss):
                raise ranks.shared(
                    FloatingPointError(
                        f"the loss of all ranks' rows is {loss}, so the step changed nothing; if "
                        "every label is ignored, drop such batches"
                    )
                )
            has_terms = any(each and len(each.differentiable) > 1 for each in summaries)
            with ranks.together("the loss's terms") if has_terms else nullcontext():
                shard.write_gradients(updates.flat.array, totals, self.get_term_weights)
            ranks.add_up(updates.flat.array)

            before = trainer.steps
            try:
                trainer.advance(updates, None, None)
            except FloatingPointError as error:  # of the sums, which all ranks have alike
                raise ranks.shared(error) from None
            finally:
                if trainer.steps != before:
                    shard.commit()
                    self._consistency.record_versions()
                    self.random_states = notes[:, 3:].copy().view(np.int64)
            aux = shard.result and shard.result.outputs.aux
            return (updates.layout, aux), [loss, totals, *shard.aux]

    def check_consistency(self) -> None:
        """Every rank calls this. Raises if their settings, weights or optimizer state differ."""
        self._consistency.check_notes(self.ranks.meet("state", *self._consistency.create_note()))

    def get_term_weights(self, count: int) -> Storage:
        """The factors of the terms of an objective, as the previous step of that many left them."""
        if count not in self._term_weights:
            self._term_weights[count] = Storage.holding(np.ones(count, np.float32))
        return self._term_weights[count]

    def follow_new_parameters(self) -> None:
        """A replaced layer or a new parameter group was initialised on each rank separately."""
        if self._held is not self._trainer.optimizer.layout:
            self._updates.clear()
            tensors = tensors_of(self._trainer)
            self._copy_first({n: t for n, t in tensors.items() if isinstance(t, Parameter)})

    def _prepare_scheduler(self) -> None:
        """As `Trainer.advance` does later, when an error on one rank would be too late for all."""
        trainer, scheduler = self._trainer, self._trainer.scheduler
        is_update = trainer.state.accumulator.batches + 1 >= trainer.accumulate
        if scheduler and scheduler.interval != "epoch" and is_update:
            scheduler.prepare_step()

    def _add_summaries(self, summaries: list[_Summary]) -> Totals:
        formulas = {summary.formulas for summary in summaries if summary.rows > 1}
        if len(formulas) > 1:
            raise self.ranks.shared(
                ValueError(
                    "step: expected loss_fn and the metrics to reduce their rows alike on every "
                    "rank, got different reductions; take the same branches on all ranks"
                )
            )
        probe_results = [summary.probe_result for summary in summaries if summary.probe_result]
        if self.ranks.size > 1 and not all(result.is_exact for result in probe_results):
            raise self.ranks.shared(ValueError(INEXACT_LOSS_MESSAGE))
        totals = Totals()
        for summary in summaries:
            totals.add_batch(
                summary.formulas, np.array(summary.statistics, np.float32), summary.rows
            )
        for result in probe_results:
            totals.declare_formulas(result.formulas)
        return totals

    def _copy_first(self, tensors: Mapping[str, Buffer]) -> None:
        tensors = distinct(tensors)
        shapes = {f"'{name}'": f"{t.dtype}{list(t.shape)}" for name, t in tensors.items()}
        self.ranks.require_same("Trainer", shapes, "build the same model on each")
        for name in sorted(tensors):
            storage = tensors[name].storage
            self.ranks.copy_first(storage.array)
            storage.version += 1
        self._held = self._trainer.optimizer.layout
        self._consistency.record_copied_parameters()

    def _updates_for(self, own: ShardResult | None, keys: list[float]) -> ReducedUpdates:
        present = {int(key) for key in keys if key >= 0}
        if not present:
            raise self.ranks.shared(ValueError("step: expected rows on some rank, got none on any"))
        key = min(present)
        if len(present) > 1 or key not in self._updates:
            layouts = self.ranks.gather("step", own and own.layout)
            if len(present) > 1:
                raise self.ranks.shared(_mismatch(layouts))
            if len(self._updates) == LAYOUTS_KEPT:
                del self._updates[next(iter(self._updates))]
            self._updates[key] = ReducedUpdates(self._trainer, next(filter(None, layouts)))
        return self._updates[key]


class _Summary(NamedTuple):
    """What the other ranks need to know of a shard."""

    formulas: Formulas
    differentiable: tuple[int, ...]
    statistics: list[float]
    rows: int
    probe_result: ProbeResult | None  # for a shard of one row


class _Shard:
    """This rank's forward and backward, paused before they commit buffers and random state."""

    def __init__(self, programs: Programs, x: Any, y: Any, seed_offset: NDArray[Any]) -> None:
        self.rows = _rows(x, prefix_graph.target_of(y))
        self.result: ShardResult | None = None
        self.aux: list[NDArray[Any]] = []
        self._random = random.state.array.copy()  # as it will be after the commit
        if not self.rows:
            return
        variant, self._program, self._inputs = programs.shard.prepare((x, y))
        if variant.is_random:
            self._inputs[-2] = (self._random.view(np.uint64) + seed_offset).view(np.int64)
            self._random[0] += 1
        self._arena = _arena.reserve(self._program.arena_bytes)
        self.result = variant.result
        self._probe_result = None
        if self.rows == 1:
            self._probe_result = programs.probe.find_result(variant.result.outputs.formulas, x, y)
        self._compute()

    def note(self) -> tuple[float, ...]:
        state = self._random.view(np.float64)  # the bits travel unchanged
        return (self.result.key if self.result else -1, *state)

    def summarize(self) -> _Summary | None:
        if not self.result:
            return None
        formulas, differentiable, _ = self.result.outputs
        statistics = self._statistics.tolist()
        return _Summary(formulas, differentiable, statistics, self.rows, self._probe_result)

    def write_gradients(
        self, flat: NDArray[Any], totals: Totals, get_weights: Callable[[int], Storage]
    ) -> None:
        """This rank's term of the whole batch's gradient. The objective's weights are known only
        after forward, so it is computed again unless the previous step's were in proportion."""
        if not self.result:
            flat.fill(0)
            return
        formulas, differentiable, _ = self.result.outputs
        factors = totals.differentiate_loss(formulas[0], self.rows)[list(differentiable)]
        scale = float(factors[0] if len(factors) == 1 else np.abs(factors).max())
        with np.errstate(all="ignore"):  # the update checks the sum
            if len(factors) > 1 and 0 < scale < math.inf:
                weights, relative = get_weights(len(factors)), np.float32(factors / scale)
                if (weights.array != relative).any():
                    weights.write(relative)
                    self._compute()
            np.multiply(self._gradients, scale, out=flat)

    def _compute(self) -> None:
        _, self._statistics, *self.aux, self._gradients = self._program.run(
            self._inputs, Phase.PREPARE, Phase.COMPUTE, self._arena
        )

    def commit(self) -> None:
        if self.result:
            self._program.run(self._inputs, Phase.COMMIT, Phase.COMMIT, self._arena)


def _rows(x: Any, y: Any) -> int:
    """Axis 0 of y's first array, since x may be time-major; or of x's. 0 if x holds nothing."""
    inputs, targets = _shapes(x), _shapes(y)
    if inputs and not any(map(math.prod, inputs)):
        return 0
    return next((shape[0] for shape in targets + inputs if shape[0]), 1)


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    arrays: list[Any] = []
    trees.flatten(tree, arrays, trees.data_leaf)
    return [array.shape for array in arrays if array.ndim]


def _mismatch(layouts: list[Layout | None]) -> ValueError:
    names = [set(layout.names) for layout in layouts if layout]
    odd = sorted(set.union(*names) - set.intersection(*names))
    found = f"{', '.join(odd)} on only some" if odd else "another loss or optimizer on some"
    return ValueError(
        f"step: expected every rank to train the same parameters, got {found}; freeze layers and "
        "pass flags alike on all ranks"
    )
