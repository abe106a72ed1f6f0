"""These tests run on the device that SPIKEGUARD_TEST_DEVICE names; scripts/check-gpu sets it.

By default the CPU stands in, and takes the path that a GPU would.
"""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))


@pytest.fixture(autouse=True)
def on_the_device():
    from device_toy import as_on_a_device

    with as_on_a_device():
        yield
