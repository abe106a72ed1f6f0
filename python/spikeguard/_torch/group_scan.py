"""All that a verdict needs from a device, in one wait."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from .._scan import ScanResult, TensorList, combine, extension, thread_count, views_of
from .tensors import elements_of

if TYPE_CHECKING:
    from .._scanner import StepScan


class GroupScan:
    """The engine's StepScan: gradients in groups, and tensors whose values are wanted.

    A group is a count of tensors, the number of their placement, and how many ranks hold each
    element.
    """

    def __init__(self) -> None:
        self._scan: StepScan | None = None
        self.let_go()

    def let_go(self) -> None:
        self._gradients: TensorList | None = None
        self._groups: list[tuple[int, int, int]] = []
        self._fetched: list[Tensor] = []
        self._others: dict[int, tuple[float, int]] = {}
        self._fetches_all = False

    @property
    def engine(self) -> StepScan:
        if self._scan is None:
            self._scan = extension().StepScan()
        return self._scan

    @property
    def reads_all(self) -> bool:
        """Whether the engine's kernels reach all tensors of this scan, as they are."""
        return self._fetches_all and self._gradients is not None and self._gradients.is_direct

    def start(
        self, gradients: TensorList, groups: list[tuple[int, int, int]], fetched: list[Tensor]
    ) -> None:
        self._gradients, self._groups, self._fetched = gradients, groups, fetched
        views = views_of(fetched)
        self._fetches_all = not views.refused()
        self.engine.set_threads(thread_count(None))
        self.engine.start(gradients.views, groups, views if self._fetches_all else views_of([]))

    def finish(self) -> list[float]:
        """The elements of the fetched tensors, one after another."""
        assert self._gradients is not None
        self.engine.finish()
        self._others = self._gradients.measure_others()
        if self._fetches_all:
            return self.engine.values()
        return elements_of(self._fetched)

    def result(self, placement: int) -> ScanResult:
        """Its `first_non_finite` counts through all groups."""
        result, first = ScanResult(*self.engine.result(placement)), 0
        for size, placed, copies in self._groups if self._others else ():
            for index in range(first, first + size) if placed == placement else ():
                norm, count = self._others.get(index, (0.0, 0))
                share = ScanResult(norm / math.sqrt(copies), count, index if count else None)
                result = combine(result, share)
            first += size
        return result
