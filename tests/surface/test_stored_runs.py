"""The commands on the folders that version 0.1 wrote, in both languages."""

import json

import pytest
from released_commands import json_from, lines_in, rows_in, run

import spikeguard

EXCLUDED = {
    "engine": [100, 200, 201, 202, 299],
    "guard": [3, 4, 5, 17, 24, *range(38, 46), 68, 69, 70],
    "lightning/spikeguard": [9, 21],
    "own_loop_1": [9, 19, 20, 21],
    "own_loop_2": [9, 19, 20, 21],
    "python_loop_1": [2, 3, 9, 19, 20, 21, 40],
    "python_loop_2": [2, 3, 9, 19, 20, 21, 40],
    "train": [5],
    "trainer": [9, 19, 20, 21],
    "transformers/spikeguard": [9, 21],
}
TRAIN_FLAGS = ["--width", 4, "--layers", 1, "--context", 16, "--lr", 0.01, "--val-steps", 1]


@pytest.mark.parametrize("name", EXCLUDED)
def test_every_field_of_every_excluded_batch_comes_back(stored, name):
    folder = stored(name)
    header = [line for line in lines_in(folder) if line["type"] == "header"][-1]
    lines = [line for line in lines_in(folder) if line["type"] != "header"]
    shown = json_from("inspect", folder)
    assert shown["batches"] == EXCLUDED[name]
    assert (shown["data_order"] | {"type": "header", "version": 1}).items() >= header.items()
    for line, found in zip(lines, shown["lines"], strict=True):
        assert found.items() >= line.items()

    exclusions = spikeguard.read_exclusions(folder)
    assert list(exclusions) == EXCLUDED[name]
    pairs = zip(lines, shown["lines"], strict=True)
    in_force = [line for line, found in pairs if not found["superseded"]]
    for line, found in zip(in_force, exclusions.lines, strict=True):
        assert found.items() >= line.items()

    run("spikeguard", "exclude", folder, 999)
    assert list(spikeguard.read_exclusions(folder)) == [*EXCLUDED[name], 999]


@pytest.mark.parametrize("name", ["python_loop_1", "train", "trainer"])
@pytest.mark.parametrize("log", ["metrics.csv", "tensorboard"])
def test_a_log_gives_its_values_by_batch(stored, name, log):
    folder = stored(name)
    rows = rows_in((folder / "metrics.csv").read_text())
    found = rows_in(run("spikeguard", "convert", folder / log))
    for column in ("loss", "grad_norm"):
        wanted = {row["batch"]: float(row[column]) for row in rows if row[column]}
        values = {row["step"]: float(row[column]) for row in found if row[column]}
        assert len(wanted) > 20
        assert values == pytest.approx(wanted, rel=1e-6, nan_ok=True)


@pytest.mark.parametrize("name", ["python_loop_1", "trainer"])
def test_a_replay_finds_the_spike_with_the_limit_that_the_run_had(stored, name):
    folder = stored(name)
    (skip,) = (line for line in lines_in(folder) if line["type"] == "skip")
    (event,) = (each for each in json_from("replay", folder)["events"] if each["signal"] == "loss")
    assert (event["step"], event["action"], event["value"]) == (9, "skip", skip["value"])
    assert event["limit"] == pytest.approx(skip["limit"])


def test_the_options_that_the_tune_command_wrote_apply(stored):
    folder = stored("trainer")
    tuned = json.loads((folder / "tuned.json").read_text())["loss"]
    flags = ["--window", tuned["window"], "--threshold", tuned["threshold"], "--atol", 1.5]

    def loss_events(*arguments):
        events = json_from("replay", folder / "metrics.csv", *arguments)["events"]
        return [(each["step"], each["limit"]) for each in events if each["signal"] == "loss"]

    assert loss_events("--config", folder / "tuned.json") == loss_events(*flags) != loss_events()


def test_lightnings_list_is_imported(stored, tmp_path):
    flags = ["--from-lightning", stored("lightning") / "skip_batches.json"]
    run("spikeguard", "exclude", tmp_path / "run", *flags, "--epoch", 0, "--accumulate", 1)
    assert json_from("inspect", tmp_path / "run")["batches"] == [99, 100]


def test_a_finished_run_of_spikeguard_train_gives_its_summary_again(stored, mpirun):
    folder = stored("train")
    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").unlink()
    flags = ["--out", folder, "--config", folder / "options.json", "--steps", 20, *TRAIN_FLAGS]
    result = mpirun(2, "spikeguard-train", *flags)
    assert result.returncode == 0, result.stderr
    again = json.loads((folder / "summary.json").read_text())
    # The hash shows that every weight came back bit for bit.
    assert again.pop("val_loss") == pytest.approx(summary.pop("val_loss"), rel=1e-4)
    assert again.items() >= summary.items()
