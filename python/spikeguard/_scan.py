from __future__ import annotations

import functools
import importlib
import math
import os
import sys
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._errors import InputError, report
from ._options import require_count

# Only the first scan imports the extension. PyTorch is loaded by then, whichever the program
# imported first, so the extension binds to PyTorch's OpenMP runtime and shares its threads.
if TYPE_CHECKING:
    from ._scanner import Scanner, Views

_PROCESS_AT_IMPORT = os.getpid()
_per_thread = threading.local()


class ScanResult(NamedTuple):
    """What `scan` found in a list of tensors."""

    norm: float
    """The L2 norm of the finite elements."""
    non_finite: int
    """How many elements are NaN or infinite."""
    first_non_finite: int | None
    """The index of the first tensor that holds one."""


def scan(tensors: Any, *, threads: int | None = None) -> ScanResult:
    """Reads PyTorch tensors or NumPy arrays once, for their joint norm and non-finite elements.

    A None is left out, and a tensor that comes twice counts once. Of a DTensor, this rank's part
    is read. `threads` defaults to PyTorch's count, or to 1 without PyTorch.
    """
    if hasattr(tensors, "shape"):
        tensors = [tensors]
    if threads is not None:
        require_count("threads", threads, 1)
    return TensorList(tensors, threads).scan()


class TensorList:
    """Tensors that are read and changed together: by the engine where it can reach their memory,
    and by ordinary PyTorch operations where it cannot."""

    def __init__(self, tensors: Iterable[Any], threads: int | None = None) -> None:
        self._threads = threads
        self._items = list(tensors)
        self.views = views_of(self._items)
        self._others: dict[int, Any] = {}
        # Whether a change to the list is sure to reach the tensors that it was given.
        self.is_direct = not self.views.refused()
        if not self.is_direct:
            self._convert_refused()

    def scan(self) -> ScanResult:
        result = ScanResult(*self._scanner().scan(self.views))
        for index, (norm, count) in self.measure_others().items():
            result = combine(result, ScanResult(norm, count, index if count else None))
        return result

    def norms(self) -> list[float]:
        scanner = self._scanner()
        scanner.scan(self.views)
        norms = scanner.norms()
        for index, (norm, _) in self.measure_others().items():
            norms[index] = norm
        return norms

    def zero_non_finite(self) -> None:
        self._scanner().zero_non_finite(self.views)
        for tensor in self._others.values():
            tensor.nan_to_num_(0.0, 0.0, 0.0)

    def scale(self, factor: float) -> None:
        self._scanner().scale(self.views, factor)
        for tensor in self._others.values():
            tensor.mul_(factor)

    def _convert_refused(self) -> None:
        seen: dict[int, Any] = {}
        self._items = list(self._items)
        for index in self.views.refused():
            item = self._items[index]
            self._items[index] = None if id(item) in seen else _plain(item, index)
            seen[id(item)] = item
        self.views = views_of(self._items)
        refused = ((index, self._items[index]) for index in self.views.refused())
        self._others = {index: item for index, item in refused if _size(item) > 0}

    def measure_others(self) -> dict[int, tuple[float, int]]:
        if not self._others:
            return {}
        from ._torch.tensors import is_device, measure

        for each in self._others.values():
            if is_device(each.device):
                _tell_of_slow_path(each.device.type)
        return dict(zip(self._others, measure(list(self._others.values())), strict=True))

    def _scanner(self) -> Scanner:
        if not hasattr(_per_thread, "scanner"):
            _per_thread.scanner = extension().Scanner()
        scanner: Scanner = _per_thread.scanner
        scanner.set_threads(thread_count(self._threads))
        return scanner


@functools.cache
def _tell_of_slow_path(device: str) -> None:
    report(extension().describe_slow_path(device))


def copy_and_scan(sources: list[Any], copies: list[Any]) -> tuple[bool, list[int]]:
    """Copies host tensors to others of the same strides, and says whether all is finite.

    The list holds the indices of those that it has left out, since the engine cannot read them.
    """
    views = views_of(sources)
    left_out = views.refused()
    targets = list(copies)
    for index in left_out:
        targets[index] = None
    return extension().copy_and_scan(views, views_of(targets), thread_count(None)), left_out


def thread_count(wanted: int | None) -> int:
    torch = sys.modules.get("torch")
    threads = wanted or (torch.get_num_threads() if torch else 1)
    # An extension that is first imported after a fork cannot know of it, and would wait for ever
    # for the threads of the parent.
    return threads if os.getpid() == _PROCESS_AT_IMPORT else 1


def combine(one: ScanResult, other: ScanResult) -> ScanResult:
    firsts = (each.first_non_finite for each in (one, other))
    return ScanResult(
        math.hypot(one.norm, other.norm),
        one.non_finite + other.non_finite,
        min((first for first in firsts if first is not None), default=None),
    )


@functools.cache
def extension() -> Any:
    return importlib.import_module("._scanner", __package__)


def views_of(items: list[Any]) -> Views:
    views: type[Views] = extension().Views
    torch = sys.modules.get("torch")
    if torch is None:
        return views(items, np.ndarray, (), None, None, int)
    return views(
        items,
        np.ndarray,
        (torch.Tensor, torch.nn.Parameter),
        getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None),
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        lambda device: torch.cuda.current_stream(device).cuda_stream,
    )


def _size(item: Any) -> int:
    return 0 if item is None else math.prod(item.shape)


def _plain(item: Any, index: int) -> Any:
    """The item's numbers as a plain array or tensor, or None if it has none."""
    torch = sys.modules.get("torch")
    if item is None:
        return None
    if torch is not None and isinstance(item, torch.Tensor):
        from ._torch.tensors import plain

        return plain(item)
    if isinstance(item, np.ndarray | np.number | float | int):
        array = np.ma.compressed(item)
        if array.dtype.kind == "c":
            return np.array([array.real, array.imag], dtype=np.float64)
        if array.dtype.kind in "biuf":
            return np.array(array, dtype=np.float64)
    kind = getattr(item, "dtype", type(item).__name__)
    raise InputError(f"item {index} is of type {kind}, but must be a tensor or an array of numbers")
