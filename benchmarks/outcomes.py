"""How runs end under each kind of protection. docs/recovery.md explains the figures."""

import argparse
import json
import logging
import math
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from multiprocessing import get_context
from statistics import fmean
from typing import Any

import torch
from hard_jobs import FAILING, HEALTHY, Job

import spikeguard


def train_plainly(job: Job, clip_to: float | None) -> None:
    for batch in job.batches:
        job.optimizer.zero_grad()
        job.loss_of(batch).mean().backward()
        weights = job.model.parameters()
        if clip_to is None or torch.nn.utils.clip_grad_norm_(weights, clip_to).isfinite():
            job.optimizer.step()
        job.scheduler.step()


def train_guarded(job: Job, recover: bool) -> None:
    guard = spikeguard.Guard(
        job.model,
        job.optimizer,
        scheduler=job.scheduler,
        recover=recover,
        # So that the default guard can roll back too.
        snapshot_every=0 if recover else 50,
    )
    with guard, suppress(spikeguard.TrainingSpikeException):
        for batch in guard.batches(job.batches):
            guard.run(job.loss_of, batch)


def train_in_lightning(job: Job) -> None:
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from spikeguard.lightning import GuardCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> torch.Tensor:
            return job.loss_of(batch).mean()

        def configure_optimizers(self) -> object:
            return [job.optimizer], [{"scheduler": job.scheduler, "interval": "step"}]

    module = Module()
    module.model = job.model
    # Lightning would start MPI to look for a launcher.
    environment = LightningEnvironment()
    callback = GuardCallback(recover=True, directory=None)
    trainer = lightning.Trainer(
        max_epochs=1, barebones=True, callbacks=callback, plugins=environment
    )
    with suppress(spikeguard.TrainingSpikeException):
        trainer.fit(module, iter(job.batches))


PROTECTIONS: dict[str, Callable[[Job], None]] = {
    "no guard": partial(train_plainly, clip_to=None),
    "clipping": partial(train_plainly, clip_to=1),
    "default guard": partial(train_guarded, recover=False),
    "recover": partial(train_guarded, recover=True),
    "in Lightning": train_in_lightning,
}
CURE = "cure"


@dataclass(frozen=True)
class Ending:
    log_loss: float
    passes: float


@dataclass(frozen=True)
class Row:
    job: str
    protection: str
    loss: float
    passes: float
    rescued: float | None
    """For a failing job: the share of the way from no guard to the cure, in log loss, up to 1."""
    harm: float | None
    """For a healthy job: its loss over that with no guard."""


def train(case: tuple[str, str, int]) -> Ending:
    name, protection, seed = case
    logging.disable()
    # A scheduler warns when the very first step is left out.
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    job = (FAILING | HEALTHY)[name](protection == CURE)
    at_first = job.final_loss()
    job.model.train()
    PROTECTIONS.get(protection, PROTECTIONS["no guard"])(job)
    # A run that ends in NaN, or worse than it began, is worth what the untrained model is.
    loss = min(at_first, job.final_loss())
    return Ending(math.log(loss), job.passes / len(job.batches))


def rows_of(name: str, endings: dict[str, list[Ending]]) -> list[Row]:
    logs = {key: fmean(each.log_loss for each in runs) for key, runs in endings.items()}
    rows = []
    for protection in PROTECTIONS:
        gain = logs["no guard"] - logs[protection]
        rescued = min(1, gain / (logs["no guard"] - logs[CURE])) if name in FAILING else None
        harm = None if name in FAILING else math.exp(-gain)
        passes = fmean(each.passes for each in endings[protection])
        rows.append(Row(name, protection, math.exp(logs[protection]), passes, rescued, harm))
    return rows


def print_tables(rows: list[Row]) -> None:
    def line(title: str, cells: list[str]) -> None:
        print(f"{title:24}" + "".join(f"{cell:>15}" for cell in cells))

    for field, form, worst in (("rescued", ".0%", min), ("harm", ".2f", max)):
        columns = [
            [row for row in rows if row.protection == each and getattr(row, field) is not None]
            for each in PROTECTIONS
        ]
        if not columns[0]:
            continue
        line(field, list(PROTECTIONS))
        for of_job in zip(*columns, strict=True):
            line(f"  {of_job[0].job}", [format(getattr(row, field), form) for row in of_job])
        values = [[getattr(row, field) for row in column] for column in columns]
        line("  mean", [format(fmean(each), form) for each in values])
        line("  worst", [format(worst(each), form) for each in values])
        line("  passes per batch", [f"{fmean(row.passes for row in each):.2f}" for each in columns])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--only", choices=[*FAILING, *HEALTHY], action="append", metavar="JOB")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")

    names = list(dict.fromkeys(arguments.only or [*FAILING, *HEALTHY]))
    cases = [
        case
        for case in product(names, [*PROTECTIONS, CURE], range(arguments.seeds))
        if case[1] != CURE or case[0] in FAILING
    ]
    endings: dict[str, dict[str, list[Ending]]] = {name: {} for name in names}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        for (name, protection, _), ending in zip(cases, pool.map(train, cases), strict=True):
            endings[name].setdefault(protection, []).append(ending)
    rows = [row for name in names for row in rows_of(name, endings[name])]
    if arguments.json:
        print(json.dumps([asdict(row) for row in rows]))
    else:
        print_tables(rows)


if __name__ == "__main__":
    main()
