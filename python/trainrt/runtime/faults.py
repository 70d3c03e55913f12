"""Turns what a kernel reported into an exception."""

from enum import IntEnum

from trainrt.graph import Node, escape_text
from trainrt.graph.ir import describe
from trainrt.ops.effects import CheckFinite, CheckUpdate

# The value that "check_update" reports when the gradient is finite but the update's result is not.
UPDATE_RESULT_FAULT = 1


class _Fault(IntEnum):  # as in runtime/kernel.hpp
    INDEX = 1
    LENGTH = 2
    NOT_FINITE = 3
    DIVISION_BY_ZERO = 4


def divergence_error(node: Node, cause: str | None) -> Exception:
    """A known cause takes the place of the check's general advice."""
    assert isinstance(node.op, CheckFinite)
    message = node.op.message
    message = f"{message.rpartition(';')[0]}: {cause}" if cause else message
    return FloatingPointError(escape_text(message))


def fault_error(node: Node, fault: int, value: int, limit: int) -> Exception:
    where = describe(node.origin.name, node.origin.kind)
    if isinstance(node.op, CheckUpdate) and value == UPDATE_RESULT_FAULT:
        return FloatingPointError(
            f"the {node.op.rule} update of {node.op.parameter_name!r} would store NaN or an "
            "infinity in the parameter or its optimizer state, so the step changed nothing; use a "
            "larger eps or a lower lr, pass clip_grad_norm, or load finite weights and state"
        )
    if isinstance(node.op, CheckFinite):
        return node.op.error(escape_text(node.op.message))
    if fault == _Fault.LENGTH:
        return ValueError(
            f"{where}: expected lengths from 1 to {limit}, the padded length, got {value}; drop "
            "empty samples, or pad the batch further"
        )
    if fault == _Fault.DIVISION_BY_ZERO:
        return ZeroDivisionError(f"{where}: integer division by zero")
    noun, fix = {
        "cross_entropy": ("label", "fix the labels, or give the model more classes"),
        "embedding": ("index", "fix the indices, or raise num_embeddings"),
    }.get(node.origin.kind, ("index", "fix the indices"))
    return IndexError(f"{where}: {noun} {value} is out of range: expected 0 to {limit - 1}; {fix}")
