import torch

import spikeguard

torch.manual_seed(0)
loader = [(x, x.sum(1, keepdim=True)) for x in torch.randn(200, 64, 8)]
loader[120][0][3] = float("nan")  # one broken sample

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

guard = spikeguard.Guard(model, optimizer, directory="run")
for x, y in guard.batches(loader):  # leaves out the batches on record
    loss = torch.nn.functional.mse_loss(model(x), y)
    loss.backward()
    verdict = guard.step(loss)  # steps, skips or raises, on every rank

print(f"final loss {verdict.loss:.3f}, excluded batches {list(spikeguard.read_exclusions('run'))}")
