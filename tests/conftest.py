import signal

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import trainrt as rt
from trainrt.compiler import rules
from trainrt.frontend import compiled
from trainrt.graph import Phase
from trainrt.runtime import Program, building
from trainrt.runtime.storage import aligned_array

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A shell starts a background job with SIGINT ignored, and tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _same_start():
    rt.manual_seed(0)
    torch.manual_seed(0)
    threads = rt.get_num_threads()
    yield
    rt.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _allow_counting_traces(request, monkeypatch):
    if request.node.get_closest_marker("counts_traces"):
        monkeypatch.setattr(compiled, "checks_guards", False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[1, 2, 3, 5], ids="{}threads".format)
def threads(request, monkeypatch):
    """That many threads, however small the graph is, so tiny shapes take the threaded paths."""
    monkeypatch.setattr(rules, "WORK_PER_THREAD", 0)
    # With three threads, every op that is not split by rows is divided, and so is every weight.
    if request.param == 3:
        monkeypatch.setattr(rules, "WORK_TO_DIVIDE", 0)
        monkeypatch.setattr(rules, "LARGE_WEIGHT", 0)
        monkeypatch.setattr(rules, "WIDE_RECURRENCE", 0)
    rt.set_num_threads(request.param)
    return request.param


@pytest.fixture(params=["auto", "onednn"])
def kernels(request):
    return request.param


@pytest.fixture
def poisoned_arena(monkeypatch):
    """Each call starts on an arena full of NaN, so a kernel that reads what none wrote shows."""
    run = Program.run

    def run_poisoned(self, inputs, first=Phase.PREPARE, last=Phase.COMMIT, arena=None, **options):
        if arena is None:
            arena = aligned_array((self.arena_bytes,), np.uint8, zeroed=False)
        if first == Phase.PREPARE:
            arena.fill(0xFF)
        return run(self, inputs, first, last, arena, **options)

    monkeypatch.setattr(Program, "run", run_poisoned)


@pytest.fixture
def compilations(monkeypatch):
    """A list that gets each graph as it is compiled."""
    graphs, compile_graph = [], building.compile_graph

    def record(graph, target):
        graphs.append(graph)
        return compile_graph(graph, target)

    monkeypatch.setattr(building, "compile_graph", record)
    return graphs
