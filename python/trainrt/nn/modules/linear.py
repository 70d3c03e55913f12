"""Linear layers, embeddings, and layers that only reshape."""

import math
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import shapes
from trainrt.frontend.state import Parameter
from trainrt.nn import functional as F
from trainrt.nn.checks import check_factory_arguments, check_sizes
from trainrt.nn.functional.linear import padding_row
from trainrt.nn.module import Module, new_parameter


class Identity(Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim = start_dim
        self.end_dim = end_dim

    def forward(self, input: Any) -> Tensor:
        return shapes.flatten(input, self.start_dim, self.end_dim)


class Linear(Module):
    """[..., in_features] to [..., out_features]."""

    fan_in_fan_out = False  # whether `weight` is stored as [in_features, out_features]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        check_factory_arguments("Linear", device, dtype)
        check_sizes("Linear", in_features=in_features, out_features=out_features)
        self.in_features = in_features
        self.out_features = out_features
        self._reserve_names(Parameter, "weight", "bias")
        self.weight = new_parameter(out_features, in_features)
        self.bias = new_parameter(out_features) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        for parameter in self.weight, self.bias:
            if parameter is not None:
                parameter.uniform_(-bound, bound)

    def forward(self, input: Any) -> Tensor:
        return F.linear(input, self.weight.T if self.fan_in_fan_out else self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class TransposedLinear(Linear):
    """A Linear whose weight is [in_features, out_features], as in GPT-2's checkpoints."""

    fan_in_fan_out = True

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self.weight = Parameter(self.weight.numpy().T)


class Embedding(Module):
    """Integer indices [...] to vectors [..., embedding_dim]."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        check_factory_arguments("Embedding", device, dtype)
        check_sizes("Embedding", num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        self.weight = new_parameter(num_embeddings, embedding_dim)
        self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None
    ) -> Embedding:
        weight = Parameter(embeddings, requires_grad=not freeze)
        if weight.ndim != 2:
            raise ValueError(f"Embedding: expected embeddings with 2 axes, got {weight.shape}")
        layer = cls(0, weight.shape[1])
        layer.num_embeddings, layer.weight = weight.shape[0], weight
        layer.padding_idx = padding_row(padding_idx, layer.num_embeddings)
        return layer

    def reset_parameters(self) -> None:
        self.weight.normal_()
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def forward(self, input: Any) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
