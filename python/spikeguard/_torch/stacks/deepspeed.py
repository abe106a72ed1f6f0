"""A DeepSpeed engine, which has its own gradients, loss scale, accumulation and step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..._errors import InputError
from ..._scan import ScanResult, TensorList
from ..communicators import Communicator
from ..gradients import Gradients, Placement
from ..group_scan import GroupScan
from ..modules import named_parameters
from ..state.holders import WeightView
from ..wrapping import require_attributes, wrap_method
from .plain import Stack
from .zero import TESTED, Zero, zero_of

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class DeepSpeedStack(Stack):
    def __init__(self, engine: Any, optimizers: Sequence[Any]) -> None:
        private = ("micro_steps", "_step_applied", "_is_gradient_accumulation_boundary")
        require_attributes(engine, (*_COUNTERS, *private), TESTED)
        self._engine, self._zero = engine, zero_of(engine)
        if not getattr(engine, "managed_gradient_accumulation", lambda: True)():
            raise InputError(
                "without managed_gradient_accumulation, DeepSpeed reduces the gradients only "
                "inside its step, too late for a verdict; set that to true"
            )
        super().__init__(engine.module, [engine.optimizer.optimizer], None)
        self.scaler = _LossScale(engine.optimizer)
        self.schedulers = [_Numbers(engine, _COUNTERS)]
        self.schedulers += [] if engine.lr_scheduler is None else [engine.lr_scheduler]
        named = enumerate(self._zero.weights())
        self.weights = WeightView(
            {f"partition_{number}": each for number, each in named},
            self._zero.give_weights_to_model,
            self._zero.weights_in_groups,
        )
        self.why_not_check = "DeepSpeed's step belongs to the guard"
        # Its gradients stay multiplied by the loss scale, which a tally does not know.
        self.can_be_tallied = False
        self._accelerate = getattr(optimizers[0], "gradient_state", None)
        self._engine_step = engine.step
        self._is_step_held = self._has_stepped = False
        self._boundary = ExitStack()

    def gradients(
        self, communicator: Communicator, placement: Placement | None, otherwise: Placement
    ) -> Gradients:
        assert self.weights is not None
        return _ZeroGradients(self._zero, self.model, self.weights, self.scaler)

    def take_over(self, undo: ExitStack) -> None:
        wrap_method(undo, self._engine, "step", partial(_hold_step, weakref.ref(self)))

    def accumulation(self) -> int:
        return int(self._engine.gradient_accumulation_steps())

    def ends_batch_with(self, loader: object) -> bool:
        return self._accelerate is not None and hasattr(loader, "end_of_dataloader")

    def takes_micro_batch(self) -> bool:
        self._is_step_held = False
        if self._engine.is_gradient_accumulation_boundary():
            return False
        self._engine_step()
        return True

    def backward(self, loss: Tensor, is_last: bool) -> None:
        engine, name = self._engine, "_is_gradient_accumulation_boundary"
        self._boundary.callback(setattr, engine, name, getattr(engine, name))
        engine.set_gradient_accumulation_boundary(is_last)
        engine.backward(loss, scale_wrt_gas=False)

    def step(self, evaluate: Callable[[], float] | None) -> None:
        self._engine_step()
        self._has_stepped = True
        self._end_batch()

    def clear_gradients(self) -> None:
        if not self._has_stepped:
            self._zero.drop_gradients()
        self._has_stepped = False

    def show_step(self, counts: bool) -> None:
        # Transformers reads it before it steps a schedule of its own.
        self._engine.optimizer.overflow = not counts

    def end_without_step(self, is_overflow: bool) -> None:
        engine = self._engine
        engine._step_applied, engine.losses = False, None
        engine.skipped_steps += 1
        if is_overflow:
            engine.global_steps += 1
            engine.global_samples += engine.train_batch_size()
        self._end_batch()

    def _end_batch(self) -> None:
        self._is_step_held = False
        self._boundary.close()
        self._engine.micro_steps += -self._engine.micro_steps % self.accumulation()


def _hold_step(
    reference: weakref.ref[DeepSpeedStack], step: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Accelerate steps the engine inside its `backward`, so that waits for the verdict."""
    stack = reference()
    if stack is None:
        return step(*args, **kwargs)
    if stack._is_step_held:
        raise InputError(
            "the engine was stepped twice with no verdict between; call guard.step(loss) after "
            "each backward pass, in place of engine.step()"
        )
    stack._is_step_held = True
    return None


class _Numbers:
    """Some attributes of an object, as a holder of state."""

    def __init__(self, owner: object, names: Sequence[str]) -> None:
        self._owner, self._names = owner, names

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self._owner, name, value)

    def step(self) -> None:
        """As one of the schedulers. The engine counts by itself."""


class _LossScale:
    """What `LossScaler` is for a GradScaler. DeepSpeed unscales inside its step."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._own = optimizer, getattr(optimizer, "loss_scaler", None)
        fields = vars(self._own) if self._own else {}
        self.scaler = _Numbers(self._own, [key for key in fields if isinstance(fields[key], Real)])
        self.switched_off = nullcontext

    def scale(self) -> float:
        return float(self._optimizer.loss_scale) if self._own else 1.0

    def unscale(self) -> None:
        pass

    def settings(self) -> list[Tensor]:
        return []

    def can_back_off(self, read: Callable[[Tensor], float]) -> bool:
        own: Any = self._own
        return bool(getattr(own, "dynamic", False) and own.cur_scale > own.min_scale)

    def update(self, overflow: bool) -> None:
        if overflow:
            self._optimizer._update_scale(True)


class _ZeroGradients(Gradients):
    """This rank's shards of the averaged gradient, which stay multiplied by the loss scale."""

    def __init__(self, zero: Zero, model: Any, weights: WeightView, scale: _LossScale) -> None:
        self._zero, self._weights, self._scale = zero, weights, scale
        self._names = {id(each): name for name, each in named_parameters(model)}
        self._owners: list[str] = []
        self._shards: list[Tensor] = []
        self._result: ScanResult | None = None
        self.are_absent, self.group_scan = False, GroupScan()

    def parameters(self, placement: Placement) -> list[Tensor]:
        return []

    def other_parameters(self) -> list[Tensor]:
        return []

    def named_parameters(self) -> dict[str, Tensor]:
        return dict(self._weights.tensors)

    def exist(self) -> bool:
        return any(True for _ in self._zero.shards())

    def any_gradient(self) -> None:
        """None is a parameter's own."""

    def device(self) -> torch.device:
        return next(iter(self._weights.tensors.values())).device

    def begin_check(self, fetched: list[Tensor], reads_gradients: bool) -> None:
        found = list(self._zero.shards())
        self._owners = [self._names.get(id(owner), "a partition of ZeRO") for owner, _ in found]
        self._shards = [shard for _, shard in found]
        self.group_scan.start(TensorList(self._shards), [(len(found), 0, 1)], fetched)

    def end_check(self) -> list[float]:
        values = self.group_scan.finish()
        self._result = self.group_scan.result(0)
        return values

    def let_go(self) -> None:
        self._shards, self._result = [], None
        self.group_scan.let_go()

    def has(self, placement: Placement) -> bool:
        return placement == "sharded"

    def scan(self, placement: Placement) -> ScanResult:
        result = self._result or TensorList(self._shards).scan()
        return result._replace(norm=result.norm / self._scale.scale())

    def name(self, placement: Placement, number: int) -> str:
        return self._owners[number]

    def norms(self) -> list[tuple[str, float]]:
        norms = (each / self._scale.scale() for each in TensorList(self._shards).norms())
        return list(zip(self._owners, norms, strict=True))

    def zero_non_finite(self, placement: Placement) -> None:
        self._result = None
        TensorList(self._shards).zero_non_finite()

    def scale(self, placement: Placement, factor: float) -> None:
        self._result = None
        TensorList(self._shards).scale(factor)
