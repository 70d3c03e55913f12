"""Checks of the plain arguments that schedulers, trainers and callbacks take."""

import math
from numbers import Integral, Real
from typing import Any


def whole_number(what: str, name: str, value: Any, least: int = 1) -> int:
    if type(value) is not int and (not isinstance(value, Integral) or isinstance(value, bool)):
        raise TypeError(f"{what}: expected an integer as {name}, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{what}: expected {name} to be at least {least}, got {value}")
    return int(value)


def real_number(
    what: str, name: str, value: Any, most: float = math.inf, *, positive: bool = False
) -> float:
    """A number from 0 to `most`."""
    if type(value) is not float and (not isinstance(value, Real) or isinstance(value, bool)):
        raise TypeError(f"{what}: expected a number as {name}, got {value!r}")
    number = float(value)
    if not 0 <= number <= most or (positive and number == 0):
        bounds = ("above 0" if positive else "at least 0") + f" and at most {most}" * (
            most < math.inf
        )
        raise ValueError(f"{what}: expected {name} to be {bounds}, got {value}")
    return number


def one_of(what: str, name: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(
            f"{what}: expected {' or '.join(map(repr, choices))} as {name}, got {value!r}"
        )
    return str(value)
