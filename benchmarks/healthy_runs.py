"""What the default guard does to healthy training runs that its constants were not fitted to."""

import argparse
import csv
import json
import logging
import math
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean

import torch
from healthy_jobs import JOBS, Job

import spikeguard

Curve = dict[str, list[float]]


@dataclass
class Interventions:
    excluded: int = 0
    clipped: int = 0
    """Steps that were clipped for an event. A job's own `max_grad_norm` does not count."""
    rollbacks: int = 0
    raised: bool = False


@dataclass(frozen=True)
class Result:
    job: str
    seed: int
    batches: int
    loss_alarms_per_10k: float
    grad_norm_alarms_per_10k: float
    guard: Interventions
    metric: str
    guarded: float
    unguarded: float
    bit_equal: bool
    healthy: bool


def seed_for(seed: int, place: int) -> None:
    """Each batch has a seed of its own, so that leaving one out does not change the others."""
    torch.default_generator.manual_seed(1_000_000 * seed + place)


def create(name: str, seed: int) -> Job:
    seed_for(seed, -1)
    return JOBS[name]()


def backward(job: Job, seed: int, batch: int) -> float:
    seed_for(seed, batch)
    loss = job.loss(batch)
    loss.backward()
    return loss.item()


@torch.no_grad()
def evaluate(job: Job, seed: int) -> float:
    seed_for(seed, -2)
    return job.eval().quality()


def train_unguarded(job: Job, seed: int) -> Curve:
    curve: Curve = {"loss": [], "grad_norm": []}
    for batch in range(job.batches):
        curve["loss"].append(backward(job, seed, batch))
        gradients = [each.grad for each in job.parameters() if each.grad is not None]
        # PyTorch's norm rounds differently from the guard's, which alone would part the weights.
        norm = spikeguard.scan(gradients).norm
        curve["grad_norm"].append(norm)
        if job.max_grad_norm is not None and (factor := job.max_grad_norm / (norm + 1e-6)) < 1:
            for gradient in gradients:
                gradient.mul_(factor)
        for optimizer in job.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in job.schedulers:
            scheduler.step()
    return curve


def train_guarded(job: Job, seed: int) -> Interventions:
    done = Interventions()
    with tempfile.TemporaryDirectory() as directory:
        try:
            with spikeguard.Guard(
                job,
                job.optimizers,
                scheduler=job.schedulers,
                max_grad_norm=job.max_grad_norm,
                directory=directory,
                checkpoint_every=100,
            ) as guard:
                for _ in guard.epochs(1):
                    for batch in guard.batches(range(job.batches)):
                        verdict = guard.step(backward(job, seed, batch))
                        actions = {event.action for event in verdict.events}
                        done.clipped += verdict.applied and "clip" in actions
                        done.rollbacks += verdict.rollback is not None
        except spikeguard.TrainingSpikeException:
            done.raised = True
        done.excluded = len(spikeguard.read_exclusions(directory))
    return done


def write_curve(curve: Curve, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["step", *curve])
        writer.writerows(zip(range(len(curve["loss"])), *curve.values(), strict=True))


def measure(name: str, seed: int, logs: Path | None) -> Result:
    plain, guarded = create(name, seed), create(name, seed)
    curve = train_unguarded(plain, seed)
    if logs:
        write_curve(curve, logs / f"{name}-{seed}.csv")
    interventions = train_guarded(guarded, seed)
    alarms = [event.signal for event in spikeguard.replay(curve)]
    unguarded = evaluate(plain, seed)
    return Result(
        job=name,
        seed=seed,
        batches=plain.batches,
        loss_alarms_per_10k=10_000 * alarms.count("loss") / plain.batches,
        grad_norm_alarms_per_10k=10_000 * alarms.count("grad_norm") / plain.batches,
        guard=interventions,
        metric=plain.metric.name,
        guarded=evaluate(guarded, seed),
        unguarded=unguarded,
        bit_equal=all(map(torch.equal, plain.state_dict().values(), guarded.state_dict().values())),
        healthy=plain.metric.is_met_by(unguarded) and all(map(math.isfinite, curve["loss"])),
    )


def costs(result: Result) -> dict[str, float]:
    """The figures that can be compared between jobs, by their captions. Lower is better."""
    return {
        "Loss alarms per 10,000": result.loss_alarms_per_10k,
        "Gradient-norm alarms per 10,000": result.grad_norm_alarms_per_10k,
        "Excluded batches per 10,000": 10_000 * result.guard.excluded / result.batches,
        "Clipped steps per 10,000": 10_000 * result.guard.clipped / result.batches,
        "Rollbacks per run": result.guard.rollbacks,
        "Runs that raised, %": 100 * result.guard.raised,
        "Runs that are not bit-equal, %": 100 * (not result.bit_equal),
    }


@dataclass(frozen=True)
class Summary:
    figure: str
    mean: float
    worst: float
    worst_job: str


def summarise(results: list[Result]) -> list[Summary]:
    """Each job counts once, with its mean over the seeds."""
    summaries = []
    for figure in costs(results[0]):
        by_job = {
            job: mean(costs(each)[figure] for each in results if each.job == job)
            for job in dict.fromkeys(each.job for each in results)
        }
        worst = max(by_job, key=by_job.__getitem__)
        summaries.append(Summary(figure, mean(by_job.values()), by_job[worst], worst))
    return summaries


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def print_head(*captions: str) -> None:
    print_row(*captions)
    print("|---" * len(captions) + "|")


def print_tables(results: list[Result]) -> None:
    print_head(
        *("Job", "Seed", "Batches", "Loss alarms per 10,000", "Gradient-norm alarms per 10,000"),
        *("Excluded", "Clipped", "Rollbacks", "Raised"),
        *("Held-out quality", "Guarded", "Unguarded", "Bit-equal"),
    )
    for each in results:
        print_row(
            each.job,
            each.seed,
            f"{each.batches:,}",
            f"{each.loss_alarms_per_10k:.1f}",
            f"{each.grad_norm_alarms_per_10k:.1f}",
            each.guard.excluded,
            each.guard.clipped,
            each.guard.rollbacks,
            "yes" if each.guard.raised else "no",
            f"{each.metric} {'↑' if JOBS[each.job].metric.higher_is_better else '↓'}",
            f"{each.guarded:.4g}",
            f"{each.unguarded:.4g}" + ("" if each.healthy else " (NOT healthy)"),
            "yes" if each.bit_equal else "no",
        )
    print()
    print_head("Figure", "Mean over jobs", "Worst job")
    for row in summarise(results):
        culprit = f" ({row.worst_job})" if row.worst else ""
        print_row(row.figure, f"{row.mean:.1f}", f"{row.worst:.1f}{culprit}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each job (default: 1)")
    parser.add_argument(
        "--only", action="append", choices=JOBS, metavar="JOB", help="%(choices)s; may be repeated"
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the unguarded curves as CSV")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error(f"--seeds is {arguments.seeds}, but must be at least 1")
    # The order of a sum, and so every figure, would otherwise depend on the number of cores.
    torch.set_num_threads(1)
    logging.getLogger("spikeguard").disabled = True

    results = []
    for name in dict.fromkeys(arguments.only or JOBS):
        for seed in range(1, arguments.seeds + 1):
            print(f"Training {name}, seed {seed}", file=sys.stderr)
            results.append(measure(name, seed, arguments.logs))
    if arguments.json:
        parts = {"runs": map(asdict, results), "summary": map(asdict, summarise(results))}
        print(json.dumps(parts, indent=2, default=list))
    else:
        print_tables(results)

    unhealthy = [f"{each.job} (seed {each.seed})" for each in results if not each.healthy]
    if unhealthy:
        print("Did not learn well even without the guard:", ", ".join(unhealthy), file=sys.stderr)
    return 1 if unhealthy else 0


if __name__ == "__main__":
    sys.exit(main())
