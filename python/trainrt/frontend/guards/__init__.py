"""Keeps a program from outliving the Python state that it was traced from.

`observer` reports the code that a trace runs. Before each piece of it runs, `snapshot` saves the
state that it can reach. Comparing with the snapshot after the trace finds mutation, and comparing
with it before a later call is that call's guard. `docs/architecture.md` has the whole design.
"""

from trainrt.frontend.guards.object_kinds import GuardedModule
from trainrt.frontend.guards.snapshot import StateSnapshot, UnrestorableStateError
from trainrt.frontend.guards.tracing import (
    detect_mutation,
    guard_trace,
    kept_tensor_error,
    lock_compiler,
)

__all__ = [
    "GuardedModule",
    "StateSnapshot",
    "UnrestorableStateError",
    "detect_mutation",
    "guard_trace",
    "kept_tensor_error",
    "lock_compiler",
]
