"""Normal and categorical distributions, as in `torch.distributions`.

Made inside traced code they take and give tensors. Made outside, they take and give arrays.
"""

import math
from collections.abc import Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import creation, elementwise, shapes
from trainrt.frontend.inference import traceable
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_tensor
from trainrt.ops import effects

__all__ = ["Categorical", "Normal", "kl_divergence"]

_LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2


class Normal:
    """`validate_args=False` skips the check that `scale` is positive."""

    has_rsample = True
    event_shape = ()

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = _normal_parameters(loc, scale, validate_args is not False)
        self.mean = self.mode = self.loc
        self.stddev = self.scale
        self.batch_shape = self.loc.shape

    @property
    def variance(self) -> Tensor:
        return elementwise.square(self.scale)

    def rsample(self, sample_shape: Sequence[Any] = ()) -> Tensor:
        """A draw through which gradients reach `loc` and `scale`."""
        return _normal_sample(self.loc, self.scale, tuple(sample_shape), reparameterised=True)

    def sample(self, sample_shape: Sequence[Any] = ()) -> Tensor:
        return _normal_sample(self.loc, self.scale, tuple(sample_shape), reparameterised=False)

    def log_prob(self, value: Any) -> Tensor:
        return _normal_log_prob(self.loc, self.scale, value)

    def entropy(self) -> Tensor:
        return elementwise.log(self.scale) + (0.5 + _LOG_SQRT_TWO_PI)


class Categorical:
    """Over the last axis. `probs` need not sum to 1, and a logit of -inf rules its class out."""

    has_rsample = False
    event_shape = ()

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("Categorical: expected either probs or logits, and not both")
        self.probs, self.logits = _categorical_parameters(probs, logits, validate_args is not False)
        self.batch_shape = self.probs.shape[:-1]

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[Any] = ()) -> Tensor:
        return _categorical_sample(self.probs, tuple(sample_shape))

    def log_prob(self, value: Any) -> Tensor:
        return _categorical_log_prob(self.logits, value)

    def entropy(self) -> Tensor:
        return _categorical_entropy(self.probs, self.logits)


def kl_divergence(p: Any, q: Any) -> Tensor:
    if isinstance(p, Normal) and isinstance(q, Normal):
        return _normal_divergence(p.loc, p.scale, q.loc, q.scale)
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        return _categorical_divergence(p.probs, p.logits, q.probs, q.logits)
    raise TypeError(
        "kl_divergence: expected two Normal or two Categorical distributions, got "
        f"{type(p).__name__} and {type(q).__name__}"
    )


@traceable
def _normal_parameters(loc: Any, scale: Any, validate: bool) -> tuple[Tensor, ...]:
    centre, spread = as_tensor(loc).float(), as_tensor(scale).float()
    if validate:
        with as_one_op("Normal"):
            effects.require((spread > 0).value, "expected a positive scale; use exp or softplus")
    return shapes.broadcast_tensors(centre, spread)


@traceable
def _normal_sample(
    loc: Tensor, scale: Tensor, shape: tuple[Any, ...], *, reparameterised: bool
) -> Tensor:
    with as_one_op("sample"):
        draw = loc + scale * creation.randn((*shape, *loc.shape))
        return draw if reparameterised else draw.detach()


@traceable
def _normal_log_prob(loc: Tensor, scale: Tensor, value: Any) -> Tensor:
    with as_one_op("log_prob"):
        return -0.5 * ((as_tensor(value) - loc) / scale).square() - scale.log() - _LOG_SQRT_TWO_PI


@traceable
def _normal_divergence(loc: Tensor, scale: Tensor, q_loc: Tensor, q_scale: Tensor) -> Tensor:
    with as_one_op("kl_divergence"):
        ratio = scale / q_scale
        return 0.5 * (ratio.square() + ((loc - q_loc) / q_scale).square() - 1) - ratio.log()


@traceable
def _categorical_parameters(probs: Any, logits: Any, validate: bool) -> tuple[Tensor, Tensor]:
    given = as_tensor(logits if probs is None else probs).float()
    if given.ndim == 0:
        raise given.value.graph.error("Categorical", "expected an axis of classes, got a scalar")
    with as_one_op("Categorical"):
        if probs is None:
            logits = given.log_softmax(-1)
            probs, valid = logits.exp(), ~logits.isnan()
            expected = "logits without NaN or +inf, and a finite one in each row"
        else:
            probs = given / given.sum(-1, keepdim=True)
            logits, valid = probs.clamp(2**-23, 1 - 2**-23).log(), (given >= 0) & (probs >= 0)
            expected = "non-negative probs with a positive sum in each row; or pass logits="
        if validate:
            effects.require(valid.value, f"expected {expected}")
    return probs, logits


@traceable
def _categorical_sample(probs: Tensor, shape: tuple[Any, ...]) -> Tensor:
    with as_one_op("sample"):
        draws = probs.multinomial(math.prod(shape), replacement=True)
        return draws.movedim(-1, 0).reshape((*shape, *probs.shape[:-1]))


@traceable
def _categorical_log_prob(logits: Tensor, value: Any) -> Tensor:
    with as_one_op("log_prob"):
        given = as_tensor(value)
        if given.is_floating_point():
            effects.require((given == given.floor()).value, "expected whole numbers as classes")
        classes, table = shapes.broadcast_tensors(given.long().unsqueeze(-1), logits)
        return table.gather(-1, classes[..., :1]).squeeze(-1)


@traceable
def _categorical_entropy(probs: Tensor, logits: Tensor) -> Tensor:
    with as_one_op("entropy"):
        return -(probs * logits.masked_fill(probs == 0, 0)).sum(-1)


@traceable
def _categorical_divergence(
    probs: Tensor, logits: Tensor, q_probs: Tensor, q_logits: Tensor
) -> Tensor:
    with as_one_op("kl_divergence"):
        # Logits that came from probs are clamped, so they hide a class that q rules out.
        log_ratio = (logits - q_logits).masked_fill(q_probs == 0, math.inf)
        return (probs * log_ratio.masked_fill(probs == 0, 0)).sum(-1)
