"""Recurrent layers, with their weights as arguments."""

from collections.abc import Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions.shapes import cat, stack
from trainrt.frontend.inference import traceable
from trainrt.frontend.values import as_tensor, optional_value, value_of, wrap
from trainrt.nn.functional.dropout import dropout
from trainrt.ops.recurrent import recurrent


@traceable
def rnn(
    input: Any,
    hx: Any,
    weight_ih: Any,
    weight_hh: Any,
    bias_ih: Any = None,
    bias_hh: Any = None,
    *,
    nonlinearity: str = "tanh",
    batch_first: bool = False,
    reverse: bool = False,
    lengths: Any = None,
) -> tuple[Tensor, Tensor]:
    """The output [T, N, H] and the final state, from an input [T, N, I].

    `hx` is None, [N, H] or [1, N, H]. The final state is [N, H], or [1, N, H] if `hx` is.
    """
    states = [] if hx is None else [as_tensor(hx)]
    layered = bool(states) and states[0].ndim == 3 and states[0].shape[0] == 1
    output, final = run_layer(
        check_nonlinearity(nonlinearity),
        input,
        [state.squeeze(0) for state in states] if layered else states,
        [weight_ih, weight_hh, bias_ih, bias_hh],
        lengths,
        batch_first=batch_first,
        reverse=reverse,
    )
    return output, final.unsqueeze(0) if layered else final


def run_layer(
    cell: str,
    input: Any,
    states: Sequence[Any],
    weights: Sequence[Any],
    lengths: Any = None,
    *,
    batch_first: bool = False,
    reverse: bool = False,
) -> list[Tensor]:
    """The output, the final hidden state and, for an LSTM, the final cell state."""
    results = recurrent(
        cell,
        value_of(input),
        [*map(optional_value, states), None, None][:2],
        (value_of(weights[0]), value_of(weights[1])),
        [optional_value(bias) for bias in weights[2:]],
        optional_value(lengths),
        batch_first=batch_first,
        reverse=reverse,
    )
    return [wrap(value) for value in results[: 3 if cell == "lstm" else 2]]


def run_layers(
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Sequence[Sequence[Any]]],
    rate: float,
    batch_first: bool,
    lengths: Any = None,
) -> list[Tensor]:
    """As `run_layer`, for a stack with dropout at `rate` between its layers. `weights` are by
    layer and direction, and the states have those on axis 0."""
    finals: list[Sequence[Tensor]] = []
    for layer in weights:
        x, outputs = dropout(x, rate, training=bool(finals)), []
        for direction, own in enumerate(layer):
            first = [state[len(finals)] for state in states]
            output, *final = run_layer(
                cell, x, first, own, lengths, batch_first=batch_first, reverse=direction == 1
            )
            outputs.append(output)
            finals.append(final)
        x = cat(outputs, 2)
    return [x, *(stack(part) for part in zip(*finals, strict=True))]


def check_nonlinearity(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"RNN: expected nonlinearity 'tanh' or 'relu', got {nonlinearity!r}")
    return nonlinearity
