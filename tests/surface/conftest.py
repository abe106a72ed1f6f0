import shutil
from pathlib import Path

import pytest

pytest.register_assert_rewrite("stored_toy")

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures/v1"


@pytest.fixture
def stored(tmp_path):
    """stored(name) is a copy of that folder of tests/fixtures/v1, which the test may change."""
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)
