"""Prepares slice and index writes to run in place.

An *update* is an op whose result is its first input with a part changed. Each result is a
*version* of the tensor. The kernel generator runs an update in place if nothing reads the previous
version afterwards, so a chain of updates costs what it writes. These passes make that the usual
case.
"""

from collections import defaultdict
from collections.abc import Sequence

from trainrt.compiler.target import Target
from trainrt.compiler.threads import mode_for_copy
from trainrt.graph import Graph, Node, Sizes, Value, Window, numel
from trainrt.ops import assemble, views
from trainrt.ops.assemble import Assemble
from trainrt.ops.sharding import OWN_ROWS


def compose_nested_slices(graph: Graph, target: Target) -> None:
    """Rewrite `x[i][j] = y` as `x[i, j] = y`, and likewise reads of versions and long chains of
    slices, such as `x = x[1:]` in a loop makes."""
    contents: dict[Value, tuple[Window, Value]] = {}  # what the latest write left in its window

    def holds_in_window(whole: Value, window: Window, part: Value) -> bool:
        source = part.node
        if isinstance(source.op, views.Slice) and source.input is whole:
            return source.op.window == window and source.detached == graph.detached
        return contents.get(whole) == (window, part) and whole.node.detached == graph.detached

    def compose_write(node: Node) -> None:
        if (window := assemble.get_overwritten_window(node)) is None:
            return
        background, piece = node.operands
        inner = assemble.get_overwritten_window(piece.node)
        if (
            inner is not None
            and piece.node.detached == node.detached
            and holds_in_window(background, window, piece.node.input)
        ):
            composed = views.compose_windows(window, inner, background.rank)
            node.op = Assemble(((), composed), "overwrite")
            node.inputs = (background, piece.node.inputs[1])
        contents[node.output] = (window, piece)

    def compose_read(node: Node) -> Sequence[Value] | None:
        if isinstance(node.op, views.Slice):
            outer = node.input.node
            if (
                isinstance(outer.op, views.Slice)
                and outer.detached == node.detached
                and (
                    isinstance(outer.input.node.op, views.Slice)
                    or outer.input.root.node.op.updates_input
                )
            ):
                window = views.compose_windows(outer.op.window, node.op.window, outer.input.rank)
                return [views.cut(outer.input, *window)]
        return None

    if any(node.op.updates_input for node in graph.nodes):
        graph.rewrite(compose_write)
    if any(isinstance(node.op, views.Slice) for node in graph.nodes):
        graph.rewrite(compose_read)


def copy_slices_before_updates(graph: Graph, target: Target) -> None:
    """Copy the slices of a version that are read after its update, such as by backward, so that
    the version itself is not kept. This needs the final order of the nodes."""
    hoisted: dict[Node, list[Node]] = defaultdict(list)  # what now runs just before each update
    indices = {node: index for index, node in enumerate(graph.nodes)}
    moved: set[Node] = set()
    for update, slices in _find_late_slices(graph).items():
        for value in slices:
            # The slice node becomes the copy, so that its readers stay as they are.
            copy = value.node
            view = copy.with_inputs(copy.inputs)
            indices[view] = indices[copy]
            copy.op, copy.inputs = Assemble(((),), "tile"), view.outputs
            copy.mode = mode_for_copy(copy, value)
            chain = [copy, view]
            while (source := chain[-1].input.node) not in moved and (
                indices[source] > indices[update]
            ):
                chain.append(source)
            if indices[copy] < indices[update]:
                hoisted[copy].append(view)
                continue
            for node in reversed(chain):
                node.phase = update.phase
                hoisted[update].append(node)
            moved.update(chain)
    if hoisted:
        graph.nodes = [
            member
            for node in graph.nodes
            if node not in moved
            for member in (*hoisted.get(node, ()), node)
        ]


def find_updated_value(node: Node) -> Value | None:
    """The value in whose memory `node` could run, if it is an update of all of that value."""
    if not node.op.updates_input:
        return None
    value = node.input
    while isinstance(value.node.op, views.Reshape | views.Permute | views.Detach):
        value = value.node.input
    return None if value.placeholder or value.node.op.is_view else value


def _find_late_slices(graph: Graph) -> dict[Node, list[Value]]:
    """For each update that they alone keep from running in place, the slices of its input that
    are read later, in graph order."""
    updates = {value: node for node in graph.nodes if (value := find_updated_value(node))}
    if not updates:
        return {}
    late: dict[Value, set[Value]] = {}
    for node in graph.nodes:
        inputs = node.operands
        if (version := find_updated_value(node)) and updates[version] is node:
            late[version] = set()
            del inputs[0]
        for value in inputs if not node.op.is_view else ():
            if value.root in late:
                late[value.root].add(_find_nearest_slice(value))

    hints = graph.env.hints
    sizes = Sizes({**hints, OWN_ROWS: hints[graph.batch]})
    indices = {node: index for index, node in enumerate(graph.nodes)}
    return {
        updates[version]: sorted(slices, key=lambda value: indices[value.node])
        for version, slices in late.items()
        if sum(sizes[numel(value.shape)] for value in slices) < sizes[numel(version.shape)]
    }


def _find_nearest_slice(value: Value) -> Value:
    """The last slice on the way from the root of `value` to it, or else that root."""
    while value.node.op.is_view and not isinstance(value.node.op, views.Slice):
        value = value.node.input
    return value
