"""Traces a function when it must, and otherwise finds the program that is already there.

Three things are cached, each in a bounded way:
  a *variant* for each structure of arguments, state of Python and range of shapes;
  an *executable* for each distinct graph, shared by variants that differ only in constants;
  a *program* for each exact shape.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from trainrt.frontend import trees
from trainrt.frontend.arrays import as_array
from trainrt.frontend.guards import lock_compiler
from trainrt.frontend.guards.live_numbers import Replay
from trainrt.frontend.guards.variables import Variable
from trainrt.frontend.recording import Call, Recorder, Stage
from trainrt.frontend.specialization import Specializer, Undo, Variant
from trainrt.runtime import Program, random
from trainrt.runtime.allocation import eviction_callbacks
from trainrt.runtime.executable import PROGRAMS_KEPT

__all__ = ["Compiled", "Variant"]

VARIANTS_KEPT = 32
# Beyond that, variants are kept while their graphs have this many nodes in all.
NODES_KEPT = 20_000
# A scalar that changes at every call makes a variant each time. These must not crowd out the rest.
VARIANTS_PER_EXECUTABLE = 4

checks_guards = os.environ.get("TRAINRT_CHECK_GUARDS", "") not in ("", "0")

type Prepared = tuple[Variant, Program, list[Any]]


class Compiled:
    def __init__(
        self,
        stage: Stage,
        roots: Sequence[Any],
        kernels: str = "auto",
        as_leaf: Callable[[Any], Any] = trees.data_leaf,
    ) -> None:
        """`roots` are the callables that `stage` runs; what they can read is guarded."""
        if kernels not in ("auto", "onednn"):
            raise ValueError(f"kernels: expected 'auto' or 'onednn', got {kernels!r}")
        self._specializer = Specializer(Recorder(stage, roots, kernels == "onednn"))
        self._as_leaf = as_leaf
        self._variants: list[Variant] = []  # the most recently used comes last
        self._ready: dict[Hashable, tuple[Variant, Program]] = {}
        self._miss_count = 0  # calls in a row that were traced for their state, not their shapes
        # The numbers among this thread's arguments, by position.
        self._passed = threading.local()

    def prepare(self, arguments: Any, *, is_dry_run: bool = False) -> Prepared:
        """The program for these arguments, and the inputs to run it on.

        Python state changes as if the function had run, unless this is a dry run. If the program
        then raises, the state is restored.
        """
        inputs: list[Any] = []
        numbers: list[Any] = []
        structure = trees.flatten(arguments, inputs, self._as_leaf, numbers)
        key: tuple[Any, ...] = (structure,)
        for array in inputs:
            key += (array.shape, array.dtype)
        if numbers:
            for position, number in enumerate(numbers):
                setattr(self._passed, str(position), number)
        ready = self._ready.get(key)
        if ready is None or not ready[0].guards.hold():
            ready = self._ready.get((key, *numbers))  # a few values may take turns
            if ready is None or not ready[0].guards.hold():
                return self._look_up(key, inputs, numbers, is_dry_run)
        variant, program = ready
        if variant.has_fixed_inputs:
            self._miss_count = 0
            inputs += (random.state.array, variant.constants)
            return variant, program, inputs
        replay = variant.tape.replay() if variant.tape else None
        if variant.tape and not replay:
            return self._look_up(key, inputs, numbers, is_dry_run)
        self._miss_count = 0
        return _bind_inputs(variant, program, inputs, replay, is_dry_run)

    def clear_caches(self) -> None:
        self._variants, self._ready = [], {}
        self._specializer.missed_snapshot = None

    def _look_up(
        self, key: tuple[Any, ...], inputs: list[Any], numbers: list[Any], is_dry_run: bool
    ) -> Prepared:
        # A table of mixed columns comes as objects, whose type shows only once it is converted.
        mixed = [position for position, array in enumerate(inputs) if array.dtype.hasobject]
        for position in mixed:
            inputs[position] = as_array(inputs[position], "an input")
        passed = [Variable(self._passed, str(position)) for position in range(len(numbers))]
        call, undo = Call(key[0], inputs, passed), None
        with lock_compiler():
            variant, replay = self._find_variant(call)
            if variant is None:
                variant, undo = self._trace_variant(call, is_dry_run)
            elif checks_guards:
                self._specializer.check_variant(call, variant, replay)
            try:
                program = variant.executable.program(call.sizes)
            except Exception:
                if undo:
                    undo()
                raise
            if variant.is_reusable and not mixed and not checks_guards:
                for ready_key in key, (key, *numbers) if numbers else key:
                    self._ready[ready_key] = variant, program
            while len(self._ready) > max(PROGRAMS_KEPT, len(self._variants)):
                del self._ready[next(iter(self._ready))]
        if undo:
            program = cast(Program, _TransactionalProgram(program, undo))
        return _bind_inputs(variant, program, inputs, replay, is_dry_run)

    def _find_variant(self, call: Call) -> tuple[Variant | None, Replay | None]:
        variants = self._variants  # an allocation may replace the attribute
        for index, variant in reversed(list(enumerate(variants))):
            if (
                variant.is_reusable
                and variant.signature == call.signature
                and variant.guards.hold()
                and variant.executable.admits(call.sizes)
            ):
                replay = variant.tape.replay() if variant.tape else None
                if replay or not variant.tape:
                    variants.append(variants.pop(index))
                    self._miss_count = 0
                    return variant, replay
        return None, None

    def _trace_variant(self, call: Call, is_dry_run: bool) -> tuple[Variant, Undo | None]:
        if not is_dry_run and any(
            variant.signature == call.signature and variant.executable.admits(call.sizes)
            for variant in reversed(self._variants)
        ):
            self._miss_count += 1
        miss_count = 0 if is_dry_run else self._miss_count
        variant, undo = self._specializer.specialize(call, self._variants, miss_count, is_dry_run)
        variant.has_fixed_inputs = variant.is_reusable and not (
            variant.is_random or variant.tape or checks_guards
        )
        self._remember_variant(variant)
        if variant.executable.persistent and any(True for _ in trees.statics(call.structure)):
            _caches_with_model_arguments.add(self)
        return variant, undo

    def _remember_variant(self, variant: Variant) -> None:
        self._variants.append(variant)
        alike = [other for other in self._variants if other.executable is variant.executable]
        if len(alike) > VARIANTS_PER_EXECUTABLE:
            self._forget_variant(next((v for v in alike[:-1] if not v.is_reusable), alike[0]))
        while (
            len(self._variants) > VARIANTS_KEPT
            and sum(map(_count_nodes, self._variants)) > NODES_KEPT
        ):
            self._forget_variant(self._variants[0])

    def _forget_variant(self, variant: Variant) -> None:
        self._variants.remove(variant)
        self._ready = {key: ready for key, ready in self._ready.items() if ready[0] is not variant}


# A function such as `F.linear` outlives the parameters and modules that it is given.
_caches_with_model_arguments: weakref.WeakSet[Compiled] = weakref.WeakSet()


def _release_model_arguments() -> None:
    while _caches_with_model_arguments:
        _caches_with_model_arguments.pop().clear_caches()


eviction_callbacks.append(_release_model_arguments)


class _TransactionalProgram:
    """A program whose call has changed Python state. A failed run restores that too."""

    def __init__(self, program: Program, undo: Undo) -> None:
        self._program, self._undo = program, undo

    def run(self, *args: Any, **kwargs: Any) -> Any:
        undo, self._undo = self._undo, lambda: None  # a pullback runs its program again
        try:
            return self._program.run(*args, **kwargs)
        except Exception:  # but not KeyboardInterrupt, which is raised after the commit
            undo()
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)


def _bind_inputs(
    variant: Variant, program: Program, inputs: list[Any], replay: Replay | None, is_dry_run: bool
) -> Prepared:
    # A copy, since another thread may draw while this call is running.
    state = random.state.array.copy() if variant.is_random else random.state.array
    inputs += (state, replay.constants if replay else variant.constants)
    if replay and replay.stores and not is_dry_run:
        for variable, _, value in replay.stores:
            variable.set_value(value)
        undo = functools.partial(_undo_stores, replay)
        program = cast(Program, _TransactionalProgram(program, undo))
    return variant, program, inputs


def _undo_stores(replay: Replay) -> None:
    for variable, value, _ in replay.stores:
        variable.set_value(value)


def _count_nodes(variant: Variant) -> int:
    """A variant has a fixed cost too, of about 40 nodes."""
    return 40 + len(variant.executable.graph.nodes)
