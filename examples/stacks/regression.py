"""What the examples in this folder train. With BROKEN=1 in the environment, one sample is NaN."""

import os

import torch
from torch.utils.data import DataLoader, TensorDataset


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def new_loader() -> DataLoader[tuple[torch.Tensor, ...]]:
    inputs = torch.randn(6400, 8, generator=torch.Generator().manual_seed(0))
    targets = inputs.sum(1, keepdim=True).tanh()
    if os.environ.get("BROKEN"):
        inputs[4000] = float("nan")
    return DataLoader(TensorDataset(inputs, targets), batch_size=32)


@torch.no_grad()
def report(model: torch.nn.Module) -> None:
    inputs = torch.randn(1000, 8, generator=torch.Generator().manual_seed(1))
    outputs = model(inputs.to(next(model.parameters()).device)).cpu()
    print(f"final loss {(outputs - inputs.sum(1, keepdim=True).tanh()).square().mean():.6f}")
