"""The traced Tensor and its functions, guards, `compile` and `vjp`."""

from trainrt.frontend.tensor import Tensor

__all__ = ["Tensor"]
