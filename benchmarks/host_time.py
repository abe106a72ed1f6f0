"""A verdict from Python on 300 small tensors, beside `clip_grad_norm_`. Both are all host time."""

import torch
import torch.distributed as dist
from paired import print_result, time_paired
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import spikeguard

# Clipping divides by a little more than the norm, so at this limit every call clips.
MAX_NORM = 1e-3


def measure(sharded: bool, max_norm: float | None) -> None:
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(150)))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 5e-6)
    guard = spikeguard.Guard(model, torch.optim.SGD(parameters), max_grad_norm=max_norm)
    loss = torch.ones(())

    def verdict() -> None:
        guard.observe(loss)
        if not guard.check().applied:
            raise RuntimeError("a healthy batch was not applied")

    result = time_paired(verdict, lambda: nn.utils.clip_grad_norm_(parameters, MAX_NORM), 61, 5)
    label = ("FSDP2" if sharded else "plain") + (", clipping" if max_norm else "")
    print_result("host_time", label, result)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for is_sharded in (False, True):
        for limit in (None, MAX_NORM):
            measure(is_sharded, limit)
    dist.destroy_process_group()
