"""A configuration for `torchrun -m torchtitan.train --module with_torchtitan --config llama`."""

from titan_guard import guarded  # guard
from torchtitan.trainer import Trainer
from torchtitan_recipes.models.llama3 import llama3_8b


def llama() -> Trainer.Config:
    config = llama3_8b()
    config = guarded(config, recover=True)  # guard
    return config
