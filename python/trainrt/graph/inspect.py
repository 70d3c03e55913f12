"""Prints and verifies a graph, for use between passes."""

from trainrt.graph.escaping import escape_text
from trainrt.graph.ir import Graph, Value


def format_graph(graph: Graph) -> str:
    names: dict[Value | None, str] = {None: "_"}

    def declare(value: Value) -> str:
        names[value] = f"%{len(names) - 1}"
        return f"{names[value]}: {value.dtype}{list(value.shape)}"

    lines = [f"{declare(v)} = {v.placeholder and v.placeholder.name}" for v in graph.placeholders]
    for node in graph.nodes:
        call = f"{node.op!r}({', '.join(names.get(value, '?') for value in node.inputs)})"
        where = "split" if node.split else node.mode.name
        note = f"{node.phase.name} {where}".lower()
        results = ", ".join(map(declare, node.outputs)) or "()"
        lines.append(f"{results} = {call}  # {note} {node.origin.name}".rstrip())
    return "\n".join(map(escape_text, lines))


def verify(graph: Graph) -> None:
    """Each value is defined once, before its uses and in no later phase."""
    defined = dict.fromkeys(graph.placeholders, 0)
    for position, node in enumerate(graph.nodes):
        for value in node.operands:
            if defined.get(value, node.phase + 1) > node.phase:
                raise AssertionError(f"node {position} reads too early:\n{format_graph(graph)}")
        for value in node.outputs:
            if value in defined or value.node is not node:
                raise AssertionError(f"node {position} redefines a value:\n{format_graph(graph)}")
            defined[value] = node.phase
