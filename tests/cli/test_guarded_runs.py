"""The commands on what spikeguard-train really writes."""

import csv
import json
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from cli_support import json_of, prose, refusal, spikeguard

MODEL = "--width 16 --layers 1 --context 16 --batch-size 8 --lr 0.01"
TRAIN = f"spikeguard-train --out run --data words.txt {MODEL}"


@pytest.fixture
def train(mpirun):
    # Even text, so that only the drills stand out.
    words = ["the", "guard", "skips", "a", "bad", "batch", "on", "every", "rank"]
    Path("words.txt").write_text(" ".join(random.Random(0).choices(words, k=5000)))

    def run(ranks, flags, code=0):
        result = mpirun(ranks, *TRAIN.split(), *flags.split())
        assert result.returncode == code, result.stdout + result.stderr

    return run


def logged_rows():
    with open("run/metrics.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_replay_reproduces_every_verdict_of_a_run(train):
    # The low threshold adds many close calls, which any difference in the state would tip.
    drills = "--inject garbage@90:1 --inject nan-loss@40:0 --inject nan-grad@50:1"
    train(2, f"--steps 150 --log-ranks --threshold 2.5 --accumulation 2 {drills}")
    live = {int(row["batch"]): row["events"] for row in logged_rows() if row["events"]}
    assert {40, 50, 90} < live.keys()

    found = json_of("replay", "run")
    assert found == json_of("replay", "run/metrics.csv")
    replayed = {}
    for event in found["events"]:
        replayed.setdefault(event["step"], []).append("{signal} {kind}: {action}".format(**event))
    assert {batch: "; ".join(events) for batch, events in replayed.items()} == live

    events = {(event["step"], event["signal"]): event for event in found["events"]}
    for line in json_of("inspect", "run")["lines"]:
        event = events[line["batch"], line["signal"]]
        fields = ["value", "expected", "limit", "ranks"]
        assert [event[field] for field in fields] == [line[field] for field in fields]
    assert "origin: " in spikeguard("inspect", "run").stdout


@pytest.mark.parametrize("flags", ["--checkpoint-every 20", "--recover"])
def test_the_verdicts_need_no_columns_for_single_ranks(train, flags):
    drills = "--inject garbage@90:1 --inject nan-grad@50:1 --inject bad-update@120"

    def verdicts(more_flags):
        shutil.rmtree("run", ignore_errors=True)
        train(2, f"--steps 150 --threshold 2.5 {drills} {flags} {more_flags}")
        events = json_of("replay", "run")["events"]
        return sorted((e["row"], e["signal"], e["kind"], e["action"]) for e in events)

    from_each_rank = verdicts("--log-ranks")
    assert {"observe", "skip", "rollback"} <= {action for *_, action in from_each_rank}
    assert verdicts("") == from_each_rank


def test_from_a_raise_through_tune_to_a_guarded_run(train):
    flags = "--steps 100 --log-ranks --on-spike raise --checkpoint-every 25 --inject garbage@70:1"
    train(2, flags, code=3)
    train(2, flags)
    worst = json_of("replay", "run")["events"][0]
    assert (worst["step"], worst["action"], worst["ranks"]) == (70, "raise", [1])

    shown = prose(spikeguard("tune", "run").stdout)
    assert "Suggested for 2 ranks" in shown
    assert "catch 1 known fault" in shown
    tuned = json.loads(Path("spikeguard.json").read_text())
    assert tuned["loss"].keys() == {"window", "threshold"}

    Path("run").rename("first")
    train(2, "--steps 100 --config spikeguard.json --inject garbage@70:1")
    assert json_of("inspect", "run")["batches"] == [70]
    assert "--log-ranks" in spikeguard("replay", "run").stderr


def test_exclude_waits_for_the_end_of_a_run_and_the_restart_obeys_it(train):
    command = [*TRAIN.split(), "--steps", "1000000", "--print-every", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as live:
        try:
            deadline = time.monotonic() + 60
            while not Path("run/metrics.csv").exists():
                assert live.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            assert "still going" in refusal("exclude", "run", "3-5")
        finally:
            live.kill()
    spikeguard("exclude", "run", "3-5")
    train(1, "--steps 8")
    trained = [int(row["batch"]) for row in logged_rows() if row["step"]]
    assert trained == [0, 1, 2, 6, 7, 8, 9, 10]
