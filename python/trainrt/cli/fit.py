"""`trainrt fit`. Whatever can be refused is refused before training starts."""

import itertools
from argparse import Namespace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trainrt import runtime
from trainrt.cli import data
from trainrt.cli.arguments import OPTIMIZERS
from trainrt.cli.model_file import ModelFile
from trainrt.cli.objective import Objective
from trainrt.interop.to_onnx import to_onnx
from trainrt.interop.to_onnx.destination import require_replaceable
from trainrt.runtime.random import manual_seed
from trainrt.training import Callback, Checkpoint, Trainer
from trainrt.training.files import require_writable
from trainrt.training.fit import Run
from trainrt.training.progress import is_watched


class _EpochLines(Callback):
    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        _print_epoch(run.epoch, run.epochs, logs)


def run(options: Namespace) -> None:
    output = options.output or options.model.with_name(f"{options.model.stem}.trained.onnx")
    _check_paths(options, output)
    runtime.set_num_threads(options.threads or runtime.get_num_threads())
    manual_seed(options.seed)
    model = ModelFile(options)
    require_replaceable(output, [model.module])
    model.freeze(options)
    for name, _, shape in model.inputs:
        if _is_batch(shape[1:2]) and not _is_batch(shape[:1]):
            raise ValueError(
                f"expected the batch along axis 0, but the input '{name}' has the shape {shape}; "
                "export the model batch-first"
            )
    x, y = data.read(options.data, model.inputs, options.target)
    pairs = zip(x, model.inputs, strict=True)
    example = tuple(array[: options.batch_size].astype(declared.dtype) for array, declared in pairs)
    sample = _compute_sample_output(model, example)
    objective = Objective(options.loss, model.chosen_output, model.head, sample, y)
    trainer = _trainer(model, objective, options)
    if options.train_mode:
        model.module.train()

    print(f"{len(y):,} rows; {model.summary()}; loss {objective.name}", flush=True)
    if trainer.steps:
        print(
            f"resuming from {str(options.checkpoint)!r}, after {trainer.steps:,} steps", flush=True
        )
    has_bar = is_watched() if options.progress is None else options.progress
    callbacks: list[Callback] = [] if has_bar else [_EpochLines()]
    callbacks += [Checkpoint(options.checkpoint, resume=True)] if options.checkpoint else []
    try:
        history = trainer.fit(
            x,
            objective.targets,
            epochs=options.epochs,
            batch_size=options.batch_size,
            validation_split=options.validation_split,
            metrics=objective.metrics,
            callbacks=callbacks,
            progress=has_bar,
        )
    except KeyboardInterrupt:
        if not options.checkpoint:
            raise KeyboardInterrupt(
                "nothing was written; --checkpoint makes a run resumable"
            ) from None
        trainer.save(options.checkpoint)
        message = f"saved '{options.checkpoint}' after {trainer.steps:,} steps; go on with --resume"
        raise KeyboardInterrupt(message) from None
    if has_bar:  # a narrow terminal cuts the bar's figures off
        _print_epoch(options.epochs, options.epochs, {k: v[-1] for k, v in history.items()})
    to_onnx(model.module, example, output)
    print(f"wrote {str(output)!r}")


def _print_epoch(epoch: int, epochs: int, logs: dict[str, float]) -> None:
    figures = "  ".join(f"{name} {value:.4g}" for name, value in logs.items())
    print(f"epoch {epoch}/{epochs}  {figures}", flush=True)


def _check_paths(options: Namespace, output: Path) -> None:
    paths = {"the model": options.model, "the data": options.data, "the output": output}
    if options.checkpoint:
        paths["the checkpoint"] = options.checkpoint
    for (first, path), (second, other) in itertools.combinations(paths.items(), 2):
        if path.resolve() == other.resolve():
            raise ValueError(f"'{other}' is both {first} and {second}; give each its own file")
    for path in filter(None, (output, options.checkpoint)):
        require_writable(path)
    if options.checkpoint and options.checkpoint.exists() and not options.resume:
        raise FileExistsError(
            f"the checkpoint '{options.checkpoint}' exists; add --resume to go on from it, or "
            "delete it to start again"
        )


def _is_batch(axes: tuple[int | str, ...]) -> bool:
    return any(str(axis).lower().startswith("batch") for axis in axes)


def _compute_sample_output(model: ModelFile, example: tuple[NDArray[Any], ...]) -> NDArray[Any]:
    rows, was_training = len(example[0]), model.module.training
    with model.blaming_fixed_batch(rows):
        output: NDArray[Any] = model.chosen_output(model.module.eval()(*example))
    model.module.train(was_training)
    if output.shape[:1] != (rows,):
        raise ValueError(
            f"expected the output '{model.output}' to have one row for each of a batch's {rows}, "
            f"got the shape {output.shape}; choose another with --model-output"
        )
    return output


def _trainer(model: ModelFile, objective: Objective, options: Namespace) -> Trainer:
    settings = {name: getattr(options, name) for name in ("lr", "momentum", "weight_decay")}
    settings = {name: value for name, value in settings.items() if value is not None}
    optimizer = OPTIMIZERS[options.optimizer](model.module.parameters(), **settings)
    trainer = Trainer(model.module, objective.loss, optimizer)
    if options.resume and options.checkpoint.exists():
        trainer.load(options.checkpoint)
        position = trainer.state.position
        if position and (position.epoch, position.row) > (options.epochs, 0):
            raise ValueError(
                f"'{options.checkpoint}' is past --epochs {options.epochs}, which counts from the "
                f"start of the run; it has finished {position.epoch}, so ask for more"
            )
        # What this command line says outranks what the checkpoint holds.
        model.freeze(options)
        for group in optimizer.param_groups:
            group.update(settings)
    return trainer
