"""Takes what a PyTorch forward returns apart into tensors and an expression that rebuilds it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from trainrt.interop.from_torch.program import Call, Ref
from trainrt.interop.unsupported import Unsupported

PLAIN = (type(None), bool, int, float, str)


def flatten_output(output: Any, unsupported: Unsupported) -> tuple[Any, list[Any]]:
    leaves: list[Any] = []

    def each(items: Any) -> tuple[Any, ...]:
        return tuple(map(expression, items))

    def expression(item: Any) -> Any:
        if isinstance(item, torch.Tensor | torch.SymInt):
            leaves.append(item)
            return Ref(str(len(leaves) - 1))
        if isinstance(item, PLAIN):
            return item
        kind = type(item).__name__
        if dataclasses.is_dataclass(item):
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            # Hugging Face's outputs are also mappings, of the fields that are not None.
            present = item if isinstance(item, Mapping) else fields
            absent = tuple(name for name in fields if name not in present)
            return Call("record", (kind, tuple(present), absent, each(present.values())))
        if isinstance(item, tuple) and hasattr(item, "__match_args__"):
            return Call("record", (kind, item.__match_args__, (), each(item)))
        if isinstance(item, Mapping):
            return Call("dict", (each(item), each(item.values())))
        if isinstance(item, tuple | list):
            return each(item) if isinstance(item, tuple) else Call("list", (each(item),))
        unsupported.add(f"a {kind} among the results", "")
        return None

    return expression(output), leaves
