"""The command's options and its help."""

import argparse
import math
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from trainrt import optim
from trainrt.cli.objective import LOSSES

OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    kind.__name__.lower(): kind
    for kind in (optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adagrad)
}

# The arguments of `from_onnx`.
TENSOR_OPTIONS = {
    "parameters": "these tensors are weights; like the options below, it may be repeated",
    "buffers": "these tensors are fixed",
    "tied": "the layers that read one of these tensors share it",
    "untied": "each layer that reads one of these tensors gets a copy",
}

_EXAMPLES = """examples:
  trainrt info
  trainrt explain model.onnx --train-last 1
  trainrt fit model.onnx data.npz --epochs 10 -o trained.onnx

'trainrt COMMAND --help' lists a command's options."""

_EXPLAIN_EXAMPLES = """examples:
  trainrt explain model.onnx
  trainrt explain model.onnx --freeze 'encoder.*' --batch-size 8 --axis sequence_length=128"""

_FIT_DESCRIPTION = """Train an ONNX model, and write the result as another ONNX file.

DATA.npz has one array for each of the model's inputs, under that input's name,
and the targets under 'y'. The array for a model's only input may be called 'x'.
Rows lie along axis 0, as in numpy.savez("data.npz", x=images, y=labels)."""

_FIT_EXAMPLES = """examples:
  train everything, and measure on the last tenth of the rows:
    trainrt fit model.onnx data.npz --epochs 10 --validation-split 0.1
  train only the last two layers:
    trainrt fit model.onnx data.npz --train-last 2 --optimizer adamw --lr 1e-4
  a run that the same command continues after Ctrl-C or a crash:
    trainrt fit model.onnx data.npz --epochs 50 --checkpoint run.safetensors --resume"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=formatter, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"trainrt: error: {message}; see '{self.prog} --help'\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="trainrt", description="Train ONNX models on the CPU.", epilog=_EXAMPLES)
    parser.add_argument("--version", action="version", version=metadata.version("trainrt"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    summary = "show the CPU, instruction set, threads and versions"
    info = commands.add_parser("info", help=summary, description=_sentence(summary))
    summary = "show how a training step would run each op, and why"
    explain = commands.add_parser(
        "explain", help=summary, description=_sentence(summary), epilog=_EXPLAIN_EXAMPLES
    )
    fit = commands.add_parser(
        "fit",
        help="train a model on the arrays in an .npz file",
        usage="trainrt fit MODEL.onnx DATA.npz [options]",
        description=_FIT_DESCRIPTION,
        epilog=_FIT_EXAMPLES,
    )
    for command in explain, fit:
        _add_model_options(command)
    explain.add_argument(
        "--axis",
        type=_axis,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="the size of a dynamic axis other than the batch (default: 32); may be repeated",
    )
    _add_fit_options(fit)
    for command in info, explain, fit:
        command.add_argument("--traceback", action="store_true", help="show where an error arose")

    options = parser.parse_args(argv)
    if options.command == "fit":
        if options.resume and not options.checkpoint:
            fit.error("--resume needs --checkpoint FILE")
        if options.momentum is not None and options.optimizer not in ("sgd", "rmsprop"):
            fit.error(f"--momentum is for sgd and rmsprop, not for {options.optimizer}")
    return options


def _add_model_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="an inference model")
    add("--batch-size", type=_count, default=32, metavar="N", help="rows a step (default: 32)")
    add("--threads", type=_count, metavar="N", help="the most to use (default: one for each core)")
    add(
        "--model-output", metavar="NAME", help="the output that the loss is on (default: the first)"
    )
    add = command.add_argument_group("what trains (default: everything)").add_argument
    add(
        "--freeze",
        action="append",
        default=[],
        metavar="PATTERN",
        help="freeze the parameters that match, such as 'encoder.*' or '*.bias'; may be repeated",
    )
    add(
        "--train-last",
        type=_count,
        metavar="N",
        help="freeze all but the last N layers with weights",
    )
    add = command.add_argument_group("tensors that the file leaves ambiguous").add_argument
    for name, meaning in TENSOR_OPTIONS.items():
        add(f"--{name}", action="append", default=[], metavar="PATTERN", help=meaning)


def _add_fit_options(fit: argparse.ArgumentParser) -> None:
    add = fit.add_argument
    add("data", type=Path, metavar="DATA.npz", help="the inputs and the targets")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the trained model (default: MODEL.trained.onnx, beside the original)",
    )
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="a progress bar, or a line for each epoch (default: a bar in a terminal)",
    )

    add = fit.add_argument_group("training").add_argument
    add("--target", default="y", metavar="KEY", help="the targets' key in DATA.npz (default: y)")
    add(
        "--loss",
        choices=LOSSES,
        help="default: mse for floating-point targets; for others, cross-entropy, or bce if the "
        "output has one score for each target",
    )
    add("--optimizer", choices=OPTIMIZERS, default="adam", help="default: adam")
    add(
        "--lr",
        type=_amount,
        help="the learning rate (default: 0.01 for rmsprop and adagrad, else 0.001)",
    )
    add("--momentum", type=_amount, metavar="M", help="for sgd and rmsprop (default: 0)")
    add("--weight-decay", type=_amount, metavar="W", help="default: 0.01 for adamw, else 0")
    add("--epochs", type=_count, default=1, metavar="N", help="passes over the data (default: 1)")
    add(
        "--validation-split",
        type=_fraction,
        metavar="F",
        help="hold back this fraction of the rows, from the end, and measure on it each epoch",
    )
    add(
        "--train-mode",
        action="store_true",
        help="batch normalisation uses each batch's statistics and updates its own, and dropout "
        "drops (default: both work as in the file)",
    )
    add("--seed", type=int, default=0, metavar="N", help="for shuffling and dropout (default: 0)")

    add = fit.add_argument_group("checkpoints").add_argument
    add("--checkpoint", type=Path, metavar="FILE", help="save here after each epoch, and at Ctrl-C")
    add("--resume", action="store_true", help="go on from the checkpoint, if it exists")


def _sentence(summary: str) -> str:
    return f"{summary[0].upper()}{summary[1:]}."


def _number(expected: str, kind: type, holds: Callable[[Any], bool]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if holds(number := kind(text)):
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got '{text}'")

    return convert


_count = _number("a whole number from 1 up", int, lambda n: n >= 1)
_amount = _number("a number from 0 up", float, lambda x: 0 <= x < math.inf)
_fraction = _number("a fraction from 0 up to, but not, 1", float, lambda x: 0 <= x < 1)


def _axis(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, got '{text}'")
    return name, _count(size)
