"""What each injected fault does to the validation loss, with the default guard and without it."""

import argparse
import json
import math
import subprocess
import sys
import tempfile

STEPS = 400
TOLERANCE = 0.02
DRILLS = [
    "garbage@200-202:1",
    "nan-loss@200:1",
    "nan-grad@200:1",
    "bad-update@200",
    "transient@200:1",
]


def val_loss(*flags: str) -> float:
    """The final validation loss of a 2-rank run; NaN if it did not finish."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["mpirun", "-n", "2", "spikeguard-train", "--out", folder, "--steps", str(STEPS)]
        result = subprocess.run([*command, *flags], capture_output=True, timeout=1800, check=False)
        if result.returncode != 0:
            sys.stderr.buffer.write(result.stderr)
            return math.nan
        with open(f"{folder}/summary.json", encoding="utf-8") as summary:
            return float(json.load(summary)["val_loss"])


def cell(changes: list[float]) -> str:
    return ", ".join(f"{change:+.2%}" if math.isfinite(change) else "NaN" for change in changes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", help="a text file (default: the built-in text)")
    arguments = parser.parse_args()
    data = ["--data", arguments.data] if arguments.data else []
    runs = [["--seed", str(seed), *data] for seed in range(1, arguments.seeds + 1)]

    healthy = [val_loss(*run, "--no-guard") for run in runs]
    print("Fault-free validation loss by seed:", ", ".join(f"{loss:.4f}" for loss in healthy))
    print("\n| `--inject` | Guarded | Unguarded |\n|---|---|---|", flush=True)

    def changes(*flags: str) -> list[float]:
        return [val_loss(*run, *flags) / base - 1 for run, base in zip(runs, healthy, strict=True)]

    all_close = True
    for drill in DRILLS:
        guarded = changes("--inject", drill)
        unguarded = changes("--inject", drill, "--no-guard")
        print(f"| `{drill}` | {cell(guarded)} | {cell(unguarded)} |", flush=True)
        all_close = all_close and all(abs(change) <= TOLERANCE for change in guarded)
    print(f"\n{'Every' if all_close else 'NOT every'} guarded run is within {TOLERANCE:.0%}.")
    return 0 if all_close else 1


if __name__ == "__main__":
    sys.exit(main())
