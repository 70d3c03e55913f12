"""Reads a function's parameters without evaluating its annotations."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """An annotation may use a name that is imported only under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=Format.STRING)
