import re
import shlex
import subprocess
from pathlib import Path

import pytest
from cli_support import curve, refusal, spikeguard, write_log

COMMANDS = ["tune", "replay", "report", "convert", "inspect", "exclude", "include"]
MANUAL = Path(__file__).resolve().parents[2] / "docs/commands.md"


def test_no_command_shows_the_help_and_is_bad_usage():
    message = refusal()
    assert all(command in message for command in COMMANDS)


def test_version():
    assert re.fullmatch(r"spikeguard \d+\.\d+\.\d+\n", spikeguard("--version").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_flag(command):
    flags = set(re.findall(r"--[a-z-]+", spikeguard(command, "--help").stdout))
    documented = set(re.findall(r"--[a-z-]+", MANUAL.read_text()))
    assert flags - documented - {"--out", "--steps"} == set()


def test_the_first_steps_in_the_help_work_as_printed():
    write_log("my.log", curve(500))
    first = re.search(r"Start with `(.*?)`", spikeguard("--help").stdout)[1]
    assert "--config spikeguard.json" in spikeguard(*shlex.split(first)[1:]).stdout
    second = re.search(r"spikeguard (replay .*)", spikeguard("tune", "--help").stdout)[1]
    assert "500 steps" in spikeguard(*shlex.split(second)).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("replya log.csv", "replya"),
        ("replay", "LOG"),
        ("replay log.csv --treshold 3", "--treshold"),
        ("replay log.csv --threshold high", "--threshold"),
        ("replay log.csv --threshold -1", "threshold"),
        ("replay log.csv --threshold nan", "threshold"),
        ("replay log.csv --window 0", "window"),
        ("replay log.csv --mode up", "min or max"),
        ("replay log.csv --preset olmo", "lightning"),
        ("replay log.csv --on-spike clip", "--on-spike"),
        ("replay log.csv --config absent.json", "absent.json"),
        ("replay log.csv --idle-timeout 1", "--follow"),
        ("replay absent.csv", "absent.csv"),
        ("tune log.csv --max-alarms -1", "max_alarms"),
        ("tune log.csv --ranks 0", "ranks"),
        ("tune log.csv --windows 1", "window"),
        ("tune log.csv --bad 9999", "9999"),
        ("tune log.csv --bad other.csv:3", "other.csv"),
        ("tune log.csv --preset lightning", "no threshold"),
        ("tune log.csv --out log.csv", "one of the inputs"),
        ("tune log.csv --out absent/options.json", "absent"),
        ("report log.csv --out log.csv", "one of the inputs"),
        ("report log.csv --out .", "folder"),
        ("report log.csv --max-alarms -1", "max_alarms"),
        ("report log.csv --excluded absent", "absent"),
        ("report log.csv --plotly log.csv", "plotly.min.js"),
        ("inspect absent", "absent"),
        ("inspect .", "excluded_batches.jsonl"),
    ],
)
def test_bad_usage_names_its_cause_and_writes_nothing(arguments, cause):
    before = Path(write_log("log.csv", curve(50))).read_bytes()
    assert cause in refusal(*arguments.split())
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"log.csv": before}


@pytest.mark.parametrize("command", ["convert", "replay"])
def test_a_full_disk_is_a_failure(command):
    write_log("log.csv", curve(50))
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            ["spikeguard", command, "log.csv"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert result.returncode == 1
    assert "cannot write" in result.stderr


def test_convert_keeps_its_notes_off_standard_output():
    result = spikeguard("convert", "-", input="step,lr,loss\n5,0.1,2.5\n6,0.1,nan\n")
    assert result.stdout == "step,loss,grad_norm\n5,2.5,\n6,nan,\n"
    assert "loss" in result.stderr
