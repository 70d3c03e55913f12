"""Traces a function for one call, and compares traces with each other."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrt.compiler.target import Target
from trainrt.frontend import trees
from trainrt.frontend.arrays import dtype_of
from trainrt.frontend.boundary import trace_inputs
from trainrt.frontend.guards import StateSnapshot, detect_mutation, guard_trace
from trainrt.frontend.guards.live_numbers import REPLAY_ERRORS, Tape, TapeAbandoned
from trainrt.frontend.guards.observer import Observer
from trainrt.frontend.guards.variables import Variable
from trainrt.frontend.trace import Trace, current
from trainrt.runtime import threads
from trainrt.runtime.constants import pack_constants

# Called while tracing, with the arguments as tensors. What it returns is kept in the variant.
type Stage = Callable[[Trace, Any], Any]


class Call:
    """Arguments, taken apart. Each number among them is in a variable, to be guarded as one."""

    def __init__(self, structure: Hashable, arrays: list[Any], numbers: list[Variable]) -> None:
        self.structure, self.arrays, self.numbers = structure, arrays, numbers
        # Extents of 0 and 1 broadcast and collapse in their own ways, so they are never symbolic.
        kinds = [
            (dtype_of(a.dtype, "an input"), a.dtype == np.float64, *[min(n, 2) for n in a.shape])
            for a in arrays
        ]
        self.signature = (structure, *kinds)
        self.sizes = tuple([extent for array in arrays for extent in array.shape if extent > 1])


class Recording(NamedTuple):
    trace: Trace
    result: Any
    snapshot: StateSnapshot  # from before the trace
    path: list[int]
    has_mutation: bool
    forward_summary: Hashable

    def get_fingerprint(self) -> Hashable:
        return self.trace.target, self.trace.graph.fingerprint()

    def pack_constants(self) -> NDArray[Any]:
        return pack_constants(self.trace.graph.constants)


class _ForwardEnded(BaseException):
    pass


class _SummarizingTrace(Trace):
    """No user code runs after forward, so two traces that agree up to there agree throughout."""

    observer: Observer | None = None  # without one, the trace stops after forward
    forward_summary: Hashable = None

    def end_forward(self, *, commit: bool = True) -> None:
        if self.observer:
            self.observer.stop()
        super().end_forward(commit=commit)
        if not self.observer or self.observer.has_user_code:
            constants = tuple([array.tobytes() for array in self.graph.constants])
            self.forward_summary = self.graph.fingerprint(), constants, tuple(self.structures)
        if not self.observer:
            raise _ForwardEnded


class Recorder:
    def __init__(self, stage: Stage, roots: Sequence[Any], uses_onednn: bool) -> None:
        self._stage, self._roots, self._uses_onednn = stage, roots, uses_onednn

    def record(
        self,
        call: Call,
        *,
        is_dry_run: bool = False,
        previous: StateSnapshot | None = None,
        tape: Tape | None = None,
    ) -> Recording:
        """`is_dry_run` and `previous` are as for `guard_trace`."""
        trace = self._make_trace()
        roots = [*self._roots, *trees.statics(call.structure)]
        with guard_trace(trace, roots, is_dry_run=is_dry_run, previous=previous) as observer:
            trace.observer, snapshot = observer, observer.snapshot
            snapshot.save_variable("the thread count", Variable(threads.settings, "threads"))
            for variable in call.numbers:
                snapshot.save_variable("an argument", variable)
            result = self._run_stage(trace, call)
            if tape:
                tape.record_stores()
        return Recording(
            trace, result, snapshot, observer.path, observer.has_mutation, trace.forward_summary
        )

    def is_repeatable(self, call: Call, first: Recording) -> bool:
        """Whether a second trace, from the same state, gives the same graph and changes nothing."""
        if first.forward_summary is None:  # only trainrt's own code ran
            return True
        trace = self._make_trace()
        with suppress(Exception, _ForwardEnded), trace.activate():
            self._run_stage(trace, call)
        if detect_mutation(trace, first.snapshot):
            first.snapshot.restore()
            return False
        return trace.forward_summary == first.forward_summary

    def record_tape(self, call: Call, tape: Tape) -> Recording | None:
        """A dry run with proxies in the tape's variables. None if it can't be reused."""
        # The plain trace that follows repeats each error or warning that the proxies did not cause.
        with (
            suppress(Exception, TapeAbandoned),
            warnings.catch_warnings(action="ignore"),
            tape.substitute_proxies(),
        ):
            tape.is_recording = True
            try:
                recording = self.record(call, is_dry_run=True, tape=tape)
            finally:
                tape.is_recording = False
            is_followed = recording.trace.inspected_constants.isdisjoint(tape.constant_registers)
            if is_followed and not (recording.has_mutation or recording.snapshot.unguarded_source):
                return recording
        return None

    def _make_trace(self) -> _SummarizingTrace:
        if current.trace:
            raise RuntimeError(
                "a Trainer, vjp or value_and_grad was run inside traced code; call it outside"
            )
        return _SummarizingTrace(Target(threads.get_num_threads(), self._uses_onednn))

    def _run_stage(self, trace: Trace, call: Call) -> Any:
        numbers = [variable.get_value() for variable in call.numbers]
        return self._stage(trace, trace_inputs(trace, call.structure, call.arrays, numbers))


def confirm_tape(tape: Tape, live: Recording, plain: Recording) -> bool:
    """Whether the trace with proxies did exactly what the trace with plain numbers did."""
    tape.is_recording = True  # comparing an op's attribute that is a proxy pins it
    try:
        constants = plain.pack_constants()
        tape.bind_constants(live.trace.graph.constants, live.pack_constants())
        replay = tape.get_recorded_replay()
        return (
            live.path == plain.path
            and live.get_fingerprint() == plain.get_fingerprint()
            and live.result == plain.result
            and replay.constants.tobytes() == constants.tobytes()
            and all(repr(variable.get_value()) == repr(new) for variable, _, new in replay.stores)
        )
    except (TapeAbandoned, *REPLAY_ERRORS):
        return False
    finally:
        tape.is_recording = False
