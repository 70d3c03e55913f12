"""Names for a file's inputs and outputs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from trainrt.frontend import trees
from trainrt.interop.from_onnx import OnnxModule
from trainrt.interop.signatures import get_signature


def input_names_of(forward: Callable[..., Any], structure: Any) -> list[str]:
    """After the arguments of `forward`. `structure` is that of (args, kwargs)."""
    (_, _, positional), keywords = structure[2]
    declared = [
        parameter.name
        for parameter in get_signature(forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    numbered = ["input"] if len(positional) == 1 else [f"input_{n}" for n in range(len(positional))]
    names = declared + numbered[len(declared) :]
    paths = [path for pair in zip(positional, names, strict=False) for path in _paths(*pair)]
    return [*paths, *_paths(keywords, "")]


def output_names_of(structure: Any) -> list[str]:
    """After the keys of a dict or the fields of a named tuple, and otherwise by position."""
    return list(_paths(structure, "" if _keys(structure) else "output"))


def imported_names(model: Any, attribute: str, defaults: list[str]) -> list[str]:
    """A model that came from a file keeps that file's names. Those passed by keyword come last."""
    if not isinstance(model, OnnxModule):
        return defaults
    names: list[str] = getattr(model, attribute)
    return [d if d in names else name for d, name in zip(defaults, names, strict=True)]


def chosen_names(
    what: str, given: Sequence[str] | None, defaults: list[str], taken: Collection[str]
) -> list[str]:
    names: list[str] = []
    if given is None:
        for name in defaults:
            while name in taken or name in names or not name:
                name += "_"
            names.append(name)
        return names
    if not isinstance(given, list | tuple) or not all(isinstance(n, str) and n for n in given):
        raise TypeError(
            f"to_onnx: expected {what} to be a list of non-empty strings, got {given!r}"
        )
    if len(given) != len(defaults):
        raise ValueError(
            f"to_onnx: expected {len(defaults)} {what}, in place of {defaults}, got {list(given)}"
        )
    for name in given:
        if name in taken or name in names:
            raise ValueError(
                f"to_onnx: '{name}' in {what} already names an input, an output, a parameter or a "
                "buffer; choose another name"
            )
        names.append(name)
    return names


def _keys(structure: Any) -> Sequence[Any] | None:
    is_container = isinstance(structure, tuple) and len(structure) == 3
    return structure[1] or getattr(structure[0], "_fields", None) if is_container else None


def _paths(structure: Any, prefix: str) -> Iterator[str]:
    if structure is trees.LEAF:
        yield prefix
    elif isinstance(structure, tuple) and len(structure) == 3:
        children = structure[2]
        for key, child in zip(_keys(structure) or range(len(children)), children, strict=True):
            yield from _paths(child, f"{prefix}_{key}" if prefix else str(key))
