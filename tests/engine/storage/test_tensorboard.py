"""What a real TensorBoard server shows of a run's event files, with each of its two loaders."""

import contextlib
import csv
import json
import math
import os
import re
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

DEADLINE_SECONDS = 90
# TensorBoard cannot share an environment with LibTorch, so scripts/test gives it its own.
PYTHON = Path(
    os.environ.get("SPIKEGUARD_TENSORBOARD_PYTHON")
    or Path(__file__).resolve().parents[3] / ".env/tensorboard/bin/python"
)


@pytest.fixture
def driver(test_program):
    assert PYTHON.is_file(), "run scripts/test once, or set SPIKEGUARD_TENSORBOARD_PYTHON"
    return test_program("run_log_driver")


class Run:
    """A process that writes a run's logs."""

    def __init__(self, driver, folder, batch):
        self.process = subprocess.Popen(
            [driver, folder, str(batch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def send(self, command):
        print(command, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def write(self, losses):
        for batch, loss in losses:
            self.send(f"row {batch} {loss}")
        return losses


def flat(first, end, loss):
    return [(batch, loss) for batch in range(first, end)]


def eventually(read, accept):
    """Returns the first result of `read` that is accepted, or the last one at the deadline."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not accept(result := read()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return result


class TensorBoard:
    def __init__(self, address):
        self.address = address

    def series(self, route, tag):
        url = f"{self.address}data/plugin/{route}?run=tensorboard&tag={tag}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(url, timeout=DEADLINE_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            # Until the tag is loaded.
            error.close()
            return []

    def losses(self):
        return [(step, float(value)) for _, step, value in self.series("scalars/scalars", "loss")]

    def expect(self, losses):
        assert eventually(self.losses, lambda shown: shown == losses) == losses


@contextlib.contextmanager
def tensorboard(folder, loader):
    output = folder / "tensorboard-output.txt"
    command = [PYTHON, "-m", "tensorboard.main"]
    command += [
        "--logdir",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--reload_interval",
        "1",
    ]
    command += ["--load_fast", "true" if loader == "rust" else "false"]
    with output.open("w") as sink:
        server = subprocess.Popen(command, stdout=sink, stderr=sink, start_new_session=True)
    try:
        address = eventually(
            lambda: re.search(r"at (http://127\.0\.0\.1:\d+/)", output.read_text()),
            lambda found: found or server.poll() is not None,
        )
        assert address, output.read_text()
        yield TensorBoard(address[1])
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def tear_last_record(folder):
    newest = max((folder / "tensorboard").iterdir())
    os.truncate(newest, newest.stat().st_size - 7)


@pytest.mark.parametrize("loader", ["rust", "python"])
def test_no_step_is_shown_twice(tmp_path, driver, loader):
    with tensorboard(tmp_path, loader) as running:
        with Run(driver, tmp_path, 0) as run:
            running.expect(run.write(flat(0, 10, 9.0)))
            run.send("rewind 0")
            shown = run.write(flat(0, 8, 1.0))
            running.expect(shown)

            run.send("rewind 5")
            shown = shown[:5] + run.write(flat(6, 7, 2.0))
            # Batch 5 is now excluded. The Rust loader forgets only from a new point's step on.
            running.expect(shown if loader == "python" else flat(0, 6, 1.0) + shown[5:])

            run.send("rewind 3")
            shown = shown[:3] + run.write(flat(3, 200, 3.0))
            running.expect(shown)
            run.write(flat(200, 201, 3.0))
        tear_last_record(tmp_path)

        with Run(driver, tmp_path, 150) as run:
            shown = shown[:150] + run.write(flat(150, 160, 4.0))
        running.expect(shown)

    with tensorboard(tmp_path, loader) as fresh:
        fresh.expect(shown)
    with (tmp_path / "metrics.csv").open(newline="") as file:
        assert [(int(row["batch"]), float(row["loss"])) for row in csv.DictReader(file)] == shown


@pytest.mark.parametrize("loader", ["rust", "python"])
def test_events_stay_text_and_odd_values_arrive(tmp_path, driver, loader):
    with Run(driver, tmp_path, 0) as run:
        run.send("row 0 nan abandoned")
        run.send("rewind 0")
        run.send("row 0 nan grad_norm <b>größe</b> ![a](b) *c*")
        run.write([(1, -math.inf), (5_000_000_000, 1e300)])

    with tensorboard(tmp_path, loader) as board:
        losses = eventually(board.losses, lambda shown: len(shown) == 3)
        texts = eventually(lambda: board.series("text/text", "events"), bool)
    assert math.isnan(losses[0][1])
    assert losses[1:] == [(1, -math.inf), (5_000_000_000, math.inf)]
    assert [text["step"] for text in texts] == [0]
    assert "grad_norm &lt;b&gt;größe&lt;/b&gt; ![a](b) *c*" in texts[0]["text"]
