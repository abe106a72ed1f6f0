"""The programs that the docs show. They run in this process, which has imported their libraries."""

import re
import runpy
import shutil
import sys

import pytest
from jobs import HERE, TIME_LIMIT, torchrun
from toy import excluded_in
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

import spikeguard

EXAMPLES = HERE.parents[1] / "examples/python"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_quick_start(run_example):
    first = run_example("quick_start.py")
    assert re.fullmatch(r"final loss 0\.\d+, excluded batches \[120\]\n", first)
    assert run_example("quick_start.py") == first


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_trainer(run_example, tmp_path):
    run_example("lightning_trainer.py")
    assert excluded_in(tmp_path / "run") == [4000 // 64]


def test_recover_saves_a_run_that_fails_without_it(run_example, tmp_path):
    def held_out_loss(*flags):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return float(run_example("recover.py", *flags).removeprefix("held-out loss "))

    unguarded = held_out_loss("--no-guard")
    assert held_out_loss("--watch") == unguarded
    assert held_out_loss() < min(0.06, unguarded / 3)
    record = spikeguard.read_exclusions(tmp_path / "run")
    assert list(record.samples) == [2000, 15000]
    assert any(line["type"] == "return" and line.get("cap") for line in record.lines)


def test_own_store_resumes_to_the_same_weights(run_example, tmp_path):
    first = run_example("own_store.py").splitlines()
    # As if it had been killed before its end.
    (tmp_path / "run/store/rank0/200.pt").unlink()
    assert run_example("own_store.py").splitlines() == ["starting at step 150", first[1]]


def test_find_origin(run_example, caplog):
    output = run_example("find_origin.py")
    assert output.startswith("NaN from SqrtBackward0 in module 1 ")
    assert re.search(r"grad/0.weight +nan", output)
    assert "it began as NaN from SqrtBackward0" in caplog.text


def test_fine_tune_with_a_tiny_random_model(run_example, tmp_path):
    sizes = {"vocab_size": 384, "n_embd": 8, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    guarded = run_example("fine_tune.py", "--model", ".")
    before, after = re.search(r"loss: (\S+) before, (\S+) after", guarded).groups()
    assert float(after) < float(before)
    assert 30 in excluded_in(tmp_path / "run/spikeguard")
    assert "nan after" in run_example("fine_tune.py", "--model", ".", "--no-guard")


def test_distributed_begins_under_torchrun_and_resumes_under_mpirun(tmp_path, mpirun):
    first = torchrun(2, EXAMPLES / "distributed.py", cwd=tmp_path)
    assert first.returncode == 0, first.stderr
    assert len(excluded_in(tmp_path / "run")) == 3
    # As if it had been killed before its end.
    max((tmp_path / "run/checkpoints").iterdir()).unlink()
    command = [sys.executable, EXAMPLES / "distributed.py"]
    second = mpirun(2, *command, cwd=tmp_path, timeout=TIME_LIMIT)
    assert second.returncode == 0, second.stderr
    assert "resuming at step 150" in second.stderr
    assert second.stdout.splitlines()[-1] == first.stdout.splitlines()[-1]
