"""Returns an iterable to the batch at which its run was interrupted, by replaying the epoch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from trainrt.frontend import trees
from trainrt.runtime import random
from trainrt.training.batches import Batch, Stream
from trainrt.training.fingerprints import fingerprint_batch
from trainrt.training.generator_states import GeneratorStates, are_states_equal
from trainrt.training.state import Position

PROBE_BATCH_COUNT = 100  # of a run's first epoch; they identify the data in later epochs


class Digest(NamedTuple):
    """Of a sequence of batches."""

    batch_count: int = 0
    x_checksum: int = 0
    y_checksum: int = 0

    def add_batch(self, batch: Batch) -> Digest:
        count, x_checksum, y_checksum = self
        x_checksum = fingerprint_batch(batch[0], x_checksum)
        return Digest(count + 1, x_checksum, fingerprint_batch(batch[1], y_checksum))


_NO_BATCHES = Digest()


@dataclass
class EpochRecord:
    """What is needed to repeat the trained batches of an epoch, and to verify them."""

    epoch: int
    generators: dict[str, Any]  # their states before the first batch
    first: Digest = _NO_BATCHES
    trained: Digest = _NO_BATCHES

    def to_state(self) -> dict[str, Any]:
        return {**vars(self), "first": list(self.first), "trained": list(self.trained)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> EpochRecord:
        digests = Digest(*state["first"]), Digest(*state["trained"])
        return cls(state["epoch"], state["generators"], *digests)


class ReplayableStream(Stream):
    """The training iterable of one call of `fit`."""

    def __init__(self, stream: Stream, position: Position) -> None:
        vars(self).update(vars(stream))
        self.position = position
        self._argument = self.iterable  # as `fit` received it
        self._generators = GeneratorStates(self.iterable)
        self._record: EpochRecord | None = None
        self._probe: EpochRecord | None = None  # the start of the run's first epoch
        self._pending: tuple[int, Digest] | None = None  # `position.row` and the digest at a fetch
        self._resumed: Iterator[Batch] | None = None  # the remaining batches of `_record`'s epoch
        self._has_failed = False

    def batches(self) -> Iterator[Batch]:
        iterator, self._resumed = self._resumed, None
        if iterator is None or self._record is None:
            self._record = EpochRecord(self.position.epoch, self._capture_generators())
            iterator = self.read_batches()
        record, position = self._record, self.position
        self._pending, self._has_failed = None, False
        while True:
            try:
                batch = next(iterator, None)
            except BaseException:
                self._has_failed = True
                raise
            if batch is None:
                return
            self._pending = position.row, record.trained.add_batch(batch)
            yield batch
            self._commit_pending()

    def get_state(self) -> dict[str, Any]:
        record = self._record
        if record is None or record.epoch != self.position.epoch:
            record = EpochRecord(self.position.epoch, self._capture_generators())
        elif self._pending and self._pending[0] != self.position.row:
            self._commit_pending()
        return {"epoch": record.to_state(), "probe": self._probe and self._probe.to_state()}

    def seek(self, state: Mapping[str, Any], previous: ReplayableStream | None) -> bool:
        """Prepares to continue after the batches that `state` records as trained. `previous` is the
        stream that it came from, if that is in this process. False if the batches differ."""
        record = EpochRecord.from_state(state["epoch"])
        probe = state["probe"] and EpochRecord.from_state(state["probe"])
        is_same_object = previous is not None and previous._argument is self._argument
        if previous and is_same_object and self.is_single_use:
            # A generator that raised is exhausted, which must not pass for the end of the epoch.
            self._resumed = self.read_batches(may_be_empty=not previous._has_failed)
            self._record, self._probe = record, probe
            return True
        original, is_match = self._capture_generators(), False
        try:
            needs_probe = probe and record.epoch and not is_same_object
            if needs_probe and self._replay(probe, verifies_order=False) is None:
                return False
            if not record.trained.batch_count:
                self._generators.restore(record.generators)
            elif (remaining := self._replay(record, verifies_order=True)) is None:
                return False
            else:
                self._record, self._resumed = record, remaining
            self._probe, is_match = probe, True
            return True
        finally:
            random.state.write(original["trainrt"])
            if not is_match:
                self._generators.restore(original)

    def skip_rows(self, position: Position, sum_over_ranks: Callable[[int], int]) -> bool:
        """As `seek`, where a checkpoint has a row count but no record to verify."""
        if not position.row:
            return True
        record = EpochRecord(position.epoch, self._capture_generators())
        iterator, skipped_rows = self.read_batches(), 0
        while skipped_rows < position.row:
            batch = next(iterator, None)
            if batch:
                record.trained = record.trained.add_batch(batch)
                record.first = record.first if record.first.batch_count else record.trained
            if not (row_count := sum_over_ranks(batch[2] if batch else 0)):
                break
            skipped_rows += row_count
        if skipped_rows == position.row:
            self._record, self._resumed = record, iterator
        elif self.is_single_use:
            raise _make_consumed_error()
        return skipped_rows == position.row

    def rewind(self) -> None:
        """Undoes a `seek`, because another rank's batches differ."""
        if self._resumed and self._record and self.is_single_use:
            raise _make_consumed_error()
        self._record = self._probe = self._resumed = None

    def _commit_pending(self) -> None:
        record, pending = self._record, self._pending
        if record is None or pending is None:
            return
        record.trained, self._pending = pending[1], None
        count = record.trained.batch_count
        if count == 1:
            record.first = record.trained
        if not record.epoch and count <= PROBE_BATCH_COUNT:
            if self._probe is None:
                self._probe = replace(record)
            self._probe.trained = record.trained

    def _capture_generators(self) -> dict[str, Any]:
        return self._generators.capture() | {"trainrt": random.state.snapshot()}

    def _restart(self, states: Mapping[str, Any]) -> Iterator[Batch]:
        self._generators.restore(states)
        random.state.write(states["trainrt"])
        return self.read_batches()

    def _replay(self, record: EpochRecord, *, verifies_order: bool) -> Iterator[Batch] | None:
        """The iterator after the recorded batches, or None if it gives other batches.

        Random augmentation may not be reproducible, so a checksum that differs between two replays
        is no evidence of other data. With `verifies_order`, the targets must then prove the order.
        """
        expected, digests = record.trained, []
        # Generators that the record lacks are reset too, or other data would pass for augmentation.
        initial_states = self._capture_generators() | record.generators
        for _ in range(2):
            iterator = self._restart(initial_states)
            first_batch = next(iterator)
            is_first_equal = Digest().add_batch(first_batch) == record.first
            if self.is_single_use and not is_first_equal:
                self.iterable = chain([first_batch[:2]], self.iterable)  # for the new run
                return None
            states, digest, targets_vary = self._capture_generators(), Digest(), False
            for batch in chain([first_batch], islice(iterator, expected.batch_count - 1)):
                digest = digest.add_batch(batch)
                targets_vary = targets_vary or _has_distinct_values(batch[1], first_batch[1])
            if digest == expected:
                return iterator
            # Steps and callbacks may have drawn from the same generators between the batches.
            draws_interleave = is_first_equal and not are_states_equal(
                states, self._capture_generators()
            )
            digests.append(digest)
            is_x_consistent, is_y_consistent = (
                digest[index] == expected[index] or digest[index] != digests[0][index]
                for index in (1, 2)
            )
            if draws_interleave:
                is_x_consistent = is_y_consistent = True
            if verifies_order:
                is_y_consistent = targets_vary and digest.y_checksum == expected.y_checksum
            if is_x_consistent and is_y_consistent and digest[0] == expected.batch_count:
                return iterator
            if self.is_single_use:
                raise _make_consumed_error()
        return None


def _has_distinct_values(targets: Any, first_targets: Any) -> bool:
    arrays: list[Any] = []
    trees.flatten((first_targets, targets), arrays, trees.data_leaf)
    half = len(arrays) // 2
    return any(
        first.size and np.any(array != first.flat[0])
        for first, array in zip(arrays[:half], arrays[half:], strict=False)
    )


def _make_consumed_error() -> ValueError:
    return ValueError(
        "fit: the iterator's batches differ from those that the unfinished run trained on, and "
        "comparing them has consumed some; pass the same batches in the same order to resume, or "
        "pass a list or a DataLoader to start a new run"
    )
