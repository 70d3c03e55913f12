"""The base of layers that hold only settings."""

from trainrt.nn.module import Module


class Stateless(Module):
    """It prints its settings."""

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={setting!r}"
            for name, setting in vars(self).items()
            if name != "training" and isinstance(setting, int | float | str | tuple)
        )
