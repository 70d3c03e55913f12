"""Convolutional layers."""

import math
from typing import Any, ClassVar

from trainrt.frontend import Tensor
from trainrt.frontend.state import Parameter
from trainrt.frontend.values import as_tensor
from trainrt.nn.checks import check_factory_arguments, check_sizes
from trainrt.nn.functional.convolution import (
    PADDING_MODES,
    conv_transpose,
    convolve,
    padding_amounts,
)
from trainrt.nn.functional.images import per_axis
from trainrt.nn.module import Module, new_parameter


class _ConvolutionLayer(Module):
    axes: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        check_factory_arguments(name, device, dtype)
        check_sizes(name, 1, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: expected groups to divide in_channels ({in_channels}) and out_channels "
                f"({out_channels}), got {groups}"
            )
        modes = PADDING_MODES[:1] if self.transposed else PADDING_MODES
        if padding_mode not in modes:
            raise ValueError(
                f"{name}: expected a padding_mode out of {modes}, got {padding_mode!r}"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self.axes)
        self.stride = per_axis(name, "stride", stride, self.axes)
        named = isinstance(padding, str) and not self.transposed
        self.padding = padding if named else per_axis(name, "padding", padding, self.axes, 0)
        padding_amounts(name, padding, self.kernel_size, self.stride)  # refuses a wrong name now
        self.dilation = per_axis(name, "dilation", dilation, self.axes)
        self.groups = groups
        self.padding_mode = padding_mode
        outer, inner = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        self._reserve_names(Parameter, "weight", "bias")
        self.weight = new_parameter(outer, inner // groups, *self.kernel_size)
        self.bias = new_parameter(out_channels) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.weight, self.bias:
            if parameter is not None:
                parameter.uniform_(-bound, bound)

    def extra_repr(self) -> str:
        text = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        zeros, ones = (0,) * self.axes, (1,) * self.axes
        defaults = {"stride": None, "padding": zeros, "dilation": ones, "output_padding": zeros}
        for name, default in {**defaults, "groups": 1, "padding_mode": "zeros"}.items():
            if (setting := getattr(self, name, default)) != default:
                text += f", {name}={setting}"
        return text + ", bias=False" * (self.bias is None)


class _Convolution(_ConvolutionLayer):
    def forward(self, input: Any) -> Tensor:
        settings = (self.stride, self.padding, self.dilation, self.groups, self.padding_mode)
        return convolve(self.axes, input, self.weight, self.bias, *settings)


class Conv1d(_Convolution):
    """[N, in_channels, L] to [N, out_channels, Q]."""

    axes = 1


class Conv2d(_Convolution):
    """[N, in_channels, H, W] to [N, out_channels, P, Q]."""

    axes = 2


class _TransposedConvolution(_ConvolutionLayer):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = (stride, padding, dilation, groups, bias, padding_mode, device, dtype)
        super().__init__(in_channels, out_channels, kernel_size, *settings)
        name = type(self).__name__
        self.output_padding = per_axis(name, "output_padding", output_padding, self.axes, 0)

    def forward(self, input: Any, output_size: Any = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._extra(input, output_size)
        settings = (self.stride, self.padding, extra, self.groups, self.dilation)
        return conv_transpose(self.axes, input, self.weight, self.bias, *settings)

    def _extra(self, input: Any, output_size: Any) -> tuple[int, ...]:
        """The output_padding that gives this size."""
        x, wanted = as_tensor(input), [int(n) for n in output_size[-self.axes :]]
        settings = (self.kernel_size, self.stride, self.padding, self.dilation)
        least = [
            (int(n) - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1
            for n, kernel, stride, padding, dilation in zip(
                x.shape[-self.axes :], *settings, strict=False
            )
        ]
        extra = tuple(size - smallest for size, smallest in zip(wanted, least, strict=False))
        pairs = zip(extra, self.stride, strict=False)
        if len(extra) != self.axes or not all(0 <= more < stride for more, stride in pairs):
            raise x.value.graph.error(
                type(self).__name__,
                f"expected an output_size of {least} or less than a stride more, got {wanted}",
            )
        return extra


class ConvTranspose1d(_TransposedConvolution):
    axes = 1


class ConvTranspose2d(_TransposedConvolution):
    axes = 2
