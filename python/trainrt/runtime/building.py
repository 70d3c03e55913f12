"""Compiles a graph into an executable, within a memory budget if there is one."""

from trainrt.compiler.kernel_generator import generate_kernels
from trainrt.compiler.pipeline import compile_graph
from trainrt.compiler.recompute import Candidate, RecomputationPlanner
from trainrt.compiler.target import Target
from trainrt.graph import Graph
from trainrt.ops.effects import is_divergence_check
from trainrt.runtime.divergence import Locator
from trainrt.runtime.executable import Executable, sizes_by_thread

# Under a budget, this many candidates are built because their estimates fit. If none does, the
# smallest are built whatever their estimates: as many as have this many nodes together.
_MAX_GUESSES = 3
_MIN_FALLBACKS, _FALLBACK_NODES = 2, 2000


def build_executable(graph: Graph, target: Target, symbol_values: tuple[int, ...]) -> Executable:
    locator = None
    if any(map(is_divergence_check, graph.nodes)):
        locator = Locator(graph, lambda probed: Executable(compile_graph(probed, target)))
    budget = target.memory_budget
    executable = Executable(compile_graph(graph, target), budget, locator)
    if budget is None or executable.admits(symbol_values):
        return executable

    def build_candidate(candidate: Candidate) -> tuple[Executable, int]:
        graph.nodes = planner.schedule_nodes(candidate.dropped)
        built = Executable(generate_kernels(graph), budget, locator)
        return built, built.program(symbol_values).arena_bytes

    planner = RecomputationPlanner(graph, sizes_by_thread(graph, symbol_values)[-1])
    baseline, *candidates = planner.find_candidates()
    least = executable.program(symbol_values).arena_bytes
    fallbacks = candidates[-max(_MIN_FALLBACKS, _FALLBACK_NODES // len(graph.nodes)) :]
    # Only a built program knows its scratch memory. Building is slow, so the estimates choose what
    # to build, corrected by the error of the latest one that was built.
    estimate_error, guess_count = least - baseline.peak_bytes, 0
    for candidate in candidates:
        is_fallback = candidate in fallbacks
        may_fit = candidate.peak_bytes + estimate_error <= budget
        if is_fallback or (may_fit and guess_count < _MAX_GUESSES):
            executable, arena_bytes = build_candidate(candidate)
            if arena_bytes <= budget:
                return executable
            estimate_error, guess_count = arena_bytes - candidate.peak_bytes, guess_count + 1
            if is_fallback:  # the others are not built under every budget
                least = min(least, arena_bytes)
    raise MemoryError(
        f"memory_budget is {budget} bytes, but the least that this step can run in is {least} "
        "bytes; raise the budget, or use smaller batches with accumulate="
    )
