"""The arguments of a Guard that say what is saved, where and how often."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, Protocol

from .._errors import InputError
from .._options import require_count

_STORE_METHODS = ("batches", "save", "read", "load", "remove")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Store(Protocol):
    """A checkpoint system of your own, which keeps the model and the optimizers.

    All ranks make the same calls in the same order. A checkpoint is named by the next batch.
    """

    def batches(self) -> list[int]:
        """The checkpoints that are complete."""

    def save(self, batch: int, state: bytes, /) -> object:
        """Also keeps this rank's `state`. Returns None, or a future for the rest of the work."""

    def read(self, batch: int, /) -> bytes:
        """The `state` that this rank saved, or any rank's if there were fewer."""

    def load(self, batch: int, /) -> object:
        """Loads the model and the optimizers."""

    def remove(self, batch: int, /) -> object: ...


@dataclass
class Saving:
    checkpoint_every: int = 0
    keep_checkpoints: int = 3
    store: Literal["folder", "distributed"] | Store | None = None
    snapshot_every: int = 0
    snapshot_memory: int | None = None
    extra_state: Mapping[str, Stateful] = field(default_factory=dict)
    # `recover` takes snapshots, and with a directory saves the best state if it gives up.
    recovers: bool = False
    has_directory: bool = False
    # A framework keeps its own checkpoints, and its frozen weights may be far larger than the rest.
    leaves_out_frozen: bool = False

    @property
    def has_checkpoints(self) -> bool:
        is_asked_for = self.checkpoint_every > 0 or self.store is not None
        return is_asked_for or (self.recovers and self.has_directory)

    @property
    def has_restore_points(self) -> bool:
        return self.checkpoint_every > 0 or self.snapshot_every > 0 or self.recovers

    @property
    def is_distributed(self) -> bool:
        return self.store == "distributed"

    def check(self) -> None:
        require_count("checkpoint_every", self.checkpoint_every, 0)
        require_count("keep_checkpoints", self.keep_checkpoints, 1)
        require_count("snapshot_every", self.snapshot_every, 0)
        limit: Any = self.snapshot_memory
        if limit is not None:
            if isinstance(limit, bool) or not isinstance(limit, Real) or not 0 < limit < 2**63:  # type: ignore[operator]
                raise InputError(f"snapshot_memory is {limit!r}, but must be a count of bytes")
            self.snapshot_memory = int(limit)
        if isinstance(self.store, str) and self.store not in ("folder", "distributed"):
            raise InputError(
                f'store is {self.store!r}, but must be "folder", "distributed" or one of your own'
            )
        if not isinstance(self.store, str | None):
            _require_methods("store", self.store, _STORE_METHODS)
        if not isinstance(self.extra_state, Mapping):
            raise InputError("extra_state must be a dictionary of objects by their names")
        for name, holder in self.extra_state.items():
            if not isinstance(name, str):
                raise InputError(f"extra_state has the name {name!r}, but its names must be text")
            _require_methods(f"extra_state {name!r}", holder, ("state_dict", "load_state_dict"))


def _require_methods(name: str, holder: object, methods: tuple[str, ...]) -> None:
    if missing := [each for each in methods if not callable(getattr(holder, each, None))]:
        kind = type(holder).__name__
        raise InputError(
            f"{name} is of type {kind}, which lacks the method {' and '.join(missing)}"
        )
