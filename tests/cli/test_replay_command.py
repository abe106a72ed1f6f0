import contextlib
import json
import math
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from cli_support import curve, json_of, refusal, spikeguard, write_log


def events(*arguments):
    found = json_of("replay", *arguments)["events"]
    return [(event["row"], event["signal"], event["kind"]) for event in found]


@contextlib.contextmanager
def following(*arguments):
    command = ["spikeguard", "replay", "--follow", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def test_events_carry_the_row_and_the_logs_own_step():
    loss = curve(300, {100: 3, 200: math.nan})
    write_log("log.csv", loss, range(1000, 4000, 10), grad_norm=curve(300, {250: 30}, seed=1))
    found = json_of("replay", "log.csv")["events"]
    assert [
        [event[key] for key in ("row", "step", "signal", "kind", "action")] for event in found
    ] == [
        [100, 2000, "loss", "spike", "skip"],
        [200, 3000, "loss", "non_finite", "skip"],
        [250, 3500, "grad_norm", "spike", "clip"],
    ]
    assert found[0]["expected"] < found[0]["limit"] < found[0]["value"] == loss[100]
    assert found[1]["value"] == "nan"


def test_near_events_form_one_incident():
    write_log("log.csv", curve(400, {100: 3, 102: 9, 112: 3, 123: 3}))
    incidents = json_of("replay", "log.csv")["incidents"]
    assert [(each["first_step"], each["last_step"]) for each in incidents] == [
        (100, 112),
        (123, 123),
    ]
    assert incidents[0]["worst_event"] == 1
    table = spikeguard("replay", "log.csv").stdout
    assert [line.split()[:2] for line in table.splitlines()[1:5:3]] == [["1", "100"], ["2", "123"]]
    assert "4 flagged (100.0 per 10,000) in 2 incidents" in table


def test_a_long_incident_is_shortened_but_shows_where_the_guard_gives_up():
    write_log("log.csv", curve(100) + [math.nan] * 60)
    table = spikeguard("replay", "log.csv").stdout
    assert table.count("non_finite") < 10
    assert table.count("would have stopped") == 1
    assert spikeguard("replay", "log.csv", "--all").stdout.count("non_finite") == 60


def test_events_set_the_exit_code_only_on_request():
    write_log("calm.csv", curve(200))
    write_log("spike.csv", curve(200, {100: 3}))
    assert "no events" in spikeguard("replay", "calm.csv", "--fail-on-event").stdout
    spikeguard("replay", "spike.csv")
    spikeguard("replay", "spike.csv", "--fail-on-event", code=3)
    spikeguard("replay", "spike.csv", "--fail-on-event", "--json", code=3)


@pytest.mark.parametrize("back_to", [0, 100])
def test_a_restart_is_no_spike_and_leaves_no_blind_spot(back_to):
    falling = [value + 8 - step / 50 for step, value in enumerate(curve(400))]
    loss = falling + falling[back_to:]
    loss[430] += 8
    write_log("log.csv", loss, [*range(400), *range(back_to, 400)])
    assert events("log.csv") == [(430, "loss", "spike")]
    assert json_of("replay", "log.csv")["restarts"] == [400]
    write_log("same_values.csv", loss)
    assert (400, "loss", "spike") in events("same_values.csv")


def test_a_resumed_run_knows_what_it_had_learnt():
    write_log("log.csv", curve(400, {301: 1.5}), [*range(300), *range(250, 350)])
    assert events("log.csv") == [(301, "loss", "spike")]


def test_a_flag_overrides_the_options_file():
    write_log("log.csv", curve(300, {200: 2}))
    Path("lax.json").write_text('{"loss": {"threshold": 60}}')
    assert events("log.csv", "--config", "lax.json") == []
    assert events("log.csv", "--config", "lax.json", "--threshold", "8") == [(200, "loss", "spike")]
    Path("typo.json").write_text('{"loss": {"treshold": 60}}')
    assert "treshold" in refusal("replay", "log.csv", "--config", "typo.json")


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("", [100, 200]),
        ("--mode max", [150, 200]),
        ("--no-finite-only", [100]),
        ("--atol 5", [200]),
        ("--rtol 1.5", [200]),
        ("--warmup 120", [200]),
        ("--preset lightning", [200]),
    ],
)
def test_each_flag_reaches_the_detector(flags, rows):
    write_log("log.csv", curve(300, {100: 2, 150: -2, 200: math.nan}))
    assert [row for row, _, _ in events("log.csv", *flags.split())] == rows


@pytest.mark.parametrize("action", ["observe", "skip", "rollback", "raise"])
def test_the_action_is_the_one_asked_for(action):
    write_log("log.csv", curve(200, {100: 3}))
    (event,) = json_of("replay", "log.csv", "--on-spike", action)["events"]
    assert event["action"] == action


def test_a_further_signal_takes_its_own_options():
    write_log("log.csv", curve(200), accuracy=curve(200, {120: -0.5}, level=0.8, noise=0.01))
    Path("options.json").write_text('{"signals": {"accuracy": {"mode": "max"}}}')
    flags = ["--signal", "accuracy", "--config", "options.json"]
    assert events("log.csv", *flags) == [(120, "accuracy", "spike")]


def test_follow_prints_each_event_as_it_arrives_and_sums_up_at_ctrl_c():
    write_log("log.csv", curve(100, {60: 3}))
    with following("log.csv") as process:
        assert process.stdout.readline().startswith("incident")
        assert process.stdout.readline().split()[:2] == ["1", "60"]
        append("log.csv", "100,3.0\n101,nan\n")
        assert process.stdout.readline().split()[:2] == ["2", "101"]
        process.send_signal(signal.SIGINT)
        assert "102 steps: 2 flagged" in process.stdout.read()
        assert process.wait() == 0


def test_follow_stops_a_job_script_at_the_first_event():
    write_log("log.csv", curve(100))
    with following("log.csv", "--json", "--fail-on-event") as process:
        append("log.csv", "100,30\n101,nan\n")
        assert process.wait() == 3
        assert json.loads(process.stdout.read())["step"] == 100


def test_follow_finds_what_a_plain_replay_finds():
    write_log("log.csv", curve(300, {100: 3, 200: math.inf}))
    lines = spikeguard("replay", "log.csv", "-f", "--json", "--idle-timeout", "0.2").stdout
    followed = [json.loads(line) for line in lines.splitlines()]
    assert len(followed) == 2
    assert followed == json_of("replay", "log.csv")["events"]
