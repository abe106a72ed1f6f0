"""Starts a program on two ranks, with the Python that has the stacks."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RUNS_ALL = os.environ.get("SPIKEGUARD_STACKS") == "all"

only_with_all = pytest.mark.skipif(not RUNS_ALL, reason="scripts/stacks runs it")


def launch(*command, ranks=2, cwd=None, **variables):
    python = os.environ["SPIKEGUARD_STACKS_PYTHON"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
    alone = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    offline = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "DO_NOT_TRACK": "true"}
    return subprocess.run(
        list(map(str, ["timeout", 900, python, *(launcher if ranks > 1 else ()), *command])),
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | alone | offline | variables,
    )
