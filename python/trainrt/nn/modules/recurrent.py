"""Recurrent layers and their single-step cells."""

import math
from collections.abc import Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.values import as_tensor, wrap_time_major
from trainrt.nn.checks import check_factory_arguments, check_probability, check_sizes
from trainrt.nn.functional.recurrent import check_nonlinearity, run_layer, run_layers
from trainrt.nn.module import Module, new_parameter
from trainrt.ops.recurrent import CELLS

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Recurrent(Module):
    def __init__(
        self, cell: str, input_size: int, hidden_size: int, bias: bool, device: Any, dtype: Any
    ) -> None:
        super().__init__()
        check_factory_arguments(type(self).__name__, device, dtype)
        check_sizes(type(self).__name__, 1, input_size=input_size, hidden_size=hidden_size)
        self.cell = cell
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bias

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            parameter.uniform_(-bound, bound)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"

    def _add_weights(self, suffix: str, input_size: int) -> None:
        gates = CELLS[self.cell].gates * self.hidden_size
        shapes = [(gates, input_size), (gates, self.hidden_size), (gates,), (gates,)]
        for name, shape in zip(_WEIGHTS, shapes, strict=True):
            present = self.bias or name.startswith("weight")
            setattr(self, name + suffix, new_parameter(*shape) if present else None)

    def _weights(self, suffix: str) -> list[Any]:
        return [getattr(self, name + suffix) for name in _WEIGHTS]

    def _states(self, x: Tensor, hx: Any, shape: Sequence[Any]) -> list[Tensor]:
        """The hidden state and, for an LSTM, the cell state; none if `hx` is None."""
        if hx is None:
            return []
        graph, kind = x.value.graph, CELLS[self.cell].kind
        if self.cell == "lstm" and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise graph.error(kind, "expected hx to be a pair (h, c), got one tensor", TypeError)
        states = [as_tensor(state) for state in (hx if self.cell == "lstm" else [hx])]
        for state in states:
            if state.shape != tuple(shape):
                raise graph.error(
                    kind,
                    f"expected a state of shape {tuple(shape)} for an input of shape "
                    f"{tuple(x.shape)}, got {tuple(state.shape)}; pass None to start from zeros",
                )
        return states

    def _check_rank(self, x: Tensor, batched_rank: int, layout: str) -> bool:
        """True if the input has a batch axis."""
        if x.ndim not in (batched_rank - 1, batched_rank):
            message = (
                f"expected an input [{layout}], with or without the batch, got {tuple(x.shape)}"
            )
            raise x.value.graph.error(CELLS[self.cell].kind, f"{message}; reshape it")
        return x.ndim == batched_rank

    def _packed_state(self, states: Sequence[Tensor]) -> Any:
        return tuple(states) if self.cell == "lstm" else states[0]


class RNNBase(_Recurrent):
    def __init__(
        self,
        cell: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(cell, input_size, hidden_size, bias, device, dtype)
        check_sizes(type(self).__name__, 1, num_layers=num_layers)
        check_probability(type(self).__name__, "dropout", dropout)
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional
        for layer in range(num_layers):
            for direction in self._directions:
                width = hidden_size * len(self._directions) if layer else input_size
                self._add_weights(f"_l{layer}{direction}", width)
        self.reset_parameters()

    @property
    def _directions(self) -> Sequence[str]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def flatten_parameters(self) -> None:
        """Does nothing; programs lay the weights out for themselves."""

    def forward(self, input: Any, hx: Any = None, lengths: Any = None) -> tuple[Tensor, Any]:
        """`input` is [T, N, I] ([N, T, I] if batch_first); states are [layers × directions, N, H].

        With `lengths`, each sample ends at its own length, and its outputs past that are zero.
        """
        x = as_tensor(input)
        layout = "batch, time, features" if self.batch_first else "time, batch, features"
        batched, batch_axis = self._check_rank(x, 3, layout), 0 if self.batch_first else 1
        count = self.num_layers * len(self._directions)
        states = self._states(x, hx, (count, *[x.shape[batch_axis]] * batched, self.hidden_size))
        if not batched:
            x, states = x.unsqueeze(batch_axis), [state.unsqueeze(1) for state in states]

        weights = [
            [self._weights(f"_l{layer}{direction}") for direction in self._directions]
            for layer in range(self.num_layers)
        ]
        rate = self.dropout if self.training else 0.0
        x, *states = run_layers(self.cell, x, states, weights, rate, self.batch_first, lengths)
        if not batched:
            x, states = x.squeeze(batch_axis), [state.squeeze(1) for state in states]
        elif self.batch_first:
            x = wrap_time_major(x.value)
        return x, self._packed_state(states)

    def extra_repr(self) -> str:
        defaults = {
            "num_layers": 1,
            "bias": True,
            "batch_first": False,
            "dropout": 0,
            "bidirectional": False,
        }
        changed = [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        return ", ".join([super().extra_repr(), *changed])


class RNN(RNNBase):
    """RNN(input_size, hidden_size, num_layers=1, nonlinearity="tanh", bias=True, batch_first=False,
    dropout=0.0, bidirectional=False)"""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        cell = check_nonlinearity(nonlinearity)
        super().__init__(cell, input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """LSTM(input_size, hidden_size, num_layers=1, bias=True, batch_first=False, dropout=0.0,
    bidirectional=False). Its state is a pair (h, c)."""

    def __init__(self, *args: Any, proj_size: int = 0, **kwargs: Any) -> None:
        if proj_size:
            raise ValueError("LSTM: proj_size is not supported; put an nn.Linear after the layer")
        super().__init__("lstm", *args, **kwargs)


class GRU(RNNBase):
    """GRU(input_size, hidden_size, num_layers=1, bias=True, batch_first=False, dropout=0.0,
    bidirectional=False)"""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("gru", *args, **kwargs)


class RNNCellBase(_Recurrent):
    def __init__(
        self,
        cell: str,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(cell, input_size, hidden_size, bias, device, dtype)
        self._add_weights("", input_size)
        self.reset_parameters()

    def forward(self, input: Any, hx: Any = None) -> Any:
        """`input` is [N, I] and states are [N, H]; N may be left out."""
        x = as_tensor(input)
        batched = self._check_rank(x, 2, "batch, features")
        states = self._states(x, hx, (*x.shape[:-1], self.hidden_size))
        if not batched:
            x, states = x.unsqueeze(0), [state.unsqueeze(0) for state in states]
        _, *states = run_layer(self.cell, x.unsqueeze(0), states, self._weights(""))
        return self._packed_state(states if batched else [state.squeeze(0) for state in states])


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        cell = check_nonlinearity(nonlinearity)
        super().__init__(cell, input_size, hidden_size, bias, device, dtype)

    @property
    def nonlinearity(self) -> str:
        return self.cell

    @nonlinearity.setter
    def nonlinearity(self, nonlinearity: str) -> None:
        self.cell = check_nonlinearity(nonlinearity)


class LSTMCell(RNNCellBase):
    """LSTMCell(input_size, hidden_size, bias=True). Its state is a pair (h, c)."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("lstm", *args, **kwargs)


class GRUCell(RNNCellBase):
    """GRUCell(input_size, hidden_size, bias=True)"""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("gru", *args, **kwargs)
