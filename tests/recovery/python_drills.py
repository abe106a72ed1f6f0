"""Carries out the drills of test_drills.py under spikeguard.Guard: python_drills.py DRILLS.json

libtorch_drills.cpp does the same under TorchGuard.
"""

import json
import logging
import math
import sys
from pathlib import Path

import torch
from mpi4py import MPI
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import spikeguard

JOB = MPI.COMM_WORLD


class Rows:
    """Six inputs, a target, and a 0 for a sample whose gradient is to be NaN."""

    def __init__(self, spec):
        inputs = torch.randn(spec["samples"], 6)
        target = inputs[:, :3].sum(1).tanh() + 0.1 * torch.randn(len(inputs))
        self.rows = torch.column_stack([inputs, target, torch.ones(len(inputs))])
        for index, column, value in spec["planted"]:
            self.rows[index, column] = float(value)

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        return self.rows[indices]


class Drill:
    def __init__(self, spec):
        torch.manual_seed(spec["seed"])
        self.spec, self.has_struck = spec, False
        self.is_mine = spec["rank"] == JOB.rank
        norm = nn.BatchNorm1d(16) if spec["batch_norm"] else nn.Identity()
        self.model = nn.Sequential(
            nn.Linear(6, 16), norm, nn.ReLU(), nn.Dropout(0.05), nn.Linear(16, 1)
        )
        parameters = self.model.parameters()
        self.optimizer = (
            torch.optim.Adam(parameters, 0.01)
            if spec["adam"]
            else torch.optim.SGD(parameters, 0.02, momentum=0.8)
        )
        rows = Rows(spec)
        sampler = DistributedSampler(rows, JOB.size, JOB.rank, seed=spec["seed"])
        self.loader = DataLoader(rows, spec["rows"], sampler=sampler, collate_fn=lambda rows: rows)
        self.guard = spikeguard.Guard(
            self.model, self.optimizer, communicator=JOB, directory=spec["name"], recover=True
        )

    def strikes(self, fault):
        is_due = self.spec["fault"] == fault and self.guard.position.batch == self.spec["at"]
        if self.has_struck or not is_due:
            return False
        self.has_struck = True
        return True

    def loss_of(self, rows):
        spec, since = self.spec, self.guard.position.batch - self.spec["at"]
        guess, size = self.model(rows[:, :6])[:, 0], float(spec["size"])
        if self.is_mine and self.strikes("wrong_output"):
            guess = guess + size
        if self.is_mine and spec["fault"] == "lasting" and 0 <= since < 3:
            guess = guess + size
        if self.is_mine and self.strikes("wrong_gradient"):
            guess.register_hook(lambda gradient: gradient * size)
        losses = (guess - rows[:, 6]).square() + (0 * guess + rows[:, 7]).sqrt() - 1
        if spec["fault"] == "ascent" and since >= 0:
            losses = 2 * losses.detach() - losses
        return losses if spec["per_sample"] else losses.mean()

    @torch.no_grad()
    def spoil(self, items):
        size = float(self.spec["size"])
        if self.strikes("bad_update"):
            self.model[-1].weight.add_(size)
        if self.guard.position.batch != self.spec["at"]:
            return
        if self.spec["fault"] == "hard_batch":
            for rows in items:
                rows[:, 6] += size
        if self.spec["fault"] == "hard_samples" and self.is_mine:
            items[0][:2, 6] += size

    def go(self):
        causes, raised = [], None
        with self.guard as guard:
            try:
                for _ in guard.epochs(self.spec["epochs"]):
                    for items in guard.batches(self.loader, accumulate=self.spec["accumulate"]):
                        self.spoil(items)
                        verdict = guard.run(self.loss_of, items)
                        if verdict.cause:
                            causes.append([verdict.batch, verdict.cause])
            except spikeguard.TrainingSpikeException as error:
                raised = error.verdict.cause or "none"
        weights = math.fsum(each.double().sum().item() for each in self.model.parameters())
        return {"causes": causes, "raised": raised, "weights": weights}


if __name__ == "__main__":
    logging.disable()
    torch.set_num_threads(1)
    results = {spec["name"]: Drill(spec).go() for spec in json.loads(Path(sys.argv[1]).read_text())}
    Path(f"rank{JOB.rank}.json").write_text(json.dumps(results))
