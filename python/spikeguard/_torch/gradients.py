"""The engine's Gradients interface on the parameters of PyTorch optimizers."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import is_not
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import InputError
from .._scan import ScanResult, TensorList
from .averaging import Averaging
from .communicators import Communicator
from .group_scan import GroupScan
from .modules import named_parameters

Placement = Literal["local", "replicated", "sharded"]
_NUMBERS = {name: number for number, name in enumerate(get_args(Placement))}


@dataclass
class _Group:
    """Parameters that are spread alike. `copies` ranks hold each element of a sharded one."""

    placement: Placement
    copies: int
    parameters: list[Tensor] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)


class Gradients:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        communicator: Communicator,
        placement: Placement | None,
        otherwise: Placement,
    ) -> None:
        """Without a `placement`, it is what a wrapper such as DDP implies, or else `otherwise`."""
        if placement is not None and placement not in get_args(Placement):
            raise InputError(
                f"gradients is {placement!r}, but must be local, replicated or sharded"
            )
        self._model, self._optimizers = model, optimizers
        self._communicator, self._placement, self._otherwise = communicator, placement, otherwise
        self.group_scan, self.averaging = GroupScan(), Averaging(communicator)
        # Of the check in hand: all gradients, and what is known of them and not yet asked for.
        self._listed: TensorList | None = None
        self._scanned: dict[Placement, ScanResult] = {}
        # Set for a pass that was not meant to make any, so that its zeros are not judged.
        self.are_absent = False
        self._sort_parameters()

    def parameters(self, placement: Placement) -> list[Tensor]:
        return [each for group in self._groups_of(placement) for each in group.parameters]

    def named_parameters(self) -> dict[str, Tensor]:
        """All that the optimizers hold."""
        self._take_in_new_parameters()
        return dict(self._named)

    def other_parameters(self) -> list[Tensor]:
        """Those that no optimizer holds, such as frozen ones, and no wrapper keeps equal."""
        optimized = {id(each) for group in self._groups for each in group.parameters}
        wrapped = _spread_by_wrappers(self._model, self._communicator.size)
        return [
            each
            for each in self._model.parameters()
            # A subclass, such as a quantised or lazy weight, may mean something else by its memory.
            if type(each) is nn.Parameter
            and not (id(each) in optimized or each.is_meta or each.is_quantized)
            and self._spread(each, wrapped)[0] == "local"
        ]

    def device(self) -> torch.device:
        return self._named[0][1].device

    def begin_check(self, fetched: list[Tensor], reads_gradients: bool) -> None:
        """Queues the scan of all gradients, and the fetching of these tensors' values."""
        self._take_in_new_parameters()
        self.let_go()
        self._reduce_partial_sums()
        groups = self._groups if reads_gradients else []
        listed = _list_gradients(groups)
        self._listed = listed if reads_gradients else None
        self.group_scan.start(listed, _layout_of(groups), fetched)

    def end_check(self) -> list[float]:
        """Waits, and returns those values."""
        values = self.group_scan.finish()
        if self._listed is not None:
            self._scanned = {each: self._result_of(each, self._groups) for each in self._placements}
        return values

    def let_go(self) -> None:
        """Keeps nothing of a check that would hold on to memory during the step."""
        self._listed, self._scanned = None, {}
        self.group_scan.let_go()

    def exist(self) -> bool:
        self._take_in_new_parameters()
        return self.any_gradient() is not None

    def any_gradient(self) -> Tensor | None:
        return next((each.grad for _, each in self._named if each.grad is not None), None)

    def has(self, placement: Placement) -> bool:
        return not self.are_absent and placement in self._placements

    def scan(self, placement: Placement) -> ScanResult:
        if placement in self._scanned:
            return self._scanned.pop(placement)
        groups = self._groups_of(placement)
        listed = _list_gradients(groups)
        self.group_scan.start(listed, _layout_of(groups), [])
        self.group_scan.finish()
        return self._result_of(placement, groups)

    def name(self, placement: Placement, number: int) -> str:
        return self._named[number][0]

    def norms(self) -> list[tuple[str, float]]:
        numbers = (number for group in self._groups for number in group.numbers)
        norms = _list_gradients(self._groups).norms()
        return [(self._named[each][0], norm) for each, norm in zip(numbers, norms, strict=True)]

    def zero_non_finite(self, placement: Placement) -> None:
        self._to_change(placement).zero_non_finite()

    def scale(self, placement: Placement, factor: float) -> None:
        self._to_change(placement).scale(factor)

    def are_as_before(self) -> bool:
        self._take_in_new_parameters()
        return self.averaging.as_before(self.parameters("local"))

    def average(self) -> None:
        self.let_go()
        self.averaging.average(self.parameters("local"))

    def _result_of(self, placement: Placement, groups: list[_Group]) -> ScanResult:
        result = self.group_scan.result(_NUMBERS[placement])
        if result.first_non_finite is None:
            return result
        numbers = [number for group in groups for number in group.numbers]
        return result._replace(first_non_finite=numbers[result.first_non_finite])

    def _to_change(self, placement: Placement) -> TensorList:
        self._scanned.clear()
        if self._listed is not None and self._listed.is_direct and len(self._placements) == 1:
            return self._listed
        for parameter in self.parameters(placement):
            # Otherwise the change would go to a coalesced copy.
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        return _list_gradients(self._groups_of(placement))

    def _reduce_partial_sums(self) -> None:
        """Sequence parallelism leaves such sums, whose norms say nothing."""
        for parameter, placements in self._distributed:
            grad = parameter.grad
            if grad is not None and grad._spec.placements != placements:
                parameter.grad = grad.redistribute(placements=placements)

    def _groups_of(self, placement: Placement) -> list[_Group]:
        return [group for group in self._groups if group.placement == placement]

    def _optimized(self) -> list[Tensor]:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return list(chain.from_iterable(group["params"] for group in groups))

    def _take_in_new_parameters(self) -> None:
        present = self._optimized()
        if len(present) != len(self._sorted) or any(map(is_not, present, self._sorted)):
            self._sort_parameters()

    def _sort_parameters(self) -> None:
        self._sorted = self._optimized()
        optimized = {id(each): each for each in self._sorted}
        if not optimized:
            raise InputError("the optimizer has no parameters")
        named: list[tuple[str, Tensor]] = [
            (name, optimized.pop(id(each)))
            for name, each in named_parameters(self._model)
            if id(each) in optimized
        ]
        named += [
            (f"parameter {index} outside the model", parameter)
            for index, parameter in enumerate(optimized.values())
        ]
        self._named = named
        self._distributed: list[tuple[Any, Any]] = [
            (each, each.placements) for _, each in named if hasattr(each, "placements")
        ]

        wrapped = _spread_by_wrappers(self._model, self._communicator.size)
        groups: dict[tuple[Placement, int], _Group] = {}
        for number, (_, parameter) in enumerate(named):
            spread = self._spread(parameter, wrapped)
            group = groups.setdefault(spread, _Group(*spread))
            group.parameters.append(parameter)
            group.numbers.append(number)
        self._groups = list(groups.values())
        self._placements = {group.placement for group in self._groups}

    def _spread(
        self, parameter: Any, wrapped: dict[int, tuple[Placement, int]]
    ) -> tuple[Placement, int]:
        if hasattr(parameter, "device_mesh"):
            sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
            return "sharded", math.prod(size for size, each in sizes if each.is_replicate())
        if self._placement is not None:
            return self._placement, 1
        return wrapped.get(id(parameter), (self._otherwise, 1))


def _list_gradients(groups: list[_Group]) -> TensorList:
    return TensorList([each.grad for group in groups for each in group.parameters])


def _layout_of(groups: list[_Group]) -> list[tuple[int, int, int]]:
    return [(len(each.parameters), _NUMBERS[each.placement], each.copies) for each in groups]


def _spread_by_wrappers(model: nn.Module, ranks: int) -> dict[int, tuple[Placement, int]]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    spreads: dict[int, tuple[Placement, int]] = {}
    for module in model.modules():
        spread: tuple[Placement, int]
        if isinstance(module, nn.parallel.DistributedDataParallel):
            # Pipeline stages each have a DDP group of their own.
            copies = module.process_group.size()
            spread = ("replicated", 1) if copies == ranks else ("sharded", copies)
        elif fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
            whole = module.sharding_strategy == fsdp.ShardingStrategy.NO_SHARD
            spread = ("sharded", ranks if whole else max(1, ranks // module.world_size))
        else:
            continue
        spreads.update((id(parameter), spread) for parameter in module.parameters())
    return spreads
