"""OpenMP's settings, small stacks and exhausted memory, each in a process of its own."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

skip_with_asan = pytest.mark.skipif(
    "libasan" in os.environ.get("LD_PRELOAD", ""), reason="ASan maps its own heap and stacks"
)

PRELUDE = """
import json, os, resource, sys, threading
import numpy as np
import trainrt as rt
from trainrt import nn

def make_trainer(kernels):
    rt.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(64, 192, 3, stride=2), nn.BatchNorm2d(192), nn.Conv2d(192, 192, 2, dilation=2),
        nn.Flatten(2), nn.LayerNorm(16), nn.Flatten(), nn.Linear(3072, 256),
    )
    optimizer = rt.optim.SGD(model.parameters(), lr=0.01)
    return rt.Trainer(model, nn.MSELoss(), optimizer, kernels=kernels)

rng = np.random.default_rng(0)
X, Y = rng.standard_normal((3, 64, 13, 13), "f"), rng.standard_normal((3, 256), "f")

def compute_losses():
    trainers = [make_trainer(kernels) for kernels in ("auto", "onednn")]
    return [trainer.step(X, Y) for trainer in trainers for _ in range(3)]

def limit_address_space(headroom):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + headroom, resource.RLIM_INFINITY))

def remove_address_space_limit():
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
"""


def run_script(code, *arguments, prefix="", **variables):
    """The JSON that the script prints, with only these OpenMP variables set."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
    command = [sys.executable, "-c", prefix + PRELUDE + code, *arguments]
    return json.loads(subprocess.check_output(command, env=inherited | variables, timeout=120))


TRAINING = "rt.set_num_threads(4); print(json.dumps(compute_losses()))"


@pytest.fixture(scope="module")
def expected_losses():
    return run_script(TRAINING)


@pytest.mark.parametrize(
    "setting",
    [
        "OMP_THREAD_LIMIT=1",
        "OMP_THREAD_LIMIT=3",
        "OMP_DYNAMIC=true",
        "OMP_MAX_ACTIVE_LEVELS=0",
        "OMP_NUM_THREADS=1,3",
        "OMP_STACKSIZE=16k",
    ],
)
def test_openmp_settings_do_not_change_results(setting, expected_losses):
    name, value = setting.split("=")
    np.testing.assert_allclose(run_script(TRAINING, **{name: value}), expected_losses, rtol=1e-5)


def test_the_thread_limit_caps_the_default_thread_count():
    code = "print(rt.get_num_threads())"
    assert run_script(code, OMP_NUM_THREADS="8", OMP_THREAD_LIMIT="3") == 3


AFFINITIES = """
affinities = []
def train():
    make_trainer("onednn").step(X, Y)
    affinities.append(sorted(os.sched_getaffinity(0)))
train()
thread = threading.Thread(target=train)
thread.start()
thread.join()
print(json.dumps([rt.get_num_threads(), affinities]))
"""


@pytest.mark.parametrize("variables", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_thread_binding_applies_only_to_workers(variables):
    assert run_script(AFFINITIES, **variables) == run_script(AFFINITIES)


def test_binding_by_pytorch_does_not_reduce_the_default_thread_count():
    code = "print(rt.get_num_threads())"
    assert run_script(code, prefix="import torch", OMP_PROC_BIND="true") == run_script(code)


SMALL_STACK = """
def train():
    terms = [np.arange(4000) + i for i in range(30)]
    total = rt.compile(lambda *terms: sum(term * term for term in terms))(*terms)
    assert (total == sum(term * term for term in terms)).all()
    try:
        rt.compile(lambda x, index: x[index])(X, np.array([7]))
    except IndexError:
        print(json.dumps(compute_losses()))
rt.set_num_threads(4)
threading.stack_size(128 << 10)
thread = threading.Thread(target=train)
thread.start()
thread.join()
"""


@skip_with_asan
def test_a_thread_with_a_small_stack_trains(expected_losses):
    assert run_script(SMALL_STACK, OMP_STACKSIZE="32K") == expected_losses


@skip_with_asan
def test_worker_stacks_that_cannot_be_mapped_raise_memory_error():
    code = """
rt.set_num_threads(4)
limit_address_space(1 << 30)
try:
    compute_losses()
except MemoryError:
    print("true")
"""
    assert run_script(code, OMP_STACKSIZE="2G")


EXHAUSTED_MEMORY = """
rt.set_num_threads(4)
trainer = make_trainer(sys.argv[1])
trainer.explain(X, Y)
losses, failure_count = [], 0
while len(losses) < 3:
    for headroom in range(0, 1 << 30, 1 << 18):
        limit_address_space(headroom)
        try:
            losses.append(trainer.step(X, Y))
            break
        except MemoryError:
            failure_count += 1
        finally:
            remove_address_space_limit()
print(json.dumps([losses, failure_count]))
"""


@skip_with_asan
def test_a_step_that_runs_out_of_memory_changes_nothing(kernels, expected_losses):
    losses, failure_count = run_script(EXHAUSTED_MEMORY, kernels)
    assert failure_count > 0
    assert losses == (expected_losses[:3] if kernels == "auto" else expected_losses[3:])


@skip_with_asan
def test_workers_that_run_out_of_memory_in_onednn_raise_memory_error():
    """Each worker calls its own primitives, and starts with too little room for a malloc arena."""
    code = """
rt.set_num_threads(3)
model, x = nn.Conv2d(32, 32, 5, padding=4, dilation=2, groups=2), np.ones((6, 32, 24, 24), "f")
trainer = rt.Trainer(model, nn.MSELoss(), rt.optim.SGD(model.parameters()))
trainer.explain(x, x)
for headroom in [*range(0, 60 << 20, 1 << 20), *range(0, 1 << 20, 1 << 14)]:
    limit_address_space(headroom)
    try:
        trainer.step(x, x)
    except MemoryError:
        pass
    finally:
        remove_address_space_limit()
print(trainer.steps)
"""
    assert run_script(code) > 0


@skip_with_asan
@pytest.mark.parametrize("layer", ["AvgPool1d(2000, 1, 1000)", "MaxPool1d(1000, 1, dilation=3)"])
def test_pooling_memory_does_not_grow_with_the_window(layer, kernels):
    """A table of positions times window elements would take 300 MB or more."""
    code = f"""
rt.set_num_threads(1)
limit_address_space(150 << 20)
y, pullback = rt.vjp(nn.{layer}, np.ones((1, 1, 24000), "f"), kernels={kernels!r})
print(json.dumps([float(pullback(np.ones_like(y))[0].sum()), float(y.sum())]))
"""
    gradient_sum, output_sum = run_script(code)
    assert gradient_sum == pytest.approx(output_sum, rel=1e-4)
