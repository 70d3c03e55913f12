"""The Trainer, and what it needs to run a whole job."""

from trainrt.training.callbacks import Callback, Checkpoint, EarlyStopping
from trainrt.training.history import History
from trainrt.training.trainer import Trainer
from trainrt.training.weights import load_weights, save_weights

__all__ = [
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "History",
    "Trainer",
    "load_weights",
    "save_weights",
]
