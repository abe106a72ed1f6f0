import os
import signal
import time

from run_folder import small
from soak import Job


def start_long_run(folder, *flags):
    job = Job(folder, small("--steps", 10**6, "--print-every", 1, *flags))
    job.wait_for_output()
    return job


def process_of_rank(job, rank):
    for process in job.members():
        with open(f"/proc/{process}/environ", "rb") as file:
            if f"OMPI_COMM_WORLD_RANK={rank}".encode() in file.read().split(b"\0"):
                return process
    raise LookupError(rank)


def test_a_stalled_rank_is_named_at_the_deadline(tmp_path):
    with start_long_run(tmp_path / "run", "--deadline", 5) as job:
        os.kill(process_of_rank(job, 1), signal.SIGSTOP)
        deadline = time.monotonic() + 60
        while "rank 1" not in job.log.read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert "rank 1" in job.log.read_text()
        assert job.launcher.wait(60) != 0


def test_a_signal_to_one_rank_ends_both_with_a_checkpoint(tmp_path):
    with start_long_run(tmp_path / "run") as job:
        os.kill(process_of_rank(job, 1), signal.SIGUSR1)
        assert job.ends_within(60)
    assert "rank 1 asked to stop" in job.log.read_text()
    assert "with a checkpoint" in job.log.read_text()
