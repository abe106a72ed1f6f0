"""The lines of released_commands.txt still run, and the keys of released_keys.txt still come."""

import json
import math
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from released_commands import json_from, lines_in, rows_in, run

import spikeguard

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "fixtures/v1"


def entries_of(name):
    return [line for line in (HERE / name).read_text().splitlines() if line and line[0] != "#"]


COMMANDS = [line for line in entries_of("released_commands.txt") if line[0].isdigit()]
FLAGS = dict(line.split(" = ") for line in entries_of("released_commands.txt") if line[0].isupper())


def read_keys():
    keys = {}
    for line in entries_of("released_keys.txt"):
        if line.startswith("["):
            section = keys[line.strip("[]")] = set()
        else:
            section.add(line)
    return keys


KEYS = read_keys()


def words_of(line):
    return [part for word in shlex.split(line) for part in expanded(word)]


def expanded(word):
    return shlex.split(FLAGS[word]) if word in FLAGS else [word]


def write_inputs(folder):
    losses = [3 + step**2 % 101 / 1000 + 9 * (step == 100) for step in range(300)]
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(losses)]

    def each_row(text):
        return "".join(text.format(**row) + "\n" for row in rows)

    files = {
        "log.csv": "step,loss,grad_norm,accuracy\n" + each_row("{step},{loss},{loss},0.5"),
        "console.log": each_row("it {step} L={loss}"),
        "pairs.log": each_row("step={step} loss={loss}"),
        "log.jsonl": each_row('{{"step": {step}, "loss": {loss}}}'),
        "log.json": json.dumps(rows),
        "config.json": '{"loss": {"rule": "adaptive"}, "grad_norm": {"rule": "adaptive"}}',
        "old.jsonl": '{"type":"header","version":1}\n{"type":"exclude","first":0,"last":0}\n',
        "skip_batches.json": "[3, 4]",
        "plotly.js": "var Plotly = {};",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    shutil.copytree(FIXTURES / "train", folder / "run")
    shutil.copytree(FIXTURES.parent / "v3/recover", folder / "recovered")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line[:70])
def test_a_released_command_line_ends_with_its_exit_code(folder, line):
    code, *command = words_of(line)
    run(*command, code=int(code), input=(folder / "log.csv").read_text())


def test_a_full_disk_ends_the_command_with_exit_code_1(folder):
    with open("/dev/full", "w") as full:
        result = subprocess.run(["spikeguard", "convert", "log.csv"], stdout=full, timeout=120)
    assert result.returncode == 1


def test_a_failed_checkpoint_ends_the_trainer_with_exit_code_1(folder):
    (folder / "new/checkpoints/checkpoint-000000000002.ckpt.partial/in-the-way").mkdir(parents=True)
    run(*words_of("spikeguard-train SMALL --steps 2"), code=1)


def keys_in(value, path=""):
    """The path and the type of every value. A list's items share one path."""
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys_in(item, f"{path}.{name}")}
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, f"{path}[]")}
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}
    return {f"{path.lstrip('.')}: {kinds[type(value)]}"}


def keys_of_all(values):
    return set().union(*map(keys_in, values))


def keys_of_folders(*folders):
    lines = [{line["type"]: line} for each in folders for line in lines_in(each)]
    return {
        "excluded_batches.jsonl": keys_of_all(lines),
        "options.json": keys_in(json.loads((folders[0] / "options.json").read_text())),
        "metrics.csv": set(rows_in((folders[0] / "metrics.csv").read_text())[0]),
    }


def outputs_of_replay(folder):
    (folder / "faulty.csv").write_text(
        (folder / "log.csv").read_text()
        + "".join(f"{step},nan,1,0.5\n" for step in range(290, 320))
    )
    follow = ["spikeguard", "replay", "faulty.csv", "--json", "--follow", "--idle-timeout", 1]
    return {
        "--json": keys_in(json_from("replay", "faulty.csv")),
        "--json --follow": keys_of_all(map(json.loads, run(*follow).splitlines())),
    }


def outputs_of_tune(folder):
    report = json_from("tune", "log.csv", "--signal", "accuracy", "--bad", 100, "--ranks", 2)
    return {
        "--json": keys_in(report),
        "--out": keys_in(json.loads((folder / "spikeguard.json").read_text())),
    }


def outputs_of_inspect(folder):
    lines = [
        {"type": "header", "version": 1},
        *(
            {"type": "skip", "batch": rank, "ranks": [rank // 2], "host": "a", "rank_count": 4}
            | {"signal": "loss", "transient": True, "action": "raise"}
            for rank in range(4)
        ),
    ]
    (folder / "one-host.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    paths = [FIXTURES / "guard", FIXTURES / "train", "one-host.jsonl"]
    return {"--json": keys_of_all(json_from("inspect", path) for path in paths)}


def outputs_of_recover(folder):
    stored = FIXTURES.parent / "v3/story"
    run(*words_of("spikeguard-train SMALL --steps 4 --recover"))
    return {
        "inspect --json": keys_in(json_from("inspect", stored)),
        "inspect --samples": set(rows_in(run("spikeguard", "inspect", stored, "--samples"))[0]),
        "replay --json": keys_in(json_from("replay", stored)),
        "replay --recover --json": keys_in(json_from("replay", "log.csv", "--recover")),
        "tune --json": keys_in(json_from("tune", stored)),
        "spikeguard_status.json": keys_in(
            json.loads((folder / "new/spikeguard_status.json").read_text())
        ),
    }


def outputs_of_exclude(folder):
    run("spikeguard", "exclude", "new", "3-5", "--note", "why")
    lines = [{line["type"]: line} for line in lines_in(folder / "new")]
    return {"excluded_batches.jsonl": keys_of_all(lines)}


def outputs_of_convert(folder):
    table = run("spikeguard", "convert", "log.csv", "--signal", "accuracy")
    return {"header": {table.splitlines()[0]}}


def outputs_of_train(folder):
    def train(out, flags, code=0):
        run(*words_of(f"spikeguard-train SMALL --steps 12 {flags}"), code=code)
        return (folder / "new").rename(folder / out)

    drills = "--accumulation 2 --inject nan-loss@7 --inject nan-grad@9"
    skipped = train("skipped", f"{drills} --log-ranks --monitor-every 2")
    rollback = "--on-spike rollback --checkpoint-every 2 --lookback 1 --rollback-lr-scale 0.5"
    rolled_back = train("rolled-back", f"{drills} {rollback}")
    raised = train("raised", f"{drills} --on-spike raise --lookback 1", code=3)
    summary = json.loads((skipped / "summary.json").read_text())
    return keys_of_folders(skipped, rolled_back, raised) | {"summary.json": keys_in(summary)}


def outputs_of_python(folder):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    options = {"directory": "new", "checkpoint_every": 5, "signals": {"accuracy": {}}}
    with spikeguard.Guard(model, optimizer, **options) as guard:
        for batch in guard.batches(range(60)):
            model(torch.ones(2)).backward()
            guard.log({"mine": 1})
            loss = math.nan if batch == 9 else 3 + batch**2 % 11 / 100 + 2 * (batch >= 40)
            guard.step(loss, signals={"accuracy": 0.5})
    tuning = spikeguard.tune([3 + step**2 % 101 / 1000 for step in range(300)], bad_steps=[100])
    return keys_of_folders(folder / "new") | {"Tuning.report": keys_in(tuning.report)}


@pytest.mark.parametrize("writer", dict.fromkeys(section.split()[0] for section in KEYS))
def test_every_released_key_is_still_written(folder, writer):
    outputs = globals()[f"outputs_of_{writer}"](folder)
    for section, keys in KEYS.items():
        name, output = section.split(" ", 1)
        if name == writer:
            assert keys
            assert sorted(keys - outputs[output]) == [], section
