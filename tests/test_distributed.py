"""Data-parallel training, through mpiexec. The jobs themselves are in mpi_jobs.py."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pytest

import trainrt as rt
from training_helpers import make_trainer, mlp

JOBS = Path(__file__).with_name("mpi_jobs.py")


def from_mpich(name):
    return str(next(file for file in metadata.files("mpich") if file.name == name).locate())


@contextmanager
def launched(job, directory, ranks=2, script=JOBS):
    # The launcher and the library must be of one MPI, whichever others the machine has.
    environment = {**os.environ, "MPI4PY_LIBMPI": from_mpich("libmpi.so.12")}
    environment.pop("OMP_NUM_THREADS", None)
    command = [from_mpich("mpiexec"), "-n", str(ranks), sys.executable, script, job, directory]
    with subprocess.Popen(
        command,
        cwd=directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()  # its ranks go with it


def run(*arguments, **options):
    with launched(*arguments, **options) as process:
        output = process.communicate(timeout=120)[0]
    return process.returncode, output


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_train_as_one_process_does(ranks, tmp_path):
    status, output = run("checks", tmp_path, ranks)
    assert status == 0, output
    for rank in range(ranks):
        results = json.loads((tmp_path / f"results-{rank}.json").read_text())
        assert len(results) == JOBS.read_text().count("\n@check\n")
        for name, result in results.items():
            assert result == "passed", f"{name}, on rank {rank}:\n{result}"


def test_sigterm_saves_and_the_job_resumes_to_the_same_bits(tmp_path):
    with launched("terminated", tmp_path) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGTERM)
        output = process.communicate(timeout=120)[0]
    assert rt.training.checkpoint_format.saved_steps(tmp_path / "run") == 7, output
    status, output = run("resumed", tmp_path)
    assert status == 0, output


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("raises", "ZeroDivisionError"),
        ("raises-early", "ZeroDivisionError"),
        ("exits", "rank 1 has exited"),
        ("killed", "signal 9"),
    ],
)
def test_a_rank_that_fails_ends_the_job(job, message, tmp_path):
    status, output = run(job, tmp_path)
    assert status != 0
    assert message in output


def test_the_manuals_script_runs(tmp_path):
    page = (JOBS.parents[1] / "docs" / "distributed.md").read_text()
    script = tmp_path / "train.py"
    script.write_text(page.partition("```py\n")[2].partition("```")[0])
    status, output = run("", tmp_path, script=script)
    assert status == 0, output
    assert float(output) < 0.5


def test_comm_must_be_a_communicator_and_is_all_that_needs_mpi():
    with pytest.raises(TypeError, match="expected comm to be an mpi4py communicator"):
        make_trainer(mlp(), comm="world")
    assert "mpi4py" not in sys.modules
