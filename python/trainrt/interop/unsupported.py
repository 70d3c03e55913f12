"""The one error for a model that can't be converted. It lists every problem, not just the first."""

from collections.abc import Iterable
from typing import NamedTuple

from trainrt.graph import escape_text

_PLACES_SHOWN = 3


class Problem(NamedTuple):
    what: str  # an op, or an op with the attribute that is refused
    where: str  # a node's name, or a module's path


class UnsupportedModelError(NotImplementedError):
    """`problems` has every place; the message has one line for each kind of problem."""

    def __init__(self, action: str, problems: Iterable[tuple[str, str]], advice: str = "") -> None:
        self.action, self.advice = action, advice
        self.problems = list(dict.fromkeys(Problem(*problem) for problem in problems))
        super().__init__(action, self.problems, advice)

    def __str__(self) -> str:
        places: dict[str, list[str]] = {}
        for what, where in self.problems:
            places.setdefault(what, []).append(where)
        lines = [escape_text(f"  {what}: at {_some(wheres)}") for what, wheres in places.items()]
        heading = f"{self.action}: the model uses what trainrt does not support:"
        return "\n".join(filter(None, [heading, *lines, self.advice]))


class Unsupported:
    """Collects problems during a conversion, so that they are raised together at its end."""

    def __init__(self, action: str, advice: str = "") -> None:
        self.action, self.advice = action, advice
        self.problems: list[Problem] = []

    def add(self, what: str, where: str) -> None:
        self.problems.append(Problem(what, where or "the top level"))

    def raise_if_any(self) -> None:
        if self.problems:
            raise UnsupportedModelError(self.action, self.problems, self.advice)


def _some(places: list[str]) -> str:
    shown, rest = ", ".join(places[:_PLACES_SHOWN]), len(places) - _PLACES_SHOWN
    return f"{shown} and {rest} more" if rest > 0 else shown
