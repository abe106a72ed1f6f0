"""The numbers that the optimizers were set up with, and how one is changed after a resume."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

# Their rate at any step is the first rate times a factor.
_PROPORTIONAL = {
    lr_scheduler.LambdaLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ConstantLR,
    lr_scheduler.LinearLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    lr_scheduler.SequentialLR,
    lr_scheduler.ChainedScheduler,
}


class Settings:
    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self._optimizers, self._schedulers = optimizers, schedulers

    def values(self) -> dict[str, float]:
        found = {}
        for name, (optimizer, index, key, place) in self._places().items():
            value = optimizer.param_groups[index][key]
            found[name] = float(value if place is None else value[place])
        return found

    def change(self, name: str, value: float) -> bool:
        optimizer, index, key, place = self._places()[name]
        group = optimizer.param_groups[index]
        if key == "initial_lr":
            return self._scale_schedule(optimizer, index, value)
        if key in ("max_lr", "min_lr", "base_momentum", "max_momentum"):
            return False
        # Other switches, such as amsgrad, need another state than the one that was saved.
        if isinstance(group[key], bool) and key not in ("maximize", "nesterov"):
            return False
        if place is None:
            _set(group, key, value)
        else:
            values = list(group[key])
            _set(values, place, value)
            group[key] = type(group[key])(values)
        return True

    def _places(self) -> dict[str, tuple[Optimizer, int, str, int | None]]:
        places: dict[str, tuple[Optimizer, int, str, int | None]] = {}
        for number, optimizer in enumerate(self._optimizers):
            of_optimizer = f" of optimizer {number}" if len(self._optimizers) > 1 else ""
            for index, group in enumerate(optimizer.param_groups):
                for key, value in group.items():
                    # Under a schedule the user's rate is kept as initial_lr.
                    if key == "params" or (key == "lr" and "initial_lr" in group):
                        continue
                    for place in _numbers_in(value):
                        label = "lr" if key == "initial_lr" else key
                        label += "" if place is None else f"[{place}]"
                        name = f"{label} of group {index}{of_optimizer}"
                        places[name] = optimizer, index, key, place
        return places

    def _scale_schedule(self, optimizer: Optimizer, index: int, rate: float) -> bool:
        group = optimizer.param_groups[index]
        outer = [each for each in self._schedulers if getattr(each, "optimizer", None) is optimizer]
        schedulers = [each for scheduler in outer for each in _with_inner(scheduler)]
        follows = (
            type(each) in _PROPORTIONAL and not getattr(each, "eta_min", 0) for each in schedulers
        )
        if not (schedulers and all(follows) and group["initial_lr"]):
            return False
        scaled = float(group["lr"]) / float(group["initial_lr"]) * rate
        _set(group, "lr", scaled)
        _set(group, "initial_lr", rate)
        for scheduler in schedulers:
            for key, value in (("base_lrs", rate), ("_last_lr", scaled)):
                if index < len(getattr(scheduler, key, ())):
                    _set(getattr(scheduler, key), index, value)
        return True


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, Real)


def _numbers_in(value: Any) -> list[int | None]:
    if type(value) in (tuple, list):
        return [place for place, each in enumerate(value[:4]) if _is_number(each)]
    return [None] if _is_number(value) else []


def _with_inner(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _with_inner(inner)


def _set(holder: Any, key: object, value: float) -> None:
    if isinstance(holder[key], Tensor):
        holder[key].fill_(value)
    elif isinstance(holder[key], bool):
        holder[key] = bool(value)
    else:
        is_whole = type(holder[key]) is int and value.is_integer()
        holder[key] = int(value) if is_whole else value
