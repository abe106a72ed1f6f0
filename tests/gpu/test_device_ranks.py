"""Runs device_rank_cases.py on two real ranks."""

from pathlib import Path

import pytest
from jobs import case_names, check_case, torchrun

CASES = Path(__file__).with_name("device_rank_cases.py")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, torchrun(2, CASES, folder)


@pytest.mark.parametrize("name", case_names(CASES))
def test_on_two_ranks(launch, name):
    check_case(launch, name)
