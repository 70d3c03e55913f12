"""Recognizes PyTorch's objects in ported code, without importing PyTorch."""

import sys
from typing import Any


def get_torch() -> Any:
    """The `torch` module if it has been imported, and otherwise None."""
    return sys.modules.get("torch")


def is_torch_tensor(item: Any) -> bool:
    return isinstance(item, getattr(get_torch(), "Tensor", ()))


def reject_torch_member(name: str, member: Any) -> None:
    """A trainrt module would not train, save or switch the mode of such a member."""
    torch_nn = sys.modules.get("torch.nn")
    if isinstance(member, getattr(torch_nn, "Parameter", ())):
        raise TypeError(
            f"'{name}': expected a trainrt.nn.Parameter, got a torch.nn.Parameter, which trainrt "
            "cannot train or save; wrap its data in trainrt.nn.Parameter"
        )
    if isinstance(member, getattr(torch_nn, "Module", ())):
        raise TypeError(
            f"'{name}': expected a trainrt.nn.Module, got a torch.nn.Module "
            f"({type(member).__name__}), which trainrt cannot train or save; use the layer from "
            "trainrt.nn, or convert it with trainrt.from_torch"
        )


def make_torch_function_error(function: Any) -> TypeError:
    name = getattr(function, "__name__", repr(function))
    return TypeError(
        f"PyTorch's '{name}' was called on a trainrt tensor; use the function or layer of that "
        "name from trainrt, trainrt.nn or trainrt.nn.functional. Convert a torch.nn.Module with "
        "trainrt.from_torch, and pass a parameter to PyTorch as torch.tensor(parameter.numpy())"
    )
