"""Normalisation and dropout layers that work on the channels of [N, C, ...]."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.nn.checks import check_factory_arguments, check_sizes
from trainrt.nn.functional import image_norms
from trainrt.nn.modules.dropout import Dropout
from trainrt.nn.modules.normalization import BatchNorm, Normalization
from trainrt.nn.modules.stateless import Stateless


class BatchNorm2d(BatchNorm):
    layouts = ("NCHW",)


class GroupNorm(Normalization):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        check_factory_arguments("GroupNorm", device, dtype)
        check_sizes("GroupNorm", 1, num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: expected num_groups to divide {num_channels}, got {num_groups}"
            )
        super().__init__((num_channels,), eps, affine, bias)
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.affine = affine

    def forward(self, input: Any) -> Tensor:
        return image_norms.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"


class LocalResponseNorm(Stateless):
    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        check_sizes("LocalResponseNorm", 1, size=size)
        self.size = size
        self.alpha = alpha
        self.beta = beta
        self.k = k

    def forward(self, input: Any) -> Tensor:
        return image_norms.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class Dropout1d(Dropout):
    def forward(self, input: Any) -> Tensor:
        return image_norms.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    def forward(self, input: Any) -> Tensor:
        return image_norms.dropout2d(input, self.p, self.training, self.inplace)
