"""The cases of table.py. Each stack is one launch, and the quick ones share theirs."""

from functools import cache

import pytest
from launching import HERE, RUNS_ALL, launch
from table import CASES, STACKS

QUICK = ("accelerate", "lightning", "zero2", "transformers")


@pytest.fixture(scope="module")
def run_table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    return cache(lambda names: (folder, launch(HERE / "table.py", folder, *names)))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("stack", STACKS if RUNS_ALL else QUICK)
def test_stack(run_table, stack, case):
    folder, result = run_table(QUICK if stack in QUICK else (stack,))
    files = [folder / f"{stack}-{case}.{rank}" for rank in range(2)]
    outcomes = [file.read_text() if file.exists() else result.stderr[-1500:] for file in files]
    if outcomes != ["passed"] * 2:
        pytest.fail("\n".join(outcomes), pytrace=False)
