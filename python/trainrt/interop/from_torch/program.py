"""An imported forward as plain data, which holds no PyTorch object and so copies and pickles.

An *expression* is one of the first five classes, a tuple of expressions, or a plain value.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Ref:
    """An input, or the result of an earlier step."""

    name: str


@dataclass(frozen=True, slots=True)
class State:
    """The parameter or buffer that the module holds under this name when it is traced."""

    path: str


@dataclass(frozen=True, slots=True)
class Constant:
    index: int  # in Program.constants


@dataclass(frozen=True, slots=True)
class Call:
    op: str  # a key of ops.FUNCTIONS, or LAYER
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True, slots=True)
class ByMode:
    """One of two expressions, by the mode of the module at `path`."""

    path: str
    train: Any
    eval: Any


LAYER = "layer"  # calls the submodule whose path is the first argument


class Step(NamedTuple):
    name: str
    call: Call
    scope: str  # the path of the module whose forward made the call
    no_grad: bool = False
    pieces: int | None = None  # how many tensors it gave, where that could depend on a size
    only_if: tuple[str, bool] | None = None  # a module's path and its `training`


type Path = tuple[Any, ...]  # an argument's name, then the keys that lead into it


class Input(NamedTuple):
    path: Path
    dtype: str
    rank: int


class Condition(NamedTuple):
    """What must be true of the inputs' sizes for the steps to be what PyTorch would run."""

    test: Any
    text: str
    only_if: tuple[str, bool] | None = None


@dataclass(frozen=True, slots=True)
class Signature:
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    tensors: tuple[Input, ...]
    settings: dict[Path, Any]  # the arguments that are not tensors


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    signature: Signature
    conditions: tuple[Condition, ...]
    constants: tuple[NDArray[Any], ...]
    steps: tuple[Step, ...]
    output: Any
    inlined: dict[str, tuple[str, ...]]  # the modules whose code is in `steps`, and their children


def input_ref(position: int) -> Ref:
    return Ref(f"input {position}")


def refs_in(expression: Any) -> Iterator[str]:
    if isinstance(expression, Ref):
        yield expression.name
    elif isinstance(expression, Call):
        yield from refs_in((expression.args, expression.kwargs))
    elif isinstance(expression, tuple):
        for item in expression:
            yield from refs_in(item)


def place(path: str) -> str:
    return f"'{path}'" if path else "the top level"
