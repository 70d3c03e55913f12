"""RNN, LSTM and GRU, on the tuned kernel."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import shapes
from trainrt.frontend.functions.elementwise import where
from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.nn import functional as F
from trainrt.nn.functional.recurrent import run_layer

# Where ONNX keeps each of the kernel's gates.
_GATES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2)}
_ACTIVATIONS = {
    "RNN": (["tanh"], ["relu"]),
    "LSTM": (["sigmoid", "tanh", "tanh"],),
    "GRU": (["sigmoid", "tanh"],),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _check_activations(step: Step, network: Network) -> Iterator[str]:
    names = [name.lower() for name in step.attributes.get("activations", ())]
    if names and not any(names in (one, 2 * one) for one in _ACTIVATIONS[step.op]):
        yield f"with activations={step.attributes['activations']}"


def _recurrent_operator[Converter: Callable[..., Any]](
    name: str, outputs: int, limits: str, **only: Sequence[Any]
) -> Callable[[Converter], Converter]:
    return operator(
        name,
        outputs=outputs,
        only={"direction": list(_DIRECTIONS), **only},
        without=["peepholes"] * (name == "LSTM"),
        roles={"weight": ["W", "R", "B"], "initial state": ["hidden", "memory"]},
        check=_check_activations,
        limits=f"{limits}; no `clip`",
    )


@_recurrent_operator("RNN", 2, "Tanh or Relu")
def rnn(
    x: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Tanh",),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    return _layer(activations[0].lower(), x, (W, R, B), lengths, [hidden], direction, layout)


@_recurrent_operator("GRU", 2, "the default activations")
def gru(
    x: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    cell = "gru" if linear_before_reset else "early reset"
    return _layer(cell, x, (W, R, B), lengths, [hidden], direction, layout)


@_recurrent_operator("LSTM", 3, "the default activations", input_forget=[0])
def lstm(
    x: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: None = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    return _layer("lstm", x, (W, R, B), lengths, [hidden, memory], direction, layout)


def _layer(
    cell: str,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    states: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> list[Tensor]:
    (W, R, B), axis, results = weights, int(bool(layout)), []
    sides = len(_DIRECTIONS[direction])
    counts = [W.shape[0], R.shape[0], *(s.shape[axis] for s in states if s is not None)]
    if any(count != sides for count in counts):
        message = f"expected weights and states for {sides} direction(s), got {counts}"
        raise x.value.graph.error("recurrent layer", message)
    run = _early_reset_gru if cell == "early reset" else functools.partial(run_layer, cell)
    is_empty = None if lengths is None else lengths == 0
    if is_empty is not None:  # the kernel needs one step, whose results are then discarded
        lengths = where(is_empty, 1, lengths)
    for side, reverse in enumerate(_DIRECTIONS[direction]):
        parts = [W[side], R[side], *([None, None] if B is None else B[side].chunk(2))]
        results.append(
            run(
                x,
                [s if s is None else s.movedim(axis, 0)[side] for s in states],
                [part if part is None else _in_kernel_order(cell, part) for part in parts],
                lengths,
                batch_first=bool(layout),
                reverse=reverse,
            )
        )
    if is_empty is not None:
        row_mask = is_empty.unsqueeze(1)
        masks = [row_mask.unsqueeze(axis), *[row_mask] * len(states)]
        results = [
            [where(mask, 0.0, value) for mask, value in zip(masks, result, strict=True)]
            for result in results
        ]
    sequences, *finals = zip(*results, strict=True)
    return [_joined(sequences, axis + 1), *(_joined(final, axis) for final in finals)]


def _early_reset_gru(
    x: Tensor,
    states: Sequence[Any],
    weights: Sequence[Any],
    lengths: Any = None,
    *,
    batch_first: bool = False,
    reverse: bool = False,
) -> list[Tensor]:
    """The kernel resets after the hidden product, as PyTorch does, so this form is unrolled."""
    (W, R, input_bias, hidden_bias), time = weights, int(batch_first)
    size = R.shape[1]
    driven = F.linear(x, W, None if input_bias is None else input_bias + hidden_bias).unbind(time)
    hidden = x.new_zeros(x.shape[1 - time], size) if states[0] is None else states[0]
    outputs = {}
    for t in range(len(driven))[:: -1 if reverse else 1]:
        gates = (driven[t][:, : 2 * size] + F.linear(hidden, R[: 2 * size])).sigmoid()
        keep, reset = gates.chunk(2, 1)
        new = (driven[t][:, 2 * size :] + F.linear(reset * hidden, R[2 * size :])).tanh()
        new = new + keep * (hidden - new)
        running = True if lengths is None else (lengths > t).unsqueeze(1)
        hidden, outputs[t] = where(running, new, hidden), where(running, new, 0.0)
    return [shapes.stack([outputs[t] for t in sorted(outputs)], time), hidden]


def _in_kernel_order(cell: str, weight: Tensor) -> Tensor:
    if cell not in _GATES:
        return weight
    gates = weight.chunk(len(_GATES[cell]))
    return shapes.cat([gates[position] for position in _GATES[cell]])


def _joined(sides: Sequence[Tensor], axis: int) -> Tensor:
    if len(sides) == 1:
        return sides[0].unsqueeze(axis)
    # Most often the two directions are laid side by side next, which this layout makes free.
    return shapes.stack(sides, -2).movedim(-2, axis)
