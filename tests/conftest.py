"""Fixtures for every suite. scripts/test puts the built programs on the path."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def pytest_configure():
    # Lightning starts MPI to look for a launcher. Open MPI 4 then leaves variables in the
    # environment, under which no later mpirun from this process starts.
    sys.modules["mpi4py.MPI"] = None
    for line in (ROOT / "scripts/lib/one_host.env").read_text().splitlines():
        if not line.startswith("#"):
            os.environ.setdefault(*line.split("=", 1))


def kill_job(launcher):
    """Kills a launcher's whole session: mpirun gives each rank a process group of its own."""
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(int(entry.name)) == launcher.pid:
                os.kill(int(entry.name), signal.SIGKILL)


@pytest.fixture(scope="session")
def mpirun():
    """mpirun(ranks, *command, timeout=120, **popen_options) returns a CompletedProcess of text."""
    if shutil.which("mpirun") is None:
        pytest.fail("mpirun is not on the path; scripts/test puts it there")

    def run(ranks, *command, timeout=120, **popen_options):
        arguments = ["mpirun", "-n", str(ranks), *map(str, command)]
        with subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
            **popen_options,
        ) as launcher:
            try:
                stdout, stderr = launcher.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                kill_job(launcher)
                output = "".join(launcher.communicate())
                pytest.fail(f"{' '.join(arguments)} still ran after {timeout} s:\n{output}")
            finally:
                kill_job(launcher)
        return subprocess.CompletedProcess(arguments, launcher.returncode, stdout, stderr)

    return run


@pytest.fixture(scope="session")
def test_program():
    """test_program(name) is the path of a program from spikeguard_test_program in CMake."""

    def find(name):
        path = Path(os.environ.get("SPIKEGUARD_BUILD", ROOT / "build")) / "tests" / name
        if not path.is_file():
            pytest.fail(f"{path} has not been built; scripts/test builds it")
        return str(path)

    return find
