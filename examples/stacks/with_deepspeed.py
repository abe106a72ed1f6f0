"""DeepSpeed with ZeRO: `torchrun --nproc-per-node 2 FILE`."""

import deepspeed
import torch
from regression import new_loader, new_model, report

import spikeguard  # guard

model = new_model()
zero = {"stage": 2, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
engine, optimizer, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    training_data=new_loader().dataset,
    config={"train_micro_batch_size_per_gpu": 32, "zero_optimization": zero},
)
guard = spikeguard.Guard(engine, optimizer, directory="run", recover=True)  # guard

for inputs, targets in loader:
    loss = torch.nn.functional.mse_loss(engine(inputs.to(engine.device)), targets.to(engine.device))
    engine.backward(loss)
    guard.step(loss)  # guard, in place of: engine.step()
report(engine)
