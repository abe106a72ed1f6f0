"""Takes a batch apart into its samples, and knows which of the dataset's they are."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset


def _fields(batch: Any) -> Iterable[Any]:
    if isinstance(batch, Mapping):
        return batch.values()
    if dataclasses.is_dataclass(batch):
        return (getattr(batch, each.name) for each in dataclasses.fields(batch))
    return batch if isinstance(batch, list | tuple) else ()


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def count_samples(batch: Any) -> int:
    """The rows of its first tensor; 0 if it has none."""
    if _has_rows(batch):
        return int(batch.size(0) if isinstance(batch, Tensor) else len(batch))
    return next(filter(None, map(count_samples, _fields(batch))), 0)


def count_for_select(batch: Any) -> int:
    """The same where the user selects, whose batch may be a list of samples or of its own class."""
    is_of_fields = isinstance(batch, Mapping | tuple) or _has_rows(batch)
    rows = {count_samples(each) for each in batch} if isinstance(batch, list) else set()
    if is_of_fields or (len(rows) == 1 and all(map(_has_rows, batch)) and 0 not in rows):
        return count_samples(batch)
    return len(batch) if isinstance(batch, Sized) else count_samples(batch)


def _rebuilt(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same kind with each field changed, or anything else as it is."""
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapping[key] = change(value)
        return mapping
    if isinstance(batch, list | tuple):
        values = map(change, batch)
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        rebuilt = copy.copy(batch)
        for each in dataclasses.fields(batch):
            object.__setattr__(rebuilt, each.name, change(getattr(batch, each.name)))
        return rebuilt
    return batch


def select_samples(batch: Any, places: list[int]) -> Any:
    """Whatever has another number of rows than the first tensor is passed on whole."""
    count = count_samples(batch)

    def select(value: Any) -> Any:
        if _has_rows(value):
            return value[places] if len(value) == count else value
        # The default collation leaves strings in a list or tuple.
        is_column = isinstance(value, list | tuple) and len(value) == count
        if is_column and not count_samples(value):
            return type(value)(value[place] for place in places)
        return _rebuilt(value, select)

    return select(batch)


def own_containers(batch: Any) -> Any:
    """For a function that takes its batch apart, as with `batch.pop("labels")`."""
    return _rebuilt(batch, own_containers)


def own_copy(batch: Any) -> Any:
    """A loader may write the next batch into the same memory."""
    if isinstance(batch, Tensor):
        return batch.detach().clone().requires_grad_(batch.requires_grad)
    return batch.copy() if isinstance(batch, np.ndarray) else _rebuilt(batch, own_copy)


class _NotingSampler:
    """A batch sampler that notes what it has handed out, which workers read ahead of the loop."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.waiting: deque[list[Any]] = deque()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.waiting.clear()
        return map(self._note, self._sampler)

    def _note(self, indices: Any) -> Any:
        self.waiting.append(list(indices) if isinstance(indices, Sized) else [])  # type: ignore[call-overload]
        return indices


class DatasetIndices:
    """Follows a stock DataLoader over a dataset with indices. Of other loaders it knows nothing."""

    def __init__(self) -> None:
        self._sampler: _NotingSampler | None = None
        self._drawn: list[list[Any]] = []

    def iterate(self, loader: Any) -> Iterator[Any]:
        """`iter(loader)`."""
        self._sampler = None
        is_stock = isinstance(loader, DataLoader) and all(
            getattr(type(loader), name) is getattr(DataLoader, name)
            for name in ("__iter__", "_get_iterator")
        )
        is_in_order = is_stock and getattr(loader, "in_order", True)
        if not is_in_order or isinstance(loader.dataset, IterableDataset):
            return iter(loader)
        given = loader.batch_sampler
        if given is None:
            return iter(loader)
        self._sampler = _NotingSampler(given)
        if loader._iterator is not None:
            loader._iterator._index_sampler = self._sampler
        # The iterator keeps the sampler that it finds, and a DataLoader refuses to be given one.
        vars(loader)["batch_sampler"] = self._sampler
        try:
            return iter(loader)
        finally:
            vars(loader)["batch_sampler"] = given

    def note_draw(self, count: int) -> None:
        waiting = self._sampler.waiting if self._sampler else deque()
        self._drawn = [waiting.popleft() if waiting else [] for _ in range(count)]

    def of_item(self, number: int) -> list[int]:
        """Of one item of the last draw; empty if they are not known."""
        indices = self._drawn[number] if number < len(self._drawn) else []
        are_numbers = all(hasattr(each, "__index__") for each in indices)
        return [int(each) for each in indices] if are_numbers else []
