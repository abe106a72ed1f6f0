"""Accumulation, a schedule, checkpoints and a clean stop, on any number of ranks.

    torchrun --nproc-per-node 2 distributed.py
    mpirun -n 2 python distributed.py

Run it again, or after a SIGTERM, and it resumes.
"""

import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import spikeguard

torch.manual_seed(0)
inputs = torch.randn(8192, 8)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True).tanh())
inputs[4321] *= 1e4  # one sample in the wrong unit
model: nn.Module = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    communicator, rank, ranks = None, dist.get_rank(), dist.get_world_size()
else:  # The guard averages the gradients itself.
    from mpi4py.MPI import COMM_WORLD

    communicator, rank, ranks = COMM_WORLD, COMM_WORLD.rank, COMM_WORLD.size

sampler: DistributedSampler[int] = DistributedSampler(data, ranks, rank, seed=0)
loader = DataLoader(data, batch_size=32, sampler=sampler)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

with spikeguard.Guard(
    model,
    optimizer,
    scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995),
    communicator=communicator,
    directory="run",
    data_order={"seed": 0, "global_batch_size": 2 * 32 * ranks},
    checkpoint_every=50,
    max_grad_norm=1.0,
) as guard:
    signal.signal(signal.SIGTERM, lambda *_: guard.request_stop())
    for epoch in guard.epochs(3):
        sampler.set_epoch(epoch)
        for micro_batches in guard.batches(loader, accumulate=2):
            for x, y in micro_batches:
                loss = nn.functional.mse_loss(model(x), y)
                (loss / len(micro_batches)).backward()
                guard.observe(loss)
            guard.step()
        if rank == 0:
            print(guard.position)

if dist.is_initialized():
    dist.destroy_process_group()
