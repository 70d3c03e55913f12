"""Makes a variant for one call and one state of Python, and decides whether it may be reused."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trainrt.frontend.guards import StateSnapshot
from trainrt.frontend.guards.live_numbers import NUMBER_TYPES, Replay, Tape, is_math_function
from trainrt.frontend.guards.variables import Variable
from trainrt.frontend.recording import Call, Recorder, Recording, confirm_tape
from trainrt.runtime import Executable, Guards
from trainrt.runtime.building import build_executable

# After this many calls in a row that needed a trace, only one trace in each such run of calls is
# observed. That is faster, and sys.monitoring can be switched on only 2**23 times in a process.
_MISSES_BEFORE_BACKOFF = 16
_MISSES_BEFORE_WARNING = 64

type Undo = Callable[[], None]  # restores the Python state that a call changed


class StaleProgramError(RuntimeError):
    """A new trace differed from a program whose guards held."""


@dataclass(slots=True, eq=False)
class Variant:
    signature: Hashable
    guards: Guards
    fingerprint: Hashable
    executable: Executable
    constants: NDArray[Any]
    is_random: bool
    result: Any
    numbers: list[tuple[Variable, Any]]  # that the code can read, as they were when it was traced
    is_reusable: bool = False  # by any call for which the guards hold
    tape: Tape | None = None
    has_fixed_inputs: bool = False  # such a call differs from the last only in its arrays


class Specializer:
    def __init__(self, recorder: Recorder) -> None:
        self.missed_snapshot: StateSnapshot | None = None  # the latest, while every call is traced
        self._recorder = recorder
        self._change_counts: Counter[Hashable] = Counter()  # of each variable that holds a number
        self._math_functions: list[Variable] = []
        self._is_repeatable = True  # no two traces from one state have differed

    def specialize(
        self, call: Call, variants: Sequence[Variant], miss_count: int, is_dry_run: bool
    ) -> tuple[Variant, Undo | None]:
        """`variants` are the earlier ones, the most recently used last. `miss_count` is the number
        of calls in a row, this one included, that none of them served because of Python state."""
        if miss_count == _MISSES_BEFORE_WARNING and self.missed_snapshot:
            _warn_of_retracing(self.missed_snapshot)
        is_backing_off = miss_count > _MISSES_BEFORE_BACKOFF and miss_count % _MISSES_BEFORE_BACKOFF
        previous = self.missed_snapshot if is_backing_off else None
        tape = None if previous or is_dry_run else self._make_tape(call, variants)
        live = self._recorder.record_tape(call, tape) if tape else None
        plain = self._recorder.record(call, is_dry_run=is_dry_run, previous=previous)
        snapshot = plain.snapshot
        is_guarded = not (previous or snapshot.unguarded_source)
        try:
            if not (is_guarded and tape and live and confirm_tape(tape, live, plain)):
                live = None
            variant = _build_variant(call, plain, variants)
        except BaseException:
            snapshot.restore()
            raise
        if tape and live:
            tape.relax_guards(live.trace.guards)
            variant.guards, variant.tape, variant.is_reusable = live.trace.guards, tape, True
        elif is_guarded and not plain.has_mutation and self._is_repeatable:
            variant.is_reusable = self._is_repeatable = self._recorder.is_repeatable(call, plain)
        self._math_functions = []
        for _, variable, value in snapshot.list_variables():
            if type(value) in NUMBER_TYPES:
                variant.numbers.append((variable, value))
            elif is_math_function(value):
                self._math_functions.append(variable)
        if not is_dry_run:
            self.missed_snapshot = snapshot if miss_count >= _MISSES_BEFORE_BACKOFF else None
        return variant, snapshot.restore if plain.has_mutation and not is_dry_run else None

    def check_variant(self, call: Call, variant: Variant, replay: Replay | None) -> None:
        """Raises unless a new trace gives what `variant`, whose guards hold, would compute."""
        recording = self._recorder.record(call, is_dry_run=True)
        live_constants = variant.tape.constant_registers if variant.tape else {}
        if not recording.trace.inspected_constants.isdisjoint(live_constants):
            return  # this value permits an optimization, which the program does without
        constants = replay.constants if replay else variant.constants
        differences = {
            "graph": recording.get_fingerprint() != variant.fingerprint,
            "constants": recording.pack_constants().tobytes() != constants.tobytes(),
            "results": recording.result != variant.result,
            "side effects": recording.has_mutation and not (replay and replay.stores),
        }
        if names := [name for name, differs in differences.items() if differs]:
            raise StaleProgramError(
                f"the guards of a program hold, but a new trace differs in its "
                f"{' and '.join(names)}: the traced code reads something that guards can't see; "
                "pass that in as an input"
            )

    def _make_tape(self, call: Call, variants: Sequence[Variant]) -> Tape | None:
        """For the variables whose numbers have changed more than once, if there are any."""
        latest = next((v for v in reversed(variants) if v.signature == call.signature), None)
        if latest is None or not self._is_repeatable:
            return None
        changing = []
        for identity, (variable, old) in {p[0].identity: p for p in latest.numbers}.items():
            if type(number := variable.get_value()) in NUMBER_TYPES:
                if number != old:
                    self._change_counts[identity] += 1
                if self._change_counts[identity] > 1:
                    changing.append(variable)
        functions = {v.identity: v for v in self._math_functions if is_math_function(v.get_value())}
        return Tape(changing, functions.values()) if changing else None


def _build_variant(call: Call, recording: Recording, variants: Sequence[Variant]) -> Variant:
    """It shares the executable of any of `variants` that has the same graph."""
    trace, fingerprint = recording.trace, recording.get_fingerprint()
    for other in reversed(variants):
        if other.fingerprint == fingerprint and other.executable.admits(call.sizes):
            fingerprint, executable = other.fingerprint, other.executable
            break
    else:
        executable = build_executable(trace.graph, trace.target, call.sizes)
    return Variant(
        call.signature,
        trace.guards,
        fingerprint,
        executable,
        recording.pack_constants(),
        trace.random_streams > 0,
        recording.result,
        numbers=[],
    )


def _warn_of_retracing(snapshot: StateSnapshot) -> None:
    if snapshot.unguarded_source:
        cause = f"it depends on {snapshot.unguarded_source}"
    elif names := snapshot.list_changed_names():
        cause = f"the Python state that it uses keeps changing: {', '.join(map(repr, names))}"
    else:
        cause = "it depends on something that differs from one trace to the next"
    warnings.warn(
        f"trainrt has traced this code at each of {_MISSES_BEFORE_WARNING} calls, which is right "
        f"but slow, because {cause}; keep such state in a buffer, or pass it in as an array",
        RuntimeWarning,
        skip_file_prefixes=(str(Path(__file__).parents[1]),),
    )
