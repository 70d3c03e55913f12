"""Normalisation layers."""

import numbers
from typing import Any

import numpy as np

from trainrt.frontend import Tensor
from trainrt.frontend.state import Buffer, Parameter
from trainrt.frontend.values import value_of
from trainrt.nn import functional as F
from trainrt.nn.checks import check_factory_arguments, check_probability, check_sizes
from trainrt.nn.module import Module, new_parameter


class Normalization(Module):
    """A layer that ends with an optional scale and shift."""

    def __init__(self, shape: tuple[int, ...], eps: float, weight: bool, bias: bool) -> None:
        super().__init__()
        if not eps >= 0:
            raise ValueError(f"{type(self).__name__}: expected a non-negative eps, got {eps}")
        self.eps = eps
        self._reserve_names(Parameter, "weight", "bias")
        self.weight = new_parameter(*shape).fill_(1) if weight else None
        self.bias = new_parameter(*shape) if weight and bias else None

    def reset_parameters(self) -> None:
        for parameter, start in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                parameter.fill_(start)


def _checked_shape(what: str, normalized_shape: Any) -> tuple[Any, ...]:
    single = isinstance(normalized_shape, numbers.Number)
    shape = (normalized_shape,) if single else tuple(normalized_shape)
    for size in shape:
        check_sizes(what, normalized_shape=size)
    return shape


class LayerNorm(Normalization):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        check_factory_arguments("LayerNorm", device, dtype)
        shape = _checked_shape("LayerNorm", normalized_shape)
        super().__init__(shape, eps, elementwise_affine, bias)
        self.normalized_shape = shape
        self.elementwise_affine = elementwise_affine

    def forward(self, input: Any) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        )


class RMSNorm(Normalization):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        check_factory_arguments("RMSNorm", device, dtype)
        shape = _checked_shape("RMSNorm", normalized_shape)
        eps = float(np.finfo(np.float32).eps) if eps is None else eps
        super().__init__(shape, eps, elementwise_affine, bias=False)
        self.normalized_shape = shape
        self.elementwise_affine = elementwise_affine

    def forward(self, input: Any) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    extra_repr = LayerNorm.extra_repr


class BatchNorm(Normalization):
    """The base of the BatchNorm layers, which differ in the inputs that they accept."""

    layouts: tuple[str, ...]  # a letter for each axis
    _added_keys = ("num_batches_tracked",)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        name = type(self).__name__
        check_factory_arguments(name, device, dtype)
        check_sizes(name, 1, num_features=num_features)
        if momentum is not None:
            check_probability(name, "momentum", momentum)
        super().__init__((num_features,), eps, affine, bias)
        self.num_features = num_features
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        self._reserve_names(Buffer, "running_mean", "running_var", "num_batches_tracked")
        self.running_mean = Buffer(np.zeros(num_features)) if track_running_stats else None
        self.running_var = Buffer(np.ones(num_features)) if track_running_stats else None
        self.num_batches_tracked = Buffer(0) if track_running_stats else None

    def reset_running_stats(self) -> None:
        starts = (self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)
        for buffer, start in starts:
            if buffer is not None:
                buffer.fill_(start)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Any) -> Tensor:
        x = value_of(input)
        if x.rank not in map(len, self.layouts):
            expected = " or ".join(f"[{', '.join(layout)}]" for layout in self.layouts)
            raise x.graph.error("batch_norm", f"expected an input {expected}, got shape {x.sizes}")
        momentum: Any = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            batches = self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / batches
        uses_running = self.track_running_stats or not self.training
        mean, variance = (self.running_mean, self.running_var) if uses_running else (None, None)
        training = self.training or mean is None
        return F.batch_norm(
            input, mean, variance, self.weight, self.bias, training, momentum, self.eps
        )

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={self.affine}, track_running_stats={self.track_running_stats}"
        )


class BatchNorm1d(BatchNorm):
    layouts = ("NC", "NCL")
