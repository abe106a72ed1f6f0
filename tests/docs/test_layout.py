"""The rules of the layout in docs/design.md."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def includes_in(*folders):
    """Pairs of a C++ file and a header that it names."""
    files = [
        path
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".cpp", ".hpp", ".h", ".cu", ".cuh")
    ]
    assert files
    return [
        (path.relative_to(ROOT), header)
        for path in files
        for header in re.findall(r'^#include ["<](.+)[">]', path.read_text(), re.MULTILINE)
    ]


def test_only_the_engine_and_its_tests_include_its_private_headers():
    folders = ("mpi", "torch_adapter", "analysis", "cli", "python", "examples", "benchmarks")
    private = [
        (path, header)
        for path, header in includes_in(*folders, "tests", "engine/include")
        if (ROOT / "engine/src" / header).exists() or header.startswith("engine/")
    ]
    assert {path.parts[:2] for path, _ in private} == {("tests", "engine")}


def test_python_does_not_reach_into_the_command():
    of_the_command = [
        header
        for _, header in includes_in("python", "analysis")
        if any((ROOT / "cli" / folder / header).exists() for folder in ("include", "src"))
    ]
    assert of_the_command == []


def test_deciding_includes_no_input_or_output():
    io = r"storage/|record/|recovery/|agree/exchange|cstdio|fstream|iostream|filesystem|unistd"
    assert [pair for pair in includes_in("engine/src/decide") if re.match(io, pair[1])] == []
