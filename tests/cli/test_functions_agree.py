"""Each Python function does what the command of its name does."""

import fcntl
import json
import math
import os
import shutil
import stat
import threading
from pathlib import Path

import pytest
from cli_support import (
    STORED_RUN,
    curve,
    json_of,
    refusal,
    skip_line,
    write_exclusions,
    write_log,
)
from cli_support import spikeguard as command

import spikeguard

HEADER = '{"type":"header","version":1}\n'
TORN = HEADER + '{"type":"exclude","first":1,"last":2}\n{"type":"skip","bat'


def word(batches):
    return f"{batches[0]}-{batches[-1]}" if isinstance(batches, range) else str(batches)


def tree():
    return {str(path): path.is_dir() or path.read_text() for path in Path().rglob("*")}


@pytest.fixture
def start_with(tmp_path, monkeypatch):
    """Changes to a new folder that holds these files."""

    def start(name, files):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        for path, text in files.items():
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_text(text)

    return start


def told(caplog):
    return [message.removeprefix("spikeguard: ") for message in caplog.messages]


@pytest.mark.parametrize(
    ("files", "path", "written"),
    [
        ({}, "run", "run/excluded_batches.jsonl"),
        ({}, "run/", "run/excluded_batches.jsonl"),
        ({}, "runs/lr-0.5", "runs/lr-0.5/excluded_batches.jsonl"),
        ({}, "./2024", "2024/excluded_batches.jsonl"),
        ({}, "list.jsonl", "list.jsonl"),
        ({}, "lists/list.json", "lists/list.json"),
        ({"old.json/notes": ""}, "old.json", "old.json/excluded_batches.jsonl"),
        # Release 0.1.0 of the function made such files.
        ({"run": HEADER + '{"type":"exclude","first":5,"last":5}\n'}, "run", "run"),
        ({"run/excluded_batches.jsonl": TORN}, "run", "run/excluded_batches.jsonl"),
        ({"x.jsonl": HEADER + json.dumps(skip_line(5)) + "\n"}, "x.jsonl", "x.jsonl"),
    ],
)
def test_exclude_leaves_the_same_files_and_warnings(files, path, written, start_with, caplog):
    calls = [(5, range(10, 20), 12), (5, range(15, 25))]
    start_with("command", files)
    warnings = [command("exclude", path, *map(word, each), "--note", "é").stderr for each in calls]
    by_command = tree()

    start_with("function", files)
    for each in calls:
        spikeguard.exclude(path, *each, note="é")
    assert tree() == by_command
    assert told(caplog) == "".join(warnings).splitlines()
    assert len(caplog.messages) == (TORN in files.values())

    by_hand = [
        line for line in spikeguard.read_exclusions(written).lines if line["type"] == "exclude"
    ]
    assert [(line["first"], line["last"]) for line in by_hand if line["first"] > 2] == [
        (5, 5),
        (10, 19),
        (15, 24),
    ]


def test_include_leaves_the_same_file_and_says_the_same(start_with, caplog):
    file = Path("run/excluded_batches.jsonl")
    start_with("command", {})
    shutil.copytree(STORED_RUN, "run")
    setback = command("include", "run", 4, "17-30", "--note", "é").stderr
    nothing = command("include", "run", 4).stdout
    further = command("exclude", "run", 1).stderr
    by_command = file.read_bytes()

    start_with("function", {})
    shutil.copytree(STORED_RUN, "run")
    spikeguard.include("run", 4, range(17, 31), note="é")
    spikeguard.include("run", 4)
    spikeguard.exclude("run", 1)
    assert file.read_bytes() == by_command
    assert told(caplog) == [text.splitlines()[0] for text in (setback, nothing, further)]
    read = spikeguard.read_exclusions("run")
    assert list(read) == json_of("inspect", "run")["batches"]
    assert {"type": "include", "first": 4, "last": 4, "note": "é"} in read.lines
    assert all(line.get("batch") not in (17, 24) for line in read.lines)

    with pytest.raises(spikeguard.InputError) as refused:
        spikeguard.include("absent", 4)
    assert refusal("include", "absent", 4) == f"spikeguard: {refused.value}\n"
    with pytest.raises(spikeguard.InputError, match="-1 is not a batch to include"):
        spikeguard.include("run", -1)


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({}, ""),
        ({}, "120"),
        ({}, "3-5,7"),
        ({"notes.txt": "mine\n"}, "notes.txt"),
        ({"notes.txt": "mine\n"}, "notes.txt/run"),
        ({"x.jsonl": HEADER + '{"type":"skip"}\n'}, "x.jsonl"),
    ],
)
def test_exclude_refuses_the_same_paths(files, path, start_with):
    start_with("both", files)
    before = tree()
    with pytest.raises(spikeguard.InputError) as refused:
        spikeguard.exclude(path, 130)
    assert refusal("exclude", path, 130) == f"spikeguard: {refused.value}\n"
    assert tree() == before


def test_exclude_refuses_a_locked_file_in_the_same_words():
    spikeguard.exclude("run", 1)
    with open("run/excluded_batches.jsonl") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(spikeguard.InputError, match="still going") as refused:
            spikeguard.exclude("run", 2)
        assert refusal("exclude", "run", 2) == f"spikeguard: {refused.value}\n"


@pytest.mark.parametrize("batches", [-1, 2**53, 2**64, range(-2, 3), range(7, 2**53 + 1)])
def test_exclude_refuses_the_same_batches_and_adds_none(batches):
    refusal("exclude", "run", 1, "--", word(batches))
    with pytest.raises(spikeguard.InputError):
        spikeguard.exclude("run", 1, batches)
    assert tree() == {}


def test_exclude_takes_the_same_largest_batch():
    command("exclude", "a.jsonl", 2**53 - 1)
    spikeguard.exclude("b.jsonl", 2**53 - 1)
    assert Path("a.jsonl").read_text() == Path("b.jsonl").read_text()


def test_an_empty_list_of_batches_makes_a_record_that_excludes_nothing():
    Path("skip.json").write_text("[]")
    command("exclude", "a", "--from-lightning", "skip.json", "--epoch", 0, "--accumulate", 1)
    spikeguard.exclude("b", *[])
    assert tree()["a/excluded_batches.jsonl"] == tree()["b/excluded_batches.jsonl"] == HEADER


@pytest.mark.parametrize("path", [STORED_RUN, "rolled-back.jsonl", "torn", "empty.jsonl"])
def test_read_exclusions_gives_what_inspect_shows_in_force(path, caplog):
    rollback = {"type": "rollback", "first": 20, "last": 21, "to_batch": 16}
    write_exclusions("rolled-back.jsonl", skip_line(9), skip_line(30), rollback)
    Path("torn").write_text(TORN)
    Path("empty.jsonl").touch()

    result = command("inspect", path, "--json")
    shown = json.loads(result.stdout)
    exclusions = spikeguard.read_exclusions(path)
    assert list(exclusions) == shown["batches"]
    assert exclusions.lines == [line for line in shown["lines"] if not line.pop("superseded")]
    assert told(caplog) == result.stderr.splitlines()


@pytest.mark.parametrize("path", ["absent", ".", "damaged"])
def test_read_exclusions_refuses_what_inspect_does(path):
    Path("damaged").write_text(HEADER + "{]\n")
    with pytest.raises(spikeguard.InputError) as refused:
        spikeguard.read_exclusions(path)
    assert refusal("inspect", path) == f"spikeguard: {refused.value}\n"


def drifting(length):
    values = curve(length, {length // 6: 4, length // 4: math.nan})
    return [round(x * 1.004 ** max(0, i - length // 2), 5) for i, x in enumerate(values)]


RUNS = {
    "plain": {"loss": drifting(1200)},
    "logged now and then": {
        "loss": [value if i % 5 == 0 else None for i, value in enumerate(drifting(1200))]
    },
    "restarted": {"step": [*range(700), *range(500, 1000)], "loss": drifting(1200)},
    "the loss named last": {
        "entropy": curve(1200, {200: 0.5}, seed=2),
        "grad_norm": curve(1200, {200: 0.5, 900: 9}, seed=1),
        "loss": curve(1200, {200: 0.5}),
    },
}


def logged(run):
    """The arguments that give a command the same run."""
    columns = dict(run)
    write_log("log.csv", columns.pop("loss"), columns.pop("step", None), **columns)
    return ["log.csv", *(["--signal", "entropy"] if "entropy" in run else [])]


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--on-spike", "raise"], {"on_spike": "raise"}),
        (["--preset", "lightning"], {"preset": "lightning"}),
    ],
)
def test_replay_finds_the_same_events(run, flags, options):
    def number(value):
        return value if math.isfinite(value) else str(value)

    shown = json_of("replay", *logged(run), *flags)["events"]
    assert shown
    for event in shown:
        del event["row"]
        event.pop("stop_reason", None)
    assert shown == [
        {
            "step": event.batch,
            "since_step": event.since_batch,
            "ranks": list(event.ranks),
            **{name: getattr(event, name) for name in ("signal", "kind", "action", "remedy")},
            **{name: number(getattr(event, name)) for name in ("value", "expected", "limit")},
        }
        for event in spikeguard.replay(run, **options)
    ]


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_tune_makes_the_same_choice_and_file(run):
    shown = json_of("tune", *logged(run), "--max-alarms", 50, "--ranks", 2, "--bad", 200)
    tuning = spikeguard.tune(run, max_alarms=50, ranks=2, bad_steps=[200], out="function.json")
    assert tuning.report == shown
    assert tuning.warnings == shown["warnings"]
    assert {"version": 1, **tuning.options} == shown["options"]
    assert Path("function.json").read_text() == Path("spikeguard.json").read_text()


@pytest.mark.parametrize("out", ["", ".", "absent/options.json"])
def test_tune_refuses_the_same_destinations_before_it_looks_at_the_run(out):
    message = refusal("tune", write_log("log.csv", curve(3)), "--out", out)
    with pytest.raises(spikeguard.InputError) as refused:
        spikeguard.tune(curve(3), out=out)
    assert message.replace("--out", "the options file") == f"spikeguard: {refused.value}\n"
    assert tree().keys() == {"log.csv"}


@pytest.fixture(params=["command", "function"])
def tune_into(request):
    if request.param == "function":
        return lambda out: spikeguard.tune(curve(50), out=out)
    return lambda out: command("tune", write_log("log.csv", curve(50)), "--out", out)


def test_tune_writes_through_a_link(tune_into):
    Path("shared.json").write_text("{}")
    Path("link.json").symlink_to("shared.json")
    tune_into("link.json")
    assert Path("link.json").is_symlink()
    assert "loss" in json.loads(Path("shared.json").read_text())


def test_tune_writes_into_a_pipe_and_does_not_replace_it(tune_into):
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    tune_into("pipe")
    reader.join(timeout=30)
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
    assert "loss" in json.loads(received[0])
