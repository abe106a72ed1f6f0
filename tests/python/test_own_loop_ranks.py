"""A loop of one's own on two real ranks."""

import sys

import pytest
from jobs import HERE, TIME_LIMIT, case_names, check_case, torchrun


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    return folder, torchrun(2, HERE / "wrapper_cases.py", folder)


@pytest.fixture(scope="module")
def under_mpirun(tmp_path_factory, mpirun):
    folder = tmp_path_factory.mktemp("mpirun")
    return folder, mpirun(2, sys.executable, HERE / "rank_cases.py", folder, timeout=TIME_LIMIT)


@pytest.mark.parametrize(
    "name",
    [name for part in ("wrapper", "rank", "recovery") for name in case_names(f"{part}_cases.py")],
)
def test_torchrun(under_torchrun, name):
    check_case(under_torchrun, name)


@pytest.mark.parametrize("name", case_names("rank_cases.py"))
def test_mpirun(under_mpirun, name):
    check_case(under_mpirun, name)


def test_uneven_streams_are_explained_and_the_jobs_end_well(under_torchrun, under_mpirun):
    for _, result in (under_torchrun, under_mpirun):
        assert "rank 0 ran out of data after 10 batches" in result.stderr
        assert result.returncode == 0
