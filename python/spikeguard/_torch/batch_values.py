"""A batch's numbers, which stay in their tensors until the check's one wait."""

from __future__ import annotations

from typing import Any, SupportsFloat

import torch
from torch import Tensor

from .._errors import InputError
from .tensors import plain

Number = Tensor | SupportsFloat

# As the engine's StepScan takes it.
Term = tuple[int, float, int, float, int]


class BatchValues:
    """Values are added, then `lay_out` lists their tensors, and `fill` takes what those held."""

    def __init__(self, signals: list[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(signals, 2)} | {"loss": 0}
        self.observed: list[tuple[str, Number, Number]] = []
        self.logged: list[tuple[str, Number]] = []
        # The losses of single samples.
        self.samples: list[Tensor] = []
        self.first_sample = 0
        self._taken: list[tuple[str, Number, Number]] = []
        # By the identity of a tensor: itself, its version, and where its elements lie.
        self._places: dict[int, tuple[Tensor, int, slice]] = {}
        self._values: list[float] = []

    def observe(self, signal: str, value: Number, weight: Number) -> None:
        if signal not in self._numbers:
            raise InputError(f"the signal {signal!r} is not named in the option signals")
        weight = _one_number("weight", weight, takes_share=False)
        self.observed.append((signal, _one_number(signal, value, takes_share=True), weight))

    def log(self, name: str, value: Number) -> None:
        self.logged.append((name, _one_number(name, value, takes_share=False)))

    def lay_out(self, settings: list[Tensor], device: torch.device) -> list[Tensor]:
        """Takes what was observed. `settings` are tensors such as rates, which `read` will give."""
        self._taken, self.observed = self.observed, []
        numbers = [each for _, *pair in self._taken for each in pair]
        numbers += [each for _, each in self.logged]
        self._places, self._values = {}, []
        fetched: list[Tensor] = []
        size = 0
        for tensors in ([*numbers, *settings], self.samples):
            self.first_sample = size
            for tensor in tensors:
                if not isinstance(tensor, Tensor) or id(tensor) in self._places:
                    continue
                # The host reads its own, and then the device holds all that a tally needs.
                if tensor.is_cpu and device.type != "cpu" and tensors is not self.samples:
                    continue
                fetched.append(_readable(tensor))
                place = slice(size, size := size + tensor.numel())
                self._places[id(tensor)] = tensor, _version_of(tensor), place
        self.samples = []
        return fetched

    def terms(self) -> list[Term]:
        return [
            (self._numbers[signal], *self._operand(value), *self._operand(weight))
            for signal, value, weight in self._taken
        ]

    def fill(self, values: list[float]) -> list[tuple[str, float, float]]:
        """Returns the observations."""
        self._values = values
        taken, self._taken = self._taken, []
        return [(signal, self.read(value), self.read(weight)) for signal, value, weight in taken]

    def take_logged(self) -> list[tuple[str, float]]:
        logged, self.logged = self.logged, []
        return [(name, self.read(value)) for name, value in logged]

    def read(self, number: Number) -> float:
        return self.read_all(number)[0] if isinstance(number, Tensor) else float(number)

    def read_all(self, tensor: Tensor) -> list[float]:
        """It waits only for one that was not fetched, or has changed since."""
        _, version, place = self._places.get(id(tensor), (None, -1, slice(0)))
        if self._values and version == _version_of(tensor):
            return self._values[place]
        return [float(each) for each in tensor.reshape(-1).tolist()]

    def _operand(self, number: Number) -> tuple[float, int]:
        known = self._places.get(id(number))
        return (float(number), -1) if known is None else (0.0, known[2].start)


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _readable(tensor: Tensor) -> Tensor:
    is_plain = type(tensor) is Tensor and tensor.is_floating_point() and tensor.element_size() > 1
    return (tensor if is_plain else plain(tensor)).contiguous()


def _one_number(name: str, value: Any, takes_share: bool) -> Number:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise InputError(f"{name} has shape {tuple(value.shape)}, but must be one number")
        if value.is_complex():
            raise InputError(f"{name} is complex, but must be a real number")
        if hasattr(value, "full_tensor"):
            value = _whole(value.detach(), takes_share)
        # A copy, since the caller may go on to add to it in place.
        copy: Tensor = value.detach().clone()
        return copy
    if not isinstance(value, SupportsFloat):
        raise InputError(f"{name} is {value!r}, but must be a number or a tensor")
    return float(value)


def _whole(value: Any, takes_share: bool) -> Tensor:
    """Of a DTensor. The verdict's own mean over the ranks completes a pending sum or mean."""
    factor = 1
    for size, placement in zip(value.device_mesh.shape, value.placements, strict=True):
        is_pending = takes_share and type(placement).__name__ == "Partial"
        if is_pending and placement.reduce_op in ("sum", "avg"):
            factor *= size if placement.reduce_op == "sum" else 1
        elif not placement.is_replicate():
            whole: Tensor = value.full_tensor()
            return whole
    return torch.mul(value.to_local(), factor)
