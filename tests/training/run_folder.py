"""What the tests of spikeguard-train share."""

import csv
import json

SMALL = {"--width": 16, "--layers": 1, "--context": 16, "--lr": 0.01, "--val-steps": 1}


def small(*flags):
    """These flags, and those of a model that trains in no time."""
    others = [part for pair in SMALL.items() if pair[0] not in flags for part in pair]
    return [str(part) for part in [*others, *flags]]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def lines(folder):
    """The decisions in the excluded-batches file."""
    text = (folder / "excluded_batches.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()[1:]]


def metrics(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def outcome(folder):
    """All that must be the same however often a run was stopped."""
    rows = [(row["batch"], row["step"], row["step"] and row["loss"]) for row in metrics(folder)]
    return summary(folder), lines(folder), rows
