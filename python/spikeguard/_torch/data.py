"""Finds a run's place in its data again, also where the loader shuffles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._errors import InputError
from .snapshot import Generators, storable


def order_state(loader: object, generators: Generators) -> dict[str, Any]:
    """All that decides which order a loader draws next."""
    return {
        "random": storable(generators.state()),
        "own": [each.get_state() for each in _own_generators(loader)],
        "workers_started": getattr(loader, "_iterator", None) is not None,
    }


def restore_order(loader: Any, generators: Generators, state: dict[str, Any]) -> None:
    # Persistent workers draw a seed when they start, so only then.
    if getattr(loader, "persistent_workers", False):
        if not state["workers_started"]:
            loader._iterator = None
        elif loader._iterator is None:
            iter(loader)
    generators.restore(state["random"])
    for generator, saved in zip(_own_generators(loader), state["own"], strict=False):
        generator.set_state(saved.cpu())


def data_order_of(loader: object, draws_per_batch: int) -> dict[str, int]:
    """The fields of the option `data_order` that a DataLoader shows."""
    if not isinstance(loader, DataLoader):
        return {}
    order = {"seed": getattr(loader.sampler, "seed", None)}
    if loader.batch_size is not None:
        order["global_batch_size"] = loader.batch_size * draws_per_batch
    if isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset):
        order["data_size"] = len(loader.dataset)
    return {field: value for field, value in order.items() if isinstance(value, int)}


def can_seek(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def take(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    """Unlike `islice` it does not call `iter`, which makes many a loader start again."""
    with suppress(StopIteration):
        for _ in range(count):
            yield next(iterator)


def drop(iterator: Iterator[Any], count: int, at_least: int) -> None:
    dropped = sum(1 for _ in take(iterator, count))
    if dropped < at_least:
        raise InputError(
            f"the data ended after {dropped} items, but the saved state had drawn {at_least} or "
            "more in this epoch"
        )


def certain_length(loader: object) -> int:
    """How many items the loader is sure to give. A stream's `len` may be a guess."""
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        try:
            return len(loader)
        except TypeError:
            return 0
    return len(loader) if isinstance(loader, list | tuple | range) else 0


class Cursor:
    """Draws one rank's batches, and can go back to a saved place."""

    def __init__(self, generators: Generators, ranks: int) -> None:
        self._generators, self._ranks = generators, ranks
        self._count = 1
        self._loader: Any = None
        self._iterator: Iterator[Any] | None = None
        self._epoch_start: dict[str, Any] | None = None
        self._target: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        if self._target is not None:
            return self._target
        return {
            "order": data_order_of(self._loader, self._count * self._ranks),
            "now": order_state(self._loader, self._generators),
            "epoch_start": self._epoch_start,
            "loader": self._loader.state_dict() if can_seek(self._loader) else None,
        }

    def go_to(self, state: dict[str, Any]) -> None:
        """Takes effect at the next draw. With only `order`, it finds the place by counting."""
        self._target = state

    @property
    def is_moving(self) -> bool:
        return self._target is not None

    def start_epoch(self, loader: Iterable[Any], count: int) -> None:
        """`count` items make a batch."""
        self._loader, self._count, self._iterator = loader, count, None

    def draw(self, batch_in_epoch: int) -> list[Any]:
        """The items of the next batch, or as many as are left."""
        if self._target is not None:
            self._seek(self._target, batch_in_epoch, self._count)
            self._target = None
        if self._iterator is None:
            self._epoch_start = order_state(self._loader, self._generators)
            self._iterator = iter(self._loader)
        return list(take(self._iterator, self._count))

    def _seek(self, target: dict[str, Any], batch_in_epoch: int, count: int) -> None:
        self._iterator, self._epoch_start = None, target.get("epoch_start")
        seeks = target.get("loader") is not None and can_seek(self._loader)
        if seeks:
            self._loader.load_state_dict(target["loader"])
        if batch_in_epoch == 0:
            if "now" in target:
                restore_order(self._loader, self._generators, target["now"])
            return
        for field, value in data_order_of(self._loader, count * self._ranks).items():
            if target["order"].get(field, value) != value:
                raise InputError(
                    f"the state was saved in mid-epoch with {field} {target['order'][field]}, but "
                    f"this loader has {value}, so the same samples cannot follow"
                )
        if not seeks and self._epoch_start is not None:
            restore_order(self._loader, self._generators, self._epoch_start)
        self._iterator = iter(self._loader)
        if not seeks:
            drop(self._iterator, batch_in_epoch * count, (batch_in_epoch - 1) * count + 1)
        if "now" in target:
            self._generators.restore(target["now"]["random"])


def for_another_rank(state: dict[str, Any]) -> dict[str, Any]:
    """What holds for all ranks in a `Cursor.state`."""
    size = state["order"].get("global_batch_size")
    return {"order": {} if size is None else {"global_batch_size": size}}


def _own_generators(loader: object) -> list[Any]:
    holders = [loader, getattr(loader, "sampler", None)]
    holders.append(getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    generators = (getattr(holder, "generator", None) for holder in holders)
    return [each for each in generators if hasattr(each, "get_state")]
