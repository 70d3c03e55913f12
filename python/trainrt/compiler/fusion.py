"""Groups elementwise ops and reductions into loops, in one pass over the graph.

A group is *open* until an op outside it reads one of its values. Open groups with the same
iteration space merge freely: nothing depends on them yet, so no cycle can arise. A group runs
where its last member stood.
"""

from trainrt.compiler.target import Target
from trainrt.graph import Graph, Node, Value
from trainrt.ops.fused_loop import FusedLoop, iteration_shape
from trainrt.ops.pointwise import Pointwise
from trainrt.ops.reduction import Reduce

# Operands and intermediate tiles must fit the first-level cache and the kernel's tables. The
# limit on inputs also stops a long sum from keeping all of its terms alive.
MAX_INPUTS = 16
MAX_MEMBERS = 40


class _Group:
    def __init__(self, node: Node, position: int) -> None:
        self.shape, self.phase = iteration_shape(node), node.phase
        self.key = (self.shape, node.split, self.phase)
        self.members = [(position, node)]
        self.views: list[Node] = []  # of its values; they follow it wherever it runs
        self.inputs = set(node.operands)
        self.position = position
        self.open = True

    def absorb(self, other: _Group) -> bool:
        if other is self or not other.open or other.key != self.key:
            return False
        members = self.members + other.members
        inputs = (self.inputs | other.inputs).difference([node.output for _, node in members])
        if len(members) > MAX_MEMBERS or len(inputs) > MAX_INPUTS:
            return False
        self.members, self.inputs = members, inputs
        self.views += other.views
        return True


def fuse_loops(graph: Graph, target: Target) -> None:
    schedule: list[Node | _Group | None] = []
    owner: dict[Value | None, _Group] = {}
    reader: dict[Value, _Group] = {}  # the latest group that passes over all of a value

    def close_owners(node: Node, keep: _Group | None = None) -> None:
        for value in node.inputs:
            if (group := owner.get(value)) and group is not keep:
                group.open = False

    for node in graph.nodes:
        if not isinstance(node.op, Pointwise | Reduce):
            group = owner.get(node.inputs[0]) if node.op.is_view and node.inputs else None
            if group and group.open and node.phase is group.phase:
                group.views.append(node)
                owner[node.output] = group
            else:
                close_owners(node)
                schedule.append(node)
            continue

        group = _Group(node, len(schedule))
        operands = node.operands
        for value in operands:
            if value in owner and not isinstance(value.node.op, Pointwise):
                owner[value].open = False
        # Producers first, so that each is absorbed or closed before a fellow reader is.
        for table in (owner, reader) if not target.stock else ():
            for value in operands:
                other = table.get(value)
                if other and group.absorb(other):
                    other.open, schedule[other.position] = False, None
                    for member in [member for _, member in other.members] + other.views:
                        owner[member.output] = group
            close_owners(node, keep=group)
        owner[node.output] = group
        reader.update((value, group) for value in group.inputs if value.shape == group.shape)
        schedule.append(group)
    graph.nodes = _emit(graph, schedule, owner)


def _emit(
    graph: Graph, schedule: list[Node | _Group | None], owner: dict[Value | None, _Group]
) -> list[Node]:
    escaping = {
        value
        for node in graph.nodes
        for value in node.inputs
        if value in owner
        and (node.op.is_view or not node.outputs or owner.get(node.output) is not owner[value])
    }
    nodes = []
    for entry in schedule:
        if isinstance(entry, Node):
            nodes.append(entry)
        elif entry:
            members = [node for _, node in sorted(entry.members, key=lambda pair: pair[0])]
            inputs = list({v: None for m in members for v in m.operands if v in entry.inputs})
            outputs = [member.output for member in members if member.output in escaping]
            graph.origin, graph.phase = members[-1].origin, members[-1].phase
            loop = Node(graph, FusedLoop(members, inputs, outputs), tuple(inputs))
            loop.outputs = tuple(outputs)
            loop.split = members[-1].split
            for value in loop.outputs:
                value.node = loop
            nodes += [loop, *entry.views]
    return nodes
