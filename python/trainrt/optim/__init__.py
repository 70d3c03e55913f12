"""Optimizers, and schedules for their learning rates."""

from trainrt.optim import lr_scheduler
from trainrt.optim.optimizer import Optimizer
from trainrt.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
