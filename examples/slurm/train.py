"""A training loop that tells train.sbatch how it ended.

sbatch train.sbatch runs/a mpirun python train.py --out runs/a
"""

import argparse
import json
import signal
import sys
from pathlib import Path

import torch
from mpi4py.MPI import COMM_WORLD
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import spikeguard

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)


def train(folder: Path, epochs: int) -> None:
    rank, ranks = COMM_WORLD.rank, COMM_WORLD.size
    torch.manual_seed(0)
    inputs = torch.randn(1024, 8)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).tanh())
    sampler: DistributedSampler[int] = DistributedSampler(data, ranks, rank, seed=0)
    loader = DataLoader(data, batch_size=32, sampler=sampler)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

    with spikeguard.Guard(
        model,
        optimizer,
        communicator=COMM_WORLD,
        directory=folder,
        data_order={"seed": 0, "global_batch_size": 32 * ranks},
        checkpoint_every=100,
    ) as guard:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: guard.request_stop())
        for epoch in guard.epochs(epochs):
            if rank == 0:
                print(f"epoch {epoch}, from step {guard.position.step}", flush=True)
            sampler.set_epoch(epoch)
            for x, y in guard.batches(loader):
                loss = nn.functional.mse_loss(model(x), y)
                loss.backward()
                guard.step(loss)
        summary = {"finished": not guard.stopped, "steps": guard.position.step}
    if rank == 0:
        (folder / "summary.json").write_text(json.dumps(summary) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True, help="the run's folder")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    try:
        train(arguments.out, arguments.epochs)
    except spikeguard.InputError as error:
        print(error, file=sys.stderr)
        return 2
    except spikeguard.TrainingSpikeException as error:
        print(error, file=sys.stderr)
        return 3
    finally:
        # Python drops its handlers as it exits, and a late signal would replace the exit code.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    return 0


if __name__ == "__main__":
    sys.exit(main())
