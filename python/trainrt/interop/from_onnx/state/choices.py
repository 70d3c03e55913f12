"""The arguments of `from_onnx` that decide what a file leaves open, and the error without them."""

import fnmatch
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainrt.graph import escape_text

_NAMES_SHOWN = 20
_KIND_ARGUMENTS = ("parameters", "buffers")
_SHARING_ARGUMENTS = ("tied", "untied")

type Patterns = str | Sequence[str]


class Question(NamedTuple):
    """Why tensors are ambiguous, and the arguments that decide."""

    reason: str
    arguments: tuple[str, ...]


PARAMETER_OR_BUFFER = Question("may be trained or fixed", _KIND_ARGUMENTS)
CONSTANT_NODE = Question("are in Constant nodes, and may be trained or fixed", _KIND_ARGUMENTS)
FOLDED_PARAMETER = Question(
    "were computed from parameters by ops that the exporter folded (optimize=False keeps them), so "
    "they can only be trained as new parameters or stay fixed",
    _KIND_ARGUMENTS,
)
MASKED_WEIGHT = Question(
    "have many zeros, which may be a mask that the exporter folded in and that training would lose",
    _KIND_ARGUMENTS,
)
REMOVED_PARAMETER = Question(
    "are parameters that the exporter removed, as it does a factor 1 or a term 0 (optimize=False "
    "keeps them), so they can only stay fixed",
    ("buffers",),
)
MERGED_LAYERS = Question(
    "belong to layers that the exporter merged with equal layers on the same input (optimize=False "
    "keeps them apart), so they can only be trained as one layer or stay fixed",
    ("tied", "buffers"),
)
TIED_OR_EQUAL = Question(
    "are read by several layers, which may share one weight or have equal ones", _SHARING_ARGUMENTS
)


class AmbiguousWeightsError(ValueError):
    """`tensors` lists the names of the ambiguous tensors under each question."""

    def __init__(self, action: str, tensors: dict[Question, list[str]]) -> None:
        super().__init__(action, tensors)
        self.action, self.tensors = action, tensors

    def __str__(self) -> str:
        return f"{self.action}: {self.format_questions('{}=[...]'.format)}"

    def format_questions(self, format_argument: Callable[[str], str]) -> str:
        lines = ["the file does not determine how these tensors train:"]
        for (reason, arguments), names in self.tensors.items():
            hidden_count = len(names) - _NAMES_SHOWN
            more = f" and {hidden_count} more" if hidden_count > 0 else ""
            options = " or ".join(map(format_argument, arguments))
            lines.append(f"  {names[:_NAMES_SHOWN]}{more} {reason}; name each in {options}")
        return "\n".join(lines)


class Choices:
    def __init__(self, action: str, **patterns: Any) -> None:
        self._action = action
        self._patterns = {name: _check_patterns(name, given) for name, given in patterns.items()}
        self._matched: set[tuple[str, str]] = set()
        self._undecided: dict[Question, dict[str, None]] = {}

    def get_kind(self, name: str, *, is_scalar: bool = False) -> str | None:
        """A wildcard does not match a scalar, since most scalars are constants of a formula."""
        argument = self._match_argument(name, _KIND_ARGUMENTS, allows_wildcards=not is_scalar)
        return argument and argument.removesuffix("s")

    def is_tied(self, name: str) -> bool | None:
        argument = self._match_argument(name, _SHARING_ARGUMENTS, allows_wildcards=True)
        return None if argument is None else argument == "tied"

    def decide_kind(self, name: str, question: Question) -> str:
        """Notes the question if no argument answers it."""
        if kind := self.get_kind(name):
            return kind
        self.add_question(name, question)
        return "buffer"

    def add_question(self, name: str, question: Question) -> None:
        self._undecided.setdefault(question, {})[name] = None

    def raise_if_undecided(self) -> None:
        for argument, patterns in self._patterns.items():
            for pattern in patterns:
                if (argument, pattern) not in self._matched:
                    raise ValueError(
                        f"{self._action}: the pattern {pattern!r} in {argument} matches no "
                        "floating-point tensor that it could apply to; use the names in the file"
                    )
        if self._undecided:
            tensors = {question: list(names) for question, names in self._undecided.items()}
            raise AmbiguousWeightsError(self._action, tensors)

    def _match_argument(
        self, name: str, arguments: Sequence[str], *, allows_wildcards: bool
    ) -> str | None:
        """An exact name takes precedence over a wildcard."""
        matches = [
            (argument, pattern)
            for argument in arguments
            for pattern in self._patterns[argument]
            if pattern == name or (allows_wildcards and fnmatch.fnmatchcase(name, pattern))
        ]
        self._matched.update(matches)
        exact = [match for match in matches if match[1] == name]
        chosen = {argument for argument, _ in exact or matches}
        if len(chosen) > 1:
            raise ValueError(
                f"{self._action}: the tensor '{escape_text(name)}' matches both "
                f"{' and '.join(arguments)}; give its exact name in one of them"
            )
        return next(iter(chosen), None)


def _check_patterns(argument: str, patterns: Any) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple | set) or not all(type(p) is str for p in patterns):
        raise TypeError(
            f"from_onnx: expected {argument} to be a name, a pattern or a list of them, got "
            f"{patterns!r}"
        )
    return list(patterns)
