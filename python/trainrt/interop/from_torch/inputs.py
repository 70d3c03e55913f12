"""Matches the arguments of a call with those of the example."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainrt.frontend import Tensor
from trainrt.frontend.values import as_tensor
from trainrt.interop.from_torch.program import Input, Path, Signature


def bind(
    positional: Sequence[str], defaults: Mapping[str, Any], args: Any, kwargs: Mapping[str, Any]
) -> dict[Path, Any]:
    """Every tensor and setting in the arguments, by where it is."""
    named = {positional[i] if i < len(positional) else f"args[{i}]": a for i, a in enumerate(args)}
    for name in named.keys() & kwargs.keys():
        raise TypeError(f"forward got '{name}' both by position and by keyword")
    arguments = {**defaults, **named, **kwargs}
    return dict(pair for name, item in arguments.items() for pair in _leaves((name,), item))


def spelled(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def matched(signature: Signature, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors of a call, in the example's order."""
    given = bind(signature.positional, signature.defaults, args, kwargs)
    tensors = [_tensor(expected, given.pop(expected.path, None)) for expected in signature.tensors]
    for path in {**given, **signature.settings}:
        value, expected = given.get(path), signature.settings.get(path)
        if isinstance(value, Tensor | np.ndarray) or value != expected:
            raise TypeError(
                f"the model was imported with {spelled(path)}={expected!r}, but got {value!r}; "
                "pass what the example did, or call from_torch with an example like this call"
            )
    return tensors


def _leaves(path: Path, item: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(item, Mapping | tuple | list):
        for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _leaves((*path, key), child)
    else:
        yield path, item


def _tensor(expected: Input, given: Any) -> Tensor:
    start = f"the model was imported with {spelled(expected.path)} as a tensor"
    if given is None:
        raise TypeError(f"{start}, but got none; pass it, or import with an example that lacks it")
    tensor = as_tensor(given)
    if tensor.ndim != expected.rank:
        raise ValueError(
            f"{start} with {expected.rank} axes, but got shape {tuple(tensor.shape)}; reshape it"
        )
    if not np.can_cast(tensor.dtype, expected.dtype, "same_kind"):
        raise TypeError(
            f"{start} of {expected.dtype}, but got {tensor.dtype}; convert it with "
            f".astype('{expected.dtype}')"
        )
    return tensor.to(dtype=expected.dtype)
