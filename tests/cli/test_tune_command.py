import json
import math
import random
from pathlib import Path

import pytest
from cli_support import (
    curve,
    json_of,
    prose,
    refusal,
    skip_line,
    spikeguard,
    write_exclusions,
    write_log,
)
from guarded_toy import Toy

FEW = ["--windows", "64,256", "--thresholds", "2,2.5,3,3.5,4,5,6,8,12,20,40"]


def flagged_rows(log):
    # By default, bumps that keep coming back would be taken for data.
    found = json_of("replay", log, "--config", "spikeguard.json", "--on-spike", "skip")["events"]
    return {event["row"] for event in found}


def loss_of(tuning):
    return next(signal for signal in tuning["signals"] if signal["signal"] == "loss")


def test_the_choice_keeps_to_the_budget_on_another_run_and_catches_its_stated_spike():
    write_log("past.csv", curve(20_000))
    loss = loss_of(json_of("tune", "past.csv", "--max-alarms", "20"))
    assert loss["chosen"]["spike"] < 0.7 * loss["before"]["spike"]
    alarms = len(flagged_rows(write_log("next.csv", curve(20_000, seed=1))))
    assert 4 <= alarms <= 50  # 40 at the budget, plus sampling error

    for factor, least, most in [(0.3, 0, 3), (2, 18, 19)]:
        bumps = dict.fromkeys(range(1000, 20_000, 1000), factor * loss["chosen"]["spike"])
        caught = flagged_rows(write_log("bumps.csv", curve(20_000, bumps, seed=2))) & set(bumps)
        assert least <= len(caught) <= most


def test_a_tighter_budget_gives_a_higher_limit():
    write_log("log.csv", curve(20_000))
    spikes = [
        loss_of(json_of("tune", "log.csv", "--max-alarms", budget, *FEW))["chosen"]["spike"]
        for budget in (300, 30, 3)
    ]
    assert spikes[0] < spikes[1] < spikes[2]


def test_the_counted_alarms_are_those_that_replay_finds():
    write_log("log.csv", curve(10_000))
    tuning = json_of("tune", "log.csv", "--max-alarms", "100", *FEW)
    chosen = loss_of(tuning)["chosen"]
    alarms = len(flagged_rows("log.csv"))
    assert (
        chosen["fitted_alarms"] + chosen["held_out_alarms"] == tuning["replayed_alarms"] == alarms
    )
    assert alarms > 0


def test_held_out_steps_expose_a_choice_that_only_fits_the_start():
    write_log("calm.csv", curve(20_000))
    calm = loss_of(json_of("tune", "calm.csv", "--max-alarms", "10", *FEW))
    assert (calm["evidence"], calm["held_out_steps"]) == ("confirmed", 6000)

    write_log("rough.csv", curve(20_000, dict.fromkeys(range(14_100, 20_000, 150), 0.6)))
    tuning = json_of("tune", "rough.csv", "--max-alarms", "10", *FEW)
    assert loss_of(tuning)["evidence"] == "refitted"
    assert loss_of(tuning)["chosen"]["threshold"] > calm["chosen"]["threshold"]
    assert any("held-out" in warning for warning in tuning["warnings"])


def test_bad_steps_are_suggested_then_caught_and_not_counted():
    write_log("log.csv", curve(3000, {1000: 2, 2000: 3}))
    shown = prose(spikeguard("tune", "log.csv", "--max-alarms", "2", *FEW).stdout)
    assert flagged_rows("log.csv") == set()
    assert "--bad 2000,1000" in shown
    tuning = json_of("tune", "log.csv", "--max-alarms", "2", "--bad", "2000,1000", *FEW)
    assert flagged_rows("log.csv") == {1000, 2000}
    assert [bad["caught"] for bad in tuning["bad"]] == [True, True]
    assert tuning["replayed_alarms"] == 0


def test_gross_loss_spikes_are_not_tuned_away():
    write_log("log.csv", curve(3000, {1000: 10, 2000: 20}))
    shown = prose(spikeguard("tune", "log.csv", *FEW).stdout)
    assert "step 2000 stands far out" in shown
    assert "beside the events at known faults" in shown
    assert flagged_rows("log.csv") == {1000, 2000}


def test_a_lasting_rise_that_is_only_reported_is_a_fault_in_the_loss_alone():
    steady, rising = curve(600, seed=1), curve(300) + curve(300, level=5)
    write_log("loss.csv", rising, grad_norm=steady)
    write_log("norm.csv", steady, grad_norm=rising)
    assert json_of("tune", "loss.csv")["bad"] != []
    assert {each["action"] for each in json_of("replay", "norm.csv")["events"]} == {"observe"}
    assert json_of("tune", "norm.csv")["bad"] == []


def test_a_fault_that_cannot_be_caught_is_reported():
    write_log("log.csv", curve(3000, {1000: -0.3}))
    assert "step 1000 is missed" in prose(spikeguard("tune", "log.csv", "--bad", "1000").stdout)


def test_several_logs_pool_their_steps_and_a_bad_step_can_name_its_log():
    write_log("a.csv", curve(4000))
    write_log("b.csv", curve(4000, {500: 300}, level=300, noise=10, seed=1))
    tuning = json_of("tune", "a.csv", "b.csv", "--bad", "b.csv:500", *FEW)
    assert tuning["bad"] == [{"log": 1, "first_step": 500, "last_step": 500, "caught": True}]
    assert loss_of(tuning)["fitted_steps"] + loss_of(tuning)["held_out_steps"] == 8000 - 21


def test_signals_share_the_budget_and_get_their_own_settings():
    generator = random.Random(3)
    heavy = [round(math.exp(generator.gauss(0, 0.6)), 4) for _ in range(20_000)]
    write_log("log.csv", curve(20_000), grad_norm=heavy)
    tuning = json_of("tune", "log.csv", "--max-alarms", "20", *FEW)
    assert [signal["budget"] for signal in tuning["signals"]] == [10, 10]
    options = json.loads(Path("spikeguard.json").read_text())
    assert options["grad_norm"]["threshold"] > options["loss"]["threshold"]
    assert len(flagged_rows("log.csv")) <= 40


def test_a_rare_outlier_costs_more_where_every_rank_has_it():
    write_log("log.csv", curve(20_000, dict.fromkeys(range(1000, 20_000, 5000), 3)))
    one, many = (json_of("tune", "log.csv", "--ranks", ranks, *FEW) for ranks in (1, 64))
    assert many["ranks"] == 64
    assert loss_of(many)["chosen"]["threshold"] > loss_of(one)["chosen"]["threshold"]
    assert any("one of 64 ranks" in warning for warning in many["warnings"])
    assert any("--log-ranks" in warning for warning in many["warnings"])


def test_a_short_log_gets_a_range_of_thresholds_and_keeps_its_spike():
    write_log("log.csv", curve(100, {60: 4}))
    shown = prose(spikeguard("tune", "log.csv").stdout)
    assert "too short to tell" in shown
    assert "step 60 stands far out" in shown
    low, _, high = shown.split("Thresholds from ")[1].split()[:3]
    assert flagged_rows("log.csv") == {60}
    for threshold, rows in [(low, [60]), (high, [60]), (2 * float(high), [])]:
        found = json_of("replay", "log.csv", "--threshold", threshold)["events"]
        assert [event["row"] for event in found] == rows


@pytest.mark.parametrize("loss", [curve(5), [math.nan] * 100])
def test_too_few_values_are_refused_and_the_old_file_stays(loss):
    Path("spikeguard.json").write_text("{}")
    assert "too few healthy steps" in refusal("tune", write_log("log.csv", loss))
    assert Path("spikeguard.json").read_text() == "{}"


def test_a_budget_that_no_setting_meets_is_reported():
    write_log("log.csv", curve(5000, {1000: 1e6, 3000: 1e9}))
    tuning = json_of("tune", "log.csv", "--max-alarms", "0", *FEW)
    assert loss_of(tuning)["evidence"] == "over_budget"


def test_the_file_keeps_the_given_options_and_leaves_the_defaults_out():
    write_log("log.csv", curve(500))
    Path("mine.json").write_text('{"max_grad_norm": 2, "loss": {"warmup": 9}}')
    spikeguard("tune", "log.csv", "--config", "mine.json", "--mode", "max", "--out", "mine.json")
    written = json.loads(Path("mine.json").read_text())
    assert written["loss"].keys() == {"window", "threshold", "warmup", "mode"}
    assert (written.keys(), written["loss"]["warmup"]) == ({"version", "loss", "max_grad_norm"}, 9)


def test_the_result_does_not_depend_on_the_threads():
    write_log("log.csv", curve(3000))
    one, many = (spikeguard("tune", "log.csv", "--json", "--threads", n) for n in (1, 5))
    assert one.stdout == many.stdout
    assert "245 of 245 settings" in many.stderr


def test_hard_batches_that_a_run_skipped_are_no_faults_and_no_reason_to_raise_the_threshold():
    hard = dict.fromkeys(range(59, 8000, 20), 6)
    Path("run").mkdir()
    log = Path("run/metrics.csv")
    rows = enumerate(curve(8000, hard | {4000: 900}))
    log.write_text(
        "batch,step,loss,events,spikeguard_format\n"
        + "".join(f"{batch},,{loss},,{1 if batch == 0 else ''}\n" for batch, loss in rows)
    )
    lines = [skip_line(batch) for batch in sorted([*hard, 4000])]
    write_exclusions("run/excluded_batches.jsonl", *lines)
    tuning = json_of("tune", "run", *FEW)
    assert [each["first_step"] for each in tuning["bad"]] == [4000]
    assert loss_of(tuning)["chosen"]["threshold"] <= 6

    strict = json_of("tune", "run", *FEW, "--on-spike", "skip")
    assert [each["first_step"] for each in strict["bad"]] == [4000]
    assert loss_of(strict)["before"]["fitted_alarms"] > 200


def test_tune_says_when_nothing_beats_the_defaults():
    # No threshold of these is better, and the next best is ahead by under a tenth.
    log = write_log("log.csv", curve(30_000))
    flags = ["--windows", "1024", "--thresholds", "5.75,8"]
    assert "Nothing beats the defaults here" in spikeguard("tune", log, *flags).stdout
    assert json_of("tune", log, *flags)["options"]["loss"] == {"window": 1024, "threshold": 6}
    assert not json_of("tune", log, *flags)["improves"]
    assert json_of("tune", log)["improves"]
    assert "This beats the defaults. For loss, it sees" in prose(spikeguard("tune", log).stdout)


def test_a_report_that_costs_no_batch_does_not_raise_the_threshold_of_a_short_log():
    falling = [3 + 8 * 0.98**step + value for step, value in enumerate(curve(2000, level=0))]
    falling[1500] = 3.72
    tuned = json_of("tune", write_log("log.csv", falling))
    assert (tuned["replayed_alarms"], tuned["replayed_actions"], tuned["improves"]) == (1, 0, False)


@pytest.mark.parametrize(
    ("toy", "options"),
    [
        (Toy(shifted={100: 4}), {"recover": True}),
        (
            Toy(shifted=dict.fromkeys(range(150, 400), 6), lr=0.002, batches=400),
            {"snapshot_every": 20},
        ),
    ],
    ids=["by an experiment", "by a rollback"],
)
def test_what_the_run_has_found_to_be_data_is_no_fault(toy, options):
    assert toy.train(**options)
    assert json_of("tune", "run")["bad"] == []


def test_a_batch_that_was_taken_back_is_no_fault():
    Toy(shifted={100: 4}).train()
    assert [bad["first_step"] for bad in json_of("tune", "run")["bad"]] == [100]
    spikeguard("include", "run", "100")
    assert json_of("tune", "run")["bad"] == []


def test_under_recover_tune_says_that_a_log_cannot_tell():
    log = write_log("log.csv", curve(3000, {1500: 1}))
    shown = prose(
        spikeguard("tune", log, "--recover", "--thresholds", "6", "--windows", "1024").stdout
    )
    assert "would experiment on 1 of them, and a log alone cannot tell" in shown
