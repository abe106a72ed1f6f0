"""Everything that holds a part of a run's state: what each gives, and how it takes that back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._errors import InputError
from ..data import Cursor
from ..modules import named_parameters, unwrapped
from ..non_finite_state import live_buffers
from ..undo import Buffers
from . import fsdp1
from .optimizers import Group, OptimizerState
from .outline import Split, local_memory, place_of

Scope = Literal["all", "rest", "trained", "portable"]
"""As in the engine's training_state.hpp. `portable` is `all` in a form for any rank count."""

OUTSIDE = "outside_the_model"


# What schedulers set in a parameter group. Other keys may be the optimizer's own state.
_SCHEDULED = ("lr", "initial_lr", "momentum", "betas", "weight_decay")


@dataclass
class WeightView:
    """Stands in for the model's `state_dict`, where other or fewer tensors are to be kept."""

    tensors: dict[str, Tensor]
    # Collective. Makes the model follow the tensors, after they were changed.
    give_to_model: Callable[[], None] = lambda: None
    # While it is open, the optimizers hold the tensors.
    in_groups: Callable[[], AbstractContextManager[None]] = nullcontext


class Holders:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        scalers: Sequence[Any],
        extra_state: Mapping[str, Any],
        buffers: Buffers,
        cursor: Cursor,
        weights: WeightView | None = None,
    ) -> None:
        self.model, self.extra_state = unwrapped(model), extra_state
        self.steppers, self._scalers = [*schedulers, *scalers], scalers
        self.weights = weights
        self.in_groups = weights.in_groups if weights else nullcontext
        self.buffers, self.cursor = buffers, cursor
        self.optimizers = {
            f"optimizer_{number}" if number else "optimizer": OptimizerState(each, self._name_of)
            for number, each in enumerate(optimizers)
        }
        self.is_fsdp1 = bool(fsdp1.units_of(model))
        # FSDP shows other objects under the same names at times, so a name is given once.
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._given_flags = {name: each.requires_grad for name, each in self._in_modules().items()}

    def parameters(self) -> dict[str, Tensor]:
        """By name: those of the model and of extra modules, and all that an optimizer holds."""
        groups = (
            group for each in self.optimizers.values() for group in each.optimizer.param_groups
        )
        held = {self._name_of(each): each for group in groups for each in group["params"]}
        return self._in_modules() | held

    def outside_parameters(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.parameters().items() if name.startswith(OUTSIDE)}

    def frozen_places(self) -> set[tuple[object, ...]]:
        return _places_of(each for each in self.parameters().values() if not each.requires_grad)

    def split(self, scope: Scope) -> tuple[dict[str, Any], Split]:
        """The outline of each part, and the tensors of all. Collective for portable FSDP1."""
        with self.in_groups():
            parts = {} if scope == "rest" else self._trained_parts(scope == "portable")
            if scope != "trained":
                parts |= self._other_parts()
        split = Split()
        outlines = {name: split.outline_of(part, (name,)) for name, part in parts.items()}

        parameters = _places_of(self.parameters().values())
        buffers = _places_of(live_buffers(self.model).values())
        # Another holder's tensors may be anybody's, such as a replay buffer's views of the data.
        owning = (nn.Module, Optimizer)
        owners = [name for name, each in self.extra_state.items() if isinstance(each, owning)]
        for entry in split.entries.values():
            (part, *rest), place = entry.paths[0], place_of(entry.local)
            is_weight = part == "model" and not any(key.endswith("_extra_state") for key in rest)
            entry.is_trained = (
                part in self.optimizers
                or (entry.local.numel() > 0 and place in parameters)
                or (is_weight and place not in buffers)
            )
            entry.is_restored_in_place = (
                entry.is_trained
                or place in buffers
                or (part == "extra_state" and rest[0] in owners)
            )
        return outlines, split

    def begin_load(self, outlines: dict[str, Any]) -> None:
        """Refuses another set of holders, and gives the optimizers the saved groups."""
        if (len(outlines["groups"]), len(outlines["steppers"])) != (
            len(self.optimizers),
            len(self.steppers),
        ):
            raise InputError("it holds other optimizers, schedulers or scalers")
        for name in outlines["extra_state"].keys() - self.extra_state.keys():
            raise InputError(f"it holds the extra_state {name!r}, which this run does not give")
        parameters = self.parameters()
        for each, groups in zip(self.optimizers.values(), outlines["groups"], strict=True):
            # FSDP's flat parameters have no names that hold on another rank count.
            each.begin_load(None if self.is_fsdp1 else [g["params"] for g in groups], parameters)

    @torch.no_grad()
    def load(self, parts: dict[str, Any], is_portable: bool, in_place: bool) -> None:
        """`in_place` is that of the engine's `load_snapshot`."""
        saved_groups = parts["groups"]
        if in_place:
            pairs = zip(self.optimizers.values(), saved_groups, strict=True)
            saved_groups = [_with_present_schedule(each.optimizer, saved) for each, saved in pairs]
        if "model" in parts:
            self._load_trained(parts, is_portable, not in_place)
        for each, groups in zip(self.optimizers.values(), saved_groups, strict=True):
            each.finish_load(groups)
        parameters = self.parameters()
        for name, value in parts[OUTSIDE].items():
            parameters[f"{OUTSIDE}.{name}"].copy_(value)
        for name, given in () if self.is_fsdp1 or in_place else self._given_flags.items():
            if name in parameters:
                parameters[name].requires_grad_(parts["requires_grad"].get(name, given))
        self.buffers.load_named(parts["buffers"])
        for holder, state in zip(self.steppers, parts["steppers"], strict=True):
            if not in_place or holder in self._scalers:
                holder.load_state_dict(state)
        for name, state in parts["extra_state"].items():
            self.extra_state[name].load_state_dict(state)

    def _trained_parts(self, is_portable: bool) -> dict[str, Any]:
        if self.is_fsdp1 and is_portable:
            with fsdp1.named_shards(self.model):
                parts = {"model": self.model.state_dict()}
            for name, each in self.optimizers.items():
                parts[name] = fsdp1.optimizer_shards(self.model, each.optimizer)
            return parts
        if self.weights is not None:
            weights = {name: each.detach() for name, each in self.weights.tensors.items()}
        else:
            weights = fsdp1.local_weights(self.model) if self.is_fsdp1 else self.model.state_dict()
        return {"model": weights} | {name: each.state() for name, each in self.optimizers.items()}

    def _load_trained(self, parts: dict[str, Any], is_portable: bool, is_strict: bool) -> None:
        if self.weights is not None:
            for name, weight in self.weights.tensors.items():
                weight.copy_(parts["model"][name])
            self.weights.give_to_model()
        elif self.is_fsdp1 and not is_portable:
            for name, weight in fsdp1.local_weights(self.model).items():
                weight.copy_(parts["model"][name])
        else:
            with fsdp1.named_shards(self.model) if self.is_fsdp1 else nullcontext():
                self.model.load_state_dict(
                    parts["model"], **({} if is_strict else {"strict": False})
                )
        for name, each in self.optimizers.items():
            if self.is_fsdp1 and is_portable:
                fsdp1.load_optimizer_shards(self.model, each.optimizer, parts[name])
            else:
                each.load(parts[name])

    def _other_parts(self) -> dict[str, Any]:
        outside = self.outside_parameters()
        return {
            OUTSIDE: {name.partition(".")[2]: each for name, each in outside.items()},
            "groups": [each.groups() for each in self.optimizers.values()],
            # Only what the run has changed, so that a layer can be frozen for a restart.
            "requires_grad": {
                name: each.requires_grad
                for name, each in self._in_modules().items()
                if each.requires_grad != self._given_flags.get(name)
            },
            "buffers": live_buffers(self.model),
            "steppers": [each.state_dict() for each in self.steppers],
            "extra_state": {name: each.state_dict() for name, each in self.extra_state.items()},
            "data": self.cursor.state(),
        }

    def _in_modules(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = dict(
            self.weights.tensors if self.weights else named_parameters(self.model)
        )
        for name, holder in self.extra_state.items():
            if isinstance(holder, nn.Module):
                named |= {
                    f"extra_state.{name}.{key}": each for key, each in named_parameters(holder)
                }
        return named

    def _name_of(self, parameter: Tensor) -> str:
        if id(parameter) not in self._names:
            for name, each in self._in_modules().items():
                self._names.setdefault(id(each), (name, each))
        if id(parameter) not in self._names:
            groups = (g for each in self.optimizers.values() for g in each.optimizer.param_groups)
            held = (each for group in groups for each in group["params"])
            outside = [
                id(each)
                for each in held
                if self._names.get(id(each), (OUTSIDE,))[0].startswith(OUTSIDE)
            ]
            self._names[id(parameter)] = f"{OUTSIDE}.{outside.index(id(parameter))}", parameter
        return self._names[id(parameter)][0]


def _with_present_schedule(optimizer: Optimizer, saved: list[Group]) -> list[Group]:
    return [
        then | {key: now[key] for key in _SCHEDULED if key in now}
        for then, now in zip(saved, optimizer.param_groups, strict=True)
    ]


def _places_of(tensors: Any) -> set[tuple[object, ...]]:
    usable = (each for each in tensors if each is not None and not nn.parameter.is_lazy(each))
    return {place_of(memory) for memory in map(local_memory, usable) if memory is not None}
