"""Runs the built `spikeguard`, and makes logs for it."""

import csv
import json
import math
import random
import subprocess
from pathlib import Path

STORED_RUN = Path(__file__).resolve().parent.parent / "fixtures/v1/guard"


def spikeguard(*arguments, code=0, **options):
    result = subprocess.run(
        ["spikeguard", *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result


def json_of(*arguments, **options):
    return json.loads(spikeguard(*arguments, "--json", **options).stdout)


def refusal(*arguments):
    """The message for bad input, which must leave standard output empty."""
    result = spikeguard(*arguments, code=2)
    assert result.stdout == ""
    return result.stderr


def prose(text):
    return " ".join(text.split())


def curve(length, bumps=None, *, level=3.0, noise=0.1, seed=0):
    """Gaussian noise around a level, with `bumps` added by index."""
    generator = random.Random(seed)
    values = [round(generator.gauss(level, noise), 5) for _ in range(length)]
    for index, height in (bumps or {}).items():
        values[index] = values[index] + height if math.isfinite(height) else height
    return values


def write_log(path, loss, steps=None, **columns):
    columns = {"step": steps or range(len(loss)), "loss": loss, **columns}
    with open(path, "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [columns, *zip(*columns.values(), strict=True)]
        )
    return path


def write_exclusions(path, *lines):
    header = {"type": "header", "version": 1, "seed": 7}
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in (header, *lines)))
    return path


def skip_line(batch, rank=0, host="node-1", **fields):
    cause = {"reason": "spike", "signal": "loss", "value": 9, "expected": 3, "limit": 4}
    place = {"ranks": [rank], "host": host, "rank_count": 8}
    return {"type": "skip", "batch": batch, **cause, **place, **fields}
