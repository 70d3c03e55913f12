"""JAX twins of the models in models.py. Matrices are stored transposed, as (inputs, outputs)."""

from functools import singledispatch

import jax
from jax import Array
from jax import numpy as jnp

from suite.convolutional import CNN_CHANNELS, Convolutional
from suite.models import MLP, Model, Recurrent

Weights = dict[str, Array]
State = tuple[Array, ...]


@singledispatch
def forward(model: Model, weights: Weights, x: Array, **settings: int) -> Array:
    raise NotImplementedError(f"{type(model).__name__} has no JAX twin")


@forward.register
def mlp(model: MLP, weights: Weights, x: Array) -> Array:
    x = linear(weights, "0", x)
    for layer in range(1, len(model.widths) - 1):
        x = linear(weights, str(2 * layer), prelu(weights, str(2 * layer - 1), x))
    return x


@forward.register
def recurrent(model: Recurrent, weights: Weights, x: Array, *, unroll: int, hoist: bool) -> Array:
    x = x.swapaxes(0, 1)
    for layer in range(model.layers):
        last, x = recurrent_layer(model, weights, layer, x, unroll, hoist)
    return linear(weights, "head", prelu(weights, "act", last))


@forward.register
def cnn(model: Convolutional, weights: Weights, x: Array) -> Array:
    """Channels-last. It keeps no running statistics, which saves it a little work."""
    x = x.transpose(0, 2, 3, 1)
    for block in range(len(CNN_CHANNELS) - 1):
        filters = weights[f"{block}.0.weight"].swapaxes(0, 1)
        x = jax.lax.conv_general_dilated(
            x, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x += weights[f"{block}.0.bias"]
        scale = weights[f"{block}.1.weight"] * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5)
        x = prelu(
            weights, f"{block}.2", (x - x.mean((0, 1, 2))) * scale + weights[f"{block}.1.bias"]
        )
        N, H, W, C = x.shape
        x = x.reshape(N, H // 2, 2, W // 2, 2, C).max((2, 4))
    return linear(weights, str(len(CNN_CHANNELS)), x.transpose(0, 3, 1, 2).reshape(len(x), -1))


def recurrent_layer(
    model: Recurrent, weights: Weights, layer: int, x: Array, unroll: int, hoist: bool
) -> tuple[Array, Array]:
    """The last hidden state and all of them. `hoist` projects every time step's input at once."""
    w_ih, w_hh, b_ih, b_hh = (
        weights[f"rnn.{name}_l{layer}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    # Only the GRU needs its two biases apart.
    separate_biases = model.cell == "GRU"

    def project(x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1]) @ w_ih + (b_ih if separate_biases else b_ih + b_hh)
        return rows.reshape(*x.shape[:-1], -1)

    def advance(state: State, x_t: Array) -> tuple[State, Array]:
        from_hidden = state[0] @ w_hh + b_hh if separate_biases else state[0] @ w_hh
        state = CELLS[model.cell](x_t if hoist else project(x_t), from_hidden, state)
        return state, state[0]

    initial = (jnp.zeros((x.shape[1], model.hidden)),) * (2 if model.cell == "LSTM" else 1)
    final, outputs = jax.lax.scan(advance, initial, project(x) if hoist else x, unroll=unroll)
    return final[0], outputs


def rnn_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (jnp.tanh(from_input + from_hidden),)


def lstm_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    i, f, g, o = jnp.split(from_input + from_hidden, 4, axis=-1)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def gru_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    x_r, x_z, x_n = jnp.split(from_input, 3, axis=-1)
    h_r, h_z, h_n = jnp.split(from_hidden, 3, axis=-1)
    n = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
    return (n + jax.nn.sigmoid(x_z + h_z) * (state[0] - n),)


CELLS = {"RNN": rnn_cell, "LSTM": lstm_cell, "GRU": gru_cell}


def linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def prelu(weights: Weights, name: str, x: Array) -> Array:
    return jnp.where(x > 0, x, weights[f"{name}.weight"] * x)
