"""What version 0.1 wrote in Lightning and Transformers; see tests/fixtures/README.md."""

import pytest
import stored_framework_toy as frameworks
import torch
from stored_toy import assert_near, curve, recorded, seed_all

import spikeguard


def test_a_lightning_checkpoint_goes_on_as_the_unbroken_run_did(stored):
    folder = stored("lightning")
    seed_all(99)
    course = frameworks.fit_lightning(folder, ckpt_path=folder / "guard-callback.ckpt")
    assert_near(course, recorded(folder / "later.json"))
    assert list(spikeguard.read_exclusions(folder / "spikeguard")) == [9, 21, 33]


def test_a_transformers_checkpoint_goes_on_as_the_unbroken_run_did(stored):
    folder = stored("transformers")
    course = frameworks.fit_transformers(folder, resume=folder / "checkpoint-30")
    assert_near(course, recorded(folder / "later.json"))
    assert list(spikeguard.read_exclusions(folder / "spikeguard")) == [9, 21, 33]


@pytest.mark.parametrize(("factor", "raised"), [(1.9999, []), (2.0001, [110])])
def test_spike_detection_gets_its_window_and_its_bad_batches_back(stored, factor, raised):
    folder = stored("lightning")
    callback = frameworks.new_spike_detection(folder)
    callback.load_state_dict(torch.load(folder / "spike-detection.pt", weights_only=True))
    assert (callback.last_val, callback.bad_batches) == (curve(109), [99, 100])
    mean = sum(map(curve, range(105, 110))) / 5
    assert frameworks.spikes_in(callback, {110: mean * factor}) == raised


def test_spike_detection_adds_to_a_stored_list(stored):
    folder = stored("lightning")
    callback = frameworks.new_spike_detection(folder)
    assert frameworks.spikes_in(callback, {0: 1, 1: 1, 2: 1, 3: 9}) == [3]
    assert recorded(folder / "skip_batches.json") == [2, 3, 99, 100]
