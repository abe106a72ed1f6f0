"""Where each of DeepSpeed's ZeRO optimizers keeps this rank's share of weights and gradients.

DeepSpeed's public getters gather each tensor from all ranks, so this reads its own fields.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ..._errors import InputError
from ..wrapping import is_of_class, require_attributes, wrap_method

TESTED = "DeepSpeed 0.20"

# A piece of the gradient with its parameter, or with None if it spans several.
Shards = Iterator[tuple[Tensor | None, Tensor]]


class Zero:
    """Stages 1 and 2."""

    needs: tuple[str, ...] = (
        "single_partition_of_fp32_groups",
        "averaged_gradients",
        "params_in_partition",
        "cpu_offload",
        "update_lp_params",
        "check_grad_overflow",
        "check_overflow",
        "_update_scale",
    )

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def weights(self) -> list[Tensor]:
        """Those in full precision, which the inner optimizer steps."""
        return list(self.optimizer.single_partition_of_fp32_groups)

    def give_weights_to_model(self) -> None:
        """Collective."""
        self.optimizer.update_lp_params()

    @contextmanager
    def weights_in_groups(self) -> Iterator[None]:
        yield

    def shards(self) -> Shards:
        zero = self.optimizer
        if zero.cpu_offload:
            yield from _whole_gradients(self.weights())
            return
        for index, parameters in enumerate(zero.params_in_partition):
            owners = iter(parameters)
            for shard in zero.averaged_gradients.get(index) or ():
                if not getattr(shard, "_zero_padding", False):
                    yield next(owners, None), shard

    def drop_gradients(self) -> None:
        """Takes DeepSpeed's own way out of an overflow, but leaves its loss scale alone. Local."""
        zero = self.optimizer
        with ExitStack() as undo:
            wrap_method(undo, zero, "_update_scale", lambda *_: None)
            self._feign_overflow(undo)
            zero.step()
        if not zero.overflow:
            raise InputError(f"DeepSpeed has not dropped the step; spikeguard needs {TESTED}")

    def _feign_overflow(self, undo: ExitStack) -> None:
        zero = self.optimizer
        undo.callback(setattr, zero, "check_grad_overflow", zero.check_grad_overflow)
        zero.check_grad_overflow = True
        wrap_method(undo, zero, "check_overflow", self._set_overflow)

    def _set_overflow(self, *_: object, **__: object) -> None:
        self.optimizer.overflow = True


class ZeroThree(Zero):
    needs = (
        "fp32_partitioned_groups_flat",
        "averaged_gradients",
        "fp16_groups",
        "offload_optimizer",
        "persistent_parameters",
        "invalidate_secondary_tensor",
        "_partition_all_parameters",
        "_reassign_or_swap_out_partitioned_parameters",
        "_set_fp32_optimizer_param_groups",
        "_clear_fp32_optimizer_param_groups",
        "_overflow_check_and_loss_scale_update",
        "_update_scale",
    )

    def weights(self) -> list[Tensor]:
        return list(self.optimizer.fp32_partitioned_groups_flat)

    def give_weights_to_model(self) -> None:
        zero = self.optimizer
        zero._partition_all_parameters()
        for index in range(len(zero.fp16_groups)):
            zero._reassign_or_swap_out_partitioned_parameters(index)
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
        zero.invalidate_secondary_tensor()

    @contextmanager
    def weights_in_groups(self) -> Iterator[None]:
        """Between its steps, the inner optimizer holds no parameters."""
        zero = self.optimizer
        if any(group["params"] for group in zero.optimizer.param_groups):
            yield
            return
        zero._set_fp32_optimizer_param_groups()
        try:
            yield
        finally:
            zero._clear_fp32_optimizer_param_groups()

    def shards(self) -> Shards:
        zero = self.optimizer
        if zero.offload_optimizer:
            yield from _whole_gradients(self.weights())
            return
        for index, parameters in enumerate(zero.fp16_groups):
            yield from zip(parameters, zero.averaged_gradients.get(index) or (), strict=False)

    def _feign_overflow(self, undo: ExitStack) -> None:
        wrap_method(
            undo, self.optimizer, "_overflow_check_and_loss_scale_update", self._set_overflow
        )


class ZeroOneForBfloat(Zero):
    """Stage 1 where bfloat16 weights have their gradients added up in float32."""

    needs = (
        "fp32_groups_flat_partition",
        "fp32_groups_gradient_flat_partition",
        "update_lp_params",
    )

    def weights(self) -> list[Tensor]:
        return list(self.optimizer.fp32_groups_flat_partition)

    def shards(self) -> Shards:
        return ((None, each) for each in self.optimizer.fp32_groups_gradient_flat_partition)

    def drop_gradients(self) -> None:
        self.optimizer.zero_grad()


def zero_of(engine: Any) -> Zero:
    kinds = {
        "DeepSpeedZeroOptimizer": Zero,
        "DeepSpeedZeroOptimizer_Stage3": ZeroThree,
        "BF16_Optimizer": ZeroOneForBfloat,
    }
    optimizer = engine.optimizer
    kind = kinds.get(type(optimizer).__name__)
    if is_of_class(engine, "PipelineEngine"):
        raise InputError("DeepSpeed's pipeline engine steps inside train_batch, before a verdict")
    if kind is None or not engine.zero_optimization():
        raise InputError(
            f"DeepSpeed is guarded with ZeRO, and this engine has {type(optimizer).__name__}; set "
            "zero_optimization.stage to 1, 2 or 3"
        )
    require_attributes(optimizer, kind.needs, TESTED)
    if getattr(optimizer, "swap_optimizer", False) or getattr(
        optimizer, "params_in_nvme_and_cpu", 0
    ):
        raise InputError('the guard cannot read what DeepSpeed offloads to NVMe; offload to "cpu"')
    if "muon" in type(optimizer.optimizer).__name__.lower():
        raise InputError("under Muon, DeepSpeed turns the gradients into updates before a verdict")
    return kind(optimizer)


def _whole_gradients(weights: list[Tensor]) -> Shards:
    return ((None, each.grad) for each in weights if each.grad is not None)
