"""Loss functions that compare an input with a target, element by element."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions.dispatch import tensor_function
from trainrt.frontend.functions.elementwise import apply, where
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_tensor, float_value, wrap
from trainrt.ops import effects

# A mixture of targets, such as a * y + (1 - a) * y, may round to just over 1.
_LARGEST_PROBABILITY = 1 + 1e-5


@tensor_function
def mse_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Tensor:
    with as_one_op("mse_loss"):
        x, y = paired("mse_loss", input, target)
        return _weighted_mean("mse_loss", (x - y).square(), weight, reduction)


@tensor_function
def l1_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Tensor:
    with as_one_op("l1_loss"):
        x, y = paired("l1_loss", input, target)
        return _weighted_mean("l1_loss", (x - y).abs(), weight, reduction)


@tensor_function
def huber_loss(
    input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Tensor:
    if not delta > 0:
        raise ValueError(f"huber_loss: expected a positive delta, got {delta}")
    with as_one_op("huber_loss"):
        x, y = paired("huber_loss", input, target)
        losses = apply("huber", x - y, delta)
        return reduced("huber_loss", _weighted("huber_loss", losses, weight), reduction)


@tensor_function
def smooth_l1_loss(
    input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: expected a non-negative beta, got {beta}")
    with as_one_op("smooth_l1_loss"):
        x, y = paired("smooth_l1_loss", input, target)
        losses = apply("huber", x - y, beta) / beta if beta else (x - y).abs()
        return reduced("smooth_l1_loss", losses, reduction)


@tensor_function
def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Tensor:
    what = "binary_cross_entropy"
    with as_one_op(what):
        p, y = paired(what, input, target)
        effects.require(
            ((p >= 0) & (p <= 1)).value,
            "expected probabilities between 0 and 1 as the input; for logits, use "
            "binary_cross_entropy_with_logits",
        )
        require_probabilities(y)
        return reduced(what, _weighted(what, apply(what, p, y), weight), reduction)


@tensor_function
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    what = "binary_cross_entropy_with_logits"
    with as_one_op(what):
        x, y = paired(what, input, target)
        require_probabilities(y)
        if pos_weight is None:
            losses = apply("logistic_loss", x, y)
        else:
            positive = _weighted(what, y * apply("softplus", -x), pos_weight, "pos_weight")
            losses = positive + (1 - y) * apply("softplus", x)
        return reduced(what, _weighted(what, losses, weight), reduction)


@tensor_function
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`input` holds log-probabilities. The divergence itself is `reduction="batchmean"`."""
    with as_one_op("kl_div"):
        x, y = wrap(float_value(input, "kl_div")), as_tensor(target).float()
        if log_target:
            losses = y.exp() * (y - x)
        else:
            effects.require(
                (y >= 0).value,
                "expected probabilities as the target; for their logarithms, pass log_target=True",
            )
            losses = y * (where(y == 0, 1.0, y).log() - x)
        if reduction == "batchmean":
            return losses.sum() / (x.shape[0] if x.ndim else 1)
        return reduced("kl_div", losses, reduction)


def check_reduction(what: str, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{what}: expected reduction 'mean', 'sum' or 'none', got {reduction!r}")


def reduced(what: str, losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """With `weights`, a mean divides by their sum instead of the number of losses."""
    check_reduction(what, reduction)
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    return losses.mean() if weights is None else losses.sum() / weights.sum()


def paired(what: str, input: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Broadcasting [N, 1] against [N] would compare every row with every other, unnoticed."""
    x, y = float_value(input, what), as_tensor(target).float().value
    if not x.graph.env.equal_shapes(x.shape, y.shape):
        raise x.graph.error(
            what,
            f"expected a target of the input's shape {x.sizes}, got {y.sizes}; reshape the target, "
            "squeeze the model's output, or use target.expand_as(input) if broadcasting is meant",
        )
    return wrap(x), wrap(y)


def require_probabilities(target: Tensor) -> None:
    effects.require(
        ((target >= 0) & (target <= _LARGEST_PROBABILITY)).value,
        "expected probabilities between 0 and 1 as the target; rescale it, or for labels of -1 "
        "and 1 use (y + 1) / 2",
    )


def _weighted(what: str, losses: Tensor, weight: Any, name: str = "weight") -> Tensor:
    if weight is None:
        return losses
    factors = as_tensor(weight)
    product = losses * factors
    if product.shape != losses.shape:
        raise losses.value.graph.error(
            what,
            f"expected a {name} that broadcasts to the input's shape {losses.shape}, got "
            f"{factors.shape}; reshape it",
        )
    return product


def _weighted_mean(what: str, losses: Tensor, weight: Any, reduction: str) -> Tensor:
    weighted = _weighted(what, losses, weight)
    weights = None if weight is None else as_tensor(weight).expand_as(losses)
    return reduced(what, weighted, reduction, weights)
