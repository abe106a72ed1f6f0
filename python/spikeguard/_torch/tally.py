"""The engine's Tallier, which its tally.hpp describes, for PyTorch on a device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._scan import views_of

if TYPE_CHECKING:
    from .guarded_model import GuardedModel


class Tallier:
    def __init__(self, guarded: GuardedModel) -> None:
        self._guarded = guarded
        self._sums = self._is_held = torch.empty(0)
        self._has_queued_step = False

    def applies(self) -> bool:
        guarded = self._guarded
        if not (guarded.is_on_a_device() and guarded.stack.can_be_tallied):
            return False
        communicator, gradients = guarded.communicator, guarded.gradients
        can_sum = communicator.size == 1 or communicator.sums_on(gradients.device())
        return can_sum and not gradients.are_absent

    def begin(self, forecast: bytes, slots: int) -> bool:
        guarded = self._guarded
        scan, values = guarded.gradients.group_scan, guarded.values
        outputs = views_of(self._outputs(slots))
        self._has_queued_step = False
        guarded.begin_reading()
        if not scan.reads_all or outputs.refused():
            return False
        if not scan.engine.add_up(forecast, values.terms(), values.first_sample, outputs):
            return False
        if guarded.communicator.size > 1:
            guarded.communicator.sum_tensor(self._sums)
        scan.engine.judge(outputs)
        return True

    def queue_step(self, lr_scale: float) -> bool:
        self._has_queued_step = self._guarded.step_unless(self._is_held, lr_scale)
        return self._has_queued_step

    def end(self) -> bytes:
        scan = self._guarded.gradients.group_scan.engine
        # Most of a step is spent in this wait, and the device may have stepped by its end.
        try:
            scan.finish()
            return scan.tally()
        except (KeyboardInterrupt, SystemExit) as interrupt:
            if not self._has_queued_step:
                raise
            self._guarded.put_off(interrupt)
            scan.finish()
            return scan.tally()

    def _outputs(self, slots: int) -> list[Tensor]:
        device = self._guarded.gradients.device()
        if (len(self._sums), self._sums.device) != (slots, device):
            self._sums = torch.zeros(slots, dtype=torch.float64, device=device)
            self._is_held = torch.ones((), dtype=torch.float32, device=device)
        return [self._sums, self._is_held]
