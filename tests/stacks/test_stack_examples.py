"""Each example marks the lines that guard it. Without those it is the unguarded program."""

import re
import shutil

import pytest
from launching import HERE, launch, only_with_all

import spikeguard

EXAMPLES = HERE.parents[1] / "examples"
MARKED = [*sorted(EXAMPLES.glob("stacks/with_*.py")), EXAMPLES / "python/lightning_trainer.py"]
MARK = re.compile(r"^( *).*  # guard(?:, in place of: (.*))?\n", re.MULTILINE)


def unguarded(text):
    return MARK.sub(lambda found: f"{found[1]}{found[2]}\n" if found[2] else "", text)


@pytest.mark.parametrize("example", MARKED, ids=lambda path: path.stem)
def test_at_most_three_lines_guard_it(example):
    text = example.read_text()
    assert 1 <= len(MARK.findall(text)) <= 3
    assert "guard" not in compile(unguarded(text), example, "exec").co_names
    assert "guard" not in unguarded(text).split('"""')[2].lower()


def final_loss(folder, name, *arguments, is_guarded, **variables):
    shutil.copytree(EXAMPLES / "stacks", folder)
    if not is_guarded:
        (folder / name).write_text(unguarded((folder / name).read_text()))
    # Otherwise DeepSpeed compiles a shared-memory all-reduce first.
    spared = "import deepspeed\ndeepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False\n"
    if "deepspeed" in name:
        (folder / name).write_text(spared + (folder / name).read_text())
    result = launch(name, *arguments, cwd=folder, **variables)
    assert result.returncode == 0, result.stderr[-3000:]
    return float(re.findall(r"final loss (nan|[\d.]+\d)", result.stdout)[-1])


@only_with_all
@pytest.mark.parametrize("stack", ["accelerate", "fabric", "deepspeed", "transformers"])
def test_it_equals_its_unguarded_form_and_gets_past_a_broken_sample(tmp_path, stack):
    name = f"with_{stack}.py"
    healthy = final_loss(tmp_path / "plain", name, is_guarded=False)
    assert final_loss(tmp_path / "guarded", name, is_guarded=True) == healthy
    assert final_loss(tmp_path / "broken", name, is_guarded=True, BROKEN="1") < 1.5 * healthy
    (record,) = (tmp_path / "broken/run").rglob("excluded_batches.jsonl")
    assert len(list(spikeguard.read_exclusions(record))) == 1


@only_with_all
def test_trl_equals_its_unguarded_form(tmp_path):
    from hub_trainers import new_model, new_tokenizer

    new_model().save_pretrained(tmp_path / "model")
    new_tokenizer().save_pretrained(tmp_path / "model")
    losses = [
        final_loss(tmp_path / str(each), "with_trl.py", tmp_path / "model", is_guarded=each)
        for each in (False, True)
    ]
    assert losses[0] == losses[1] > 0


@only_with_all
def test_the_configuration_for_torchtitan_builds_the_guarded_trainer():
    program = "import titan_toy, with_torchtitan as w; print(w.llama()._owner.engine_cls.options)"
    paths = f"import sys; sys.path += [{str(HERE)!r}]; "
    result = launch("-c", paths + program, ranks=1, cwd=EXAMPLES / "stacks")
    assert "{'recover': True, 'directory': " in result.stdout, result.stderr
