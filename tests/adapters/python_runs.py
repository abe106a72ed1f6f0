"""Carries out the runs of test_adapters.py under spikeguard.Guard: python_runs.py RUNS.json

libtorch_runs.cpp does the same, step for step, under TorchGuard.
"""

import dataclasses
import json
import logging
import math
import sys
from pathlib import Path

import torch
from mpi4py import MPI
from torch import nn

import spikeguard

JOB = MPI.COMM_WORLD
IS_LAST_RANK = JOB.rank == JOB.size - 1


class Net(nn.Module):
    """Weights and data come from one seed, and the frozen scale differs by rank."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4) / 4)
        self.tiny = nn.Parameter(torch.zeros(2, dtype=torch.half))
        self.frozen = nn.Parameter(torch.ones(()) + JOB.rank, requires_grad=False)
        self.register_buffer("seen", torch.zeros(()))
        # The loss depends on neither.
        self.spare = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.register_buffer("mask", torch.zeros(2))

    def add_oddities(self):
        """What healthy models hold, and tensors that are awkward to read."""
        self.register_buffer("lowest_seen", torch.full((), math.inf))
        self.register_buffer("placeholder", torch.full((2,), math.nan, dtype=torch.cfloat))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("narrow", torch.ones(2).to(torch.float8_e5m2))
        self.register_buffer("empty", torch.zeros(0))

    def forward(self, rows, dropout):
        self.seen.add_(rows.sum())
        inputs = torch.dropout(rows.narrow(1, 0, 4), dropout, True)
        return ((inputs * self.weight).sum(1) * self.frozen - rows.select(1, 4)).abs().mean()


def numbers(tensor):
    return [finite(each) for each in tensor.detach().double().flatten().tolist()]


def finite(number):
    return number if math.isfinite(number) else None


def to_json(verdict):
    same = ("batch", "applied", "action", "lr_scale", "excluded", "overflow")
    return {name: getattr(verdict, name) for name in same} | {
        "events": [
            [
                *(each.kind, each.signal, each.action, each.ranks, each.transient),
                bool(each.origin),
                each.parameters if each.signal == "weights" else "",
            ]
            for each in verdict.events
        ],
        "loss": finite(verdict.loss),
        "grad_norm": finite(verdict.grad_norm),
        "stop": verdict.stop or "none",
        "back_to": verdict.rollback and verdict.rollback.to_batch,
    }


class Run(logging.Handler):
    def __init__(self, spec):
        super().__init__()
        torch.manual_seed(0)
        self.spec, self.net, self.struck = spec, Net(), set()
        torch.manual_seed(1 + JOB.rank)
        is_short = IS_LAST_RANK and JOB.size > 1 and spec["short_stream"]
        self.data = [torch.randn(256, 5) for _ in range(7 if is_short else 10)]
        for rows in self.data:
            rows.select(1, 4).add_(3)
        if spec["oddities"]:
            self.net.add_oddities()
        if spec["optimizer"] == "adam":
            self.optimizer = torch.optim.Adam([self.net.weight])
        elif spec["optimizer"] == "lbfgs":
            self.optimizer = torch.optim.LBFGS([self.net.weight], 0.125, max_iter=3)
        else:
            self.optimizer = torch.optim.SGD([self.net.weight, self.net.tiny], 0.0625, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", 1024, enabled=spec["call"] == "scaler")
        self.result = {"verdicts": [], "told": [], "error": None}

    def emit(self, record):
        self.result["told"].append(record.getMessage().removeprefix("spikeguard: "))

    def go(self):
        spec = self.spec
        logging.getLogger("spikeguard").handlers = [self]
        with spikeguard.Guard(
            self.net,
            self.optimizer,
            scaler=self.scaler,
            communicator=JOB,
            directory=spec["folder"],
            excluded=spec["excluded"] or None,
            config=spec["config"],
            checkpoint_every=spec["checkpoint_every"],
        ) as guard:
            if spec["loads_placeholder"]:
                self.net.mask.fill_(math.nan)
            try:
                self.loop(guard)
            except spikeguard.TrainingSpikeException as raised:
                self.result["verdicts"].append(to_json(raised.verdict))
                self.result["error"] = "TrainingSpikeException"
            except spikeguard.InputError:
                self.result["error"] = "InputError"
            return self.result | {
                "position": dataclasses.astuple(guard.position),
                "stopped": guard.stopped,
                "weights": numbers(self.net.weight),
                "frozen": numbers(self.net.frozen),
                "buffer": numbers(self.net.seen),
                "next_random": numbers(torch.rand(1)),
            }

    def loop(self, guard):
        if self.spec["loop"] == "bare":
            for batch in range(30):
                self.train(guard, self.data[batch % 10])
            return
        for _ in guard.epochs(3) if self.spec["loop"] == "epochs" else range(3):
            for rows in guard.batches(self.data):
                self.train(guard, rows)
            if not guard.stopped:
                self.optimizer.param_groups[0]["lr"] /= 2

    def forward_backward(self, rows, batch, fault):
        is_struck = fault == "nan" or (fault == "transient" and batch not in self.struck)
        self.struck.add(batch)
        loss = self.net(rows * math.nan if is_struck else rows, self.spec["dropout"])
        if fault in ("spike", "announce"):
            loss = loss + 100
        if fault == "nan_grad":
            loss = loss + (self.net.weight.sum() * 0).sqrt()
        self.scaler.scale(loss).backward()
        if self.spec["half_gradient"]:
            self.net.tiny.grad = torch.full((2,), self.spec["half_gradient"], dtype=torch.half)
        return loss

    def train(self, guard, rows):
        batch = guard.position.batch
        fault = self.spec["faults"].get(str(batch))
        own_fault = fault if IS_LAST_RANK else None
        log = Path(self.spec["folder"], "metrics.csv")
        if fault == "block_log" and JOB.rank == 0:
            log.mkdir()
        if fault == "free_log" and JOB.rank == 0:
            log.rmdir()
        if own_fault == "stop":
            guard.request_stop()
        if own_fault == "announce":
            guard.announce_change()

        def run_pass():
            return self.forward_backward(rows, batch, own_fault)

        if self.spec["call"] == "function":
            verdict = guard.step(run_pass)
        elif self.spec["call"] == "step":
            verdict = guard.step(run_pass())
        else:
            guard.observe(run_pass())
            verdict = guard.check()
            if self.net.tiny.grad is not None:
                self.result["half_gradient"] = numbers(self.net.tiny.grad)
            if own_fault == "late_nan":
                guard.observe(math.nan)
            if verdict.applied:
                self.step_by_hand(run_pass)
        self.result["verdicts"].append(to_json(verdict))
        if verdict.rollback and self.spec["rate_after_rollback"]:
            self.optimizer.param_groups[0]["lr"] = self.spec["rate_after_rollback"]
        if fault == "bad_update":
            self.net.weight.detach().fill_(math.nan)
        if verdict.applied:
            self.spoil_state(own_fault)

    def spoil_state(self, fault):
        if fault == "nan_buffer":
            self.net.seen.fill_(math.nan)
        if fault == "nan_frozen":
            self.net.spare.fill_(math.nan)
        if fault == "minus_infinity":
            self.net.mask.fill_(-math.inf)
            self.net.spare.fill_(-math.inf)
        if fault == "inf_moment":
            self.optimizer.state[self.net.weight]["exp_avg_sq"].fill_(math.inf)
        if fault == "nan_history":
            self.optimizer.state[self.net.weight]["old_dirs"][0].fill_(math.nan)

    def step_by_hand(self, run_pass):
        def closure():
            self.optimizer.zero_grad()
            return run_pass()

        self.optimizer.step(closure if self.spec["optimizer"] == "lbfgs" else None)
        self.optimizer.zero_grad()


if __name__ == "__main__":
    torch.set_num_threads(1)
    specs = json.loads(Path(sys.argv[1]).read_text())
    results = {spec["name"]: Run(spec).go() for spec in specs}
    Path(f"rank{JOB.rank}.json").write_text(json.dumps(results))
