"""spikeguard-train --recover on two ranks."""

import json
import subprocess
import time

import pytest
from run_folder import lines, metrics, small, summary
from soak import PATIENCE, Job

HOT = ["--steps", 150, "--lr", 2, "--recover", "--checkpoint-every", 8]


@pytest.fixture
def train(mpirun, tmp_path):
    def run(out, *flags, code=0):
        result = mpirun(2, "spikeguard-train", "--out", out, *small(*flags), cwd=tmp_path)
        assert result.returncode == code, result.stdout + result.stderr
        return result

    return run


def test_a_rate_far_too_high_ends_as_well_as_a_good_one(train, tmp_path):
    train("good", "--steps", 150)
    train("plain", "--steps", 150, "--lr", 2, "--no-guard")
    told = train("run", *HOT).stderr
    good, plain, rescued = (summary(tmp_path / each) for each in ("good", "plain", "run"))
    assert rescued["val_loss"] < 1.05 * good["val_loss"] < plain["val_loss"]
    assert (rescued["skipped"], rescued["finished"]) == (0, True)
    spent = rescued["recovery"]
    assert 0 < spent["experiments"] + spent["redone"] < spent["budget"]
    assert f"of a budget of {spent['budget']:.0f} passes" in told
    assert max(float(row["lr"]) for row in metrics(tmp_path / "run")[20:]) <= spent["cap"]
    shown = subprocess.check_output(["spikeguard", "inspect", tmp_path / "run"], text=True)
    assert "learning rate capped at" in shown
    assert "No batch is excluded" in shown


@pytest.mark.parametrize("delay", [0, 0.03])
def test_the_record_repeats_a_run_that_was_killed_in_a_recovery(train, tmp_path, delay):
    flags = [*HOT, "--inject", "bad-update@100", "--inject", "nan-grad@70:1"]
    record = tmp_path / "run/excluded_batches.jsonl"
    with Job(tmp_path / "run", small(*flags)):
        deadline = time.monotonic() + PATIENCE
        while not record.exists() or '"return"' not in record.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        time.sleep(delay)
    train("run", *flags)
    train("again", *flags, "--excluded", record)
    assert summary(tmp_path / "again")["weights_hash"] == summary(tmp_path / "run")["weights_hash"]
    assert lines(tmp_path / "again") == lines(tmp_path / "run")


def test_a_healthy_run_is_bit_equal_also_after_a_fault_of_the_hardware(train, tmp_path):
    train("plain", "--steps", 60, "--no-guard", "--accumulation", 2, "--bf16")
    flags = ["--recover", "--inject", "transient@40:1", "--inject", "transient@41:1"]
    train("run", "--steps", 60, "--accumulation", 2, "--bf16", *flags)
    assert summary(tmp_path / "run")["weights_hash"] == summary(tmp_path / "plain")["weights_hash"]
    found = [line for line in lines(tmp_path / "run") if line.get("cause") == "hardware"]
    assert [(line["batch"], line["ranks"]) for line in found] == [(40, [1]), (41, [1])]


def test_when_nothing_helps_it_exits_with_3_and_the_best_state(train, tmp_path):
    (tmp_path / "guard.json").write_text(json.dumps({"recovery": {"max_attempts": 1}}))
    flags = ["--steps", 40, "--recover", "--checkpoint-every", 0, "--config", "guard.json"]
    told = train("run", *flags, "--lr", 1e5, code=3).stderr
    for words in ("so it is the recipe", "tried: back from batch", "moved first", "its best state"):
        assert words in told
    assert "resuming at step 0" in train("run", *flags).stderr
    assert summary(tmp_path / "run")["recovery"]["cap"] is None
