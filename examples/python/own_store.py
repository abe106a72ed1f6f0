"""Checkpoints in a store of your own, as one `torch.save` file each.

Run it again, and it resumes from the last one.
"""

import os
from pathlib import Path

import torch

import spikeguard


class FileStore:
    def __init__(
        self, folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        self.folder, self.model, self.optimizer = folder, model, optimizer
        folder.mkdir(parents=True, exist_ok=True)

    def batches(self) -> list[int]:
        return [int(file.stem) for file in self.folder.glob("*.pt")]

    def save(self, batch: int, state: bytes) -> None:
        partial = self.folder / f"{batch}.partial"  # `batches` must not list half a file
        with partial.open("wb") as file:
            torch.save([state, self.model.state_dict(), self.optimizer.state_dict()], file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / f"{batch}.pt")

    def read(self, batch: int) -> bytes:
        return bytes(torch.load(self.folder / f"{batch}.pt")[0])

    def load(self, batch: int) -> None:
        _, weights, moments = torch.load(self.folder / f"{batch}.pt")
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(moments)

    def remove(self, batch: int) -> None:
        (self.folder / f"{batch}.pt").unlink()


torch.manual_seed(0)
loader = [(x, x.sum(1, keepdim=True)) for x in torch.randn(100, 64, 8)]
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

rank = 0  # with several ranks, give each its own folder
store = FileStore(Path(f"run/store/rank{rank}"), model, optimizer)
guard = spikeguard.Guard(model, optimizer, directory="run", checkpoint_every=50, store=store)
print(f"starting at step {guard.position.step}")
for _ in guard.epochs(2):
    for x, y in guard.batches(loader):
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        guard.step(loss)

print(f"checkpoints {sorted(store.batches())}, sum of weights {model.weight.sum():.6f}")
