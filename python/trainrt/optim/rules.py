"""The optimizers. Their arguments, defaults and formulas are PyTorch's."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from numpy.typing import NDArray

from trainrt.optim.optimizer import MOMENTUM_BUFFER, Optimizer


def _defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's settings. `foreach` and `fused` ask for speed, which is always there."""
    unused = ("self", "params", "foreach", "fused", "__class__")
    return {name: value for name, value in arguments.items() if name not in unused}


class SGD(Optimizer):
    rule = "sgd"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _defaults(locals()))

    def own_settings(self, group: Mapping[str, Any]) -> Sequence[float]:
        momentum, dampening = (self.checked(key, group[key]) for key in ("momentum", "dampening"))
        if group["nesterov"] and (momentum == 0 or dampening != 0):
            raise ValueError(
                f"SGD: nesterov needs a momentum and no dampening, got {momentum} and {dampening}"
            )
        return momentum, dampening, bool(group["nesterov"])

    def state_names(self, group: Mapping[str, Any]) -> Sequence[str | None]:
        return [MOMENTUM_BUFFER]

    def before_change(self, group: Mapping[str, Any], old_settings: NDArray[Any]) -> None:
        # The first update with momentum is not dampened, and the count tells which one that is.
        if group["momentum"] and not old_settings[0]:
            self._invalidate_bounds()
            for arrays in filter(None, map(self.storage.get, group["params"])):
                if MOMENTUM_BUFFER not in arrays or not arrays[MOMENTUM_BUFFER].array.any():
                    arrays["step"].write(0)


class Adam(Optimizer):
    rule = "adam"
    switches = ("amsgrad",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _defaults(locals()))

    def own_settings(self, group: Mapping[str, Any]) -> Sequence[float]:
        betas = group["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"{type(self).__name__}: expected two numbers as betas, got {betas!r}")
        return (
            self.checked("betas", betas[0], below=1),
            self.checked("betas", betas[1], below=1),
            self.checked("eps", group["eps"]),
            bool(group["decoupled_weight_decay"]),
        )

    def state_names(self, group: Mapping[str, Any]) -> Sequence[str | None]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None]


class AdamW(Adam):
    fixed_settings = MappingProxyType({"decoupled_weight_decay": True})

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, decoupled_weight_decay=True, **_defaults(locals()))


class RMSprop(Optimizer):
    rule = "rmsprop"
    switches = ("centered",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(params, _defaults(locals()))

    def own_settings(self, group: Mapping[str, Any]) -> Sequence[float]:
        return [self.checked(key, group[key]) for key in ("alpha", "eps", "momentum")]

    def state_names(self, group: Mapping[str, Any]) -> Sequence[str | None]:
        return ["square_avg", MOMENTUM_BUFFER, "grad_avg" if group["centered"] else None]

    def before_change(self, group: Mapping[str, Any], old_settings: NDArray[Any]) -> None:
        if group["momentum"] and not old_settings[2]:
            self._invalidate_bounds()


class Adagrad(Optimizer):
    rule = "adagrad"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _defaults(locals()))

    def own_settings(self, group: Mapping[str, Any]) -> Sequence[float]:
        self.initial_state(group)
        return [self.checked(key, group[key]) for key in ("lr_decay", "eps")]

    def state_names(self, group: Mapping[str, Any]) -> Sequence[str | None]:
        return ["sum"]

    def initial_state(self, group: Mapping[str, Any]) -> float:
        return self.checked("initial_accumulator_value", group["initial_accumulator_value"])
