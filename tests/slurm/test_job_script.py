"""examples/slurm/train.sbatch under real signals. Only scontrol and squeue are stand-ins."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/slurm"
MPIRUN = ["mpirun", "-n", "2"]
TINY = "spikeguard-train --out run --width 16 --layers 1 --context 16 --val-steps 1"
REQUEUE = ["requeue 42"]
PREEMPTED = "2030-01-01T12:00:00"
CRASH = ["bash", "-c", "echo started; kill -KILL $$"]
# Stops when asked, and writes no summary.
OBEDIENT = ["bash", "-c", "trap 'exit 0' USR1; echo ready; while :; do sleep 0.01; done"]


def train(flags):
    return [*MPIRUN, *TINY.split(), *flags.split()]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Job:
    """One Slurm job, which may be started several times."""

    def __init__(self, folder):
        self.folder = folder
        self.script = None
        (folder / "bin").mkdir(parents=True)
        self.stand_in("scontrol", 'echo "$*" >>scontrol.calls')
        self.set_state("RUNNING")

    def stand_in(self, name, body):
        path = self.folder / "bin" / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def set_state(self, state, preempt_time="N/A"):
        self.stand_in("squeue", f"echo '{state:20}{preempt_time:20}'")

    def start(self, command, restarts=0, ready=None, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        environment |= {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}
        # Ranks that spin while they wait are slow on a busy machine.
        environment["OMPI_MCA_mpi_yield_when_idle"] = "1"
        if restarts:
            environment["SLURM_RESTART_COUNT"] = str(restarts)
        (self.folder / "scontrol.calls").write_text("")
        with (self.folder / "output").open("w") as output:
            self.script = subprocess.Popen(
                ["bash", EXAMPLES / "train.sbatch", "run", *command],
                cwd=self.folder,
                env=environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if ready:
            self.wait_for(ready)
        return self

    def wait_for(self, text):
        until(lambda: text in self.output() or self.script.poll() is not None)
        assert text in self.output()

    def send(self, number):
        self.script.send_signal(number)
        return self

    def end(self):
        """The script's exit code, and its calls of scontrol."""
        code = self.script.wait(timeout=60)
        print(self.output())
        return code, (self.folder / "scontrol.calls").read_text().splitlines()

    def output(self):
        return (self.folder / "output").read_text()

    def summary(self):
        return json.loads((self.folder / "run/summary.json").read_text())

    def signal_processes(self, number, name=None):
        """Signals the job's processes of this name, or all of them."""
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                ours = os.getsid(int(entry.name)) == self.script.pid
                if ours and (name is None or (entry / "comm").read_text().strip() == name[:15]):
                    os.kill(int(entry.name), number)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    if job.script:
        job.signal_processes(signal.SIGKILL)


def test_a_job_that_is_stopped_and_crashes_ends_as_an_unbroken_run_does(job):
    command = train("--steps 400 --print-every 1 --checkpoint-every 0")
    assert job.start(command).end() == (0, [])
    unbroken = job.summary()
    assert (unbroken["finished"], unbroken["steps"]) == (True, 400)
    (job.folder / "run").rename(job.folder / "unbroken")

    stops = [
        lambda: job.send(signal.SIGUSR1),
        lambda: job.send(signal.SIGTERM),
        # Under srun, a preemption's grace time begins with a signal to the ranks alone.
        lambda: job.signal_processes(signal.SIGTERM, "spikeguard-train"),
    ]
    step = 0
    for restarts, stop in enumerate(stops):
        job.start(command, restarts, ready="grad_norm")
        stop()
        assert job.end() == (0, REQUEUE)
        assert job.output().split("/400")[0].endswith(f"step {step + 1}")
        assert not job.summary()["finished"]
        step = job.summary()["steps"]

    job.start(command, restarts=3, ready="grad_norm")
    job.signal_processes(signal.SIGKILL, "spikeguard-train")
    assert job.end() == (137, REQUEUE)

    assert job.start(command, restarts=4).end() == (0, [])
    assert job.summary() == unbroken


def test_a_run_that_gave_up_is_not_requeued_though_a_signal_came(job):
    gives_up = shlex.join(train("--steps 9 --on-spike raise --inject nan-loss@3"))
    lingers = f"{gives_up}; code=$?; trap 'exit $code' USR1; echo ready"
    job.start(["bash", "-c", f"{lingers}; while :; do sleep 0.01; done"], ready="ready")
    assert job.send(signal.SIGUSR1).end() == (3, [])


def test_bad_input_is_not_requeued(job):
    assert job.start(train("--steps 9 --data missing.txt")).end() == (2, [])
    assert job.start(["./missing"]).end() == (127, [])
    assert job.start([]).end() == (2, [])


def test_a_signal_that_kills_the_ranks_after_the_end_or_before_the_start(job):
    late = f"{TINY} --steps 3; echo ready; exec sleep 60"
    job.start([*MPIRUN, "bash", "-c", late], ready="ready\nready")
    assert job.send(signal.SIGUSR1).end() == (0, [])
    assert job.summary()["finished"]

    # The summary of the shorter run is still there, and must not be believed.
    early = f"echo ready; sleep 60; {TINY} --steps 9"
    job.start([*MPIRUN, "bash", "-c", early], ready="ready\nready")
    assert job.send(signal.SIGUSR1).end() == (138, REQUEUE)


def test_a_signal_before_the_command_starts_is_not_lost(job):
    job.stand_in("mkdir", f'kill -USR1 $PPID; PATH={shlex.quote(os.defpath)} mkdir "$@"')
    assert job.start(["sleep", "9"]).end() == (138, REQUEUE)


def test_a_hail_of_signals_is_passed_on_once_and_loses_no_exit_code(job):
    saves = "for _ in {1..25}; do sleep 0.01; done; exit 3"
    asked = "trap 'echo asked; asked=yes' USR1; echo ready; until [ $asked ]; do sleep 0.01; done"
    for _ in range(4):
        job.start(["bash", "-c", f"{asked}; {saves}"], ready="ready")
        until(lambda: job.send(signal.SIGUSR1).send(signal.SIGTERM).script.poll() is not None)
        assert job.end() == (3, [])
        assert job.output().count("asked") == 1


def test_a_cancelled_job_is_not_requeued(job):
    job.start(train("--steps 100000"), ready="grad_norm")
    job.set_state("COMPLETING")
    job.signal_processes(signal.SIGTERM)
    assert job.end()[1] == []
    assert "left to Slurm" in job.output()


def test_crashes_are_bounded_and_planned_stops_do_not_count(job):
    for restarts in range(5):
        job.start(OBEDIENT, restarts, ready="ready")
        assert job.send(signal.SIGUSR1).end() == (0, REQUEUE)
    job.set_state("RUNNING", PREEMPTED)
    assert job.start(CRASH, restarts=5).end() == (137, REQUEUE)
    job.set_state("COMPLETING", PREEMPTED)  # Slurm requeues this one itself.
    assert job.start(CRASH, restarts=6).end() == (137, [])

    job.set_state("RUNNING")
    ends = [job.start(CRASH, restarts).end() for restarts in range(7, 11)]
    assert ends == [(137, REQUEUE)] * 3 + [(137, [])]


def test_restarts_after_node_failures_are_bounded(job):
    assert job.start(["echo", "trained"], restarts=3).end() == (0, [])
    assert job.start(["echo", "trained"], restarts=4).end() == (1, [])
    assert "trained" not in job.output()


def test_a_task_of_an_array_requeues_only_itself(job):
    job.start(CRASH, SLURM_ARRAY_JOB_ID="42", SLURM_ARRAY_TASK_ID="7")
    assert job.end() == (137, ["requeue 42_7"])


def test_a_failure_of_slurm_is_not_taken_for_a_requeue(job):
    job.stand_in("scontrol", "exit 1")
    assert job.start(OBEDIENT, ready="ready").send(signal.SIGUSR1).end()[0] == 1
    job.stand_in("squeue", "exit 1")
    job.start(CRASH).end()
    assert "state is unknown" in job.output()


def test_the_python_example_stops_with_a_checkpoint(job):
    command = [*MPIRUN, sys.executable, EXAMPLES / "train.py", "--out", "run", "--epochs", "999"]
    assert job.start(command, ready="epoch 1,").send(signal.SIGUSR1).end() == (0, REQUEUE)
    assert not job.summary()["finished"]
    assert list(job.folder.glob(f"run/checkpoints/*{job.summary()['steps']}*"))
