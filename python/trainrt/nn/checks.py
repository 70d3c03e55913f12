"""Checks of the arguments that many layers take."""

from typing import Any

from trainrt.frontend.arrays import parse_dtype, require_cpu
from trainrt.frontend.values import is_number
from trainrt.graph import DType


def check_factory_arguments(what: str, device: Any, dtype: Any) -> None:
    """PyTorch's `device` and `dtype` arguments, which have one possible value each."""
    require_cpu(device, what)
    if dtype is not None and (
        parse_dtype(dtype, what) is not DType.FLOAT32 or "32" not in str(dtype)
    ):
        raise ValueError(f"{what}: parameters are float32, got dtype {dtype!r}; leave dtype out")


def check_sizes(what: str, least: int = 0, **sizes: Any) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or isinstance(size, bool):
            raise TypeError(f"{what}: expected an integer as {name}, got {size!r}")
        if size < least:
            raise ValueError(f"{what}: expected {name} to be at least {least}, got {size}")


def check_probability(what: str, name: str, p: Any) -> None:
    if not is_number(p) or isinstance(p, bool) or not 0 <= p <= 1:
        raise ValueError(f"{what}: expected {name} between 0 and 1, got {p!r}")
