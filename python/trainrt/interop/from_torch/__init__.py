"""Imports PyTorch modules through torch.export, and copies trained weights back.

Importing:  `layers` (the module tree) -> `capture` (one export for each mode) -> `translate`
            (graph to steps) and `conditions` (the sizes that it holds for) -> `modes` (merged).
Running:    `module` checks a call with `inputs`, and `interpreter` runs the `program` on `ops`.

Only the first group uses PyTorch, and none of either is loaded before it is needed.
"""

from typing import Any

from trainrt.nn import Module


def from_torch(module: Any, example_inputs: Any) -> Module:
    """A trainrt module that computes what the PyTorch `module` does, on a copy of its state.

    `example_inputs` is a tuple of positional arguments or a dict of keyword arguments. Later calls
    pass the same arguments, in any sizes that the model's code treats alike.
    """
    _require_torch_module("from_torch", module)
    from trainrt.interop.from_torch.importer import import_module

    return import_module(module, example_inputs)


def copy_to_torch(model: Module, module: Any) -> None:
    """Copy the parameters and buffers of `model` into the PyTorch `module`: all, or none."""
    if not isinstance(model, Module):
        raise TypeError(
            f"copy_to_torch: expected trainrt's nn.Module first, got {type(model).__name__}; call "
            "it as copy_to_torch(model, torch_module)"
        )
    _require_torch_module("copy_to_torch", module)
    from trainrt.interop.from_torch.weights import copy_state

    copy_state(model, module)


def _require_torch_module(what: str, module: Any) -> None:
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"{what} needs PyTorch; run: pip install 'trainrt[torch]'") from error
    if not isinstance(module, torch.nn.Module):
        kind = type(module)
        raise TypeError(
            f"{what}: expected a torch.nn.Module, got {kind.__module__}.{kind.__qualname__}"
        )
