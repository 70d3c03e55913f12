"""Passes over data in eval mode."""

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from trainrt.frontend import trees
from trainrt.training.batches import Batch, Source
from trainrt.training.programs import Programs
from trainrt.training.totals import Totals

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer


def evaluate(trainer: Trainer, programs: Programs, source: Source) -> dict[str, float]:
    totals = compute_totals(trainer, programs, source.batches)
    return totals.compute_values(["loss", *(programs.metrics or ())])


def compute_totals(
    trainer: Trainer, programs: Programs, batches: Callable[[], Iterable[Batch]]
) -> Totals:
    """A cache of frozen layers is filled when `batches` is called, so that too is in eval mode."""
    totals = Totals()

    def run_batches() -> None:
        for x, y, rows in batches():
            variant, program, inputs = programs.evaluate.prepare((x, y))
            totals.add_batch(variant.result, program.run(inputs)[1], rows)
            if rows == 1:
                programs.probe.declare_formulas(totals, variant.result, x, y)

    trainer.call_in_eval_mode(run_batches)
    return totals


def predict(trainer: Trainer, programs: Programs, source: Source) -> Any:
    results, sizes, prepare = [], [], programs.predict.prepare

    def run_batches() -> Hashable:
        for x, _, rows in source.batches():
            variant, program, inputs = prepare(x)
            results.append(program.run(inputs))
            sizes.append(rows)
        return cast(Hashable, variant.result)

    structure = trainer.call_in_eval_mode(run_batches)
    if len(results) == 1:
        return trees.unflatten(structure, iter(results[0]))
    joined = [_joined(arrays, sizes) for arrays in zip(*results, strict=True)]
    return trees.unflatten(structure, iter(joined))


def _joined(arrays: tuple[Any, ...], sizes: list[int]) -> Any:
    row_shape = arrays[0].shape[1:]
    for array, rows in zip(arrays, sizes, strict=True):
        if array.shape != (rows, *row_shape):
            raise ValueError(
                f"predict: expected outputs that join along axis 0, but a batch of {rows} rows "
                f"gave shape {array.shape} (the first gave {arrays[0].shape}); call the model "
                "on each batch yourself"
            )
    return np.concatenate(arrays)
