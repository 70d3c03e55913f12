"""Dropout."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.aliasing import inherit_layout
from trainrt.frontend.functions.creation import rand_like
from trainrt.frontend.inference import traceable
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_tensor, float_value, wrap
from trainrt.nn.checks import check_probability
from trainrt.ops import pointwise


@traceable
def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p)."""
    check_probability("dropout", "p", p)
    x = as_tensor(input)
    if not training or p == 0:
        return x
    with as_one_op("dropout"):
        scale = as_tensor(1 / (1 - p) if p < 1 else 0.0)
        operands = (float_value(x, "dropout"), rand_like(x).value, as_tensor(p).float().value)
        result = inherit_layout(wrap(pointwise.apply("drop", *operands)), [x]) * scale
    return x.copy_(result) if inplace else result
