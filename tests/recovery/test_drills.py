"""Faults with a known cause, planted at random in small runs, in both languages under mpirun.

SPIKEGUARD_DRILLS sets how many there are for each language and rank count; `-s` shows the tally.
"""

import json
import os
import random
import sys
from collections import Counter
from pathlib import Path

import pytest

import spikeguard

COUNT = int(os.environ.get("SPIKEGUARD_DRILLS", "26"))
BATCHES, ROWS = 100, 16
# Each fault with its cause, and the sizes that it comes in.
FAULTS = [
    ("broken_input", "samples", ["nan", "inf"]),
    ("broken_target", "samples", ["-9999", "1e6", "1e30"]),
    ("broken_gradient", "samples", ["0"]),
    ("wrong_output", "hardware", ["nan", "inf"]),
    ("wrong_output", "hardware", ["3", "30", "1e5"]),
    ("wrong_gradient", "hardware", ["nan", "100", "1e6"]),
    ("lasting", "hardware", ["nan", "4", "1e5"]),
    ("hard_batch", "data", ["2", "5", "12"]),
    ("hard_samples", "data", ["8", "16"]),
    ("bad_update", "state", ["0.5", "3"]),
    ("bad_update", "state", ["1e3", "1e25", "nan"]),
    ("ascent", "recipe", ["0"]),
    ("none", None, ["0"]),
]
COLUMNS = {"broken_input": 2, "broken_target": 6, "broken_gradient": 7}


def plan_drill(number, ranks):
    chance = random.Random(1000 * ranks + number)
    fault, cause, sizes = FAULTS[number % len(FAULTS)]
    # One rank has no peer that a finite fault which lasts could stand out beside.
    size = "nan" if (fault, ranks) == ("lasting", 1) else chance.choice(sizes)
    accumulate = chance.choice([1, 1, 2])
    samples = BATCHES * ROWS * accumulate * ranks
    broken = chance.sample(range(samples), chance.randint(1, 6)) if fault in COLUMNS else []
    return {
        "name": f"{number}_{fault}",
        "seed": chance.randrange(10**6),
        "fault": fault,
        "cause": cause,
        "size": size,
        "at": chance.choice([0, 50]) if fault == "ascent" else chance.randint(50, 85),
        "rank": chance.randrange(ranks),
        "planted": [(index, COLUMNS[fault], size) for index in sorted(broken)],
        "samples": samples,
        # A lower rate only slows an ascent, so it takes a while to show that nothing helps.
        "epochs": 8 if fault == "ascent" else 1,
        "rows": ROWS,
        "accumulate": accumulate,
        "per_sample": chance.random() < 0.5,
        "adam": chance.random() < 0.5,
        "batch_norm": chance.random() < 0.4,
    }


def is_named_rightly(drill, result, record):
    kinds = Counter(line["type"] for line in record.lines)
    if drill["cause"] == "recipe" or result["raised"]:
        return result["raised"] == drill["cause"]
    if drill["cause"] in ("samples", None):
        planted = [index for index, _, _ in drill["planted"]]
        return record.samples == planted and not kinds["skip"] and not kinds["return"]
    named = [cause for batch, cause in result["causes"] if batch >= drill["at"]]
    if drill["cause"] == "hardware":
        blamed = [line["ranks"] for line in record.lines if line.get("cause") == "hardware"]
        is_mended = kinds["skip"] == (3 if drill["fault"] == "lasting" else 0)
        return named[:1] == ["hardware"] and is_mended and all(b == [drill["rank"]] for b in blamed)
    goes_back = drill["cause"] == "state"
    return (
        named[:1] == [drill["cause"]] and not kinds["skip"] and goes_back == (kinds["return"] > 0)
    )


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("language", ["libtorch", "python"])
def test_the_cause_is_named_and_no_sound_sample_is_blamed(
    language, ranks, tmp_path, mpirun, test_program
):
    drills = [plan_drill(number, ranks) for number in range(COUNT)]
    (tmp_path / "drills.json").write_text(json.dumps(drills))
    program = (
        [test_program("libtorch_drills")]
        if language == "libtorch"
        else [sys.executable, Path(__file__).parent / "python_drills.py"]
    )
    job = mpirun(ranks, *program, "drills.json", cwd=tmp_path, timeout=60 + 10 * COUNT)
    assert job.returncode == 0, job.stderr
    results = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    assert results == results[:1] * ranks

    wrong = []
    for drill in drills:
        result, record = (
            results[0][drill["name"]],
            spikeguard.read_exclusions(tmp_path / drill["name"]),
        )
        assert set(record.samples) <= {index for index, _, _ in drill["planted"]}, drill
        dropped = [each for line in record.lines for each in line.get("samples", [])]
        assert len(dropped) == len(record.samples), drill
        if not is_named_rightly(drill, result, record):
            wrong.append((drill, result, Counter(line["type"] for line in record.lines)))
    print(f"{language} on {ranks}: {COUNT - len(wrong)} of {COUNT} are named rightly")
    for each in wrong:
        print(*each)
    assert len(wrong) <= 0.05 * COUNT
