"""Runs clang-tidy over a unity build: tidy.py BUILD JOBS REGEX < the project's .cpp files.

Most of clang-tidy's time goes into headers, and a unity build reads them once for each target.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def sources_in(unit: Path) -> set[Path]:
    included = re.findall(r'^#include "(/.+\.cpp)"', unit.read_text(), re.MULTILINE)
    return {unit, *map(Path, included)}


def choose_units(build: Path, sources: set[Path]) -> list[Path]:
    """Units that between them hold every source, the longest first."""
    commands = json.loads((build / "compile_commands.json").read_text())
    units = {Path(command["file"]) for command in commands}
    held = {unit: sources_in(unit) for unit in sorted(units) if unit.is_file()}
    chosen = []
    for unit in sorted(held, key=lambda unit: -sum(file.stat().st_size for file in held[unit])):
        if held[unit] & sources:
            chosen.append(unit)
            sources = sources - held[unit]
    # For a file that is in no target, clang-tidy borrows the flags of its nearest neighbour.
    return chosen + sorted(sources)


def is_clean(build: Path, unit: Path) -> bool:
    folders = "|".join(path.name for path in ROOT.glob("[a-z]*/"))
    root = re.sub(r"[][\\.^$*+?(){}|]", r"\\\g<0>", str(ROOT))
    command = ["clang-tidy", "--quiet", f"-p={build}"]
    command += [f"--header-filter=^{root}/({folders})/", "--extra-arg=-Wno-unknown-warning-option"]
    command += ["--extra-arg=-fmacro-backtrace-limit=1", str(unit)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main(build: Path, jobs: int, pattern: str) -> int:
    sources = {ROOT / name for name in sys.stdin.read().splitlines() if re.search(pattern, name)}
    if not sources:
        sys.exit(f"no .cpp file matches '{pattern}'")
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda unit: is_clean(build, unit), choose_units(build, sources)))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
