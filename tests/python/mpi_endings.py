"""Under mpirun, rank 1 ends in the way that the argument names, while rank 0 trains on."""

import sys
import time

import torch
from mpi4py import MPI

import spikeguard

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
deadline = 2 if sys.argv[1] == "stalls" else None
guard = spikeguard.Guard(model, optimizer, communicator=MPI.COMM_WORLD, deadline=deadline)
for batch in guard.batches(range(9)):
    if batch == 3 and MPI.COMM_WORLD.rank == 1:
        if sys.argv[1] == "stalls":
            time.sleep(1000)
        raise OSError("the data is gone")
    guard.step(1.0)
