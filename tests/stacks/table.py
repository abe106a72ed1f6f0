"""One table of cases for every stack, on two ranks. Arguments: a folder, then the stacks' names."""

import json
import logging
import math
import os
import sys
import traceback
import warnings
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import hub_trainers
import lightning_trainers
import own_loops
import titan_trainer
import torch
import torch.distributed as dist
from job import Job

import spikeguard

STACKS = own_loops.STACKS | lightning_trainers.STACKS | hub_trainers.STACKS | titan_trainer.STACKS
NAN_BATCH, GROSS_BATCH, LONG = 27, 46, 10
FAULTS = {NAN_BATCH: math.nan, GROSS_BATCH: 300.0}


def assert_same(one, other):
    assert all(map(torch.equal, one.weights, other.weights)), (one.loss, other.loss)


def lines_in(folder):
    text = (folder / "spikeguard/excluded_batches.jsonl").read_text()
    return [line for line in map(json.loads, text.splitlines()) if line["type"] != "header"]


def excluded_in(folder):
    ranges = spikeguard.read_exclusions(folder / "spikeguard").ranges
    return [batch for each in ranges for batch in each]


class Table:
    def __init__(self, name, folder):
        self.name, self.folder, self.heard = name, folder, []
        self.faulty_job = Job(folder / "faulty", {}, faults=FAULTS, checkpoint_every=10)
        self.fast_job = Job(folder / "fast", {"recover": True}, LONG, is_too_fast=True)

    def train(self, job, **changes):
        dist.barrier()
        ending = STACKS[self.name](replace(job, **changes))
        dist.barrier()
        return ending

    @cached_property
    def healthy(self):
        return self.train(Job(self.folder / "unguarded", None))

    @cached_property
    def faulty(self):
        return self.train(self.faulty_job, guard={"on_event": self.heard.append}, copy_at=34)

    @cached_property
    def recovered(self):
        return self.train(self.fast_job)

    def case_a_healthy_run_is_bit_equal(self):
        for name, options in (("default", {}), ("recover", {"recover": True})):
            guarded = self.train(Job(self.folder / name, options))
            assert lines_in(self.folder / name) == []
            assert_same(guarded, self.healthy)
            assert guarded.logged == self.healthy.logged

    def case_a_nan_on_one_rank_is_skipped_and_heard_of(self):
        assert self.faulty.loss < 1.3 * self.healthy.loss + 0.05
        assert NAN_BATCH in excluded_in(self.faulty_job.folder)
        heard = {(each.kind, each.action) for each in self.heard if each.batch == NAN_BATCH}
        assert ("non_finite", "skip") in heard if dist.get_rank() == 0 else not self.heard

    def case_a_gross_batch_is_skipped_and_spoils_no_log(self):
        logged, excluded = self.faulty.logged, excluded_in(self.faulty_job.folder)
        # A policy's loss is noise about 0, so its size says nothing and it is only reported.
        assert excluded == ([NAN_BATCH] if self.name == "grpo" else [NAN_BATCH, GROSS_BATCH])
        if logged is not None and self.name != "grpo":
            assert all(0 < each < 1.2 * max(self.healthy.logged) for each in logged), logged

    def case_watching_changes_nothing(self):
        job, heard = Job(self.folder / "unwatched", None, faults={GROSS_BATCH: 300.0}), []
        unwatched = self.train(job)
        for name, options in (("heard", {"on_event": heard.append}), ("idle", {"recover": True})):
            watched = self.train(job, folder=self.folder / name, guard=options | {"watch": True})
            assert_same(watched, unwatched)
            assert lines_in(self.folder / name) == []
        assert dist.get_rank() > 0 or GROSS_BATCH in {each.batch for each in heard}

    def case_a_rate_that_is_far_too_high_is_recovered_from(self):
        unguarded = self.train(self.fast_job, folder=self.folder / "too_fast", guard=None)
        good = self.healthy.loss
        share = (min(unguarded.loss, 1e9) - self.recovered.loss) / (unguarded.loss - good)
        figures = (
            f"good {good:.3f}, unguarded {unguarded.loss:.3f}, recovered {self.recovered.loss:.3f}"
        )
        print(f"{self.name}: {figures}", file=sys.stderr)
        assert unguarded.loss > 1.3 * good, figures
        assert share > 0.5, figures
        assert any("cap" in line for line in lines_in(self.fast_job.folder))

    def case_a_killed_run_resumes(self):
        unbroken, folder = self.faulty, self.folder / "killed"
        assert_same(self.train(self.faulty_job, folder=folder, resumes=True), unbroken)
        assert excluded_in(folder) == excluded_in(self.faulty_job.folder)

    def case_a_restart_follows_the_record(self):
        for first, job in ((self.faulty, self.faulty_job), (self.recovered, self.fast_job)):
            options = job.guard | {"excluded": job.folder / "spikeguard"}
            again = job.folder.with_name(f"{job.folder.name}_again")
            # Without those faults, it can leave their batches out only because the record says so.
            excluded = excluded_in(job.folder)
            faults = {batch: each for batch, each in job.faults.items() if batch not in excluded}
            assert_same(self.train(job, folder=again, guard=options, faults=faults), first)
            assert lines_in(again) == lines_in(job.folder)


CASES = [name for name in vars(Table) if name.startswith("case_")]


def main(folder, *names):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name in names:
        table = Table(name, Path(folder, name))
        for case in CASES:
            outcome = Path(folder, f"{name}-{case}.{dist.get_rank()}")
            try:
                getattr(table, case)()
                outcome.write_text("passed")
            except Exception as error:
                outcome.write_text(f"rank {dist.get_rank()}: {traceback.format_exc()}")
                # After any other error, the ranks may be out of step.
                if not isinstance(error, AssertionError):
                    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
