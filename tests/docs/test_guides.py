"""The guides' code is that of programs which the tests run, and their commands work."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted((ROOT / "docs/guides").glob("*.md")), ROOT / "docs/contributing.md"]
SUFFIXES = {"python": (".py",), "cpp": (".cpp", ".hpp")}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

# What a page's text relies on, and its commands print on any CPU.
SAYINGS = {
    "watch": ["batch 400: loss spiked", "without watch, the batch would be skipped"],
    "switch-on": ["loss is nan on rank 0", "at fault in 3 of the 3", "excluded batches [120]"],
    "recover": [
        "so the model's state is damaged",
        "the learning rate is capped at",
        "batch 400: the sample at place 5 on rank 1 is broken",
        "batch 62: sample 2000 is broken",
    ],
    "read-the-report": [
        "The run finished after 600 steps.",
        "In the loader's dataset, those are samples 2000, 15000.",
        "spikeguard inspect run --samples > dropped_samples.csv",
        "returns 0, dropped samples 2",
    ],
    "tune": ["This beats the defaults.", "Nothing beats the defaults here, so keep them."],
    "find-a-nan": [
        "it began as NaN in the backward pass of aten::sqrt (SqrtBackward0) in `compress`",
        "whose unused branch is still differentiated",
        "find_origin.py:11), in the backward pass",
    ],
    "contributing": ["batch 60: loss is nan", "rollback, attempt 1", "resuming at step"],
}


def blocks(page, *languages):
    """Triples of a block's language, its text, and the paragraph before it."""
    parts = re.split(r"^```(\w*)\n(.*?)^```$", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return [
        (language, text, before.strip().split("\n\n")[-1])
        for before, language, text in zip(parts[::3], parts[1::3], parts[2::3], strict=False)
        if language in languages
    ]


def commands(page):
    """Pairs of a command and the output that the page shows for it."""
    return [
        pair
        for _, text, _ in blocks(page, "console")
        for pair in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
    ]


def without_indentation(text):
    return "".join(f"\n{line.strip()}" for line in text.strip().splitlines()) + "\n"


def stands_in(code, source):
    """Whether the stretches between the comments of three dots are in the source, in order."""
    stretches = re.split(r"^ *(?:#|//) \.\.\.$", code, flags=re.MULTILINE)
    patterns = [re.escape(without_indentation(each)[:-1]) for each in stretches if each.strip()]
    return bool(re.search(r"(?:\n.*)*?".join(patterns) + r"\n", without_indentation(source)))


def is_run(file):
    """Whether it is a test, or a guide's command or a test names it."""
    if file.is_relative_to(ROOT / "tests"):
        return True
    name = file.name if file.suffix == ".py" else file.stem
    words = {Path(word).name for page in PAGES for c, _ in commands(page) for word in c.split()}
    return name in words or any(
        f'{file.name}"' in test.read_text() for test in (ROOT / "tests").rglob("test_*.py")
    )


@pytest.fixture(scope="module")
def follow(tmp_path_factory, mpirun):
    """follow(page) runs its commands once, and returns their folder and what each printed."""
    done = {}

    def run(command, folder):
        if launch := re.fullmatch(r"mpirun -n (\d+) ([^|&;<>]*)", command):
            result = mpirun(launch[1], *shlex.split(launch[2].replace("\\\n", "")), cwd=folder)
        else:
            result = subprocess.run(
                ["bash", "-c", command], cwd=folder, capture_output=True, text=True, timeout=120
            )
        assert result.returncode == 0, f"{command}\n{result.stderr}"
        return result.stderr + result.stdout

    def follow(page):
        if page not in done:
            folder = tmp_path_factory.mktemp(page.stem)
            (folder / "examples").symlink_to(ROOT / "examples")
            done[page] = folder, [run(command, folder) for command, _ in commands(page)]
        return done[page]

    return follow


def held_out_losses(outputs):
    return [float(loss) for loss in re.findall(r"held-out loss (\S+)", "".join(outputs))]


def test_code_that_differs_from_its_source_is_noticed():
    source = "if a:\n    b()\n    c()\nd()\n"
    assert stands_in("b()\nc()\n", source)
    assert stands_in("if a:\n  # ...\nd()\n", source)
    assert not stands_in("b()\nd()\n", source)
    assert not stands_in("d()\n# ...\nb()\n", source)
    assert not stands_in("if a\n", source)


@each_page
def test_code_stands_in_a_linked_file_that_is_run(page):
    for language, code, before in blocks(page, *SUFFIXES):
        links = [(page.parent / link).resolve() for link in re.findall(r"\]\(([^)#]+)", before)]
        sources = [file for file in links if file.suffix in SUFFIXES[language]]
        holders = [file for file in sources if stands_in(code, file.read_text())]
        assert holders, f"the paragraph before this links to no file that holds it:\n{code}"
        assert any(map(is_run, holders)), f"nothing runs {holders}"


@each_page
def test_commands_succeed_and_say_what_the_page_shows(page, follow):
    printed = "".join(follow(page)[1])
    shown = " ".join("".join(output for _, output in commands(page)).split())
    for saying in SAYINGS.get(page.stem, []):
        assert saying in shown
        assert saying in printed


def test_the_old_log_gives_exactly_the_output_shown(follow):
    page = ROOT / "docs/guides/old-log.md"
    for (_, shown), printed in zip(commands(page), follow(page)[1], strict=True):
        assert stands_in(re.sub(r"(?m)^\.\.\.$", "# ...", shown), printed), printed


def test_watching_changes_nothing(follow):
    watched, unguarded = held_out_losses(follow(ROOT / "docs/guides/watch.md")[1])
    assert watched == unguarded


def test_recover_saves_the_run_under_mpirun(follow, mpirun, tmp_path):
    unguarded, saved, _ = held_out_losses(follow(ROOT / "docs/guides/recover.md")[1])
    assert saved < min(0.06, unguarded / 3)
    assert mpirun(2, "recover", cwd=tmp_path).returncode == 0
    record = (tmp_path / "run/excluded_batches.jsonl").read_text().splitlines()
    lines = [json.loads(line) for line in record]
    assert any(line["type"] == "return" and line.get("cap") for line in lines)
    assert {line["batch"] for line in lines if line["type"] == "samples"} == {400, 468}


def test_the_small_adapter_fits_its_line_and_resumes(follow):
    fits = re.findall(r"slope (\S+), offset (\S+)", "".join(follow(PAGES[-1])[1]))
    first, resumed = [tuple(map(float, fit)) for fit in fits]
    assert first == resumed == pytest.approx((2, 1), abs=0.05)
