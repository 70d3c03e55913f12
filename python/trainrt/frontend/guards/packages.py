"""Classifies modules by name, which decides how guards treat their code and their objects."""

import functools
import os
import sys
from enum import Enum, auto
from pathlib import Path


class ModuleKind(Enum):
    USER = auto()  # any code that is not listed here, installed packages included
    LIBRARY = auto()  # it reads a user's state only on behalf of the user's code
    LAYER = auto()  # trainrt's layers, which read only their own attributes
    TRAINING = auto()  # trainrt's trainer and optimizers, which guard what they trace themselves
    COMPILER = auto()  # trainrt's tracer and compiler, which read no user's state
    OUTPUT = auto()  # it writes messages or imports modules; nothing that it calls is observed


_LIBRARIES = frozenset({"numpy", "ml_dtypes", "torch", "scipy", "pandas"})
# pytest rewrites each `assert` into calls of its own code.
_OUTPUT_PACKAGES = frozenset(
    "logging loguru structlog warnings _py_warnings importlib _frozen_importlib _pytest".split()
)
_LAYER_PACKAGES = frozenset({"nn", "distributions", "interop"})
_COMPILER_PACKAGES = frozenset({"frontend", "graph", "ops", "compiler"})
_STANDARD_LIBRARY = str(Path(os.__file__).parent)

# Packages whose compiled code depends only on its arguments, and whose objects keep their state
# where the garbage collector or the buffer protocol shows it. All others can't be guarded.
_PURE_PACKAGES = _LIBRARIES | {
    *"trainrt builtins math cmath operator itertools functools collections types typing".split(),
    *"abc bisect heapq struct json re sre string unicodedata statistics datetime".split(),
    *"weakref contextvars array random warnings sys stat pybind11_builtins".split(),
}
_IMPURE_FUNCTIONS = frozenset({"input", "now", "utcnow", "today", "fromfile", "from_file"})
_OUTPUT_AND_LOCK_FUNCTIONS = frozenset(
    {"write", "flush", "RLock", "acquire", "release", "__enter__", "__exit__"}
)


@functools.lru_cache(maxsize=4096)
def classify_module(name: str | None) -> ModuleKind:
    package, _, rest = str(name).partition(".")
    if package == "trainrt":
        subpackage = rest.partition(".")[0]
        if subpackage in _COMPILER_PACKAGES:
            return ModuleKind.COMPILER
        return ModuleKind.LAYER if subpackage in _LAYER_PACKAGES else ModuleKind.TRAINING
    if package.startswith("namedtuple_"):  # a generated `__new__`
        return ModuleKind.COMPILER
    if package in _OUTPUT_PACKAGES:
        return ModuleKind.OUTPUT
    is_library = package in _LIBRARIES or _is_standard_library(package)
    return ModuleKind.LIBRARY if is_library else ModuleKind.USER


def is_pure_module(name: str) -> bool:
    """An accelerator module, such as `_operator`, counts as the module that it implements."""
    return name.partition(".")[0].lstrip("_") in _PURE_PACKAGES


def is_pure_function(module_name: str, function_name: str) -> bool:
    if function_name in _OUTPUT_AND_LOCK_FUNCTIONS:
        return True
    return is_pure_module(module_name) and function_name not in _IMPURE_FUNCTIONS


def _is_standard_library(package: str) -> bool:
    if package not in sys.stdlib_module_names or package == "__main__":
        return False
    # A user's own package may be called `code` or `profile`.
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or file.startswith(_STANDARD_LIBRARY)
