"""The engine's BatchRunner, which its trials.hpp describes, for a loss function in PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import InputError, RankFailure
from .communicators import describe_error
from .guarded_model import GuardedModel
from .probing import Passes
from .roll_call import RollCall
from .samples import count_for_select, count_samples, own_containers, own_copy, select_samples
from .state import fsdp1

# Which batch (0 is the one in hand), micro-batch, places and factor.
Part = tuple[int, int, list[int], float]
Select = Callable[[Any, list[int]], Any]


class BatchRunner:
    def __init__(self, model: nn.Module, guarded: GuardedModel) -> None:
        self._model, self._guarded = model, guarded
        self.passes = Passes(model, guarded)
        self._roll_call = RollCall(model, guarded, self.passes.replicas)
        self._loss_of: Callable[[Any], Tensor] = _no_function
        self._select: Select | None = None
        self._items: Sequence[Any] = ()
        self._kept: dict[int, tuple[Callable[[Any], Tensor], Any]] = {}
        self._losses: list[Tensor] = []
        # Whether the function takes derivatives itself, as a gradient penalty does.
        self._needs_autograd: bool | None = None

    @contextmanager
    def holding(
        self, loss_of: Callable[[Any], Tensor], items: Sequence[Any], select: Select | None
    ) -> Iterator[None]:
        self._loss_of, self._items, self._select = loss_of, items, select
        try:
            yield
        finally:
            self._loss_of, self._items, self._losses = _no_function, (), []

    def micro_batches(self) -> int:
        return len(self._items)

    def size(self, micro_batch: int) -> int:
        return (count_for_select if self._select else count_samples)(self._items[micro_batch])

    def user_selects(self) -> bool:
        return self._select is not None

    def indices(self, micro_batch: int) -> list[int]:
        known = self._guarded.cursor.indices
        return [] if known is None else known.of_item(micro_batch)

    def keep(self, held: int, micro_batch: int) -> None:
        # With its function, since a loop may give each kind of batch its own.
        self._kept[held] = self._loss_of, own_copy(self._items[micro_batch])

    def train(self, parts: list[Part], probed: bool) -> str:
        def run_batch() -> None:
            self._losses = []
            for number, part in enumerate(parts, 1):
                with self.passes.unsynced() if number < len(parts) else nullcontext():
                    self._train_on(part, number == len(parts))

        with self._failing_together():
            origin = self.passes.run(run_batch, probed)
        if self._guarded.recovers:
            self._guarded.values.samples = self._losses
        return origin

    def trained_losses(self) -> list[list[float]]:
        return [self._guarded.values.read_all(each) for each in self._losses]

    def evaluate(self, part: Part) -> list[float] | None:
        with self._failing_together(), self.passes.unnoticed_by_replicas():
            try:
                losses: list[float] = self._forward_alone(part).reshape(-1).tolist()
            except Exception:
                if not part[2]:
                    raise
                return None
            finally:
                _reshard(self._model)
        return losses

    def _train_on(self, part: Part, is_last: bool) -> None:
        guarded, factor = self._guarded, part[3]
        with nullcontext() if self.passes.is_aside else self._roll_call.before_backward():
            losses = self._forward(part)
            if not losses.requires_grad:
                raise InputError("loss_of returned a tensor that has no gradient")
        loss = losses.mean() if losses.dim() > 0 else losses
        self._losses.append(losses.detach().reshape(-1))
        guarded.observe("loss", loss, factor)
        if len(self._items) > 1:
            loss = loss / len(self._items)
        if factor != 1:
            loss = loss * factor
        guarded.stack.backward(loss, is_last)

    def _forward(self, part: Part) -> Tensor:
        held, micro_batch, places, _ = part
        loss_of, batch = self._kept[held] if held else (self._loss_of, self._items[micro_batch])
        batch = own_containers(batch)
        if places and not (self._select or count_samples(batch)):
            raise InputError(f"a batch of type {type(batch).__name__} needs the argument select")
        if places:
            batch = (self._select or select_samples)(batch, places)
        count = len(places) or (0 if self._select else count_samples(batch))
        return _checked(loss_of(batch), count)

    def _forward_alone(self, part: Part) -> Tensor:
        generators = self._guarded.generators
        if not self._needs_autograd:
            state = generators.state() if self._needs_autograd is None else None
            try:
                with torch.no_grad():
                    losses = self._forward(part)
                self._needs_autograd = False
                return losses
            except RuntimeError:
                if state is None:
                    raise
                generators.restore(state)
        with self.passes.unsynced():
            losses = self._forward(part).detach()
        self._needs_autograd = True
        return losses

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._guarded.communicator.size == 1 or isinstance(error, RankFailure):
                raise
            try:
                self._guarded.run.fail(describe_error(error))
            except RankFailure as failure:
                raise failure from error


def _no_function(_: object) -> Tensor:
    raise AssertionError("no batch is in hand")


def _checked(losses: Any, count: int) -> Tensor:
    if not isinstance(losses, Tensor):
        raise InputError(f"loss_of returned {type(losses).__name__}, but must return a tensor")
    whole: Tensor = losses.full_tensor() if hasattr(losses, "full_tensor") else losses
    if whole.numel() == 1 or (whole.numel() == len(whole) > 0 and count in (0, len(whole))):
        return whole
    raise InputError(
        f"loss_of returned shape {tuple(whole.shape)}, but must return one number, or one for each "
        + (f"of the batch's {count} samples" if count else "sample")
        + "; if the samples are not the rows of the batch's first tensor, give select"
    )


def _reshard(model: nn.Module) -> None:
    """FSDP leaves its root gathered after a forward pass, for a backward one that will not come."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
    fsdp1.reshard(model)
