"""Dropout as a layer."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.nn import functional as F
from trainrt.nn.checks import check_probability
from trainrt.nn.modules.stateless import Stateless


class Dropout(Stateless):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability("Dropout", "p", p)
        self.p = p
        self.inplace = inplace

    def forward(self, input: Any) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)
