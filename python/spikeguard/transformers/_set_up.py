"""Reads from a Trainer what the guard has to know of it, and refuses what it cannot guard."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from .._errors import InputError
from .._torch.communicators import Communicator
from .._torch.in_trainer import Parts, check_options
from .._torch.wrapping import is_of_class

# The gradient of a policy is right on average only, and its loss stays near 0 however it fares.
_FOR_A_POLICY = {
    "loss": {"on_spike": "observe", "on_level_shift": "observe"},
    "grad_norm": {"on_spike": "observe"},
}


def makes_its_own_batches(trainer: object) -> bool:
    """TRL's trainers with rewards generate inside a step, and keep the results for later ones."""
    return hasattr(trainer, "reward_funcs")


def parts_of(trainer: Any) -> Parts:
    inner = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if "lomo" in str(trainer.args.optim).lower() or is_of_class(inner, "LayerWiseDummyOptimizer"):
        raise InputError(
            f"the optimizer {trainer.args.optim.value} changes the weights during the backward "
            "pass, before a verdict; use one that has a step of its own, such as galore_adamw"
        )
    is_flat = trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False)
    return Parts(
        trainer.model_wrapped,
        [trainer.optimizer],
        leaves_out_frozen=hasattr(trainer.model, "peft_config") and not is_flat,
    )


def options_for(
    trainer: Any, communicator: Communicator, given: Mapping[str, Any]
) -> dict[str, Any]:
    options: dict[str, Any] = {
        "directory": Path(trainer.args.output_dir, "spikeguard"),
        "data_order": communicator.share(_data_order(trainer))[0],
    } | dict(given)
    if makes_its_own_batches(trainer):
        for name, defaults in _FOR_A_POLICY.items():
            options[name] = defaults | options.get(name, {})
        recovery = options.get("recovery", {})
        if "signal" not in recovery and check_options(given).recover:
            reward = {"reward": {"mode": "max", "on_spike": "observe"}}
            options["signals"] = reward | dict(options.get("signals", {}))
            options["recovery"] = recovery | {"signal": "reward"}
    return options


def _data_order(trainer: Any) -> dict[str, int]:
    args = trainer.args
    order = {"seed": args.seed if args.data_seed is None else args.data_seed}
    if not args.auto_find_batch_size:
        order["global_batch_size"] = trainer.get_total_train_batch_size(args)
    data = trainer.train_dataset
    if isinstance(data, Sized) and not isinstance(data, IterableDataset):
        order["data_size"] = len(data)
    return order
