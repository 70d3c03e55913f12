"""The table of ops. A converter's signature says which inputs and attributes its op may have."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.signatures import get_signature


@dataclass
class Operator:
    """`convert` gets inputs by position and attributes by name.

    If it has such keywords, it also gets the `opset`, the number of `outputs`, and `training`.
    """

    convert: Callable[..., Any]
    static: Sequence[str] = ()  # inputs that must be known while tracing; they come as lists
    numbers: Sequence[str] = ()  # inputs that come as Python numbers if they are constant scalars
    without: Sequence[str] = ()  # inputs that are refused
    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # attributes' allowed values
    outputs: int | None = 1  # how many of them may be read
    roles: Mapping[str, Sequence[str]] = field(default_factory=dict)  # see weights.py
    check: Callable[[Step, Network], Iterable[str]] | None = None  # names further problems
    limits: str = ""  # what else is refused, for the manual

    def __post_init__(self) -> None:
        parameters = get_signature(self.convert).parameters.values()
        self.slots = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    def bind[Item](self, inputs: Iterable[Item]) -> Iterator[tuple[str | None, Item]]:
        """Each input with the name of the parameter that takes it."""
        return zip(itertools.chain(self.slots, itertools.repeat(self.rest)), inputs, strict=False)


OPERATORS: dict[str, Operator] = {}
_RECOGNISED: dict[str, Operator] = {}  # made by patterns.py, and not valid in a file


def operator[Converter: Callable[..., Any]](
    *names: str, recognised: bool = False, **options: Any
) -> Callable[[Converter], Converter]:
    def register(convert: Converter) -> Converter:
        table = _RECOGNISED if recognised else OPERATORS
        table.update(dict.fromkeys(names, Operator(convert, **options)))
        return convert

    return register


def operator_for(op: str) -> Operator:
    return OPERATORS.get(op) or _RECOGNISED[op]
