"""Merges the steps of train mode and of eval mode into one list, so that each module can have a
mode of its own.

Steps that both modes take are kept once. A run of steps that only one takes belongs to the
innermost module that holds all of them and is called in both modes, and that module's mode decides
whether it runs. So does it for the arguments through which the run's results are used.
"""

import difflib
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from trainrt.interop.from_torch.program import LAYER, ByMode, Call, Condition, Ref, Step, refs_in


class Forward(NamedTuple):
    """What one mode computes. The two modes' steps have different names."""

    steps: Sequence[Step]
    output: Any
    conditions: Sequence[Condition]
    called: frozenset[str]  # the paths of the modules that ran


def merge_modes(train: Forward, evaluation: Forward) -> tuple[tuple[Step, ...], Any]:
    """The steps and the output."""
    return _Merger(train.called & evaluation.called).merge(train, evaluation)


def merge_conditions(train: Forward, evaluation: Forward) -> tuple[Condition, ...]:
    shared = {c.test for c in train.conditions} & {c.test for c in evaluation.conditions}
    return tuple(
        dict.fromkeys(
            condition if condition.test in shared else condition._replace(only_if=("", training))
            for training, forward in ((True, train), (False, evaluation))
            for condition in forward.conditions
        )
    )


class _Run:
    """Steps that one mode takes and the other does not."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.joined: list[_Run] = [self]  # runs that use each other's results share an owner


class _Merger:
    def __init__(self, always_called: frozenset[str]) -> None:
        self._always_called = always_called
        self._renamed: dict[str, str] = {}  # a shared step goes by its name in train mode
        self._runs: dict[str, _Run] = {}

    def merge(self, train: Forward, evaluation: Forward) -> tuple[tuple[Step, ...], Any]:
        pairs = self._aligned(train.steps, evaluation.steps)
        # Joining runs moves their owners outwards, so the first round only settles those.
        for _ in range(2):
            steps = tuple(self._step(*pair) for pair in pairs)
            output = self._expression(train.output, self._rename(evaluation.output), "")
        return steps, output

    def _aligned(
        self, train: Sequence[Step], evaluation: Sequence[Step]
    ) -> list[tuple[Step | None, Step | None]]:
        first_keys, second_keys = [list(map(_key, steps)) for steps in (train, evaluation)]
        pairs: list[tuple[Step | None, Step | None]] = []
        matcher = difflib.SequenceMatcher(None, first_keys, second_keys, autojunk=False)
        for tag, a, b, c, d in matcher.get_opcodes():
            if tag == "equal":
                shared = list(zip(train[a:b], evaluation[c:d], strict=True))
                self._renamed |= {second.name: first.name for first, second in shared}
                pairs += shared
            else:
                steps = [*train[a:b], *evaluation[c:d]]
                run = _Run(self._owner(step.scope for step in steps))
                self._runs |= {step.name: run for step in steps}
                pairs += [(step, None) for step in train[a:b]]
                pairs += [(None, step) for step in evaluation[c:d]]
        return pairs

    def _step(self, train: Step | None, evaluation: Step | None) -> Step:
        if evaluation:
            evaluation = evaluation._replace(call=self._rename(evaluation.call))
        if train and evaluation:
            return train._replace(call=self._expression(train.call, evaluation.call, train.scope))
        step = train or evaluation
        assert step
        owner = self._join([step.name, *refs_in(step.call)], step.scope)
        return step._replace(only_if=(owner, step is train))

    def _expression(self, train: Any, evaluation: Any, scope: str) -> Any:
        if type(train) is type(evaluation):
            if isinstance(train, tuple) and len(train) == len(evaluation):
                pairs = zip(train, evaluation, strict=True)
                return tuple(self._expression(*pair, scope) for pair in pairs)
            if isinstance(train, Call) and _outline(train) == _outline(evaluation):
                parts = [(call.args, call.kwargs) for call in (train, evaluation)]
                return Call(train.op, *self._expression(parts[0], parts[1], scope))
            if train == evaluation:
                return train
        return ByMode(self._join(refs_in((train, evaluation)), scope), train, evaluation)

    def _join(self, names: Iterable[str], default: str) -> str:
        """The owner of the runs that these steps are in."""
        runs = list({r for n in names if n in self._runs for r in self._runs[n].joined})
        if not runs:
            return default
        owner = self._owner(run.owner for run in runs)
        for run in runs:
            run.owner, run.joined = owner, runs
        return owner

    def _owner(self, scopes: Iterable[str]) -> str:
        holders = [accumulate(scope.split("."), "{}.{}".format) for scope in scopes]
        return max(self._always_called.intersection(*holders), key=len, default="")

    def _rename(self, expression: Any) -> Any:
        match expression:
            case Ref(name):
                return Ref(self._renamed.get(name, name))
            case Call(op, args, kwargs):
                return Call(op, self._rename(args), self._rename(kwargs))
            case tuple():
                return tuple(map(self._rename, expression))
        return expression


def _key(step: Step) -> tuple[Any, ...]:
    layer = step.call.args[0] if step.call.op == LAYER else None
    return step.scope, step.call.op, layer, step.no_grad, step.pieces


def _outline(call: Call) -> tuple[Any, ...]:
    return call.op, len(call.args), [name for name, _ in call.kwargs]
