import fcntl
import json
import shutil
from pathlib import Path

import pytest
from cli_support import STORED_RUN, json_of, refusal, skip_line, spikeguard, write_exclusions

FILE = Path("run/excluded_batches.jsonl")


def batches(path="run"):
    return json_of("inspect", path)["batches"]


def import_lightning(indices, *flags):
    Path("skip_batches.json").write_text(json.dumps(indices))
    return ["exclude", "run", "--from-lightning", "skip_batches.json", *flags]


def test_a_folder_and_its_file_show_the_same():
    shown = json_of("inspect", STORED_RUN)
    assert shown == json_of("inspect", STORED_RUN / FILE.name)
    assert shown["batches"][:5] == [3, 4, 5, 17, 24]
    assert shown["data_order"]["seed"] == 7


def test_batches_are_sorted_and_leave_out_what_a_rollback_superseded():
    rollback = {"type": "rollback", "first": 20, "last": 21, "to_batch": 16}
    write_exclusions("x.jsonl", skip_line(9), skip_line(30), rollback, skip_line(2), skip_line(9))
    shown = json_of("inspect", "x.jsonl")
    assert shown["batches"] == [2, 9, 20, 21]
    assert [line["superseded"] for line in shown["lines"]] == [False, True, False, False, False]
    assert spikeguard("inspect", "x.jsonl").stdout.count("superseded") == 1


def test_the_origin_of_a_nan_stands_under_its_exclusion():
    origin = "log in blocks.1.mlp, forward"
    nan = skip_line(12, reason="non_finite", value="nan", origin=origin)
    shown = spikeguard("inspect", write_exclusions("x.jsonl", nan, skip_line(40))).stdout
    lines = shown.partition("The record: ")[2].split("\n")
    row = next(i for i, line in enumerate(lines) if "non_finite" in line)
    assert lines[row].split()[0] == "12"
    assert lines[row + 1].strip() == f"origin: {origin}"


def test_ranks_and_hosts_that_recur_are_named():
    places = [(3, "a"), (3, "a"), (3, "a"), (4, "b"), (5, "b"), (7, "c")]
    shared = skip_line(99, ranks=[3, 7], host="c")
    write_exclusions("x.jsonl", shared, *(skip_line(i, *place) for i, place in enumerate(places)))
    assert json_of("inspect", "x.jsonl")["recurring"] == [
        {"rank": 3, "host": "a", "batches": 3},
        {"rank": None, "host": "b", "batches": 2},
    ]
    assert "Rank 3 on host a spoilt 3 of the 6" in spikeguard("inspect", "x.jsonl").stdout


def test_the_only_rank_of_a_job_is_no_suspect():
    write_exclusions("x.jsonl", *(skip_line(batch, rank_count=1) for batch in range(4)))
    assert json_of("inspect", "x.jsonl")["recurring"] == []


def test_text_from_the_file_cannot_steer_the_terminal():
    write_exclusions("x.jsonl", skip_line(1, host="\x1b[2J", origin="a\rb"))
    shown = spikeguard("inspect", "x.jsonl").stdout
    assert "\\x1b[2J" in shown
    assert "a\\x0db" in shown


def test_a_torn_last_line_is_left_out_but_not_cut_off_by_looking():
    file = Path(write_exclusions("x.jsonl", skip_line(1)))
    file.write_text(torn := file.read_text() + '{"type":"skip","bat')
    result = spikeguard("inspect", file, "--json")
    assert json.loads(result.stdout)["batches"] == [1]
    assert "line 3" in result.stderr
    assert file.read_text() == torn


@pytest.mark.parametrize("command", [["inspect", "x.jsonl"], ["exclude", "x.jsonl", "5"]])
def test_damage_names_its_line_and_stays(command):
    file = Path(write_exclusions("x.jsonl", {"type": "skip", "batch": "x"}, skip_line(1)))
    before = file.read_bytes()
    assert "line 2" in refusal(*command)
    assert file.read_bytes() == before


def test_a_vast_range_is_shown_but_not_listed():
    spikeguard("exclude", "run", "0-9000000000000")
    assert "9,000,000,000,001 batches" in spikeguard("inspect", "run").stdout
    assert "at most" in refusal("inspect", "run", "--json")


def test_exclude_creates_a_folder_or_a_file():
    assert "new file" in spikeguard("exclude", "run", "12", "3-5,7", "--note", "bad shard").stdout
    assert batches(FILE) == [3, 4, 5, 7, 12]
    assert "bad shard" in spikeguard("inspect", "run").stdout
    spikeguard("exclude", "list.jsonl", "1")
    assert Path("list.jsonl").is_file()


def test_exclude_only_appends_and_repeats_nothing():
    shutil.copytree(STORED_RUN, "run")
    before, known = FILE.read_bytes(), batches()
    assert "Added 2 batches" in spikeguard("exclude", "run", "4", "100-101").stdout
    after = FILE.read_bytes()
    assert after == before + b'{"type":"exclude","first":100,"last":101}\n'
    assert batches() == [*known, 100, 101]
    spikeguard("exclude", "run", "100-101")
    assert FILE.read_bytes() == after


def test_exclude_refuses_a_locked_file_that_inspect_still_reads():
    spikeguard("exclude", "run", "1")
    with FILE.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "still going" in refusal("exclude", "run", "2")
        assert batches() == [1]


@pytest.mark.parametrize("word", ["5-3", "x", "1.5", "3-", "", "12,000", "1" * 20])
def test_one_bad_range_adds_none(word):
    assert word in refusal("exclude", "run", "1", word)
    assert not Path("run").exists()


def test_exclude_needs_something_to_exclude():
    assert "RANGE" in refusal("exclude", "run")
    assert "PATH comes first" in refusal("exclude", "120", "130")


@pytest.mark.parametrize(
    ("indices", "flags", "expected"),
    [
        ([-1, 0, 3, 4, 4, 5], "--epoch 0 --accumulate 1", [0, 3, 4, 5]),
        ([7, 8, 21], "--epoch 0 --accumulate 4", [1, 2, 5]),
        # Ten micro-batches make three batches, the last of them short.
        ([0, 9], "--epoch 2 --accumulate 4 --epoch-length 10", [6, 8]),
        ([], "--epoch 0 --accumulate 1", []),
    ],
)
def test_lightnings_micro_batches_become_batch_indices(indices, flags, expected):
    spikeguard(*import_lightning(indices, *flags.split()))
    assert batches() == expected


@pytest.mark.parametrize(
    ("indices", "flags", "cause"),
    [
        ([1], "--epoch 0", "--accumulate"),
        ([1], "--accumulate 1", "--epoch"),
        ([1], "--epoch 1 --accumulate 1", "--epoch-length"),
        ([1], "--epoch 0 --accumulate 0", "--accumulate is 0"),
        ([10], "--epoch 1 --accumulate 1 --epoch-length 10", "index 10"),
        ([1, 2.5], "--epoch 0 --accumulate 1", "2.5"),
        ([1, -2], "--epoch 0 --accumulate 1", "-2"),
        ([1, None], "--epoch 0 --accumulate 1", "null"),
        ({"batches": [1]}, "--epoch 0 --accumulate 1", "a list"),
    ],
)
def test_an_import_that_leaves_doubt_is_refused(indices, flags, cause):
    assert cause in refusal(*import_lightning(indices, *flags.split()))
    assert not Path("run").exists()
