"""`trainrt info`: what a bug report or a benchmark needs to say about the machine."""

import os
import platform
import re
from argparse import Namespace
from importlib import metadata
from pathlib import Path

from trainrt import runtime


def run(options: Namespace) -> None:
    rows = {
        "CPU": _processor(),
        "instruction set": runtime.vector_target().replace("AVX3", "AVX-512"),  # Highway's name
        "threads": f"{runtime.get_num_threads()} (of {os.cpu_count()} logical CPUs)",
        "system": platform.platform(),
        "trainrt": _version("trainrt"),
        "oneDNN": runtime.onednn_version(),
        "Python": platform.python_version(),
        **{package: _version(package) for package in ("numpy", "onnx", "torch")},
    }
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:{width}}  {value}")


def _processor() -> str:
    """Arm's entries have no model name."""
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
