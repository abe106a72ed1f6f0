"""The engine's Gradients interface on the parameters of PyTorch optimizers."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import InputError
from .._scan import ScanResult, TensorList, combine
from .averaging import average_gradients
from .communicators import Communicator
from .modules import named_parameters

Placement = Literal["local", "replicated", "sharded"]


@dataclass
class _Group:
    """Parameters that are spread alike. `copies` ranks hold each element of a sharded one."""

    placement: Placement
    copies: int
    parameters: list[Tensor] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)

    def gradients(self, to_change: bool = False) -> TensorList:
        if to_change:
            for parameter in self.parameters:
                # Otherwise the change would go to a coalesced copy.
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
        return TensorList([parameter.grad for parameter in self.parameters])

    def share_of(self, result: ScanResult) -> ScanResult:
        first = result.first_non_finite
        return ScanResult(
            result.norm / math.sqrt(self.copies),
            result.non_finite,
            None if first is None else self.numbers[first],
        )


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

    def begin_check(self, scalars: Sequence[Tensor]) -> list[float]:
        """Scans the gradients, and fetches the scalars in the same wait for the device."""
        self._take_in_new_parameters()
        for parameter in self._distributed:
            grad = parameter.grad
            # Sequence parallelism leaves partial sums, whose norms say nothing.
            if grad is not None and grad.placements != parameter.placements:
                parameter.grad = grad.redistribute(placements=parameter.placements)
        self._scanned.clear()
        first = self._groups[0]
        result, values = first.gradients().scan_with(scalars)
        if len(self._groups_of(first.placement)) == 1:
            self._scanned[first.placement] = first.share_of(result)
        return values

    def let_go(self) -> None:
        """Keeps nothing of a check that would hold on to memory during the step."""

    def exist(self) -> bool:
        return any(each.grad is not None for each in self.named_parameters().values())

    def has(self, placement: Placement) -> bool:
        return not self.are_absent and bool(self._groups_of(placement))

    def scan(self, placement: Placement) -> ScanResult:
        if placement in self._scanned:
            return self._scanned.pop(placement)
        total = ScanResult(0.0, 0, None)
        for group in self._groups_of(placement):
            total = combine(total, group.share_of(group.gradients().scan()))
        return total

    def name(self, placement: Placement, number: int) -> str:
        return self._named[number][0]

    def norms(self) -> list[tuple[str, float]]:
        return [
            (self._named[number][0], norm)
            for group in self._groups
            for number, norm in zip(group.numbers, group.gradients().norms(), strict=True)
        ]

    def zero_non_finite(self, placement: Placement) -> None:
        self._scanned.clear()
        for group in self._groups_of(placement):
            group.gradients(to_change=True).zero_non_finite()

    def scale(self, placement: Placement, factor: float) -> None:
        self._scanned.clear()
        for group in self._groups_of(placement):
            group.gradients(to_change=True).scale(factor)

    def average(self) -> None:
        self._scanned.clear()
        average_gradients(self.parameters("local"), self._communicator)

    def _groups_of(self, placement: Placement) -> list[_Group]:
        return [group for group in self._groups if group.placement == placement]

    def _count_parameters(self) -> int:
        return sum(len(group["params"]) for each in self._optimizers for group in each.param_groups)

    def _take_in_new_parameters(self) -> None:
        if self._count_parameters() != self._count:
            self._sort_parameters()

    def _sort_parameters(self) -> None:
        self._count = self._count_parameters()
        optimized = {
            id(parameter): parameter
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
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
        self._distributed: list[Any] = [each for _, each in named if hasattr(each, "device_mesh")]

        wrapped = _spread_by_wrappers(self._model, self._communicator.size)
        groups: dict[tuple[Placement, int], _Group] = {}
        for number, (_, parameter) in enumerate(named):
            spread = self._spread(parameter, wrapped)
            group = groups.setdefault(spread, _Group(*spread))
            group.parameters.append(parameter)
            group.numbers.append(number)
        self._groups = list(groups.values())

    def _spread(
        self, parameter: Any, wrapped: dict[int, tuple[Placement, int]]
    ) -> tuple[Placement, int]:
        if hasattr(parameter, "device_mesh"):
            sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
            return "sharded", math.prod(size for size, each in sizes if each.is_replicate())
        if self._placement is not None:
            return self._placement, 1
        return wrapped.get(id(parameter), (self._otherwise, 1))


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
