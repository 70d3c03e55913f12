"""The installed package works on its own, and beside other libraries' native runtimes."""

import os
import subprocess
import sys
import zlib
from importlib.metadata import files
from pathlib import Path

import pytest

TRAIN = """
import numpy as np
import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

rt.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.PReLU(128), nn.Linear(128, 4))
x, y = np.random.default_rng(0).standard_normal((64, 64)), np.arange(64) % 4
for kernels in ("auto", "onednn"):
    trainer = rt.Trainer(model, F.cross_entropy, optim.Adam(model.parameters()), kernels=kernels)
    losses = [trainer.step(x, y) for _ in range(5)]
    assert losses[-1] < losses[0], losses
"""

USE_OTHERS = """
import numpy as np
import torch
from sklearn.cluster import KMeans

torch.nn.Conv2d(3, 8, 3)(torch.randn(8, 3, 32, 32)).sum().backward()
KMeans(2).fit(np.random.default_rng(0).standard_normal((512, 4)))
"""

# Asks the OpenMP runtime itself, in case trainrt keeps a thread count of its own.
CHECK_SEPARATE_THREADS = """
import ctypes
from trainrt.runtime import _native

extension = ctypes.CDLL(_native.__file__)
assert not hasattr(extension, "omp_get_max_threads"), "a shared OpenMP runtime is linked"

torch.set_num_threads(3)
extension.trainrt_omp_set_num_threads(5)
assert torch.get_num_threads() == 3
torch.set_num_threads(4)
assert extension.trainrt_omp_get_max_threads() == 5

rt.set_num_threads(1)
trainer.step(x, y)
assert torch.get_num_threads() == 4
torch.set_num_threads(2)
assert rt.get_num_threads() == 1
"""


def run_outside_checkout(script, directory):
    environment = {k: v for k, v in os.environ.items() if k != "LD_LIBRARY_PATH"}
    result = subprocess.run(
        [sys.executable, "-I", "-c", script],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "imports",
    [
        "trainrt.runtime._native, numpy, torch, sklearn.cluster",
        "numpy, torch, sklearn.cluster, trainrt",
        "sklearn.cluster, trainrt, torch",
    ],
)
def test_runs_beside_other_libraries_in_any_import_order(imports, tmp_path):
    script = f"import {imports}\n" + TRAIN + USE_OTHERS + TRAIN + CHECK_SEPARATE_THREADS
    run_outside_checkout(script, tmp_path)


def test_training_does_not_import_torch(tmp_path):
    run_outside_checkout(TRAIN + "import sys; assert 'torch' not in sys.modules", tmp_path)


def test_onednn_is_loaded_from_the_package(tmp_path):
    script = """
from pathlib import Path
from trainrt.runtime import _native

mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
folders = {Path(path).parent for path in mapped if "dnnl" in path or "gomp" in path}
assert folders == {Path(_native.__file__).resolve().parent / "lib"}, folders
"""
    run_outside_checkout(script, tmp_path)


def test_bundled_libraries_come_with_their_licences():
    folders = {path.parent.name for path in files("trainrt") if "licenses" in path.parts}
    assert {"dnnl", "gomp"} <= folders


def test_wheel_is_under_30_megabytes():
    # A wheel is these files, deflated; building a real one would compile everything again.
    paths = [Path(path.locate()) for path in files("trainrt") if path.suffix != ".pyc"]
    assert sum(len(zlib.compress(path.read_bytes())) for path in paths) < 30e6
