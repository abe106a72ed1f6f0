"""Takes a resumed Lightning run back to its place in the data.

Lightning resumes its counters, but starts a plain loader from the beginning and with a new order.
An excluded index would then stand for other data.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from .._torch.loaders import can_seek, drop, order_state, restore_order
from .._torch.undo import Generators, storable
from .._torch.wrapping import is_of_class, require_attributes
from ._loop import wrap_private
from ._packages import TESTED

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class DataPlace:
    def __init__(self, trainer: Trainer, module: LightningModule, undo: ExitStack) -> None:
        self._trainer, self._module = trainer, module
        self._target: dict[str, Any] | None = None
        self._before_iter: list[dict[str, Any]] | None = None
        self._before_next: dict[str, Any] | None = None
        fit_loop = trainer.fit_loop
        require_attributes(fit_loop, ("_combined_loader_states_to_load", "_data_fetcher"), TESTED)
        wrap_private(undo, fit_loop, "_load_combined_loader_states", self._before_first_iter)
        wrap_private(undo, fit_loop.epoch_loop, "on_run_start", self._start_epoch)

    def go_to(self, state: dict[str, Any]) -> None:
        """Takes effect when the epoch starts. An empty state finds the place by counting alone."""
        self._target = state

    def state(self) -> dict[str, Any]:
        if self._target is not None:
            return self._target
        return {
            "now": self._order(),
            "before_iter": self._before_iter,
            "before_next": self._before_next,
            "fetched": getattr(self._trainer.fit_loop._data_fetcher, "fetched", 0),
        }

    @property
    def _generators(self) -> Generators:
        """Anew each time, since the module may yet move to its device."""
        return Generators(self._module)

    def _loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else combined.flattened

    def _order(self) -> list[dict[str, Any]]:
        loaders = self._loaders()
        are_mixed = not all(map(can_seek, loaders))
        return [
            order_state(loader, self._generators)
            | ({"state": deepcopy(loader.state_dict())} if are_mixed and can_seek(loader) else {})
            for loader in loaders
        ]

    def _restore(self, order: list[dict[str, Any]] | None) -> None:
        for loader, state in zip(self._loaders(), order or (), strict=False):
            restore_order(loader, self._generators, state)

    def _before_first_iter(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._before_iter = self._order()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        target, self._target = self._target, None
        fit_loop = self._trainer.fit_loop
        # Lightning forgets these if the loader was begun before the checkpoint was read.
        if target is not None and fit_loop._combined_loader_states_to_load:
            fit_loop._combined_loader._load_state_dicts(fit_loop._combined_loader_states_to_load)
            fit_loop._combined_loader_states_to_load = []
            iter(fetcher)
        if target is None and self._trainer.current_epoch > 0:
            self._before_iter = self._order()
        start(fetcher)
        self._before_next = storable(self._generators.state())
        if target is None:
            return
        drawn = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        # A step that takes the iterator may draw any number of items.
        takes_iterator = is_of_class(fetcher, "_DataLoaderIterDataFetcher")
        items = target.get("fetched", drawn) if takes_iterator and drawn else drawn
        if not all(map(can_seek, self._loaders())):
            self._before_iter = target.get("before_iter" if drawn else "now")
            self._begin_again(fetcher, target if drawn else {})
            drop(next(fetcher) if takes_iterator else fetcher, items, 0)
        if drawn and target.get("now"):
            self._generators.restore(target["now"][0]["random"])

    def _begin_again(self, fetcher: Any, target: dict[str, Any]) -> None:
        # Lightning draws from all loaders at once, so beside a plain one the others read along.
        for loader, state in zip(self._loaders(), self._before_iter or (), strict=False):
            if "state" in state:
                loader.load_state_dict(state["state"])
        self._restore(self._before_iter)
        iter(fetcher)
        if target.get("before_next"):
            self._generators.restore(target["before_next"])
        self._before_next = storable(self._generators.state())
