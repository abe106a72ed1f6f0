"""Runs many multi-rank cases in one launch, since importing PyTorch takes longer than they do.

A file of cases has functions `case_*(job)`, and calls `run_cases(globals())` when it is the script.
"""

import ast
import os
import socket
import subprocess
import sys
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TIME_LIMIT = 600


@dataclass
class Job:
    rank: int
    folder: Path
    """Empty, and the same on all ranks."""
    communicator: object
    share: object
    """share(value) is the list of all ranks' values."""


def case_names(script):
    functions = ast.parse((HERE / script).read_text()).body
    return [each.name for each in functions if getattr(each, "name", "").startswith("case_")]


def torchrun(ranks, *command, cwd=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # On SIGTERM, which `timeout` sends, torchrun ends its workers.
    launcher = ["timeout", TIME_LIMIT, sys.executable, "-m", "torch.distributed.run"]
    launcher += ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]
    return subprocess.run(
        [str(each) for each in (*launcher, *command)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    )


def check_case(launch, name, ranks=2):
    folder, result = launch
    files = [folder / f"{name}.{rank}" for rank in range(ranks)]
    outcomes = [file.read_text() if file.exists() else None for file in files]
    failures = [outcome for outcome in outcomes if outcome not in (None, "passed")]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if None in outcomes:
        pytest.fail(f"the job ended before this case did:\n{result.stderr[-1500:]}", pytrace=False)


def run_cases(*namespaces, backend="gloo"):
    """The arguments are a folder for the outcomes, then optionally the names of some cases."""
    folder, chosen = Path(sys.argv[1]), sys.argv[2:]
    rank, communicator, share = _join_job(backend)
    for namespace in namespaces:
        for name, case in list(namespace.items()):
            if not name.startswith("case_") or (chosen and name not in chosen):
                continue
            outcome = folder / f"{name}.{rank}"
            try:
                case(Job(rank, folder / name, communicator, share))
            except BaseException:
                outcome.write_text(f"rank {rank}: {traceback.format_exc()}")
                # The ranks may be out of step now.
                os._exit(1)
            outcome.write_text("passed")
            share(None)


def _join_job(backend):
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        from mpi4py import MPI

        return MPI.COMM_WORLD.rank, MPI.COMM_WORLD, MPI.COMM_WORLD.allgather
    import torch.distributed as dist

    def share(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    if backend == "nccl":
        _take_a_gpu(int(os.environ["RANK"]))
    dist.init_process_group(backend, timeout=timedelta(seconds=200))
    return dist.get_rank(), None, share


def _take_a_gpu(rank):
    import torch

    # NCCL lets two ranks share a GPU only if it takes them for two hosts. They meet on loopback.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
