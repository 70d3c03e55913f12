"""The loss and the metrics, fitted to a model's output and to the targets."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.cli.heads import Head
from trainrt.frontend import Tensor
from trainrt.nn import functional as F

_REGRESSION = {"mse": F.mse_loss, "l1": F.l1_loss, "huber": F.huber_loss}
LOSSES = ("cross-entropy", "bce", *_REGRESSION)
_IGNORED_LABEL = -100
_LEAST_PROBABILITY = 1e-30


class Objective:
    def __init__(
        self,
        name: str | None,
        select: Callable[[Any], Tensor],
        head: Head,
        sample: NDArray[Any],
        targets: NDArray[Any],
    ) -> None:
        """`select` picks the output from the model's results, and `sample` is one batch of it."""
        self._select, self._head, row_shape = select, head, sample.shape[1:]
        self._class_axes = _rank_class_axes(sample, head)
        is_paired = _squeezed(row_shape) == _squeezed(targets.shape[1:])
        default = "mse" if targets.dtype.kind == "f" else "bce" if is_paired else "cross-entropy"
        self.name = name or default
        self._class_axis = -1
        self.targets = targets
        if self.name == "cross-entropy" and not (is_paired and targets.dtype.kind == "f"):
            self._fit_labels(row_shape)
        elif is_paired:
            self.targets = targets.reshape(len(targets), *row_shape).astype("float32", copy=False)
            self._class_axis = self._class_axes[0]
        else:
            raise self._mismatch(row_shape, "one target for each of its elements")
        if self.name == "bce" and not 0 <= targets.min() <= targets.max() <= 1:
            raise ValueError(
                f"the loss bce expected targets from 0 to 1, got {targets.min()} to "
                f"{targets.max()}; for a regression, pass --loss mse"
            )

    @property
    def metrics(self) -> dict[str, Callable[[Any, Tensor], Any]]:
        has_ignored = self.name == "cross-entropy" and self.targets.min() < 0
        return {} if self.name in _REGRESSION or has_ignored else {"accuracy": self._accuracy}

    def loss(self, outputs: Any, y: Tensor) -> Tensor:
        output = self._select(outputs)
        if self.name in _REGRESSION:
            return _REGRESSION[self.name](output, y)
        if self.name == "bce" and self._head is not Head.LOGITS:
            return F.binary_cross_entropy(self._get_probabilities(output), y)
        if self.name == "bce":
            return F.binary_cross_entropy_with_logits(output, y)
        if self._head is Head.PROBABILITIES:
            output = output.clamp(min=_LEAST_PROBABILITY).log()
        labels = y.movedim(self._class_axis, 1) if y.is_floating_point() else y
        return F.cross_entropy(output.movedim(self._class_axis, 1), labels)

    def _accuracy(self, outputs: Any, y: Tensor) -> Any:
        output = self._select(outputs)
        if self.name == "bce":
            return (self._get_probabilities(output) > 0.5) == (y > 0.5)
        labels = y.argmax(self._class_axis) if y.is_floating_point() else y
        return output.argmax(self._class_axis) == labels

    def _get_probabilities(self, output: Tensor) -> Tensor:
        if self._head is Head.PROBABILITIES:
            return output
        return output.exp() if self._head is Head.LOG_PROBABILITIES else output.sigmoid()

    def _fit_labels(self, row_shape: tuple[int, ...]) -> None:
        targets = self.targets
        for axis in self._class_axes if row_shape else ():
            others = row_shape[1:] if axis == 1 else row_shape[:-1]
            if _squeezed(others) == _squeezed(targets.shape[1:]):
                break
        else:
            raise self._mismatch(row_shape, "one class number for each vector of scores")
        classes = row_shape[0 if axis == 1 else -1]
        labels = targets.astype("int64").reshape(len(targets), *others)
        wrong = ((labels < 0) & (labels != _IGNORED_LABEL)) | (labels >= classes)
        wrong |= labels != targets.reshape(labels.shape)
        if wrong.any():
            raise ValueError(
                f"expected class numbers from 0 to {classes - 1} as targets, since the model "
                f"gives {classes} scores, got {targets.reshape(labels.shape)[wrong][0]}"
            )
        self.targets, self._class_axis = labels, axis

    def _mismatch(self, row_shape: tuple[int, ...], expected: str) -> ValueError:
        return ValueError(
            f"the output has the shape {(len(self.targets), *row_shape)}, so the loss {self.name} "
            f"expected {expected}, got targets of shape {self.targets.shape}; reshape them, or "
            "choose another --loss or --model-output"
        )


def _rank_class_axes(sample: NDArray[Any], head: Head) -> list[int]:
    """First an axis along which probabilities sum to 1. Otherwise images have their classes first,
    and sequences last."""
    axes = [1, -1] if sample.ndim > 3 else [-1, 1]
    if head is Head.LOGITS or sample.ndim < 2:
        return axes
    probabilities = sample if head is Head.PROBABILITIES else np.exp(sample)
    return sorted(axes, key=lambda axis: not np.allclose(probabilities.sum(axis), 1, atol=1e-4))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]
