"""Small stateful models, each written once for trainrt and PyTorch.

They are well conditioned by construction: every activation is smooth and bounded, batch norm has a
large `eps`, and no branch depends on a tensor.
"""

from functools import cache

import numpy as np

from oracle import TORCH, TRAINRT, normal

FEATURE_COUNT, HIDDEN_SIZE, CLASS_COUNT, TIME_STEPS = 3, 4, 3, 3

ARCHITECTURES = {
    "plain": (),
    "batch_norm": ("batch_norm",),
    "rebound_buffer": ("rebound_buffer", "mode_branch"),
    "first_call": ("first_call", "scaled_input"),
    "counter": ("counter",),
    "recurrent": ("recurrent", "mode_branch", "scaled_input"),
    "recurrent_counter": ("recurrent", "counter", "rebound_buffer"),
    "mixed": ("batch_norm", "first_call", "counter", "mode_branch"),
}
PYTHON_ATTRIBUTES = ("temperature", "call_count", "is_initialized")


@cache
def define_model(library_name):
    lib = {"trainrt": TRAINRT, "torch": TORCH}[library_name]

    class Model(lib.nn.Module):
        def __init__(self, architecture):
            super().__init__()
            self.features = features = ARCHITECTURES[architecture]
            self.temperature, self.call_count, self.is_initialized = 1.0, 0, False
            if "recurrent" in features:
                self.encoder = lib.nn.GRU(FEATURE_COUNT, HIDDEN_SIZE, batch_first=True)
            else:
                self.encoder = lib.nn.Linear(FEATURE_COUNT, HIDDEN_SIZE)
            if "batch_norm" in features:
                self.norm = lib.nn.BatchNorm1d(HIDDEN_SIZE, eps=0.25)
            if "first_call" in features:
                self.register_buffer("center", lib.rt.zeros(HIDDEN_SIZE))
            if "rebound_buffer" in features:
                self.register_buffer("average", lib.rt.zeros(HIDDEN_SIZE))
            if "mode_branch" in features:
                self.branch = lib.nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
            self.head = lib.nn.Linear(HIDDEN_SIZE, CLASS_COUNT)

        def forward(self, x):
            features = self.features
            if "scaled_input" in features:  # so a cache of the frozen encoder can become stale
                x = x * self.temperature
            hidden = self.encoder(x)[0][:, -1] if "recurrent" in features else self.encoder(x)
            if "batch_norm" in features:
                hidden = self.norm(hidden)
            hidden = hidden.tanh()
            if "first_call" in features:
                if not self.is_initialized:
                    self.center.copy_(hidden.detach().mean(0))
                    self.is_initialized = True
                hidden = hidden - self.center
            if "rebound_buffer" in features:
                previous = self.average
                if self.training:
                    self.average = 0.75 * previous + 0.25 * hidden.detach().mean(0)
                hidden = hidden + previous - 0.5 * self.average
            if "mode_branch" in features and self.training:
                hidden = self.branch(hidden).tanh()
            if "counter" in features:
                self.call_count += 1
                hidden = hidden * (0.5 + 1 / self.call_count if self.call_count < 6 else 0.75)
            return self.head(hidden) * self.temperature

    return Model


def make_model(library_name, configuration, seed):
    """The parameters depend on `seed` alone, so they are equal in both libraries."""
    model = define_model(library_name)(configuration.architecture)
    model.encoder.requires_grad_(not configuration.has_frozen_encoder)
    model = model.double() if library_name == "torch" else model
    rng = np.random.default_rng(seed)
    for parameter in model.parameters():
        write_tensor(parameter, 0.5 * normal(rng, *parameter.shape))
    return model


def write_tensor(tensor, array):
    if TORCH.rt.is_tensor(tensor):
        tensor.detach().copy_(TORCH.rt.tensor(array))
    else:
        tensor.copy_(array)


def make_rows(architecture, seed, row_count, fault=None):
    """Returns (x, y). With a `fault`, "nan" or "label", one row is invalid."""
    rng = np.random.default_rng(seed)
    time_axis = (TIME_STEPS,) if "recurrent" in ARCHITECTURES[architecture] else ()
    x = normal(rng, row_count, *time_axis, FEATURE_COUNT)
    y = rng.integers(CLASS_COUNT, size=row_count)
    if fault == "nan":
        x[rng.integers(row_count), ..., 0] = np.nan
    elif fault == "label":
        y[rng.integers(row_count)] = CLASS_COUNT
    return x, y


def confidence(output, y):
    """A metric that, unlike accuracy, is continuous in the weights."""
    return output.softmax(1).amax(1)
