"""Trains neural networks on CPUs: a whole step is compiled once and run as one native call."""

from numpy import bool_ as bool
from numpy import float32, int64
from numpy import float32 as float
from numpy import int64 as long

from trainrt import nn, optim
from trainrt.frontend import Tensor
from trainrt.frontend.derivatives import value_and_grad, vjp
from trainrt.frontend.functions.creation import (
    arange,
    bernoulli,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    multinomial,
    normal,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    tensor,
    zeros,
    zeros_like,
)
from trainrt.frontend.functions.elementwise import (
    abs,
    add,
    ceil,
    clamp,
    clone,
    cos,
    div,
    eq,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    ge,
    gt,
    isfinite,
    isinf,
    isnan,
    le,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    masked_fill,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    pow,
    reciprocal,
    relu,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    sub,
    tanh,
    where,
)
from trainrt.frontend.functions.indexing import flip, gather, index_select, tril, triu
from trainrt.frontend.functions.reductions import (
    all,
    amax,
    amin,
    any,
    argmax,
    argmin,
    bmm,
    cumsum,
    log_softmax,
    logsumexp,
    matmul,
    max,
    mean,
    min,
    mm,
    norm,
    softmax,
    std,
    sum,
    var,
)
from trainrt.frontend.functions.shapes import (
    cat,
    chunk,
    detach,
    flatten,
    movedim,
    narrow,
    permute,
    reshape,
    split,
    squeeze,
    stack,
    t,
    transpose,
    unbind,
    unflatten,
    unsqueeze,
)
from trainrt.frontend.inference import compile
from trainrt.frontend.trace import no_grad
from trainrt.runtime import get_num_threads, set_num_threads
from trainrt.runtime.plan import Plan
from trainrt.runtime.random import manual_seed
from trainrt.training import Trainer

__version__ = "0.1.0"

__all__ = ["Plan", "Tensor", "Trainer", "abs", "add", "all", "amax", "amin", "any", "arange", "argmax", "argmin", "bernoulli", "bmm", "bool", "cat", "ceil", "chunk", "clamp", "clone", "compile", "cos", "cumsum", "detach", "div", "empty", "empty_like", "eq", "erf", "exp", "expm1", "eye", "flatten", "flip", "float", "float32", "floor", "floor_divide", "full", "full_like", "gather", "ge", "get_num_threads", "gt", "index_select", "int64", "isfinite", "isinf", "isnan", "le", "linspace", "log", "log1p", "log_softmax", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "long", "lt", "manual_seed", "masked_fill", "matmul", "max", "maximum", "mean", "min", "minimum", "mm", "movedim", "mul", "multinomial", "narrow", "ne", "neg", "nn", "no_grad", "norm", "normal", "ones", "ones_like", "optim", "permute", "pow", "rand", "rand_like", "randint", "randn", "randn_like", "reciprocal", "relu", "remainder", "reshape", "round", "rsqrt", "set_num_threads", "sigmoid", "sign", "sin", "softmax", "split", "sqrt", "square", "squeeze", "stack", "std", "sub", "sum", "t", "tanh", "tensor", "transpose", "tril", "triu", "unbind", "unflatten", "unsqueeze", "value_and_grad", "var", "vjp", "where", "zeros", "zeros_like"]  # fmt: skip
