"""The part of the package that needs no PyTorch."""

import copy
import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import spikeguard


def healthy_losses(count=400, seed=0):
    return 2 + 0.02 * np.random.default_rng(seed).standard_normal(count)


def command(*arguments):
    words = [sys.executable, "-m", "spikeguard", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True)


def test_the_core_does_not_import_torch():
    program = (
        "import sys, numpy, spikeguard;"
        "spikeguard.scan(numpy.ones(3)); spikeguard.replay([1]); spikeguard.Detector().update(1);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("array", "norm"),
    [
        (np.full(100, 1e20, np.float32), 1e21),
        (np.array([300], np.float16), 300),
        (np.full(4, 1e200), 2e200),
        (np.arange(10.0)[::3], math.hypot(3, 6, 9)),
        (np.array([3, 4]), 5),
        (np.array([3 + 4j]), 5),
        (np.array([3, 4], ">f4"), 5),
        (np.ma.array([3, 4, np.nan], mask=[0, 0, 1]), 5),
        (np.broadcast_to(np.float32(2), 9), 6),
        (np.empty(0), 0),
    ],
)
def test_scan_gives_the_norm_of_any_array(array, norm):
    assert spikeguard.scan([array]) == (pytest.approx(norm, rel=1e-6), 0, None)


def test_scan_counts_and_places_non_finite_elements():
    tied = np.array([3.0, 4.0])
    assert spikeguard.scan([None, tied, tied, np.array([np.nan, -np.inf])]) == (5, 2, 3)


@pytest.mark.parametrize(
    ("level", "later", "flagged"),
    [(2.5, [5.0], [0]), (-5, [-1], [0]), (2, [1e12, 2, 2, 8], [0, 3])],
)
def test_detector_flags_what_a_relative_rule_misses(level, later, flagged):
    detector = spikeguard.Detector()
    assert not any(detector.update(value).event for value in healthy_losses() - 2 + level)
    assert [i for i, value in enumerate(later) if detector.update(value).event] == flagged


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_detector_judges_alike(clone):
    detector = spikeguard.Detector(window=50, mode="max")
    for value in healthy_losses(80):
        detector.update(value)
    assert clone(detector).judge(1) == detector.judge(1)
    assert detector.judge(1).event == "spike"


def test_replay_accepts_a_new_level_and_reports_drift():
    norms = healthy_losses() / 2
    norms[200:] += 4
    events = spikeguard.replay({"loss": healthy_losses(seed=1), "grad_norm": norms})
    assert (events[0].signal, events[0].batch) == ("grad_norm", 200)
    assert events[-1].kind == "level_shift"
    assert events[-1].batch < 210

    growing = healthy_losses() * 1.01 ** np.maximum(np.arange(400) - 300, 0)
    assert "drift" in {event.kind for event in spikeguard.replay(growing)}


def test_replay_tells_a_missing_value_from_nan_and_keeps_steps():
    losses = [*healthy_losses(50), None, math.nan]
    (event,) = spikeguard.replay({"step": np.arange(52) * 10, "loss": losses})
    assert (event.batch, event.kind) == (510, "non_finite")


def test_tuned_options_mean_the_same_to_python_and_to_the_command(tmp_path):
    losses = healthy_losses(3000)
    losses[2000] = 3
    tuning = spikeguard.tune(losses, bad_steps=[2000], out=tmp_path / "options.json")
    log = tmp_path / "log.csv"
    log.write_text("step,loss\n" + "".join(f"{i},{x}\n" for i, x in enumerate(losses)))

    by_keyword = spikeguard.replay(losses, **tuning.options)
    assert by_keyword == spikeguard.replay(losses, config=tmp_path / "options.json")
    printed = command("replay", log, "--json", "--config", tmp_path / "options.json").stdout
    assert [event["step"] for event in json.loads(printed)["events"]] == [
        event.batch for event in by_keyword
    ]
    assert 2000 in [event.batch for event in by_keyword]


def test_exclusions_are_the_same_to_python_and_to_the_command(tmp_path):
    spikeguard.exclude(tmp_path, range(3, 6), note="bad shard")
    assert command("exclude", tmp_path, 12).returncode == 0
    exclusions = spikeguard.read_exclusions(tmp_path)
    assert list(exclusions) == json.loads(command("inspect", tmp_path, "--json").stdout)["batches"]
    assert exclusions.ranges == [range(3, 6), range(12, 13)]
    assert (4 in exclusions, 6 in exclusions, len(exclusions)) == (True, False, 4)
    assert exclusions.lines[0]["note"] == "bad shard"


def test_the_command_keeps_its_exit_code(tmp_path):
    assert command("replay", tmp_path / "missing.csv").returncode == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: spikeguard.Detector(window=0), "window is 0"),
        (lambda _: spikeguard.Detector(windw=9), "windw"),
        (lambda _: spikeguard.Detector().load_state_dict({"detector": "{"}), "JSON"),
        (lambda _: spikeguard.replay([1, 2], loss={"threshold": "high"}), "loss.threshold"),
        (lambda _: spikeguard.replay([1, 2], on_spike="clip"), "on_spike"),
        (lambda _: spikeguard.replay(np.ones((2, 2))), "one value per step"),
        (lambda _: spikeguard.replay(["a"]), "real numbers"),
        (lambda _: spikeguard.replay({"loss": [1, 2], "grad_norm": [1]}), "grad_norm"),
        (lambda folder: spikeguard.replay([1], config=folder / "none.json"), "none.json"),
        (lambda _: spikeguard.tune([1, 2]), "too few|at least"),
        (lambda _: spikeguard.scan(["text"]), "item 0"),
        (lambda _: spikeguard.scan([], threads=0), "threads"),
        (lambda folder: spikeguard.exclude(folder, -1), "-1"),
        (lambda folder: spikeguard.exclude(folder, range(0, 9, 2)), "step of 1"),
        (lambda folder: spikeguard.read_exclusions(folder / "none.jsonl"), "none.jsonl"),
    ],
)
def test_bad_input_is_named(call, message, tmp_path):
    with pytest.raises(spikeguard.InputError, match=message):
        call(tmp_path)
