"""Runs a function with modules in eval mode."""

from collections.abc import Callable, Collection

from trainrt.nn.module import Module, overrides_train, prepare_mode_switch


def call_in_eval_mode[Result](roots: Collection[Module], function: Callable[[], Result]) -> Result:
    return EvalMode(roots).call(function)


class EvalMode:
    """A record of each submodule's mode, which is restored after a call in eval mode."""

    def __init__(self, roots: Collection[Module]) -> None:
        self._roots = roots
        self._modules = [module for root in roots for module in root.modules()]
        self._modes = [module.training for module in self._modules]
        # An overridden `train` may do more than set the flag, so it is called in both directions.
        self._calls_train = overrides_train(self._modules)

    def call[Result](self, function: Callable[[], Result]) -> Result:
        """Restores the modes even after a KeyboardInterrupt. A `with` block cannot, since a signal
        handler may raise at the start of `__exit__`."""
        restore_flags = prepare_mode_switch(self._modules, self._modes)
        try:
            self._switch_to_eval()
            return function()
        finally:
            try:
                self._call_train(force=False)
            except KeyboardInterrupt:
                self._call_train(force=True)
                raise
            finally:
                restore_flags()

    def restore_modes(self) -> None:
        """For a forked child, which lacks the thread that is inside `call`."""
        self._call_train(force=False)
        prepare_mode_switch(self._modules, self._modes)()

    def _switch_to_eval(self) -> None:
        if self._calls_train:
            for root in self._roots:
                root.eval()
        else:
            prepare_mode_switch(self._modules, [False] * len(self._modules))()

    def _call_train(self, *, force: bool) -> None:
        if self._calls_train:
            for module, mode in zip(self._modules, self._modes, strict=True):  # parents come first
                if force or module.training != mode:
                    module.train(mode)
