"""Low-rank adaptation of a linear layer."""

import math
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.state import Parameter
from trainrt.frontend.values import is_number
from trainrt.nn import functional as F
from trainrt.nn import init
from trainrt.nn.checks import check_probability, check_sizes
from trainrt.nn.module import Module, new_parameter
from trainrt.nn.modules.linear import Linear, TransposedLinear


class LoRALinear(Module):
    """`base(x) + alpha / rank * dropout(x) @ lora_A.T @ lora_B.T`.

    It shares the base's `weight` and `bias`, under the same names. `lora_B` starts at zero, so at
    first it computes what the base does. `alpha` defaults to `rank`.
    """

    def __init__(
        self, base: Linear, rank: int = 8, alpha: float | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if not isinstance(base, Linear):
            raise TypeError(f"LoRALinear: expected an nn.Linear, got {type(base).__name__}")
        check_sizes("LoRALinear", 1, rank=rank)
        check_probability("LoRALinear", "dropout", dropout)
        alpha = rank if alpha is None else alpha
        if not is_number(alpha) or not math.isfinite(alpha):
            raise ValueError(f"LoRALinear: expected a finite number as alpha, got {alpha!r}")
        self.training = base.training
        self.in_features = base.in_features
        self.out_features = base.out_features
        self.rank = rank
        self.alpha = alpha
        self.dropout = dropout
        self.fan_in_fan_out = base.fan_in_fan_out
        self.weight = base.weight
        self.bias = base.bias
        self.lora_A = init.kaiming_uniform_(new_parameter(rank, base.in_features), a=math.sqrt(5))
        self.lora_B = new_parameter(base.out_features, rank)

    def forward(self, input: Any) -> Tensor:
        # Scaled where it is narrowest.
        narrow = F.linear(F.dropout(input, self.dropout, self.training), self.lora_A)
        change = F.linear(narrow * (self.alpha / self.rank), self.lora_B)
        weight = self.weight.T if self.fan_in_fan_out else self.weight
        return F.linear(input, weight, self.bias) + change

    def merged(self) -> Linear:
        """A plain layer that computes what this one does in eval mode.

        Its weight is a new parameter, so whatever is tied to the old one stays as it is.
        """
        change = self.alpha / self.rank * (self.lora_B.numpy() @ self.lora_A.numpy())
        kind, change = (TransposedLinear, change.T) if self.fan_in_fan_out else (Linear, change)
        # Made empty, so that no random numbers are drawn for weights that would be thrown away.
        layer = kind(0, 0, bias=False).train(self.training)
        layer.in_features, layer.out_features = self.in_features, self.out_features
        layer.weight = Parameter(self.weight.numpy() + change, self.weight.requires_grad)
        layer.bias = self.bias
        return layer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"rank={self.rank}, alpha={self.alpha}, dropout={self.dropout}"
        )
