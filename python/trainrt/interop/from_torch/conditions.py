"""Finds the input sizes for which an exported graph is what the model's code would run.

torch.export's own guards mix the decisions of that code with those of PyTorch's kernels (is this
contiguous? is that axis 1?), which do not matter here and would refuse, say, a last batch of one
row. So the code's decisions are watched as it makes them.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.utils import _pytree as pytree

from trainrt.interop.from_torch.inputs import spelled
from trainrt.interop.from_torch.program import Call, Condition, Input, input_ref

# sympy's functions, and the entries of ops.SIZES that compute them.
_FUNCTIONS = {
    "Add": "add",
    "Mul": "mul",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "Max": "sym_max",
    "Min": "sym_min",
    "ToFloat": "sym_float",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "Not": "sym_not",
    "Equality": "eq",
    "Unequality": "ne",
    "LessThan": "le",
    "StrictLessThan": "lt",
    "GreaterThan": "ge",
    "StrictGreaterThan": "gt",
    "And": "and_",
    "Or": "or_",
}


class Decision(NamedTuple):
    """The model's code turned an expression of sizes into a Python value."""

    expression: Any
    value: Any
    where: str


@contextmanager
def watching_sizes() -> Iterator[list[Decision]]:
    decisions: list[Decision] = []

    def watched(convert: Any) -> Any:
        def method(size: Any) -> Any:
            expression, value, caller = size.node.expr, convert(size), sys._getframe(1)
            if caller.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "trainrt"):
                where = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
                decisions.append(Decision(expression, value, where))
            return value

        return method

    with ExitStack() as stack:
        for kind, names in (
            (torch.SymBool, ["__bool__"]),
            (torch.SymInt, ["__bool__", "__int__", "__index__"]),
            (torch.SymFloat, ["__bool__", "__float__"]),
        ):
            for name in names:
                stack.enter_context(mock.patch.object(kind, name, watched(getattr(kind, name))))
        yield decisions


def squeezed_sizes(node: torch.fx.Node) -> list[Any]:
    """The sizes of the axes that a squeeze drops if they are 1."""
    shape, dims = node.args[0].meta["val"].shape, node.args[1:]
    return [shape[axis] for axis in pytree.tree_leaves(dims)] if dims and shape else list(shape)


def squeeze_decisions(node: torch.fx.Node) -> Iterator[Decision]:
    """The rank that squeeze gives depends on the sizes, and later code was traced for that rank."""
    for size in squeezed_sizes(node):
        if isinstance(size, torch.SymInt) and size.node.has_hint():
            yield Decision(sympy.Eq(size.node.expr, 1), size.node.hint == 1, "a call of squeeze")


def size_conditions(
    inputs: Sequence[Input], traced: Sequence[torch.Tensor], decisions: Sequence[Decision]
) -> list[Condition]:
    """`traced` has the inputs as the export saw them."""
    sizes, names, hints, relations = {}, {}, {}, []
    for position, (given, tensor) in enumerate(zip(inputs, traced, strict=True)):
        for axis, size in enumerate(tensor.shape):
            is_free = isinstance(size, torch.SymInt) and size.node._expr.is_Symbol
            symbol = size.node._expr if is_free and size.node._expr not in sizes else sympy.Dummy()
            sizes[symbol] = Call("sym_size", (input_ref(position), axis))
            names[symbol] = sympy.Symbol(f"{spelled(given.path)}.shape[{axis}]")
            # What the export concluded: a number, another axis, or nothing.
            known, hints[symbol] = (
                (size.node.expr, size.node.hint) if isinstance(size, torch.SymInt) else (size, size)
            )
            relations.append((sympy.Eq(symbol, known), ""))
    decided = [(_relation(d), f" (its code decided that at {d.where})") for d in decisions]

    conditions: dict[Any, Condition] = {}
    for relation, reason in decided + relations:
        try:
            tests = {} if relation == sympy.true else {relation: _expression(relation, sizes)}
        except KeyError:  # beyond our arithmetic, so only the example's sizes are sure to be right
            pinned = [sympy.Eq(s, hints[s]) for s in relation.free_symbols if s in sizes]
            tests = {each: _expression(each, sizes) for each in pinned}
        for each, test in tests.items():
            conditions.setdefault(test, Condition(test, _text(each.xreplace(names)) + reason))
    return list(conditions.values())


def _relation(decision: Decision) -> Any:
    expression, value, _ = decision
    if not isinstance(value, bool):
        return sympy.Eq(expression, value)
    test = sympy.Ne(expression, 0) if isinstance(expression, sympy.Expr) else expression
    return test if value else sympy.Not(test)


def _expression(term: Any, sizes: dict[Any, Call]) -> Any:
    if term.is_Symbol:
        return sizes[term]
    if term.is_Number:
        return int(term) if term.is_Integer else float(term)
    op = _FUNCTIONS[type(term).__name__]
    first, *rest = (_expression(part, sizes) for part in term.args)
    if not rest:
        return Call(f"size.{op}", (first,))
    for operand in rest:
        first = Call(f"size.{op}", (first, operand))
    return first


def _text(relation: Any) -> str:
    if relation.is_Relational:
        return f"{relation.lhs} {relation.rel_op} {relation.rhs}"
    return str(relation)
