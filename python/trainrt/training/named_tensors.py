"""A trainer's parameters and buffers, under the names that checkpoints and ranks know them by."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trainrt.frontend.state import Buffer, Parameter
from trainrt.nn import Module

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer


def modules_of(trainer: Trainer) -> dict[str, Module]:
    """The model, and the loss if it is another module or a method of one."""
    model, loss = trainer.module, getattr(trainer.loss_fn, "__self__", trainer.loss_fn)
    if isinstance(loss, Module) and loss is not model:
        return {"model": model, "loss": loss}
    return {"model": model}


def tensors_of(trainer: Trainer) -> dict[str, Buffer]:
    """The model's state, the loss's if it is a module, and the optimizer's other parameters."""
    tensors = {
        f"{section}/{key}": tensor
        for section, module in modules_of(trainer).items()
        for key, tensor in module.named_state().items()
    }
    named = set(tensors.values())
    others = [parameter for parameter in trainer.optimizer.parameters() if parameter not in named]
    return tensors | {f"other/{number}": parameter for number, parameter in enumerate(others)}


def transient_of(trainer: Trainer, tensors: Mapping[str, Buffer]) -> dict[str, Buffer]:
    """The model's buffers that `tensors` leaves out. `forward` may write them all the same."""
    named = set(tensors.values())
    return {key: buffer for key, buffer in trainer.module.named_buffers() if buffer not in named}


def buffers_of(trainer: Trainer) -> dict[str, Buffer]:
    """All that is no parameter. Each rank has its own."""
    tensors = tensors_of(trainer)
    tensors = distinct(tensors | transient_of(trainer, tensors))
    return {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Parameter)}


def distinct(tensors: Mapping[str, Buffer]) -> dict[str, Buffer]:
    """Each tied tensor under its first name only."""
    first = {tensor: name for name, tensor in reversed(list(tensors.items()))}
    return {name: tensor for name, tensor in tensors.items() if first[tensor] == name}


def check_ties(tensors: Mapping[str, Buffer], arrays: Mapping[str, Any]) -> None:
    first: dict[Buffer, str] = {}
    for name in arrays:
        other = first.setdefault(tensors[name], name) if name in tensors else name
        if other != name and not np.array_equal(arrays[name], arrays[other], equal_nan=True):
            raise ValueError(
                f"'{other}' and '{name}' are tied in the model, but differ in the file; untie them"
            )
