"""The manual's table of ops. `python -m trainrt.interop.from_onnx.table` prints it."""

from trainrt.interop.from_onnx.operators import OPERATORS
from trainrt.interop.from_onnx.operators.registry import Operator


def op_table() -> str:
    groups: dict[str, list[str]] = {}
    for name in sorted(["Constant", *OPERATORS]):
        limits = _limits(OPERATORS[name]) if name in OPERATORS else ""
        groups.setdefault(limits or "none", []).append(name)
    rows = [f"| {', '.join(names)} | {limits} |" for limits, names in groups.items()]
    return "\n".join(["| Ops | Limits |", "|---|---|", *rows])


def _limits(operator: Operator) -> str:
    parts = [operator.limits]
    if operator.static:
        parts.append(f"known {', '.join(f'`{name}`' for name in operator.static)}")
    parts += [f"`{name}` is {' or '.join(map(str, one))}" for name, one in operator.only.items()]
    parts += [f"no `{name}`" for name in operator.without]
    return "; ".join(filter(None, parts))


if __name__ == "__main__":
    print(op_table())
