"""The scan's threads beside PyTorch's. Each case needs a new process."""

import subprocess
import sys

import pytest

PRELUDE = """
import os, signal
import {}, {}
torch.set_num_threads(2)
ones = torch.ones(2000, 2000).mul_(1)
"""


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_the_scanner_is_not_loaded_before_pytorch_can_bring_its_runtime():
    run("import sys, spikeguard; assert 'spikeguard._scanner' not in sys.modules")


@pytest.mark.parametrize("order", [("spikeguard", "torch"), ("torch", "spikeguard")])
def test_the_scan_runs_on_the_threads_that_pytorch_has(order):
    run(
        PRELUDE.format(*order)
        + """
before = set(os.listdir("/proc/self/task"))
assert spikeguard.scan(ones).norm == 2000
assert set(os.listdir("/proc/self/task")) == before
"""
    )


def test_a_forked_child_can_scan_whether_or_not_its_parent_has():
    run(
        PRELUDE.format("spikeguard", "torch")
        + """
for _ in range(2):
    if os.fork() == 0:
        signal.alarm(60)
        right = spikeguard.scan(ones).norm == 2000
        # Some runtimes survive a fork, so a count of threads shows more than a hang would.
        os._exit(0 if right and len(os.listdir("/proc/self/task")) == 1 else 1)
    assert os.wait()[1] == 0
    assert spikeguard.scan(ones).norm == 2000
"""
    )
