"""The tensor that `forward` and a loss see."""

import builtins
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from trainrt.frontend.aliasing import Aliased, layout_of
from trainrt.frontend.arrays import is_device, parse_dtype, parse_nominal_dtype, require_cpu
from trainrt.frontend.functions import (
    creation,
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
    sorting,
)
from trainrt.frontend.sizes import Size, size_of
from trainrt.frontend.torch_objects import make_torch_function_error
from trainrt.frontend.trace import current
from trainrt.frontend.values import value_of, wrap
from trainrt.graph import DType
from trainrt.ops import views


def _reflected(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: function(other, self)


def _in_place(function: Callable[..., Any]) -> Callable[..., Tensor]:
    @functools.wraps(function, assigned=())
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = function(self, *args, **kwargs)
        if parse_dtype(result.dtype, "a result") is not parse_dtype(self.dtype, "a tensor"):
            raise TypeError(
                f"cannot write a {result.dtype} result into a {self.dtype} tensor in place; write "
                "x = x + y instead of x += y, or convert x first"
            )
        return self.copy_(result)

    return method


def _needs_data(what: str, fix: str) -> Callable[..., NoReturn]:
    def refuse(self: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        message = f"needs a tensor's data, but this code runs once, on traced tensors; {fix}"
        raise self.value.graph.error(what, message, TypeError)

    return refuse


_RETURN_IT = "keep it a tensor, or return it (from a loss, as aux) to see it"


class Tensor(Aliased):
    """A value in the graph being traced. It has a shape and a type, but no data."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `array * tensor` comes to __rmul__
    device = "cpu"

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        # PyTorch's operators turn a TypeError into NotImplemented, so they come to __rmul__ too.
        raise make_torch_function_error(function)

    @property
    def shape(self) -> Size:
        value = self._value
        return Size([size_of(extent, value.graph.env) for extent in value.shape])

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._value.dtype is DType.INT64 and current.trace:
            return current.trace.nominal_types.get_type(self._value)
        return np.dtype(self._value.dtype.value)

    @property
    def ndim(self) -> builtins.int:
        return self._value.rank

    @property
    def T(self) -> Tensor:  # noqa: N802
        return self.t()

    @property
    def mT(self) -> Tensor:  # noqa: N802
        return self.transpose(-2, -1)

    @property
    def data(self) -> Tensor:
        return self.detach()

    def dim(self) -> builtins.int:
        return self.ndim

    def size(self, dim: builtins.int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        return self.shape.numel()

    def is_floating_point(self) -> builtins.bool:
        return self.dtype.kind == "f"

    def __len__(self) -> builtins.int:
        if self.ndim == 0:
            raise TypeError("len() of a tensor with no axes")
        return builtins.int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __repr__(self) -> str:
        return f"Tensor(traced, shape={self._value.sizes}, dtype={self.dtype})"

    def to(
        self,
        *args: Any,
        dtype: Any = None,
        device: Any = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
    ) -> Tensor:
        """This tensor itself if it has that dtype in PyTorch, and otherwise a copy."""
        for argument in args:
            if isinstance(argument, Tensor):
                dtype = argument._get_nominal_dtype()
            elif is_device(argument):
                device = argument
            else:
                dtype = argument
        require_cpu(device, "to")
        if dtype is None or parse_nominal_dtype(dtype, "to") == self._get_nominal_dtype():
            return self.clone() if copy else self
        return elementwise.cast(self, parse_nominal_dtype(dtype, "to").name)

    def _get_nominal_dtype(self) -> np.dtype[Any]:
        return current.trace.nominal_types.get_type(self.value) if current.trace else self.dtype

    def copy_(self, source: Any, non_blocking: builtins.bool = False) -> Tensor:
        old = self.value
        self.assign(views.expand(value_of(source, old.dtype), old.shape))
        return self

    def zero_(self) -> Tensor:
        return self.copy_(0)

    def contiguous(self) -> Tensor:
        return self if current.trace is None or layout_of(self).is_dense else wrap(self.value)

    def __pos__(self) -> Tensor:
        return self

    def cpu(self) -> Tensor:
        return self

    def uniform_(self, a: builtins.float = 0.0, b: builtins.float = 1.0) -> Tensor:
        return self.copy_(a + (b - a) * creation.rand_like(self))

    def normal_(self, mean: builtins.float = 0.0, std: builtins.float = 1.0) -> Tensor:
        return self.copy_(mean + std * creation.randn_like(self))

    def bernoulli_(self, p: Any = 0.5) -> Tensor:
        return self.copy_(creation.bernoulli(self, p))

    def view_as(self, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def reshape_as(self, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def expand_as(self, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def where(self, condition: Any, other: Any) -> Tensor:
        return elementwise.where(condition, self, other)

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "there is no backward(): rt.Trainer(model, loss_fn, optimizer).step(x, y) runs "
            "forward, backward and the update; for gradients of inputs, use rt.value_and_grad"
        )

    def float(self) -> Tensor:
        return self.to(dtype=DType.FLOAT32)

    def long(self) -> Tensor:
        return self.to(dtype=DType.INT64)

    def bool(self) -> Tensor:
        return self.to(dtype=DType.BOOL)

    def double(self) -> Tensor:
        return self.to(dtype="float64")

    def int(self) -> Tensor:
        return self.to(dtype="int32")

    type_as = type = to

    __bool__ = _needs_data("a Python `if`, `and` or `or`", "use rt.where, & and |, or pass a flag")
    __float__ = _needs_data("float()", _RETURN_IT)
    __index__ = _needs_data("int()", _RETURN_IT)
    __array__ = _needs_data("NumPy", "use trainrt's function of the same name")
    item = _needs_data("item()", _RETURN_IT)
    numpy = _needs_data("numpy()", _RETURN_IT)
    tolist = _needs_data("tolist()", _RETURN_IT)

    __add__ = add = elementwise.add
    __sub__ = sub = elementwise.sub
    __mul__ = mul = elementwise.mul
    __truediv__ = div = elementwise.div
    __floordiv__ = floor_divide = elementwise.floor_divide
    __mod__ = remainder = elementwise.remainder
    __pow__ = pow = elementwise.pow
    __matmul__ = matmul = products.matmul
    __neg__ = neg = elementwise.neg
    __abs__ = abs = elementwise.abs
    __eq__ = eq = elementwise.eq  # type: ignore[assignment]
    __ne__ = ne = elementwise.ne  # type: ignore[assignment]
    __lt__ = lt = elementwise.lt
    __le__ = le = elementwise.le
    __gt__ = gt = elementwise.gt
    __ge__ = ge = elementwise.ge
    __and__ = __rand__ = elementwise.on_masks(elementwise.logical_and, "&")
    __or__ = __ror__ = elementwise.on_masks(elementwise.logical_or, "|")
    __xor__ = __rxor__ = elementwise.on_masks(elementwise.logical_xor, "^")
    __invert__ = elementwise.on_masks(elementwise.logical_not, "~")
    __radd__ = _reflected(elementwise.add)
    __rsub__ = _reflected(elementwise.sub)
    __rmul__ = _reflected(elementwise.mul)
    __rtruediv__ = _reflected(elementwise.div)
    __rfloordiv__ = _reflected(elementwise.floor_divide)
    __rmod__ = _reflected(elementwise.remainder)
    __rpow__ = _reflected(elementwise.pow)
    __rmatmul__ = _reflected(products.matmul)
    __getitem__ = indexing.get_item
    __setitem__ = indexing.set_item
    __hash__ = object.__hash__

    __iadd__ = add_ = _in_place(elementwise.add)
    __isub__ = sub_ = _in_place(elementwise.sub)
    __imul__ = mul_ = _in_place(elementwise.mul)
    __itruediv__ = div_ = _in_place(elementwise.div)
    clamp_ = _in_place(elementwise.clamp)
    masked_fill_ = _in_place(elementwise.masked_fill)
    relu_ = _in_place(elementwise.relu)
    __ipow__ = pow_ = _in_place(elementwise.pow)
    __ifloordiv__ = _in_place(elementwise.floor_divide)
    __imod__ = _in_place(elementwise.remainder)
    __iand__, __ior__, __ixor__ = _in_place(__and__), _in_place(__or__), _in_place(__xor__)
    abs_ = _in_place(elementwise.abs)
    clamp_max_ = _in_place(elementwise.clamp_max)
    clamp_min_ = _in_place(elementwise.clamp_min)
    exp_ = _in_place(elementwise.exp)
    lerp_ = _in_place(elementwise.lerp)
    log_ = _in_place(elementwise.log)
    neg_ = _in_place(elementwise.neg)
    sigmoid_ = _in_place(elementwise.sigmoid)
    sqrt_ = _in_place(elementwise.sqrt)
    tanh_ = _in_place(elementwise.tanh)
    scatter_ = _in_place(indexing.scatter)
    scatter_add_ = _in_place(indexing.scatter_add)
    index_add_ = _in_place(indexing.index_add)
    index_copy_ = _in_place(indexing.index_copy)
    index_fill_ = _in_place(indexing.index_fill)
    tril_ = _in_place(indexing.tril)
    triu_ = _in_place(indexing.triu)
    fill_ = copy_

    atan = elementwise.atan
    atanh = elementwise.atanh
    ceil = elementwise.ceil
    clamp = clip = elementwise.clamp
    clamp_max = elementwise.clamp_max
    clamp_min = elementwise.clamp_min
    clone = elementwise.clone
    cos = elementwise.cos
    erf = elementwise.erf
    exp = elementwise.exp
    expm1 = elementwise.expm1
    floor = elementwise.floor
    fmod = elementwise.fmod
    isfinite = elementwise.isfinite
    isinf = elementwise.isinf
    isnan = elementwise.isnan
    lerp = elementwise.lerp
    log = elementwise.log
    log10 = elementwise.log10
    log1p = elementwise.log1p
    log2 = elementwise.log2
    logaddexp = elementwise.logaddexp
    logical_and = elementwise.logical_and
    logical_not = elementwise.logical_not
    logical_or = elementwise.logical_or
    logical_xor = elementwise.logical_xor
    masked_fill = elementwise.masked_fill
    maximum = elementwise.maximum
    minimum = elementwise.minimum
    nan_to_num = elementwise.nan_to_num
    reciprocal = elementwise.reciprocal
    relu = elementwise.relu
    round = elementwise.round
    rsqrt = elementwise.rsqrt
    sigmoid = elementwise.sigmoid
    sign = elementwise.sign
    sin = elementwise.sin
    sqrt = elementwise.sqrt
    square = elementwise.square
    tan = elementwise.tan
    tanh = elementwise.tanh
    trunc = elementwise.trunc

    all = reductions.all
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    cumsum = reductions.cumsum
    log_softmax = reductions.log_softmax
    logsumexp = reductions.logsumexp
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    norm = reductions.norm
    softmax = reductions.softmax
    std = reductions.std
    sum = reductions.sum
    var = reductions.var

    bmm = products.bmm
    dot = products.dot
    mm = products.mm
    outer = products.outer

    argsort = sorting.argsort
    sort = sorting.sort
    topk = sorting.topk

    chunk = shapes.chunk
    detach = shapes.detach
    expand = shapes.expand
    flatten = shapes.flatten
    movedim = shapes.movedim
    narrow = shapes.narrow
    permute = shapes.permute
    repeat = shapes.repeat
    repeat_interleave = shapes.repeat_interleave
    reshape = shapes.reshape
    roll = shapes.roll
    split = shapes.split
    squeeze = shapes.squeeze
    t = shapes.t
    tile = shapes.tile
    transpose = shapes.transpose
    unbind = shapes.unbind
    unflatten = shapes.unflatten
    unsqueeze = shapes.unsqueeze
    view = shapes.view

    diag = indexing.diag
    diagonal = indexing.diagonal
    flip = indexing.flip
    gather = indexing.gather
    index_add = indexing.index_add
    index_copy = indexing.index_copy
    index_fill = indexing.index_fill
    index_select = indexing.index_select
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    tril = indexing.tril
    triu = indexing.triu

    bernoulli = creation.bernoulli
    multinomial = creation.multinomial
    new_empty = creation.with_dtype_of(creation.empty)
    new_full = creation.with_dtype_of(creation.full)
    new_ones = creation.with_dtype_of(creation.ones)
    new_tensor = creation.with_dtype_of(creation.tensor)
    new_zeros = creation.with_dtype_of(creation.zeros)
