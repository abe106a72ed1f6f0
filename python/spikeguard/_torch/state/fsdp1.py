"""FullyShardedDataParallel, whose `state_dict` gathers every weight on every rank."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..modules import named_modules, named_parameters


def units_of(model: nn.Module) -> dict[Any, str]:
    """The wrappers in a model, with their names."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    named = named_modules(model).items() if fsdp else ()
    return {each: name for each, name in named if isinstance(each, fsdp.FullyShardedDataParallel)}  # type: ignore[union-attr]


def local_weights(model: nn.Module) -> dict[str, Tensor]:
    """This rank's flat shards themselves, and the parameters that no wrapper holds."""
    weights: dict[str, Tensor] = {
        name: each.detach()
        for name, each in named_parameters(model)
        if not hasattr(each, "_fsdp_flattened") and type(each).__name__ != "FlatParameter"
    }
    for unit, name in units_of(model).items():
        if (flat := unit._flat_param) is not None:
            # After a forward pass alone, the outermost parameter shows all of its elements.
            weights[f"{name}._flat_param"] = getattr(flat, "_local_shard", flat).detach()
    return weights


def reshard(model: nn.Module) -> None:
    for unit in units_of(model):
        if unit._handle is not None:
            unit._handle.reshard(free_unsharded_flat_param=True)
            unit._handle.post_reshard()


@contextmanager
def named_shards(model: nn.Module) -> Iterator[None]:
    """Meanwhile, state is given and taken as shards of the original parameters."""
    from torch.distributed import fsdp

    with warnings.catch_warnings():
        # Their successors step an optimizer that has no state yet, which would change the run.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.distributed\.fsdp")
        with fsdp.FullyShardedDataParallel.state_dict_type(
            model,
            fsdp.StateDictType.SHARDED_STATE_DICT,
            fsdp.ShardedStateDictConfig(offload_to_cpu=True),
            fsdp.ShardedOptimStateDictConfig(offload_to_cpu=True),
        ):
            yield


def optimizer_shards(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    with named_shards(model):
        return FullyShardedDataParallel.optim_state_dict(model, optimizer, group=_group_of(model))


def load_optimizer_shards(model: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel

    with named_shards(model):
        flat = FullyShardedDataParallel.optim_state_dict_to_load(
            model, optimizer, state, group=_group_of(model)
        )
    optimizer.load_state_dict(flat)


def _group_of(model: nn.Module) -> Any:
    return next(iter(units_of(model))).process_group
