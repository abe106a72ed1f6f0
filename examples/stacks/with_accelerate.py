"""Accelerate, with a prepared loader and accumulation: `torchrun --nproc-per-node 2 FILE`."""

import torch
from accelerate import Accelerator
from regression import new_loader, new_model, report

import spikeguard  # guard

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
model = new_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, new_loader())
guard = spikeguard.Guard(model, optimizer, directory="run", recover=True)  # guard

for inputs, targets in loader:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        accelerator.backward(loss)
        guard.step(loss)  # guard, in place of: optimizer.step()
        optimizer.zero_grad()
report(model)
