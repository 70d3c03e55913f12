"""The passes, in order. Each is a function that changes a graph in place."""

import logging
from collections.abc import Callable, Sequence

from trainrt.compiler.channels_last import keep_channels_last
from trainrt.compiler.convolutions import choose_convolution_kernels
from trainrt.compiler.fusion import fuse_loops
from trainrt.compiler.image_blocks import fold_norms, fuse_image_blocks, recompute_block_outputs
from trainrt.compiler.in_place_updates import compose_nested_slices, copy_slices_before_updates
from trainrt.compiler.kernel_generator import generate_kernels
from trainrt.compiler.kernels import KernelProgram
from trainrt.compiler.layouts import pack_weights
from trainrt.compiler.narrow_rows import narrow_rows
from trainrt.compiler.partial_writes import log_partial_writes
from trainrt.compiler.phases import order_by_phase
from trainrt.compiler.pullback import copy_what_pullback_reads
from trainrt.compiler.recurrent_layers import divide_recurrent_layers
from trainrt.compiler.simplify import read_final_states, remove_dead_nodes, remove_substitutions
from trainrt.compiler.sparse_gradients import keep_gradients_sparse
from trainrt.compiler.split_batch import split_batch
from trainrt.compiler.stock import choose_stock_primitives
from trainrt.compiler.target import Target
from trainrt.compiler.threads import assign_modes, choose_team
from trainrt.graph import Graph
from trainrt.graph.inspect import format_graph, verify

type Pass = Callable[[Graph, Target], None]

# On the traced graph. `autodiff.differentiate` comes next, if anything is differentiated.
FORWARD_PASSES: Sequence[Pass] = (
    read_final_states,
    compose_nested_slices,
    keep_channels_last,
    fold_norms,
    fuse_image_blocks,
    narrow_rows,
    choose_stock_primitives,  # they bring their own gradient rules
)

# On the whole step.
PASSES: Sequence[Pass] = (
    remove_substitutions,
    remove_dead_nodes,
    log_partial_writes,
    choose_stock_primitives,  # again, for the nodes that backward added
    recompute_block_outputs,
    keep_gradients_sparse,
    copy_what_pullback_reads,
    pack_weights,
    choose_team,
    divide_recurrent_layers,
    choose_convolution_kernels,
    split_batch,
    order_by_phase,
    fuse_loops,
    assign_modes,
    copy_slices_before_updates,
)

logger = logging.getLogger("trainrt.compiler")


def run_passes(graph: Graph, target: Target, passes: Sequence[Pass]) -> None:
    """With the logger at DEBUG, the graph is verified and printed after each pass."""
    for run in passes:
        run(graph, target)
        if logger.isEnabledFor(logging.DEBUG):
            verify(graph)
            logger.debug("after %s:\n%s", run.__name__, format_graph(graph))


def compile_graph(graph: Graph, target: Target) -> KernelProgram:
    run_passes(graph, target, PASSES)
    return generate_kernels(graph)
