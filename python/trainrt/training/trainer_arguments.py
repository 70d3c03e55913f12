"""Validates the arguments of a Trainer, which are also its attributes."""

import sys
from typing import Any

from trainrt.nn import Module
from trainrt.optim import Optimizer
from trainrt.optim.checks import one_of, real_number, whole_number
from trainrt.optim.lr_scheduler import LRScheduler


def check_argument(name: str, value: Any) -> None:
    def require(condition: bool, expected: str) -> None:
        kind = type(getattr(value, "__self__", value))
        from_torch = any(base.__module__.startswith("torch.") for base in kind.__mro__)
        if not condition or from_torch:
            raise TypeError(
                f"Trainer: expected {name} to be {expected}, got {kind.__module__}.{kind.__name__}"
                + "; that is PyTorch's, so import it from trainrt instead" * from_torch
            )

    if name == "model":
        require(isinstance(getattr(value, "__self__", value), Module), "an nn.Module or its method")
    elif name == "loss_fn":
        require(callable(value), "a function of (output, y)")
        if isinstance(value, type):
            raise TypeError(f"Trainer: loss_fn is a class; pass {value.__name__}() instead")
        if str(getattr(value, "__module__", "")).startswith("torch."):
            raise TypeError("Trainer: loss_fn is PyTorch's; use trainrt.nn.functional instead")
    elif name == "optimizer":
        require(isinstance(value, Optimizer), "an optimizer from trainrt.optim")
        value.reject_overrides()
    elif name == "scheduler" and value is not None:
        require(isinstance(value, LRScheduler), "a scheduler from trainrt.optim.lr_scheduler")
    elif name == "clip_grad_norm" and value is not None:
        real_number("Trainer", name, value, positive=True)
    elif name == "accumulate":
        whole_number("Trainer", name, value)
    elif name == "memory_budget" and value is not None:
        real_number("Trainer", "memory_budget, in bytes,", value, positive=True)
    elif name == "kernels":
        one_of("Trainer", name, value, "auto", "onednn")
    elif name == "comm" and value is not None:
        mpi = sys.modules.get("mpi4py.MPI")  # whoever has a communicator has imported it
        is_usable = mpi is not None and isinstance(value, mpi.Intracomm) and bool(value)
        require(is_usable, "an mpi4py communicator, such as MPI.COMM_WORLD")
