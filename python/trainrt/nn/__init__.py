"""Layers, with PyTorch's names, signatures and state_dict keys."""

from trainrt.frontend.state import Buffer, Parameter
from trainrt.nn import functional
from trainrt.nn.module import Module
from trainrt.nn.modules.activation import LogSoftmax, PReLU, ReLU, Sigmoid, Softmax, Tanh
from trainrt.nn.modules.containers import ModuleDict, ModuleList, Sequential
from trainrt.nn.modules.linear import Embedding, Flatten, Identity, Linear
from trainrt.nn.modules.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Buffer",
    "Embedding",
    "Flatten",
    "GRUCell",
    "Identity",
    "LSTMCell",
    "Linear",
    "LogSoftmax",
    "Module",
    "ModuleDict",
    "ModuleList",
    "PReLU",
    "Parameter",
    "RNNCell",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
]
