import fcntl
import json
import shlex
import shutil
from pathlib import Path

import pytest
from cli_support import STORED_RUN, json_of, refusal, skip_line, spikeguard, write_exclusions

FILE = Path("run/excluded_batches.jsonl")
CHECKPOINT = Path("run/checkpoints/checkpoint-000000000058.ckpt")


def batches(path="run"):
    return json_of("inspect", path)["batches"]


@pytest.fixture
def stored():
    """A run that excludes 3-5, 17, 24, 38-45 by a rollback, and 68-70."""
    shutil.copytree(STORED_RUN, "run")
    return FILE.read_bytes()


def test_only_the_excluded_parts_are_appended_under_a_new_header(stored):
    shown = spikeguard("include", "run", "44-69,5", "45", "--note", "mended").stdout
    assert "Took back the exclusion of 5 batches" in shown
    assert [json.loads(line) for line in FILE.read_bytes().removeprefix(stored).splitlines()] == [
        {"type": "header", "version": 2},
        *(
            {"type": "include", "first": first, "last": last, "note": "mended"}
            for first, last in [(5, 5), (44, 45), (68, 69)]
        ),
    ]
    assert batches() == [3, 4, 17, 24, *range(38, 44), 70]


def test_batches_that_are_not_excluded_change_nothing(stored):
    result = spikeguard("include", "run", "6-16", "100-9000000000000")
    assert "None of these batches is excluded" in result.stdout
    assert (FILE.read_bytes(), result.stderr) == (stored, "")


def test_batches_can_be_excluded_and_included_again_and_again():
    for _ in range(2):
        assert "Added 9,000,000,000," in spikeguard("exclude", "run", "0-9000000000000").stdout
        spikeguard("include", "run", "2-9007199254740991")
        assert batches() == [0, 1]
        spikeguard("include", "run", "0-1")
    assert FILE.read_text().count("header") == 2


@pytest.mark.parametrize("path", ["absent", "absent.jsonl", "."])
def test_no_record_is_made(path):
    assert "does not exist" in refusal("include", path, "5")
    assert list(Path().iterdir()) == []


def test_bad_ranges_and_a_live_run_are_refused(stored):
    assert "RANGE" in refusal("include", "run")
    assert "5-3" in refusal("include", "run", "17", "5-3")
    with FILE.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "still going" in refusal("include", "run", "17")
    assert FILE.read_bytes() == stored


def test_inspect_says_what_became_of_each_line():
    rollback = {"type": "rollback", "first": 20, "last": 29}
    include = {"type": "include", "first": 22, "last": 23, "note": "\x1b[2J"}
    write_exclusions("x.jsonl", skip_line(40), rollback, skip_line(22), include)
    shown = json_of("inspect", "x.jsonl")["lines"]
    assert [line["superseded"] for line in shown] == [True, False, True, False]
    assert [line.get("remaining") for line in shown] == [None, [[20, 21], [24, 29]], None, None]
    rows = [" ".join(row.split()) for row in spikeguard("inspect", "x.jsonl").stdout.splitlines()]
    assert [row for row in rows if "later" in row or "taken back" in row] == [
        "superseded by a later rollback",
        "partly taken back; it still excludes 20-21, 24-29",
        "taken back by a later include",
    ]
    assert "22-23 include \\x1b[2J" in rows


def test_tune_no_longer_takes_an_included_batch_for_a_fault(stored):
    def faults():
        return [bad["first_step"] for bad in json_of("tune", "run")["bad"]]

    before = faults()
    FILE.write_bytes(stored + json.dumps(skip_line(30)).encode())
    assert set(faults()) - set(before) == {30}
    spikeguard("include", "run", "30")
    assert faults() == before


@pytest.mark.parametrize("change", ["include 4-17", "include 40", "exclude 2-20"])
def test_a_setback_is_told_with_a_command_that_undoes_it(change):
    shutil.copytree(STORED_RUN, "my run")
    before = batches("my run")
    verb, word = change.split()
    told = spikeguard(verb, "my run", word).stderr
    assert "at batch 58, does not fit" in told
    assert "start from the beginning" in told
    assert spikeguard(*shlex.split(told.partition("run: spikeguard")[2])).stderr == ""
    assert batches("my run") == before


def test_a_cut_in_the_rate_comes_back_only_by_deleting_the_lines(stored):
    assert "delete the last 2 lines" in spikeguard("include", "run", "24-50").stderr


def test_a_setback_that_was_there_before_is_told_without_an_undo(stored):
    spikeguard("exclude", "run", "1")
    assert spikeguard("include", "run", "17").stderr.endswith("from the beginning.\n")


def test_a_change_beyond_the_newest_checkpoint_is_no_setback(stored):
    assert spikeguard("include", "run", "68").stderr == ""
    assert spikeguard("exclude", "run", "58").stderr == ""


def test_the_weights_in_a_checkpoint_are_not_read(stored):
    CHECKPOINT.write_bytes(CHECKPOINT.read_bytes()[:-5])
    assert "from the beginning" in spikeguard("include", "run", "17").stderr


def test_a_damaged_checkpoint_does_not_stand_in_the_way(stored):
    CHECKPOINT.write_bytes(b"no checkpoint")
    spikeguard("include", "run", "17")
    assert 17 not in batches()
