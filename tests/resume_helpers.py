"""Interruptions and seeded trainers, for the tests of resuming and saving."""

import signal

import trainrt as rt
from training_helpers import make_trainer, mlp
from trainrt import nn


class InterruptAt(rt.Callback):
    def __init__(self, step, number=signal.SIGINT):
        self.step, self.number = step, number

    def on_batch_end(self, run, loss):
        if run.trainer.steps == self.step:
            signal.raise_signal(self.number)


def make_seeded_trainer(seed=1, **options):
    rt.manual_seed(seed)
    return make_trainer(nn.Sequential(*mlp(), nn.Dropout(0.2)), **options)
