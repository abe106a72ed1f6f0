"""Measures spikeguard beside its peers. Run it on an idle machine.

A figure is the worst of its cases. The exit code is 1 if a program fails, not if a bar is missed.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from figures import FIGURES, GPU_FIGURES
from paired import Paired

HERE = Path(__file__).parent
ALL_FIGURES = FIGURES | GPU_FIGURES
Results = dict[str, dict[str, Paired]]


def commands() -> dict[str, list[list[str]]]:
    built = f"{os.environ['SPIKEGUARD_BUILD']}/benchmarks/bench_"
    two_ranks = ["mpirun", "-n", "2"]
    callback = [sys.executable, str(HERE / "callback.py")]
    restore_points = str(HERE / "restore_points.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "--nproc-per-node"]
    return {
        "scan": [[built + "scan"]],
        # Two ranks that poll on one core would measure the scheduler.
        "verdict": [[*two_ranks, "--bind-to", "core", built + "verdict"]],
        "callback": [callback],
        "callback_gloo": [[*callback, "--ranks", "2"]],
        "step": [[*two_ranks, built + "step"]],
        "host_time": [[sys.executable, str(HERE / "host_time.py")]],
        "whole_step": [[sys.executable, str(HERE / "whole_step.py")]],
        "probes": [[built + "probes"]],
        "detector": [[built + "detector"]],
        "growth": [[built + "growth"]],
        "memory": [[*two_ranks, built + "memory"]],
        "snapshots": [[built + "restore_points"], [sys.executable, restore_points]],
        "saves": [[*torchrun, ranks, restore_points] for ranks in "12"],
        "save_memory": [[*torchrun, ranks, restore_points, "--memory"] for ranks in "124"],
        "folder_memory": [[*two_ranks, built + "restore_points"]],
    }


def one_host_environment() -> dict[str, str]:
    lines = (HERE.parent / "scripts/lib/one_host.env").read_text().splitlines()
    settings = dict(line.split("=", 1) for line in lines if line[:1].isupper())
    return {**settings, **os.environ}


def measure(program: str) -> Results:
    print(f"== Measuring {program}", file=sys.stderr)
    results: Results = {}
    for command in commands()[program]:
        finished = subprocess.run(
            command,
            # The scan takes as many threads as it finds.
            env=None if program == "scan" else one_host_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
        if finished.returncode != 0:
            return {}
        add_lines(finished.stdout, results)
    return results


def add_lines(output: str, results: Results) -> None:
    for line in output.splitlines():
        key, *fields = line.split("\t")
        if key in ALL_FIGURES:
            results.setdefault(key, {})[fields[0]] = Paired(*map(float, fields[1:]))


def worst_value(key: str, cases: dict[str, Paired]) -> float:
    figure = ALL_FIGURES[key]
    return figure.worst([figure.value(result) for result in cases.values()])


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def print_table(results: Results) -> None:
    row = "{:<28}{:>10}{:>10}   {:<19}{}"
    print(describe_machine(), "\n")
    print(row.format("", "spikeguard", "peer", "figure", "").rstrip())
    for key, cases in results.items():
        figure = ALL_FIGURES[key]
        worst = worst_value(key, cases)
        notes = "; ".join(filter(None, [figure.verdict(worst), f"peer: {figure.peer}"]))
        print(row.format(key, "", "", figure.kind.value.format(worst), notes))
        for label, result in cases.items():
            amounts = figure.amount(result.ours), figure.amount(result.peer)
            value = figure.kind.value.format(figure.value(result))
            print(row.format(f"  {label}", *amounts, value, "").rstrip())


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="KEY", help="only these: " + ", ".join(FIGURES))
    parser.add_argument("--json", action="store_true", help="print an object of figures by key")
    parser.add_argument("--show", type=Path, metavar="FILE", help="only show a program's output")
    arguments = parser.parse_args()
    measured: Results = {}
    if arguments.show:
        add_lines(arguments.show.read_text(), measured)
        print_table(measured)
        return 0 if measured else 1
    keys = arguments.keys or list(FIGURES)
    if unknown := [key for key in keys if key not in FIGURES]:
        parser.error(f"{unknown[0]!r} is not one of: {', '.join(FIGURES)}")

    for program in dict.fromkeys(FIGURES[key].program for key in keys):
        measured |= measure(program)
    results = {key: measured[key] for key in keys if key in measured}
    if arguments.json:
        print(json.dumps({key: worst_value(key, results[key]) for key in results}, indent=2))
    else:
        print_table(results)
    if missing := [key for key in keys if key not in results]:
        print(f"scripts/bench: could not measure {', '.join(missing)}", file=sys.stderr)
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
