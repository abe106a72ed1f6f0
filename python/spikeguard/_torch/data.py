"""Finds a run's place in its data again, also where the loader shuffles."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from .. import _engine
from .._errors import InputError, report
from .communicators import Communicator
from .loaders import (
    can_seek,
    certain_length,
    checksums,
    data_order_of,
    drop,
    order_state,
    reads_ahead_itself,
    restore_order,
    take,
)
from .samples import DatasetIndices
from .undo import Generators, storable

# Of an epoch's beginning.
_ITEMS_TO_KNOW_AGAIN = 2


class RankChange(TypedDict):
    """In a cursor's state that was saved on another rank count."""

    saved_ranks: int
    loaders_differed: bool
    items_differed: bool


@dataclass
class _Ahead:
    """The next batch or the error that drawing it gave, and the loader's state before it."""

    loader_state: Any
    items: list[Any] = field(default_factory=list)
    error: Exception | None = None


class Cursor:
    """Draws one rank's batches, and can go back to a saved place."""

    def __init__(
        self, generators: Generators, communicator: Communicator, order_is_declared: bool
    ) -> None:
        """With `order_is_declared`, the user vouches for the same samples on any rank count."""
        self._generators, self._communicator = generators, communicator
        self._order_is_declared = order_is_declared
        # Set by a guard that may have to name single samples.
        self.indices: DatasetIndices | None = None
        self.items_are_numbers = False
        self._count = 1
        # The items of this epoch so far.
        self._drawn = 0
        self._loader: Any = None
        self._iterator: Iterator[Any] | None = None
        self._epoch_start: dict[str, Any] | None = None
        # None where they are not known, because the loader has sought its place.
        self._first_items: list[list[int]] | None = None
        self._has_ended = False
        self._target: dict[str, Any] | None = None
        self._ahead: _Ahead | None = None

    def state(self) -> dict[str, Any]:
        if self._target is not None:
            return self._target
        return {
            "order": self.order(),
            "replicas": self._replicas(),
            "length": certain_length(self._loader) // self._count,
            "now": order_state(self._loader, self._generators),
            "epoch_start": self._epoch_start,
            "first_items": self._first_items and list(self._first_items),
            "has_ended": self._has_ended,
            "drawn": self._drawn,
            "loader": self._loader_state() if self._ahead is None else self._ahead.loader_state,
        }

    def _loader_state(self) -> Any:
        return self._loader.state_dict() if can_seek(self._loader) else None

    def go_to(self, state: dict[str, Any]) -> None:
        """Takes effect at `follow`. With only `order`, it finds the place by counting."""
        self._target = state

    @property
    def is_moving(self) -> bool:
        return self._target is not None

    def start_epoch(self, loader: Iterable[Any], count: int) -> None:
        """`count` items make a batch."""
        is_same = loader is self._loader and self._ahead is not None and bool(self._ahead.items)
        if not (is_same and isinstance(loader, Iterator)):
            self._ahead = None
            if is_same and not reads_ahead_itself(loader):
                report(
                    "the last loop over this stream ended with a batch read ahead, which is "
                    "dropped. If the stream goes on where it stopped, make one iterator of it and "
                    "give batches that each time"
                )
        self._loader, self._count, self._iterator = loader, count, None
        self._has_ended, self._drawn = False, 0

    def drawn_at_target(self, otherwise: int) -> int:
        """For a loop whose batches do not begin with its epochs."""
        assert self._target is not None
        return 0 if otherwise == 0 else int(self._target.get("drawn", otherwise))

    def follow(self, batch_in_epoch: int) -> None:
        """Collective. Goes to the place that `go_to` was given."""
        assert self._target is not None
        target = dict(self._target)
        if change := target.get("rank_change"):
            self._keep_own_generators(target, change)
        self._communicator.together(lambda: self._seek(target, batch_in_epoch))
        self._target, self._drawn = None, batch_in_epoch * self._count

    def draw(self, count: int) -> list[Any]:
        """The next items, or as many as are left."""
        if self._iterator is None:
            self._epoch_start = order_state(self._loader, self._generators)
            self._iterator, self._first_items = self._iterate(), []
        items = self._take(count)
        self._has_ended, self._drawn = not items, self._drawn + len(items)
        self.items_are_numbers = all(isinstance(each, int | None) for each in items)
        return items

    def read_ahead(self) -> bool:
        """Takes the batch that the next `draw` will give, and says whether it is whole."""
        assert self._iterator is not None
        generators = None if reads_ahead_itself(self._loader) else self._generators.state()
        ahead = self._ahead = self._ahead or _Ahead(copy.deepcopy(self._loader_state()))
        try:
            ahead.items += list(take(self._iterator, self._count - len(ahead.items)))
        except Exception as error:
            ahead.error = error
        if generators is not None and self._generators.have_moved(generators):
            raise InputError(
                "this stream draws from the global random generators, so read_ahead would change "
                "the run; give the stream a generator of its own, or leave that argument out"
            )
        return len(ahead.items) >= self._count

    def _iterate(self) -> Iterator[Any]:
        return iter(self._loader) if self.indices is None else self.indices.iterate(self._loader)

    def order(self) -> dict[str, int]:
        return data_order_of(self._loader, self._count * self._communicator.size)

    def _replicas(self) -> int | None:
        """Among how many the loader's DistributedSampler deals the samples out."""
        sampler = getattr(self._loader, "sampler", None)
        return sampler.num_replicas if isinstance(sampler, DistributedSampler) else None

    def _take(self, count: int) -> list[Any]:
        assert self._iterator is not None
        ahead, self._ahead = self._ahead or _Ahead(None), None
        if ahead.error is not None:
            raise ahead.error
        items, ahead.items = ahead.items[:count], ahead.items[count:]
        # An earlier loop may have read ahead by more items.
        self._ahead = ahead if ahead.items else None
        items += take(self._iterator, count - len(items))
        if self.indices is not None:
            self.indices.note_draw(len(items))
        if self._first_items is not None and len(self._first_items) < _ITEMS_TO_KNOW_AGAIN:
            wanted = _ITEMS_TO_KNOW_AGAIN - len(self._first_items)
            self._first_items += [list(checksums(item)) for item in items[:wanted]]
        return items

    def _keep_own_generators(self, target: dict[str, Any], change: RankChange) -> None:
        """Where each rank has a seed of its own, a new rank must not take an old one's."""
        present = storable(self._generators.state())
        seeds = self._communicator.share(zlib.crc32(present["torch"].numpy().data))
        if self._communicator.rank >= change["saved_ranks"] and len(set(seeds)) > 1:
            for moment in ("now", "epoch_start"):
                if target.get(moment) is not None:
                    target[moment] = target[moment] | {"random": present}

    def _seek(self, target: dict[str, Any], batch_in_epoch: int) -> None:
        self._iterator, self._epoch_start = None, target.get("epoch_start")
        self._first_items, self._has_ended, self._ahead = None, False, None
        change: RankChange | None = target.get("rank_change")
        seeks = target.get("loader") is not None and can_seek(self._loader)
        if seeks and change and change["loaders_differed"]:
            if not self._order_is_declared:
                self._refuse_rank_change(change, "each rank's loader had a state of its own")
            seeks = False
        if seeks:
            self._loader.load_state_dict(target["loader"])
        if batch_in_epoch == 0:
            if "now" in target:
                restore_order(self._loader, self._generators, target["now"])
            return
        self._require_same_order(target)
        if seeks:
            # One that was read to its end may have begun again.
            self._iterator = iter(()) if target.get("has_ended") else self._iterate()
        else:
            self._read_up_to(batch_in_epoch, target)
        if "now" in target:
            self._generators.restore(target["now"]["random"])

    def _require_same_order(self, target: dict[str, Any]) -> None:
        saved, order = dict(target["order"]), self.order()
        change: RankChange | None = target.get("rank_change")
        if change and "global_batch_size" in saved and "global_batch_size" in order:
            # Several ranks may draw the same samples, as under tensor parallelism.
            ranks = self._communicator.size
            then = target.get("replicas") or change["saved_ranks"]
            now = self._replicas() or ranks
            if not (change["items_differed"] or self._replicas() or change["saved_ranks"] == 1):
                then = now = 1
            saved["global_batch_size"] = saved["global_batch_size"] // change["saved_ranks"] * then
            order["global_batch_size"] = order["global_batch_size"] // ranks * now
        for name, value in order.items():
            if saved.get(name, value) != value:
                raise InputError(
                    f"the state was saved in mid-epoch with {name} {saved[name]}, but this "
                    f"loader has {value}, so the same samples cannot follow"
                )

    def _read_up_to(self, batch_in_epoch: int, target: dict[str, Any]) -> None:
        if self._epoch_start is not None:
            restore_order(self._loader, self._generators, self._epoch_start)
        self._iterator, self._first_items = self._iterate(), []
        wanted, at_least = batch_in_epoch * self._count, (batch_in_epoch - 1) * self._count + 1
        drawn = len(self._take(min(wanted, _ITEMS_TO_KNOW_AGAIN)))
        self._require_same_samples(target)
        drop(self._iterator, wanted, at_least, drawn)
        if self.indices is not None:
            self.indices.note_draw(wanted - drawn)

    def _require_same_samples(self, target: dict[str, Any]) -> None:
        saved, change = target.get("first_items") or [], target.get("rank_change")
        are_other = _engine.are_other_samples(saved, self._first_items or [])
        sampler = getattr(self._loader, "sampler", None)
        if change is None:
            # Their order is known to be restored, whatever is done to the samples.
            is_stock = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
            if are_other and not is_stock:
                raise InputError(
                    "the loader begins this epoch with other samples than when the state was "
                    "saved, so reading up to the place would repeat some and lose others. Make its "
                    "order depend on the epoch that guard.epochs gives, or give it state_dict and "
                    "load_state_dict"
                )
            return
        if isinstance(self._loader, DataLoader):
            is_dealt_anew = self._replicas() is not None
        else:
            is_dealt_anew = target.get("length") == certain_length(self._loader) // self._count > 0
        all_draw_alike = bool(saved) and not (are_other or change["items_differed"])
        if not (self._order_is_declared or is_dealt_anew or all_draw_alike):
            self._refuse_rank_change(change, "nothing shows that the same samples would follow")

    def _refuse_rank_change(self, change: RankChange, why: str) -> None:
        raise InputError(
            f"the state was saved on {change['saved_ranks']} ranks and this run has "
            f"{self._communicator.size}, and {why}. Use a DistributedSampler, or set "
            "data_order.global_batch_size if each batch holds the same samples on any rank count"
        )


def for_another_rank(
    state: dict[str, Any], saved_ranks: int, ranks: int, generators: Generators
) -> dict[str, Any]:
    """What holds for all ranks in a `Cursor.state`."""
    size = state["order"].get("global_batch_size")
    common = {"order": {} if size is None else {"global_batch_size": size}}
    if saved_ranks == ranks and "epoch" in (state.get("now") or ()):
        # Accelerate and Fabric save one rank's state, and deal one order out to all.
        own = {"random": storable(generators.state())}
        moments = {key: state[key] and state[key] | own for key in ("now", "epoch_start")}
        return state | moments | {"first_items": None}
    if saved_ranks == ranks:
        return common | {key: state[key] for key in ["drawn"] if key in state}
    change = RankChange(saved_ranks=saved_ranks, loaders_differed=True, items_differed=True)
    return (
        common | {key: state.get(key) for key in ("length", "replicas")} | {"rank_change": change}
    )
