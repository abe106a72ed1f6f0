"""Runs the built commands."""

import csv
import io
import json
import subprocess


def run(*command, code=0, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=120, **options
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout


def json_from(*arguments, **options):
    return json.loads(run("spikeguard", *arguments, "--json", **options))


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text)))


def lines_in(folder):
    text = (folder / "excluded_batches.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]
