"""Takes back what a batch has logged, so that one that is skipped spoils no figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._torch.wrapping import is_of_class

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# `self.log` gives these new tensors, and never changes the old ones.
_OF_A_RESULT: tuple[str, ...] = ("value", "cumulated_batch_size", "_forward_cache", "has_reset")
_OF_A_METRIC = ("_update_count", "_forward_cache", "_computed")


class Logged:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        modules = trainer.lightning_module.modules()
        self._metrics: list[Any] = [each for each in modules if is_of_class(each, "Metric")]

    def mark(self) -> Mark:
        return Mark(self._trainer, self._metrics)


class Mark:
    """The results of `self.log`, and the module's TorchMetrics, as they are now."""

    def __init__(self, trainer: Trainer, metrics: list[Any]) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._keys = set(self._results)
        holders = [(each, _OF_A_RESULT) for each in self._results.values()]
        holders += [(each, _OF_A_METRIC) for each in metrics]
        self._values = [
            (holder, name, getattr(holder, name))
            for holder, names in holders
            for name in names
            if hasattr(holder, name)
        ]
        self._lists: list[tuple[list[Any], int]] = []
        for metric in metrics:
            for name, state in metric.metric_state.items():
                # A list may hold all the epoch's predictions, and only grows.
                is_tensor = isinstance(state, Tensor)
                self._values.append((metric, name, state.clone() if is_tensor else state))
                self._lists += [] if is_tensor else [(state, len(state))]

    def take_back(self) -> None:
        for key in set(self._results) - self._keys:
            del self._results[key]
        for holder, name, value in self._values:
            setattr(holder, name, value.clone() if isinstance(value, Tensor) else value)
        for values, length in self._lists:
            del values[length:]
