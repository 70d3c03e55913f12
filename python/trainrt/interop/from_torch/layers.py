"""Builds the module tree. PyTorch's standard layers become trainrt's own."""

from collections import defaultdict
from typing import Any

import torch

from trainrt import nn
from trainrt.frontend.arrays import as_array
from trainrt.interop.from_torch.module import ImportedModule, Inlined
from trainrt.interop.signatures import get_signature
from trainrt.interop.unsupported import Unsupported
from trainrt.nn.modules.linear import TransposedLinear

# These call children that may be anything, so their code is exported like a user's.
_COMPOSITES = ("Module", "Sequential", "Parameter", "Buffer", "Transformer")
LAYERS = sorted(
    name
    for name in nn.__all__
    if name[0].isupper() and hasattr(torch.nn, name) and not name.startswith(_COMPOSITES)
)
_BY_CLASS = {getattr(torch.nn, name): getattr(nn, name) for name in LAYERS}
_NOT_SETTINGS = {"self", "args", "kwargs", "device", "dtype", "mode", "_weight", "_freeze"}


class Tree:
    """`root` mirrors the PyTorch module; `layers` has the PyTorch layers that were replaced."""

    def __init__(self, module: torch.nn.Module, unsupported: Unsupported) -> None:
        self._unsupported = unsupported
        self._paths = defaultdict(list)
        for path, child in module.named_modules(remove_duplicate=False):
            self._paths[id(child)].append(path)
        self._made: dict[int, Any] = {}  # by the id of the original, which keeps ties
        self.layers: dict[str, torch.nn.Module] = {}
        self.root = self._module(module, "")

    def _module(self, source: torch.nn.Module, path: str) -> nn.Module:
        if id(source) in self._made:
            return self._made[id(source)]  # type: ignore[no-any-return]
        if source._backward_hooks or source._backward_pre_hooks:
            self._unsupported.add("a backward hook", path)
        module = _native(source)
        if module is None:
            kind = Inlined if path else ImportedModule
            module = kind(type(source).__name__, tuple(self._paths[id(source)]))
        else:
            self.layers[path] = source
        self._made[id(source)] = module
        module.training = source.training
        module._transient = frozenset(source._non_persistent_buffers_set)
        for members, convert in (
            (source._parameters, self._tensor),
            (source._buffers, self._tensor),
            (source._modules, self._module),
        ):
            for name, member in members.items():
                if member is not None:
                    converted = convert(member, f"{path}.{name}" if path else name)
                    if isinstance(module, Inlined):
                        module.place(name, converted)
                    else:
                        setattr(module, name, converted)
        return module

    def _tensor(self, source: torch.Tensor, path: str) -> nn.Buffer:
        if id(source) not in self._made:
            is_parameter = isinstance(source, torch.nn.Parameter)
            problem = tensor_problem(source)
            if source._backward_hooks:
                problem = "a backward hook"
            elif is_parameter and not problem and not source.is_floating_point():
                problem = f"a parameter of {source.dtype}"
            if problem:
                self._unsupported.add(problem, path)
            data = 0.0 if problem else as_array(source, path)
            made = nn.Parameter(data, source.requires_grad) if is_parameter else nn.Buffer(data)
            self._made[id(source)] = made
        return self._made[id(source)]  # type: ignore[no-any-return]


def tensor_problem(tensor: torch.Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(tensor):
        return "a lazy layer that has not run yet"
    if tensor.device.type != "cpu":
        return f"a tensor on the device '{tensor.device}'"
    if tensor.layout != torch.strided:
        return f"a tensor with the layout {tensor.layout}"
    return f"a tensor of {tensor.dtype}" if tensor.is_complex() or tensor.is_quantized else None


def _native(source: torch.nn.Module) -> nn.Module | None:
    """trainrt's layer with the same settings, if it is sure to compute the same."""
    if any(
        m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in source.modules()
    ):
        return None
    # Exactly the class, or a subclass that changes nothing of it but how it is built or shown.
    for kind in type(source).__mro__:
        if kind in _BY_CLASS or kind.__module__ == "transformers.pytorch_utils":
            break
        inherited = set(dir(kind.__mro__[1])) if kind is not object else set()
        changed = inherited.intersection(vars(kind)) - {"reset_parameters", "extra_repr"}
        if kind is object or any(name == "__call__" or name[:2] != "__" for name in changed):
            return None
    try:
        if kind.__name__ == "Conv1D":
            layer: nn.Module = TransposedLinear(*source.weight.shape)
        else:
            layer = _BY_CLASS[kind](**_settings(source, kind))
    except TypeError, ValueError, KeyError, AttributeError:
        return None  # its ops may still be supported; if not, they are what gets reported
    state = source.state_dict(keep_vars=True)
    if any(map(torch.nn.parameter.is_lazy, state.values())):
        return None
    theirs, ours = ({k: tuple(x.shape) for k, x in s.items()} for s in (state, layer.named_state()))
    return layer if theirs == ours else None


def _settings(source: torch.nn.Module, kind: type) -> dict[str, Any]:
    """The constructor's arguments that differ from its defaults."""
    values = {**vars(source), **source._parameters, **source._buffers}
    if isinstance(source, torch.nn.MultiheadAttention):
        values |= {"bias": source.in_proj_bias, "add_bias_kv": source.bias_k is not None}
    values["bias"] = values.get("bias") is True or torch.is_tensor(values.get("bias"))
    values.setdefault("init", 0.25)  # PReLU's first slope, which its weight replaces
    is_recurrent = isinstance(source, torch.nn.RNNBase)
    parameters = get_signature(torch.nn.RNNBase if is_recurrent else kind).parameters
    unused = _NOT_SETTINGS - {"mode"} if isinstance(source, torch.nn.Upsample) else _NOT_SETTINGS
    if values.get("affine") is False or values.get("elementwise_affine") is False:
        unused = unused | {"bias"}
    if isinstance(source, torch.nn.modules.loss._Loss):
        unused = unused | {"size_average", "reduce"}  # old spellings of `reduction`
    settings = {
        name: values[name]
        for name, parameter in parameters.items()
        if name not in unused and values[name] is not parameter.default
        if torch.is_tensor(values[name]) or values[name] != parameter.default
    }
    if isinstance(source, torch.nn.RNN):
        settings["nonlinearity"] = source.nonlinearity
    return settings
