from soak import soak


def test_a_killed_run_ends_as_the_unbroken_one(tmp_path):
    assert soak(tmp_path, kills=6, seed=1) >= 1
