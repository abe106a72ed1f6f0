"""What the engine and the adapter ask of the ranks, and the answer of a single process."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..._errors import Error, InputError

T = TypeVar("T")


class _DefaultDeadline(int):
    def __reduce__(self) -> str:
        return "DEFAULT_DEADLINE"


DEFAULT_DEADLINE: int = _DefaultDeadline(1800)
"""Told from a user's own 1800 with `is`: some waits end only at a deadline that was asked for."""


class Communicator(ABC):
    """Every method is collective."""

    rank = 0
    size = 1

    @abstractmethod
    def sum_tensor(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def broadcast_tensor(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def all_gather(self, data: bytes) -> list[bytes]: ...

    @abstractmethod
    def gather(self, data: bytes) -> list[bytes]: ...

    @abstractmethod
    def scatter(self, parts: list[bytes]) -> bytes: ...

    @abstractmethod
    def broadcast(self, data: bytes) -> bytes: ...

    @abstractmethod
    def sum(self, values: list[float]) -> list[float]: ...

    def sums_on(self, device: torch.device) -> bool:
        """Whether `sum` is a `sum_tensor` of doubles there, so that the two can meet. Local."""
        return device.type == "cpu"

    def sum_on_host(self, values: list[float]) -> list[float]:
        """A sum that makes no rank wait for its device. It meets only itself."""
        return self.sum(values)

    def keep_bytes_on_host(self) -> None:  # noqa: B027
        """From now on, no bytes or objects pass through a GPU."""

    def close(self) -> None:  # noqa: B027
        """Destroys the process groups that this communicator has made. Does not wait."""

    def share(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [pickle.loads(each) for each in self.all_gather(pickle.dumps(value))]

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. If it fails on any, that error is raised on all."""
        cause = None
        try:
            result = work()
        except Exception as error:
            cause = error
        mine = None if cause is None else (isinstance(cause, InputError), describe_error(cause))
        outcomes = self.share(mine)
        for rank, outcome in enumerate(outcomes):
            if outcome is None:
                continue
            unanimous = outcomes.count(outcome) == self.size
            if unanimous and isinstance(cause, Error):
                raise cause
            is_input, message = outcome
            kind = InputError if is_input else Error
            raise kind(message if unanimous else f"rank {rank}: {message}") from cause
        return result

    def on_rank_zero(self, work: Callable[[], None]) -> None:
        """The same for work that only rank 0 does."""
        self.together(work if self.rank == 0 else lambda: None)


class SingleProcess(Communicator):
    def sum_tensor(self, tensor: Tensor) -> None:
        pass

    def broadcast_tensor(self, tensor: Tensor) -> None:
        pass

    def all_gather(self, data: bytes) -> list[bytes]:
        return [data]

    def gather(self, data: bytes) -> list[bytes]:
        return [data]

    def scatter(self, parts: list[bytes]) -> bytes:
        return parts[0]

    def broadcast(self, data: bytes) -> bytes:
        return data

    def sum(self, values: list[float]) -> list[float]:
        return values


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
