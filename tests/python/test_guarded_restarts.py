"""Resume, exclusions and rollback in a loop of one's own, in one process."""

import csv
import gc
import json
import subprocess
import sys

import pytest
import torch
from toy import Run, assert_same, excluded_in, loss_of, refused

import spikeguard

FAULTS = {8: "nan-loss", 13: "spike"}


def checkpoints_in(folder):
    return sorted(path for path in (folder / "checkpoints").iterdir() if path.is_file())


def test_a_run_from_scratch_with_the_file_ends_the_same_and_adds_nothing(tmp_path):
    first = Run(FAULTS).train(directory=tmp_path)
    written = (tmp_path / "excluded_batches.jsonl").read_bytes()
    second = Run(FAULTS).train(directory=tmp_path)
    assert (excluded_in(tmp_path), second.events()) == ([8, 13], [])
    assert set(first.samples) - set(second.samples) == {8, 13}
    assert_same(second.state(), first.state())
    assert (tmp_path / "excluded_batches.jsonl").read_bytes() == written


def test_a_second_run_adds_its_own_spike(tmp_path):
    Run({13: "spike"}).train(directory=tmp_path)
    Run({19: "spike"}).train(directory=tmp_path)
    assert excluded_in(tmp_path) == [13, 19]


def test_a_restart_trains_on_the_batches_that_were_included(tmp_path, caplog):
    folder = tmp_path / "run"
    options = {"directory": folder, "checkpoint_every": 4}
    Run(dict.fromkeys(range(17, 20), "nan-loss")).train(**options)
    assert excluded_in(folder) == [17, 18, 19]
    spikeguard.include(folder, range(15, 30), note="the bug is mended")
    assert "will resume from the checkpoint at batch 16" in caplog.messages[-1]

    restarted = Run().train(**options)
    assert [batch for batch, verdict in restarted.verdicts.items() if verdict.applied] == [
        *range(16, 24)
    ]
    assert_same(restarted.state(), Run().train().state())
    from_scratch = Run().train(directory=tmp_path / "again", excluded=folder)
    assert_same(restarted.state(), from_scratch.state())


def test_a_stop_at_every_batch_of_three_epochs_changes_nothing(tmp_path):
    whole, samples = Run(FAULTS).train(), {}
    for stop_at in [*range(24), None]:
        run = Run(FAULTS, stop_at=stop_at).train(directory=tmp_path, checkpoint_every=100)
        assert list(run.samples) == ([] if stop_at is None else [stop_at])
        samples |= run.samples
    assert samples == whole.samples
    assert_same(run.state(), whole.state())
    with (tmp_path / "metrics.csv").open() as log:
        assert [int(row["batch"]) for row in csv.DictReader(log)] == list(range(24))


@pytest.mark.parametrize("stop_at", [2, 7, 11])
def test_ranges_excluded_by_hand_are_the_same_samples_after_any_restart(stop_at, tmp_path):
    for name in ("whole", "parts"):
        (tmp_path / name).mkdir()
        spikeguard.exclude(tmp_path / name, range(3, 6), 12)
    options = {"directory": tmp_path / "parts", "checkpoint_every": 100}
    parts = Run(stop_at=stop_at).train(**options).samples | Run().train(**options).samples
    assert parts == Run().train(directory=tmp_path / "whole").samples
    assert set(range(24)) - set(parts) == {3, 4, 5, 12}


@pytest.mark.parametrize(
    "loader_options",
    [
        dict,
        lambda: {"generator": torch.Generator().manual_seed(5)},
        lambda: {"num_workers": 1, "persistent_workers": True},
    ],
)
def test_state_dict_resumes_in_mid_epoch(loader_options, tmp_path):
    first = Run(FAULTS, stop_at=11, loader_options=loader_options())
    guard = first.new_guard()
    first.train_with(guard)
    torch.save([*first.state(), guard.state_dict()], tmp_path / "state.pt")

    second = Run(FAULTS, loader_options=loader_options())
    guard = second.new_guard()
    holders = [second.model, second.optimizer, second.scheduler, guard]
    for holder, state in zip(holders, torch.load(tmp_path / "state.pt"), strict=True):
        holder.load_state_dict(state)
    second.train_with(guard)
    assert not second.verdicts[13].applied
    assert_same(second.state(), Run(FAULTS, loader_options=loader_options()).train().state())


def test_a_loader_that_can_seek_is_not_replayed():
    class Seeking:
        def __init__(self):
            self.place, self.drawn = 0, []

        def __iter__(self):
            while self.place < 6:
                self.drawn.append(self.place)
                self.place += 1
                yield self.place - 1

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    guard = Run().new_guard()
    for item in guard.batches(Seeking()):
        guard.step(1.0)
        if item == 3:
            state = guard.state_dict()
    guard.load_state_dict(state)
    loader = Seeking()
    assert [item for item in guard.batches(loader) if guard.step(1.0)] == loader.drawn == [4, 5]


def test_retuned_options_apply_after_a_resume(tmp_path):
    Run(stop_at=10).train(directory=tmp_path, checkpoint_every=100)
    run = Run({13: "spike"}).train(directory=tmp_path, checkpoint_every=100, on_spike="observe")
    assert run.verdicts[13].applied


def test_another_data_order_is_refused_by_name(tmp_path):
    Run().train(directory=tmp_path, data_order={"seed": 1, "global_batch_size": 16})
    with refused("global_batch_size"):
        Run().train(directory=tmp_path, data_order={"seed": 1, "global_batch_size": 32})


def test_a_state_that_trained_on_an_excluded_batch_is_refused(tmp_path):
    guard = Run().new_guard()
    for _ in range(5):
        guard.step(1.0)
    spikeguard.exclude(tmp_path, 3)
    later = Run().new_guard(directory=tmp_path)
    with refused("batch 3, which was excluded later"):
        later.load_state_dict(guard.state_dict())
    with refused("state of a Guard"):
        later.load_state_dict({"model": 1})


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    Run(stop_at=13).train(directory=tmp_path, checkpoint_every=4)
    newest = checkpoints_in(tmp_path)[-1]
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes(data)
    run = Run().train(directory=tmp_path, checkpoint_every=4)
    assert min(run.samples) == 12
    assert_same(run.state(), Run().train().state())


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    Run(stop_at=3).train(directory=tmp_path, checkpoint_every=4)
    with refused("does not fit"):
        Run(wrap=torch.nn.Sequential).train(directory=tmp_path, checkpoint_every=4)


@pytest.mark.parametrize("bad_batch", [21, 24])
def test_a_rollback_equals_a_run_that_never_met_the_trouble(bad_batch, tmp_path):
    rollback = {"lookback": 3, "lr_scale": 0.5, "lr_batches": 4}
    run = Run({bad_batch: "bad-update"}, epochs=5)
    run.train(directory=tmp_path, checkpoint_every=3, rollback=rollback)
    assert bad_batch in excluded_in(tmp_path)
    assert [each.lr_scale for each in run.verdicts.values()].count(0.5) == 4
    assert run.position.batch == 40

    fresh = Run({bad_batch: "bad-update"}, epochs=5).train(excluded=tmp_path)
    assert fresh.events() == []
    assert_same(fresh.state(), run.state())


def test_trouble_that_every_rollback_meets_again_ends_the_run_also_after_a_restart(tmp_path):
    options = {"directory": tmp_path, "checkpoint_every": 2, "on_spike": "rollback"}
    options["rollback"] = {"lookback": 1, "max_attempts": 2}
    for _ in range(2):
        with pytest.raises(spikeguard.TrainingSpikeException):
            Run(dict.fromkeys(range(12, 24), "nan-loss")).train(**options)
        lines = (tmp_path / "excluded_batches.jsonl").read_text().splitlines()
        assert [json.loads(line).get("attempt") for line in lines[1:]] == [1, 2]


def test_checkpoints_need_data_that_can_be_read_again(tmp_path):
    guard = Run().new_guard(directory=tmp_path, checkpoint_every=2)
    with refused("not an iterator"):
        next(guard.batches(iter([1])))
    with refused("guard.batches"):
        guard.step(1.0)


def test_a_loader_that_is_its_own_iterator_is_started_once_an_epoch():
    class Restarting:
        def __iter__(self):
            self.items = iter("abc")
            return self

        def __next__(self):
            return next(self.items)

    guard = Run().new_guard()
    assert [item for item in guard.batches(Restarting()) if guard.step(1.0)] == list("abc")


def test_leaving_a_loop_early_begins_a_new_epoch():
    guard = Run().new_guard()
    for _ in range(2):
        assert [item for item, _ in zip(guard.batches("abc"), "a", strict=False) if guard.step(1.0)]
    assert guard.position == spikeguard.Position(batch=2, step=2, epoch=1, batch_in_epoch=1)


def test_the_command_finds_the_same_events_in_the_run_folder(tmp_path):
    run = Run({13: "spike"}).train(directory=tmp_path, tensorboard=True)
    command = [sys.executable, "-m", "spikeguard", "replay", tmp_path, "--json"]
    command += ["--config", tmp_path / "options.json"]
    events = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["events"]
    assert [(each["row"], each["signal"]) for each in events] == [
        (each.batch, each.signal) for each in run.events()
    ]
    assert list(tmp_path.rglob("events.out.tfevents*"))


def test_a_failing_log_does_not_end_the_run(tmp_path, caplog):
    run = Run()
    guard = run.new_guard(directory=tmp_path)
    (tmp_path / "metrics.csv").mkdir()
    loss = loss_of(run.model, next(iter(run.loader)))
    loss.backward()
    assert guard.step(loss).applied
    assert "no more metrics" in caplog.text


def test_a_guard_that_its_own_model_holds_is_collected_and_frees_the_folder(tmp_path):
    run = Run()
    guard = run.new_guard(directory=tmp_path)
    run.model.guard = guard
    with refused("locked"):
        spikeguard.exclude(tmp_path, 3)
    del run, guard
    gc.collect()
    spikeguard.exclude(tmp_path, 3)
    assert excluded_in(tmp_path) == [3]
