"""Replaying a guarded run's own log gives the verdicts that the run had."""

import json
import math
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from cli_support import STORED_RUN, curve, json_of, prose, spikeguard, write_log
from guarded_toy import Toy

import spikeguard as package

HARD = dict.fromkeys(range(40, 260, 25), 4)
NEW_LEVEL = dict.fromkeys(range(150, 260), 6)
SAVES = {"checkpoint_every": 20}
RECOVER = {"recover": True}

# The toy, the guard's options, and an action that the case is there for.
RUNS = {
    "skips": (Toy(shifted={60: 30, 90: math.nan}), {}, "skip"),
    "hard data": (Toy(shifted=HARD), {}, "skip"),
    "a rollback": (Toy(blows={150: 50}), SAVES, "rollback"),
    "two rollbacks": (Toy(blows={70: 50, 180: 50}, shifted={65: 30}), SAVES, "rollback"),
    "a level that stays": (Toy(shifted=NEW_LEVEL, lr=0.002, batches=400), SAVES, "observe"),
    "an announced change": (Toy(shifted=NEW_LEVEL | {220: 90}, announced=[150]), SAVES, "skip"),
    "weights that are not finite": (Toy(blows={100: math.nan}), SAVES, "rollback"),
    "the same with no checkpoint": (Toy(blows={100: math.nan}), {}, "raise"),
    "giving up": (Toy(rate_from={100: 200}), {}, "raise"),
    "giving up after rollbacks": (Toy(rate_from={100: 200}), SAVES, "raise"),
    "a fault that does not repeat": (Toy(glitches=[80]), {}, "observe"),
    "broken samples": (Toy(broken={50: math.nan, 120: 1e6}), RECOVER, "skip"),
    "hard data under recover": (Toy(shifted=HARD), RECOVER, "observe"),
    "a whole batch under recover": (Toy(shifted={60: math.nan}), RECOVER, "skip"),
    "hardware": (Toy(glitches=[80]), RECOVER, "observe"),
    "a bad update": (Toy(blows={150: 50}, broken={145: math.nan}), RECOVER, "rollback"),
    "too high a rate": (Toy(rate_from={100: 40}), RECOVER, "rollback"),
    "in place": (Toy(rate_from={100: 40}, is_stream=True), RECOVER, "rollback"),
    "the recipe": (Toy(rate_from={100: -3}), RECOVER | {"recovery": {"max_attempts": 2}}, "raise"),
}


def as_told(events):
    return sorted(
        (e.batch, e.signal, e.kind, e.action, e.transient, e.dropped_samples) for e in events
    )


def as_replayed(*flags):
    return sorted(
        (
            *(event[key] for key in ("step", "signal", "kind", "action")),
            event.get("transient", False),
            event.get("dropped_samples", 0),
        )
        for event in json_of("replay", "run", *flags)["events"]
    )


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_own_log_gives_its_verdicts(name):
    toy, options, action = RUNS[name]
    events = toy.train(**options)
    assert action in {event.action for event in events}
    assert as_replayed() == as_told(events)
    assert not any(event.get("undecided") for event in json_of("replay", "run")["events"])


def test_a_rollback_is_found_again_from_the_values_and_fails_the_command():
    Toy(blows={150: 50}).train(**SAVES)
    found = json.loads(spikeguard("replay", "run", "--json", "--fail-on-event", code=3).stdout)
    (rollback,) = [event for event in found["events"] if event["action"] == "rollback"]
    assert rollback["abandoned"]
    assert "recorded" not in rollback
    assert "The run went back to batch 140." in spikeguard("replay", "run").stdout


def test_without_the_abandoned_rows_the_record_still_gives_the_rollback():
    result = spikeguard("replay", STORED_RUN, "--json")
    (rollback,) = [e for e in json.loads(result.stdout)["events"] if e["action"] == "rollback"]
    assert (rollback["step"], rollback["kind"], rollback["recorded"]) == (45, "level_shift", True)
    assert "does not have all the batches" in result.stderr


def test_abandoned_rows_that_do_not_fit_the_record_are_not_used():
    Toy(blows={70: 50, 180: 50}).train(**SAVES)
    shutil.copy("run/earlier/abandoned-2.csv", "run/earlier/abandoned-1.csv")
    assert "does not have all the batches" in spikeguard("replay", "run").stderr
    assert [step for step, *_, action, _, _ in as_replayed() if action == "rollback"] == [74, 184]


def test_a_watched_run_shows_what_the_guard_would_have_done():
    Toy(blows={150: 50}).train(watch=True, **SAVES)
    assert "would have taken" in spikeguard("replay", "run").stderr
    assert {"skip", "rollback"} <= {event[3] for event in as_replayed()}


def test_an_overflow_under_a_loss_scaler_is_no_event():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    with package.Guard(model, optimizer, scaler=scaler, directory="run") as guard:
        for _ in range(12):
            scaler.scale((model(torch.ones(4)) - 9).square().sum()).backward()
            guard.step(torch.tensor(1.0))
    assert "overflow" in Path("run/metrics.csv").read_text()
    assert as_replayed() == []


def test_a_log_alone_cannot_tell_what_an_experiment_would_find():
    log = write_log("log.csv", curve(300, {100: 30, 200: math.nan}))
    events = json_of("replay", log, "--recover")["events"]
    assert [(event["step"], event["undecided"]) for event in events] == [(100, True), (200, True)]
    shown = prose(spikeguard("replay", log, "--recover").stdout)
    assert "Actions: experiment 2." in shown
    assert "a log alone cannot tell" in shown
    assert "cannot tell" not in spikeguard("replay", log).stdout


def test_other_options_leave_open_what_the_run_did_not_try():
    lenient = {"threshold": 1000}
    Toy(shifted={100: 4}).train(recover=True, loss=lenient, grad_norm=lenient)
    assert as_replayed() == []
    events = json_of("replay", "run", "--threshold", "6")["events"]
    assert {event["step"] for event in events if event.get("undecided")} == {100}


@pytest.mark.parametrize("name", ["two rollbacks", "in place"])
def test_following_a_live_run_shows_its_returns(name):
    toy, options, _ = RUNS[name]
    followers = []

    def follow(_, verdict):
        if verdict.batch == 30 and not followers:
            command = ["spikeguard", "replay", "run", "--follow", "--json", "--idle-timeout", "3"]
            followers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        if followers and (verdict.batch == 30 or verdict.action == "rollback"):
            time.sleep(0.4)

    events = Toy(**vars(toy) | {"after": follow}).train(**options)
    followed = [json.loads(line) for line in followers[0].communicate(timeout=60)[0].splitlines()]
    returns = [event.batch for event in events if event.action == "rollback"]
    assert sorted({e["step"] for e in followed if e["action"] == "rollback"}) == sorted(
        set(returns)
    )
