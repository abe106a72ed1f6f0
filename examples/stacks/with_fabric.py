"""Lightning Fabric in mixed precision: `torchrun --nproc-per-node 2 FILE`."""

import torch
from lightning.fabric import Fabric
from regression import new_loader, new_model, report

import spikeguard  # guard

fabric = Fabric(devices=2, precision="bf16-mixed")
fabric.launch()
model = new_model()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
guard = spikeguard.Guard(model, optimizer, directory="run", recover=True)  # guard

for inputs, targets in fabric.setup_dataloaders(new_loader()):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    fabric.backward(loss)
    guard.step(loss)  # guard, in place of: optimizer.step()
    optimizer.zero_grad()
report(model)
