import pytest
from jobs import HERE, case_names, check_case, torchrun


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    return folder, torchrun(2, HERE / "framework_cases.py", folder)


@pytest.mark.parametrize("name", case_names("framework_cases.py"))
def test_on_two_ranks(launch, name):
    check_case(launch, name)
