"""A model whose output shows what its traced code read."""

import io

import numpy as np

from trainrt import nn

X = np.ones((2, 3), np.float32)


class TraceCounter(io.StringIO):
    """Output is a side effect that happens only while tracing, so it can count traces."""

    def __call__(self):
        self.write(".")

    def __len__(self):
        return self.tell()


class Scaled(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        return x * self.read()


def assert_follows(read, change):
    model = Scaled(read)
    assert model(X)[0, 0] == model(X)[0, 0] == 2
    change()
    assert model(X)[0, 0] == 5
