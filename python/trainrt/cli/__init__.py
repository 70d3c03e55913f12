"""The `trainrt` command."""

import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from trainrt.cli.arguments import parse
from trainrt.graph import escape_text
from trainrt.interop.from_onnx import AmbiguousWeightsError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            # Imported here, so that `info` and `--help` need no onnx.
            importlib.import_module(f"trainrt.cli.{options.command}").run(options)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        _report("interrupted", str(interrupt) or "nothing was written")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if options.traceback:
            raise
        _report("error", _cause(error))
        return 1
    return 0


def _cause(error: Exception) -> str:
    if isinstance(error, ImportError) and error.name == "onnx":
        return "this command needs the onnx package; pip install 'trainrt[onnx]'"
    if isinstance(error, AmbiguousWeightsError):
        return error.format_questions("--{}".format)
    if isinstance(error, OSError) and error.filename:
        return f"'{error.filename}': {error.strerror}"
    return str(error) or type(error).__name__


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    _report("warning", str(message))


def _report(kind: str, message: str) -> None:
    line = "; ".join(part.strip() for part in message.splitlines()).replace(":; ", ": ")
    print(f"trainrt: {kind}: {escape_text(line)}", file=sys.stderr)
