"""What the table of cases asks of a stack, and the toy that most stacks train."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

ACCUMULATION, ROWS, BATCHES_IN_EPOCH = 2, 16, 20


@dataclass
class Job:
    folder: Path
    guard: dict | None
    """The guard's options, or None for a run without it."""
    epochs: int = 3
    is_too_fast: bool = False
    faults: dict = field(default_factory=dict)
    """A factor on the loss of rank 1, by batch."""
    checkpoint_every: int = 0
    copy_at: int | None = None
    """At this batch, the folder is copied to `killed` beside it, as a kill would leave it."""
    resumes: bool = False

    @property
    def options(self):
        return {"directory": self.folder / "spikeguard"} | self.guard

    def spoil(self, loss, batch):
        """Every stack calls this with each loss."""
        if batch == self.copy_at:
            self.copy_at = None
            dist.barrier()
            if dist.get_rank() == 0:
                shutil.copytree(self.folder, self.folder.with_name("killed"))
            dist.barrier()
        return loss * self.faults.get(batch, 1) if dist.get_rank() == 1 else loss


@dataclass
class Ending:
    weights: list
    loss: float
    """On the whole data, without dropout."""
    logged: list | None = None
    """The losses that the trainer has logged."""


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 32),
        nn.ReLU(),
        nn.Dropout(0.05),
        nn.Linear(32, 32),
        nn.ReLU(),
        nn.Linear(32, 4),
    )
    torch.manual_seed(100 + dist.get_rank())
    return model


def new_data():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(BATCHES_IN_EPOCH * ACCUMULATION * ROWS * 2, 8, generator=generator)
    return TensorDataset(inputs, (inputs @ torch.randn(8, 4, generator=generator)).argmax(1))


def new_optimizer(parameters, job):
    optimizer = torch.optim.AdamW(parameters, lr=1.0 if job.is_too_fast else 0.01)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: math.exp(-step / 800)
    )


def loss_of(model, batch, dtype=torch.float32):
    return nn.functional.cross_entropy(model(batch[0].to(dtype)).float(), batch[1])


def ending_of(weights, logged=None):
    weights = [each.detach().float().clone() for each in weights]
    model = new_model().eval()
    for parameter, value in zip(model.parameters(), weights, strict=True):
        parameter.data = value
    return Ending(weights, loss_of(model, new_data().tensors).item(), logged)


def zero_config(stage, zero_options=(), **more):
    """Small buckets, since DeepSpeed allocates them whole."""
    import deepspeed

    # Otherwise it compiles a shared-memory all-reduce first.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It refuses float16 on a CPU, where PyTorch has it.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10_000)
    of_stage_three = {
        "stage3_param_persistence_threshold": 40,
        "stage3_prefetch_bucket_size": 10_000,
    }
    zero = {"stage": stage} | sizes | (of_stage_three if stage == 3 else {})
    return more | {"zero_optimization": zero | dict(zero_options)}


def whole_weights(model):
    """Also where ZeRO has partitioned them."""
    parameters = list(model.parameters())
    if not hasattr(parameters[0], "ds_id"):
        return [each.detach().clone() for each in parameters]
    import deepspeed

    with deepspeed.zero.GatheredParameters(parameters):
        return [each.detach().clone() for each in parameters]
