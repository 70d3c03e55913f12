"""What each ATen op is in trainrt.

A function gets the op's required arguments by position, and by ATen's names those optional ones
that are not at their default. So an argument that its signature lacks is refused at import.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import trainrt as rt
from trainrt.frontend import Tensor
from trainrt.interop.from_torch import adapters
from trainrt.interop.from_torch.record import record
from trainrt.interop.signatures import get_signature
from trainrt.nn import functional as F

type Function = Callable[..., Any]

_AS_IN_TRAINRT = """
abs add all amax amin any arange argmax argmin argsort atan atanh bernoulli bmm cat ceil chunk
clamp clamp_max clamp_min clip clone concat cos cumsum detach diag diagonal div dot einsum empty
empty_like eq erf exp expm1 eye flatten flip floor floor_divide fmod full full_like gather ge gt
index_select isfinite isinf isnan le lerp linspace log log10 log1p log2 log_softmax logaddexp
logical_and logical_not logical_or logical_xor logsumexp lt masked_fill matmul max maximum mean
min minimum mm movedim mul multinomial nan_to_num narrow ne neg normal ones ones_like outer
permute pow rand rand_like randint randn randn_like randperm reciprocal relu remainder
repeat_interleave reshape round rsqrt scatter scatter_add sigmoid sign sin softmax sort split sqrt
square squeeze stack std sub sum t tan tanh tile topk transpose tril triu trunc unbind unflatten
unsqueeze var where zeros zeros_like
"""
_AS_IN_FUNCTIONAL = """
adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d celu conv1d conv2d conv_transpose1d
conv_transpose2d cosine_similarity elu gelu glu group_norm hardsigmoid hardswish hardtanh
layer_norm leaky_relu linear max_pool1d max_pool2d mish one_hot pad prelu relu6 rms_norm
scaled_dot_product_attention selu silu softplus
"""
_AS_METHODS = """
contiguous expand expand_as new_empty new_full new_ones new_zeros repeat reshape_as type_as
view_as
"""
_OTHER_NAMES = {
    "absolute": "abs",
    "broadcast_to": "expand",
    "concatenate": "cat",
    "lift_fresh_copy": "clone",
    "moveaxis": "movedim",
    "multiply": "mul",
    "numpy_T": "t",
    "split_with_sizes": "split",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "true_divide": "div",
    "view": "reshape",
}


def _in_place(function: Function) -> Function:
    @functools.wraps(function)
    def write(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor.copy_(function(tensor, *args, **kwargs))

    return write


ATEN: dict[str, Function] = {
    **{name: getattr(rt, name) for name in _AS_IN_TRAINRT.split()},
    **{name: getattr(F, name) for name in _AS_IN_FUNCTIONAL.split()},
    **{name: getattr(Tensor, name) for name in _AS_METHODS.split()},
    **adapters.FUNCTIONS,
}
ATEN |= {name: ATEN[known] for name, known in _OTHER_NAMES.items()}

# These change a tensor's shape or history, not its data, and the graph goes on with their result.
_REBINDING = ("detach", "squeeze", "t", "transpose", "unsqueeze")
_IN_PLACE: dict[str, Function] = {
    **{f"{n}_": f if n in _REBINDING else _in_place(f) for n, f in ATEN.items()},
    "__iand__": Tensor.__iand__,
    "__ior__": Tensor.__ior__,
    "__ixor__": Tensor.__ixor__,
    "bernoulli_": Tensor.bernoulli_,
    "copy_": Tensor.copy_,
    "normal_": Tensor.normal_,
    "uniform_": lambda x, to=1.0, **bounds: x.uniform_(bounds.get("from", 0.0), to),
    "zero_": Tensor.zero_,
}

_OPERATORS = "add sub mul floordiv truediv mod pow neg eq ne lt le gt ge and_ or_"
SIZES: dict[str, Function] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{f.__name__: lambda x, f=f: f(float(x)) for f in (math.ceil, math.floor, math.trunc, round)},
    "_sym_sqrt": math.sqrt,
    "sym_float": float,
    "sym_int": int,
    "sym_ite": lambda condition, first, second: first if condition else second,
    "sym_max": max,
    "sym_min": min,
    "sym_not": operator.not_,
    "sym_sum": sum,
}

FUNCTIONS: dict[str, Function] = {
    **ATEN,
    **_IN_PLACE,
    **{f"size.{name}": function for name, function in SIZES.items()},
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "getitem": operator.getitem,
    "list": list,
    "record": record,
}

CUT_INTO_PIECES = frozenset({"chunk", "split", "unbind"})


def refusals(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[str]:
    """What the op's function would not accept of these arguments."""
    signature = get_signature(FUNCTIONS[op])
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if unknown := [name for name in kwargs if name not in signature.parameters and not takes_any]:
        yield from (f"the argument {name}" for name in unknown)
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        yield f"{len(args)} positional arguments"
        return
    if op in adapters.LIMITS and (problem := adapters.LIMITS[op](*args, **kwargs)):
        yield problem
