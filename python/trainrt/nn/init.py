"""Fills parameters and buffers in place, as `torch.nn.init` does."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trainrt.frontend.state import DetachedAlias, StoredTensor
from trainrt.frontend.state_views import StateView, WritableState
from trainrt.frontend.trace import current
from trainrt.runtime import random

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]


_CHUNK_LENGTH = 1 << 16  # elements drawn at a time, which bounds the temporary arrays
_LINEAR = ["linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = {
    **dict.fromkeys(_LINEAR, 1.0),
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


type _Writable = StoredTensor | StateView


def _initializer[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Checks that a write to `tensor` reaches a model. `parameter.data` stands for `parameter`."""
    name = function.__name__

    @functools.wraps(function)
    def initialize(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if current.trace:
            raise RuntimeError(f"{name}: cannot initialise inside traced code; do it in __init__")
        if not (isinstance(tensor, WritableState) and tensor.has_storage):
            raise TypeError(
                f"{name}: expected an nn.Parameter, a buffer or a view of one, got "
                f"{type(tensor).__name__}; wrap an array in nn.Parameter first, and write to "
                "scattered rows with weight[rows] = values"
            )
        source: Any = tensor.source if isinstance(tensor, DetachedAlias) else tensor
        return function(*(source, *args), **kwargs)

    return initialize  # type: ignore[return-value]


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """`param` is the negative slope of "leaky_relu"."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"calculate_gain: expected one of {known}, got {nonlinearity!r}")
    return _GAINS[nonlinearity]


@_initializer
def constant_[State: _Writable](tensor: State, val: float) -> State:
    tensor.fill_(val)
    return tensor


@_initializer
def zeros_[State: _Writable](tensor: State) -> State:
    tensor.fill_(0)
    return tensor


@_initializer
def ones_[State: _Writable](tensor: State) -> State:
    tensor.fill_(1)
    return tensor


@_initializer
def eye_[State: _Writable](tensor: State) -> State:
    _shape("eye_", tensor, least=2, most=2)
    tensor.zero_()
    with tensor.open_for_write() as weight:
        np.fill_diagonal(weight, 1)
    return tensor


@_initializer
def dirac_[State: _Writable](tensor: State, groups: int = 1) -> State:
    """A convolution's weight that passes its channels through."""
    outputs, _, *window = _shape("dirac_", tensor, least=3, most=5)
    if groups < 1 or outputs % groups:
        raise ValueError(f"dirac_: expected groups that divide {outputs} channels, got {groups}")
    tensor.zero_()
    with tensor.open_for_write() as weight:
        for block in np.split(weight[..., *[size // 2 for size in window]], groups):
            np.fill_diagonal(block, 1)
    return tensor


@_initializer
def uniform_[State: _Writable](tensor: State, a: float = 0.0, b: float = 1.0) -> State:
    if not a <= b:
        raise ValueError(f"uniform_: expected a <= b, got {a} and {b}")
    tensor.uniform_(a, b)
    return tensor


@_initializer
def normal_[State: _Writable](tensor: State, mean: float = 0.0, std: float = 1.0) -> State:
    if not std >= 0:
        raise ValueError(f"normal_: expected a non-negative std, got {std}")
    tensor.normal_(mean, std)
    return tensor


@_initializer
def trunc_normal_[State: _Writable](
    tensor: State, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> State:
    """A normal distribution, given that the value lies between `a` and `b`."""
    count = math.prod(_shape("trunc_normal_", tensor))
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: expected std > 0 and a < b, got {std}, {a} and {b}")
    with tensor.open_for_write() as weight:
        for start in range(0, count, _CHUNK_LENGTH):
            length = min(_CHUNK_LENGTH, count - start)
            draws = _truncated_normal(length, (a - mean) / std, (b - mean) / std)
            weight.flat[start : start + length] = (mean + std * draws).clip(a, b)
    return tensor


@_initializer
def xavier_uniform_[State: _Writable](tensor: State, gain: float = 1.0) -> State:
    bound = math.sqrt(3) * _deviation("xavier_uniform_", tensor, gain)
    tensor.uniform_(-bound, bound)
    return tensor


@_initializer
def xavier_normal_[State: _Writable](tensor: State, gain: float = 1.0) -> State:
    return normal_(tensor, 0, _deviation("xavier_normal_", tensor, gain))


@_initializer
def kaiming_uniform_[State: _Writable](
    tensor: State, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> State:
    gain = calculate_gain(nonlinearity, a)
    bound = math.sqrt(3) * _deviation("kaiming_uniform_", tensor, gain, mode)
    tensor.uniform_(-bound, bound)
    return tensor


@_initializer
def kaiming_normal_[State: _Writable](
    tensor: State, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> State:
    gain = calculate_gain(nonlinearity, a)
    return normal_(tensor, 0, _deviation("kaiming_normal_", tensor, gain, mode))


@_initializer
def orthogonal_[State: _Writable](tensor: State, gain: float = 1) -> State:
    """Orthonormal rows or columns, whichever are fewer. Axes after the first count as one."""
    rows, *rest = shape = _shape("orthogonal_", tensor, least=2)
    columns = math.prod(rest)
    tall = random.next_generator().standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(tall)
    q *= np.sign(np.diag(r))  # QR's own choice of signs is not uniform
    tensor.copy_(gain * (q if rows >= columns else q.T).reshape(shape))
    return tensor


@_initializer
def sparse_[State: _Writable](tensor: State, sparsity: float, std: float = 0.01) -> State:
    """Normal, with that fraction of each column set to zero."""
    shape = _shape("sparse_", tensor, least=2, most=2)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparse_: expected sparsity between 0 and 1, got {sparsity}")
    generator = random.next_generator()
    with normal_(tensor, 0, std).open_for_write() as weight:
        weight[: math.ceil(sparsity * shape[0])] = 0
        generator.permuted(weight, axis=0, out=weight)
    return tensor


def _shape(what: str, tensor: Any, least: int = 0, most: float = math.inf) -> tuple[int, ...]:
    if not least <= tensor.ndim <= most:
        span = f"at least {least}" if most == math.inf else f"{least} to {most}"
        expected = least if least == most else span
        raise ValueError(f"{what}: expected {expected} axes, got shape {tuple(tensor.shape)}")
    return tuple(tensor.shape)


def _deviation(what: str, tensor: Any, gain: float, mode: str | None = None) -> float:
    """gain / sqrt(fan). Without a mode, the fan is the mean of the two."""
    outputs, inputs, *window = _shape(what, tensor, least=2)
    fans = {"fan_in": inputs, "fan_out": outputs, None: (inputs + outputs) / 2}
    if mode not in fans:
        raise ValueError(f"{what}: expected mode 'fan_in' or 'fan_out', got {mode!r}")
    return gain / math.sqrt(fans[mode] * math.prod(window) or 1)


def _truncated_normal(count: int, low: float, high: float) -> Any:
    """Rejection sampling, from a proposal of which a good share is accepted for any interval."""
    if high < 0:
        return -_truncated_normal(count, -high, -low)
    generator, draws = random.next_generator(), np.empty(0)
    peak = max(low, 0)
    while missing := count - len(draws):
        if (high - low) * max(peak, 1) < 2:
            x = generator.uniform(low, high, missing)
            log_odds = (peak**2 - x**2) / 2
        elif low > 1:
            x = low + generator.exponential(1 / low, missing)
            log_odds = -((x - low) ** 2) / 2
        else:
            x = generator.standard_normal(missing)
            log_odds = np.zeros(missing)
        accepted = (low <= x) & (x <= high) & (generator.random(missing) < np.exp(log_odds))
        draws = np.concatenate([draws, x[accepted]])
    return draws
