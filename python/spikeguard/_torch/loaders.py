"""What a loader shows of its order, its length and its items, also behind a stack's wrapper."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
)

from .._errors import InputError
from .undo import Generators, storable
from .wrapping import is_of_class

# Of each tensor or container in an item.
_VALUES_TO_KNOW_AGAIN = 256


def order_state(loader: object, generators: Generators) -> dict[str, Any]:
    """All that decides which order a loader draws next."""
    counter = _epoch_counter(loader)
    return {
        "random": storable(generators.state()),
        "own": [each.get_state() for each in _own_generators(loader)],
        "workers_started": getattr(_inner(loader), "_iterator", None) is not None,
    } | ({"epoch": getattr(loader, counter)} if counter else {})


def restore_order(loader: Any, generators: Generators, state: dict[str, Any]) -> None:
    if (counter := _epoch_counter(loader)) and "epoch" in state:
        setattr(loader, counter, state["epoch"])
    wrapper, loader = loader, _inner(loader)
    # Persistent workers draw a seed when they start, so only then.
    if getattr(loader, "persistent_workers", False):
        if not state["workers_started"]:
            loader._iterator = None
        elif loader._iterator is None:
            iter(loader)
    generators.restore(state["random"])
    for generator, saved in zip(_own_generators(wrapper), state["own"], strict=False):
        generator.set_state(saved.cpu())


def data_order_of(loader: object, draws_per_batch: int) -> dict[str, int]:
    """The fields of the option `data_order` that a DataLoader shows."""
    loader = _inner(loader)
    if not isinstance(loader, DataLoader):
        return {}
    order = {"seed": getattr(loader.sampler, "seed", None)}
    if loader.batch_size is not None:
        order["global_batch_size"] = loader.batch_size * draws_per_batch
    if isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset):
        order["data_size"] = len(loader.dataset)
    return {field: value for field, value in order.items() if isinstance(value, int)}


def can_seek(loader: object) -> bool:
    # Accelerate's loaders have the methods even where they cannot carry them out.
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and getattr(loader, "use_stateful_dataloader", True)


def _epoch_counter(loader: object) -> str | None:
    """The loaders of Accelerate and Fabric count their passes, and shuffle by that count."""
    if is_of_class(loader, "DataLoaderAdapter"):
        return "iteration"
    return "_num_iter_calls" if is_of_class(loader, "_FabricDataLoader") else None


def _inner(loader: Any) -> Any:
    if is_of_class(loader, "DataLoaderShard"):
        return loader.base_dataloader
    return loader._dataloader if is_of_class(loader, "_FabricDataLoader") else loader


def take(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    """Unlike `islice` it does not call `iter`, which makes many a loader start again."""
    with suppress(StopIteration):
        for _ in range(count):
            yield next(iterator)


def drop(iterator: Iterator[Any], count: int, at_least: int, dropped: int = 0) -> None:
    dropped += sum(1 for _ in take(iterator, count - dropped))
    if dropped < at_least:
        raise InputError(
            f"the data ended after {dropped} items, but the saved state had drawn {at_least} or "
            "more in this epoch"
        )


def certain_length(loader: object) -> int:
    """How many items the loader is sure to give. A stream's `len` may be a guess."""
    loader = _inner(loader)
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        try:
            return len(loader)
        except TypeError:
            return 0
    return len(loader) if isinstance(loader, list | tuple | range) else 0


def reads_ahead_itself(loader: object) -> bool:
    """Its workers do, so nobody can tell if an item is taken from them one batch early."""
    if type(loader) is not DataLoader:
        return False
    return loader.num_workers > 0 and isinstance(loader.dataset, IterableDataset)


def checksums(item: object) -> Iterator[int]:
    """One for each value in it that can be told from another."""
    if isinstance(item, Mapping | list | tuple):
        values = item.values() if isinstance(item, Mapping) else item
        for each in islice(values, _VALUES_TO_KNOW_AGAIN):
            yield from checksums(each)
    elif isinstance(item, str | bytes | int | float | np.generic):
        yield zlib.crc32(ascii(item).encode())
    elif (type(item) is Tensor and item.layout == torch.strided and not item.is_meta) or (
        isinstance(item, np.ndarray) and not item.dtype.hasobject
    ):
        if not getattr(item, "is_nested", False) and not getattr(item, "is_quantized", False):
            flat = item.reshape(-1)
            yield zlib.crc32(
                ascii(flat[:: 1 + len(flat) // _VALUES_TO_KNOW_AGAIN].tolist()).encode()
            )


def _own_generators(loader: object) -> list[Any]:
    holders = [loader, getattr(loader, "sampler", None)]
    batch_sampler = getattr(loader, "batch_sampler", None)
    # Accelerate deals out the batches of an inner one.
    holders.append(getattr(getattr(batch_sampler, "batch_sampler", batch_sampler), "sampler", None))
    generators = (getattr(holder, "generator", None) for holder in holders)
    return [each for each in generators if hasattr(each, "get_state")]
