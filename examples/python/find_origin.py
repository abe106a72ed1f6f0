"""The finder and the monitor, on a model whose output is fine and whose gradient is not."""

import torch
from torch import Tensor, nn

import spikeguard


class SafeRoot(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x.sqrt(), 0)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), SafeRoot(), nn.Linear(4, 1))
batch = torch.randn(2, 4)

try:
    with spikeguard.detect_anomaly(model):
        model(batch).sum().backward()
except spikeguard.AnomalyError as error:
    print(error)

model.zero_grad()
with spikeguard.Monitor(model) as monitor:
    model(batch).sum().backward()
for name, value in monitor.report().items():
    print(f"{name:16} {value:.3g}")


def forward_and_backward() -> Tensor:
    loss: Tensor = model(batch).sum()
    loss.backward()
    return loss


model.zero_grad()
guard = spikeguard.Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))
guard.step(forward_and_backward)
