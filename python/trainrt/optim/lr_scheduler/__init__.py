"""Learning-rate schedules. Their arguments, defaults and values are PyTorch's."""

from trainrt.optim.lr_scheduler.base import LRScheduler
from trainrt.optim.lr_scheduler.one_cycle import OneCycleLR
from trainrt.optim.lr_scheduler.plateau import ReduceLROnPlateau
from trainrt.optim.lr_scheduler.schedules import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    SequentialLR,
    StepLR,
)

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
