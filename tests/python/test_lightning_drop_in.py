"""spikeguard.lightning.SpikeDetection beside Lightning's own class, in one process."""

import inspect
import json
import math
import pickle
import random

import lightning
import pytest
import torch
from lightning.fabric.utilities import spike as theirs
from lightning.pytorch.callbacks import SpikeDetection as TheirCallback
from lightning_toy import check_fabric_case, fit, saving
from toy import refused

import spikeguard
from spikeguard.lightning import SpikeDetection, TrainingSpikeException

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def fabric():
    return lightning.Fabric(accelerator="cpu")


def raises_at(fabric, callback, losses, start=0):
    raised = []
    for index, loss in enumerate(losses, start):
        try:
            callback.on_train_batch_end(fabric, torch.tensor(float(loss)), None, index)
        except theirs.TrainingSpikeException:
            raised.append(index)
    return raised


def test_has_lightnings_arguments_and_defaults():
    def arguments(kind):
        return [(each.name, each.default) for each in inspect.signature(kind).parameters.values()]

    assert arguments(SpikeDetection) == arguments(theirs.SpikeDetection)


def test_the_exception_is_lightnings_and_spikeguards():
    error = pickle.loads(pickle.dumps(TrainingSpikeException(batch_idx=4)))
    assert str(error) == str(theirs.TrainingSpikeException(batch_idx=4))
    assert isinstance(error, theirs.TrainingSpikeException)
    assert isinstance(error, spikeguard.TrainingSpikeException)


@pytest.mark.parametrize("finite_only", [True, False])
@pytest.mark.parametrize("value", [3.0, math.inf, -math.inf, math.nan])
def test_the_fabric_cases_on_one_rank(fabric, tmp_path, value, finite_only):
    check_fabric_case(
        fabric, SpikeDetection, TrainingSpikeException, tmp_path, value, finite_only, 0
    )


def test_the_other_hooks_of_a_fabric_loop_pass_it_by():
    fabric = lightning.Fabric(accelerator="cpu", callbacks=[SpikeDetection()])
    for hook in ("setup", "on_train_epoch_start", "on_save_checkpoint", "teardown"):
        fabric.call(hook)
        fabric.call(hook, 3, epoch=3)
    with pytest.raises(TypeError, match="batch_idx"):
        fabric.call("on_train_batch_end", fabric=fabric, loss=torch.ones(()))


def test_raises_where_lightning_does_on_random_losses(fabric, tmp_path):
    chance, total = random.Random(1), 0
    for _ in range(20):
        options = {
            "mode": chance.choice(["min", "max"]),
            "window": chance.randint(1, 6),
            "warmup": chance.randint(0, 3),
            "atol": chance.choice([None, 0.5, -0.5]),
            "rtol": chance.choice([None, 0.3, 2.0]),
            "finite_only": chance.random() < 0.5,
            "exclude_batches_path": tmp_path,
        }
        odd = [math.nan, math.inf, -math.inf, 9.3, -7.1]
        losses = [chance.choice(odd + [chance.gauss(1, 0.4)] * 20) for _ in range(25)]
        expected = raises_at(fabric, theirs.SpikeDetection(**options), losses)
        assert raises_at(fabric, SpikeDetection(**options), losses) == expected, (options, losses)
        total += len(expected)
    assert total > 50


def test_a_trainer_stops_at_the_same_batch_with_the_same_file(tmp_path):
    for name, kind in (("ours", SpikeDetection), ("theirs", TheirCallback)):
        with pytest.raises(theirs.TrainingSpikeException, match=r"in batch 5$"):
            fit(tmp_path / name, kind(rtol=20), faults={(1, 5): "spike"})
    ours, original = ((tmp_path / name / "skip_batches.json") for name in ("ours", "theirs"))
    assert ours.read_bytes() == original.read_bytes()


@pytest.mark.parametrize("saved_by", [SpikeDetection, TheirCallback])
def test_resumes_from_a_checkpoint_with_the_new_arguments(tmp_path, saved_by):
    fit(tmp_path, saved_by(rtol=1e9), saving(tmp_path), max_epochs=1)
    resumed = SpikeDetection(rtol=20, warmup=0)
    with pytest.raises(TrainingSpikeException, match=r"in batch 0$"):
        fit(tmp_path, resumed, faults={(1, 0): "spike"}, ckpt_path=tmp_path / "step=8.ckpt")
    assert resumed.bad_batches == [0]


def test_a_copy_keeps_the_window_and_an_attribute_can_be_changed(fabric, tmp_path):
    callback = SpikeDetection(exclude_batches_path=tmp_path)
    raises_at(fabric, callback, [1, 1, 1])
    twin = pickle.loads(pickle.dumps(callback))
    callback.rtol = 9
    assert [raises_at(fabric, each, [4], start=3) for each in (twin, callback)] == [[3], []]
    assert callback.last_val == 4


def test_merges_the_file_and_takes_a_bare_name(fabric, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "skip.json").write_text("\ufeff[-1, 0, 9.0]\r\n")
    raises_at(fabric, SpikeDetection(exclude_batches_path="skip.json"), [1, 1, 1, 9])
    assert json.loads((tmp_path / "skip.json").read_text()) == [0, 2, 3, 9]


@pytest.mark.parametrize("content", ["[1, 2", '{"a": 1}', "[1.5]", "[true]"])
def test_a_damaged_file_is_refused_at_the_start_and_kept(tmp_path, content):
    (tmp_path / "skip_batches.json").write_text(content)
    with refused("skip_batches.json"):
        fit(tmp_path, SpikeDetection())
    assert (tmp_path / "skip_batches.json").read_text() == content


def test_bad_arguments_are_refused_at_the_start(tmp_path):
    with refused("cannot write /dev/null/run"):
        fit(tmp_path, SpikeDetection(exclude_batches_path="/dev/null/run"))
    with refused("mode"):
        SpikeDetection(mode="lowest")
