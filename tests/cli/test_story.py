"""What `inspect` tells of real runs: how they ended, why, at what cost, and what to do next."""

import csv
import io
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cli_support import (
    STORED_RUN,
    curve,
    json_of,
    prose,
    refusal,
    skip_line,
    spikeguard,
    write_exclusions,
    write_log,
)
from guarded_toy import BATCH, Toy

import spikeguard as package


def story(path="run"):
    return json_of("inspect", path)["story"]


def commands(path="run"):
    return [step["command"] for step in story(path)["next_steps"] if step["command"]]


def paste(command):
    subprocess.run(["bash", "-c", command], check=True, capture_output=True, timeout=60)


def at_batch(batch, act):
    return lambda guard, verdict: act(guard) if verdict.batch == batch else None


def test_a_healthy_run_has_a_short_story():
    Toy().train(recover=True)
    told = story()
    assert (told["ending"], told["incidents"], told["next_steps"]) == ("finished", [], [])
    assert spikeguard("inspect", "run").stdout.startswith("The run finished after 260 steps.")
    assert told["text"].endswith("The guard saw no event.")


def test_a_run_can_be_inspected_while_it_goes_on():
    seen = []
    look = at_batch(200, lambda _: seen.append(story()))
    Toy(rate_from={100: 40}, after=look).train(recover=True)
    assert seen[0]["ending"] == "going"
    assert seen[0]["text"].startswith("The run is still going, after 201 steps.")
    assert seen[0]["incidents"] == story()["incidents"] != []
    assert seen[0]["next_steps"][0]["command"] == "spikeguard replay --follow run"


def test_a_requested_stop_and_the_restart_that_finishes():
    Toy(after=at_batch(50, lambda guard: guard.request_stop())).train(checkpoint_every=20)
    assert story()["ending"] == "stopped"
    assert "same command again" in story()["next_steps"][0]["why"]
    Toy().train(checkpoint_every=20)
    assert story()["ending"] == "finished"


def test_an_error_of_the_program_is_no_finish():
    with pytest.raises(ZeroDivisionError):
        Toy(after=at_batch(50, lambda _: 1 / 0)).train()
    assert story()["ending"] == "failed"
    assert "after 51 steps: ZeroDivisionError: division by zero" in story()["text"]


@pytest.mark.parametrize(
    ("last_line", "ending"),
    [("os.kill(os.getpid(), 9)", "killed"), ("sys.exit()", "left"), ("1 / 0", "failed")],
)
def test_a_program_that_never_closes_its_guard(last_line, ending):
    program = f"""
import os, sys, torch, spikeguard
model = torch.nn.Linear(1, 1)
guard = spikeguard.Guard(model, torch.optim.SGD(model.parameters(), lr=0.1), directory="run")
for epoch in range(2):
    for x in guard.batches(torch.ones(5, 1)):
        guard.run(lambda x: model(x).square().sum(), x)
        if guard.position.step == 8:
            {last_line}
"""
    subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert story()["ending"] == ending
    assert "after 8 steps" in story()["text"]


def test_looking_at_a_killed_run_never_keeps_its_restart_out():
    spikeguard("exclude", "run", "1")
    looking = "while spikeguard inspect run; do :; done"
    options = {"stdout": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(["bash", "-c", looking], **options) as watcher:
        try:
            for batch in range(200):
                Path("run/excluded_batches.jsonl.lock").write_text("process 1 on gone\n")
                package.exclude("run", batch)
        finally:
            os.killpg(watcher.pid, signal.SIGKILL)
    assert len(package.read_exclusions("run")) == 200


def test_a_guard_that_gives_up_says_why_and_what_to_try():
    Toy(rate_from={100: 200}).train()
    told = story()
    assert told["ending"] == "raised"
    assert "but had been as low as" in told["text"]
    assert "budget.in_a_row allows 20" in told["incidents"][-1]["text"]
    assert commands()[0] == "recover=True"


def test_a_return_has_its_cause_evidence_remedy_and_cost_and_the_advised_rate_works():
    (back,) = [e for e in Toy(rate_from={100: 40}).train(recover=True) if e.action == "rollback"]
    (incident,) = story()["incidents"]
    assert (incident["cause"], incident["last_batch"]) == ("state", back.batch)
    with open("run/earlier/abandoned-1.csv", newline="") as file:
        abandoned = list(csv.DictReader(file))
    assert incident["cost"] == {"steps": len(abandoned), "batches": 0, "samples": 0}
    now, then = (float(abandoned[-1][name]) for name in ("probe_loss", "probe_older_loss"))
    assert now == pytest.approx(float(abandoned[-1]["loss"]))
    assert now > 10 * then
    for part in (
        f"a loss of {now:.4g} under the present weights and {then:.4g} under older ones",
        f"went back from batch {back.batch} to batch {abandoned[0]['batch']}",
        "capped at 0.02",
        f"That cost {len(abandoned)} steps and no samples.",
    ):
        assert part in incident["text"]
    assert "where its schedule reaches 0.8" in story()["next_steps"][0]["why"]
    (command,) = commands()
    peak = float(command.removeprefix("lr="))
    Toy(lr=peak / 40, rate_from={100: 40}).train(recover=True, directory="next")
    assert story("next")["cost"]["steps"] == 0


def test_a_return_in_place_costs_its_batches():
    Toy(rate_from={100: 40}, is_stream=True).train(recover=True)
    (incident,) = story()["incidents"]
    assert incident["cost"]["batches"] == len(package.read_exclusions("run")) > 0
    assert "abandoned" not in spikeguard("replay", "run").stderr


def test_attempts_at_one_trouble_are_one_incident():
    Toy(rate_from={100: -3}).train(recover=True, recovery={"max_attempts": 2})
    (incident,) = story()["incidents"]
    assert (story()["ending"], incident["cause"]) == ("raised", "recipe")
    assert "went back 3 times" in incident["text"]
    assert commands() == []


def test_hard_data_and_hardware_cost_nothing():
    Toy(shifted={40: 4}, glitches=[80]).train(recover=True)
    assert [each["cause"] for each in story()["incidents"]] == ["data", "hardware"]
    assert story()["cost"] == {"steps": 0, "batches": 0, "samples": 0}
    assert commands() == [f"--exclude={os.uname().nodename}"]


def test_a_return_cites_no_probe_of_an_earlier_incident():
    Toy(shifted={146: 4}, blows={150: math.nan}).train(recover=True)
    with open("run/earlier/abandoned-1.csv", newline="") as file:
        assert [row["batch"] for row in csv.DictReader(file) if row["probe_loss"]] == ["146"]
    (back,) = [each for each in story()["incidents"] if each["cause"] == "state"]
    assert "probe" not in back["text"]


def test_data_that_is_far_out_is_not_vouched_for():
    Toy(shifted={100: 1.5}, broken={200: 25}).train(recover=True)
    text = story()["incidents"][0]["text"]
    assert text.startswith("At batch 100")
    assert "may still come from a broken sample, so look at the data of batch 200." in text
    assert "scaled" not in text


def test_hard_data_that_was_clipped_says_so():
    Toy(broken={200: 25}).train(recover=True, grad_norm={"on_spike": "clip"})
    incident = story()["incidents"][0]
    assert incident["cause"] == "data"
    assert "At batch 200, it first scaled the gradient down" in incident["text"]


def test_one_broken_sample_is_told_of_as_one():
    Toy(broken={50: 1e6}).train(recover=True)
    (incident,) = story()["incidents"]
    assert incident["text"].startswith("Batch 50 held a broken sample.")
    assert "The guard dropped it and" in incident["text"]


def test_the_pasted_command_lists_the_dropped_samples():
    Toy(broken={50: math.nan, 120: 1e6}).train(recover=True)
    assert story()["cost"] == {"steps": 0, "batches": 0, "samples": 2}
    assert "counts again" not in story()["incidents"][0]["text"]
    paste(*commands())
    with open("dropped_samples.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["index"]) for row in rows] == [50 * BATCH + 3, 120 * BATCH + 3]
    assert [(row["first_batch"], row["place"]) for row in rows] == [("50", "3"), ("120", "3")]
    assert math.isnan(float(rows[0]["loss"]))


def test_a_sample_stands_once_for_all_epochs_and_may_have_no_index():
    def line(batch, **sample):
        samples = [{"place": 1, "of": 4, "loss": 5e3, **sample}]
        return {"type": "samples", "batch": batch, "samples": samples, "kept": 0.75}

    write_exclusions("x.jsonl", line(2), line(3, index=9), line(8, index=9), line(9, index=4))
    rows = csv.DictReader(io.StringIO(spikeguard("inspect", "x.jsonl", "--samples").stdout))
    assert [(row["index"], row["times_dropped"]) for row in rows] == [
        ("4", "1"),
        ("9", "2"),
        ("", "1"),
    ]
    assert "counts again each time" in story("x.jsonl")["incidents"][0]["text"]
    assert "--samples" in refusal("inspect", "x.jsonl", "--samples", "--json")


@pytest.mark.parametrize("folder", ["run", "my run's", "-run", "a\u202e\\b'\x1b[2J"])
def test_the_pasted_command_takes_the_guards_exclusions_back(folder):
    package.exclude(Path(folder).absolute(), 7, note="mine")
    Toy(shifted={60: 30}, blows={150: 50}).train(directory=folder, checkpoint_every=20)
    told = story(f"./{folder}")
    assert [each["cost"]["batches"] for each in told["incidents"]] == [1, 1, 12]
    assert "cost 14 steps and the samples of 14 batches" in told["text"]
    (command,) = [
        step["command"]
        for step in json.loads(spikeguard("inspect", "--json", "--", folder).stdout)["story"][
            "next_steps"
        ]
    ]
    assert command.isascii()
    assert command.isprintable()
    paste(command)
    assert list(package.read_exclusions(folder)) == [7]


def test_decisions_of_an_earlier_recipe_are_not_this_runs():
    Toy(rate_from={100: 40}).train(recover=True)
    Toy(lr=0.01).train(recover=True)
    assert (story()["incidents"], story()["next_steps"]) == ([], [])
    assert "earlier run in this folder" in story()["text"]
    spikeguard("replay", "run", "--fail-on-event")


def test_a_watched_run_that_fails_is_pointed_to_recover():
    Toy(rate_from={100: 50}).train(watch=True)
    assert "only watched" in story()["text"]
    assert commands() == ["spikeguard replay run", "recover=True"]


def test_a_nan_out_of_the_blue_is_not_blamed_on_the_rate():
    Toy(broken={50: math.nan}).train(watch=True)
    assert "was never finite from batch 50 on" in story()["text"]
    advice = story()["next_steps"][-1]["why"]
    assert "look at the data" in advice
    assert "learning rate" not in advice

    Toy(rate_from={100: 500}).train(watch=True, directory="hot")
    assert "never finite" in story("hot")["text"]
    assert "too high a learning rate" in story("hot")["next_steps"][-1]["why"]


def test_a_schedule_that_has_run_out_is_pointed_out():
    Toy(rate_from={100: 0}).train()
    assert "next to 0 for 160 batches" in story()["next_steps"][0]["why"]


def test_a_log_that_ended_badly_is_pointed_to_recover_and_not_tuned_in_silence():
    log = write_log("log.csv", curve(200, level=1) + curve(200, level=3))
    shown = spikeguard("report", log, "--no-tuning").stdout
    assert "recover=True" in shown
    assert "spikeguard tune" not in shown
    assert "its last steps count as healthy" in json_of("tune", log)["warnings"][-1]
    assert "count as healthy" not in prose(spikeguard("tune", log, "--bad", "200-399").stdout)
    assert "use `spikeguard report`" in refusal("inspect", log)


def test_the_pasted_command_reads_the_log_as_the_report_did():
    runs, steps = ["a"] * 200 + ["it's b"] * 200, [*range(200)] * 2
    log = write_log("log.csv", curve(400), steps, run=runs, cost=curve(400, {300: 9}))
    shown = spikeguard("report", log, "--where", "run=it's b", "--loss", "cost").stdout
    (command,) = [line for line in shown.splitlines() if "spikeguard tune" in line]
    paste(command + " --json > tuned.json")
    assert [bad["first_step"] for bad in json.loads(Path("tuned.json").read_text())["bad"]] == [100]
    shown = prose(spikeguard("report", log, "--where", "all", "--no-tuning").stdout)
    assert "Its steps go backwards from 199 to 0" in shown


def test_following_a_whole_log_does_not_call_it_cut_off():
    log = write_log("log.csv", curve(100))
    follow = ["replay", log, "--follow", "--idle-timeout", "0.2"]
    assert "cut off" not in spikeguard(*follow).stderr
    Path(log).write_text(Path(log).read_text() + "100,3.")
    assert "cut off" in spikeguard(*follow).stderr


def test_many_incidents_still_make_a_few_sentences():
    returns = [
        {"type": "return", "batch": 100 * i + i, "to_batch": 100 * i, "cause": "state"}
        for i in range(1, 31)
    ]
    write_exclusions("x.jsonl", *returns, *(skip_line(5000 + 2 * i) for i in range(500)))
    assert len(story("x.jsonl")["incidents"]) == 31
    opening = spikeguard("inspect", "x.jsonl").stdout.partition("What you can do next")[0]
    assert opening.count("\n- ") == 8
    assert "There are 24 more incidents" in opening


def test_the_events_of_each_rank_are_counted():
    write_exclusions(
        "x.jsonl", skip_line(1, 3, "a"), skip_line(4, 5, "b"), skip_line(9, 5, "b", transient=True)
    )
    table = spikeguard("inspect", "x.jsonl").stdout.split("point at one rank:\n")[1].splitlines()
    assert [prose(row) for row in table[1:3]] == ["5 b 2 1 loss spike 4, 9", "3 a 1 0 loss spike 1"]


def test_a_folder_of_the_first_release_is_told_from_its_record_and_log():
    assert story(STORED_RUN)["ending"] == "unknown"
    texts = " ".join(each["text"] for each in story(STORED_RUN)["incidents"])
    assert "went back from batch 45 to batch 35, and excluded batches 38-45" in texts
    assert story(STORED_RUN.parent / "train")["ending"] == "finished"


def test_a_stored_folder_with_a_status_and_abandoned_rows_opens_whole():
    stored = STORED_RUN.parents[1] / "v3/story"
    assert story(stored)["ending"] == "finished"
    assert "In the probe at batch" in story(stored)["incidents"][-1]["text"]
    assert "does not have all" not in spikeguard("replay", stored).stderr


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("spikeguard_status.json", '{"version": 2}', "upgrade spikeguard"),
        ("spikeguard_status.json", '{"version": 1, "ending": "fine"}', "must be one of"),
        ("metrics.csv", "\0\1\2", "log is left out"),
        ("earlier/abandoned-1.csv", "?", "Abandoned batches are left out"),
    ],
)
def test_a_damaged_side_file_does_not_hide_the_record(name, text, warning):
    shutil.copytree(STORED_RUN.parents[1] / "v3/story", "run")
    Path("run", name).write_text(text)
    result = spikeguard("inspect", "run")
    assert "The guard went back" in prose(result.stdout)
    assert warning in result.stderr


def test_control_and_direction_characters_reach_no_output_raw():
    text = "a\x9b2J\u202eb\u2066\u2028é"
    finding = {"type": "finding", "cause": "hardware", "transient": True, "note": text}
    write_exclusions(
        "x.jsonl",
        skip_line(1, host=text, origin=text, signal=text, parameters=text),
        skip_line(2, host=text) | finding,
        {"type": "return", "batch": 9, "to_batch": 8, "layer": text, "note": text},
        {"type": "cap", "batch": 10, "note": text},
    )
    spikeguard("exclude", "x.jsonl", "5", "--note", text)
    as_json = spikeguard("inspect", "x.jsonl", "--json").stdout
    assert json.loads(as_json)["lines"][-1]["note"] == text
    last_line = Path("x.jsonl").read_text().split("\n")[-2]
    shown = spikeguard("inspect", "x.jsonl").stdout
    assert json.loads(last_line)["note"] == text
    assert "é" in shown
    for output in (as_json, shown, last_line):
        assert output.replace("\n", "").isprintable()
