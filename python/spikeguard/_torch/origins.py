"""Follows each NaN and infinity from the operator that made it to wherever it spreads."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from .._finding import Finding
from .._scan import TensorList
from .tensors import plain

_INDICES_SHOWN = 3


class Worst(IntEnum):
    """The worst value in a tensor."""

    FINITE = 0
    MINUS_INFINITY = 1
    INFINITY = 2
    NAN = 3


@dataclass(frozen=True)
class Origin:
    finding: Finding
    worst: Worst
    deliberate: bool = False
    """The code spelt the value out, as it does for a mask."""

    @property
    def may_be_mask(self) -> bool:
        held = self.finding.operator is None and self.worst == Worst.MINUS_INFINITY
        return held or (self.deliberate and self.worst != Worst.NAN)


def worst_in(tensor: Tensor) -> Worst:
    if tensor.is_meta or TensorList([tensor]).scan().non_finite == 0:
        return Worst.FINITE
    values = plain(tensor)
    if values.isnan().any():
        return Worst.NAN
    return Worst.INFINITY if values.isposinf().any() else Worst.MINUS_INFINITY


def first_indices(tensor: Tensor, worst: Worst) -> list[tuple[int, ...]]:
    values = plain(tensor)
    if values.shape != tensor.shape:
        return []
    hits = values.isnan() if worst == Worst.NAN else values.isinf()
    places = hits.reshape(-1).nonzero()[:_INDICES_SHOWN, 0].tolist()
    return [_unravel(place, tensor.shape) for place in places]


class Origins:
    """Origins by memory, so that views share them and they end with it."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[object, Origin] = weakref.WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Origin | None:
        return self._by_storage.get(storage_of(tensor))

    def set(self, tensor: Tensor, origin: Origin) -> None:
        self._by_storage[storage_of(tensor)] = origin


def storage_of(tensor: Tensor) -> object:
    if tensor.layout != torch.strided or hasattr(tensor, "to_local"):
        tensor = plain(tensor)
    return tensor.untyped_storage()


def blame(
    operator: str, worst: Worst, inputs: Iterable[Origin], born_here: Callable[[], Origin]
) -> Origin:
    """Whether an operator's non-finite output comes from one of its inputs, or from itself."""
    suspects = list(inputs)
    if worst == Worst.NAN:
        # A mask is not at fault for what is done with it, and a softmax takes any -inf as one.
        takes_masks = "softmax" in operator or "attention" in operator
        suspects = [
            each
            for each in suspects
            if each.worst == Worst.NAN
            or not (each.deliberate or (takes_masks and each.worst == Worst.MINUS_INFINITY))
        ]
    else:
        suspects = [each for each in suspects if each.worst != Worst.NAN] or suspects
    return max(suspects, key=lambda each: (not each.may_be_mask, each.worst), default=None) or (
        born_here()
    )


def _unravel(place: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        place, rest = divmod(place, size)
        index.append(rest)
    return tuple(reversed(index))
