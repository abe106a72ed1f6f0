"""Turns what PyTorch holds into the bytes of the engine's checkpoints, and back."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import _engine
from .._errors import InputError
from .data import Cursor
from .session import Session

_VERSION = 1

# Schedules that use NumPy leave its scalars in the optimizer's state.
_NUMPY_TYPES: list[Any] = [np.float64(0).__reduce__()[0], np.dtype]
_NUMPY_TYPES += [type(np.dtype(name)) for name in ("float64", "float32", "int64")]


class Checkpoints:
    """Every method is collective."""

    def __init__(self, session: Session, cursor: Cursor, stateful: Sequence[Any]) -> None:
        """`stateful` have a `state_dict`, which is the same on all ranks unless it is sharded."""
        self._session, self._cursor, self._stateful = session, cursor, stateful
        self._sharded = session.gradients.has("sharded")

    def save(self) -> None:
        session = self._session
        session.engine.meet()
        shared, own = session.communicator.together(self._pack)
        session.sync_log()
        session.engine.save_checkpoint(shared, own, session.gradients.non_finite_weight() is None)

    def resume(self) -> None:
        restored = self._session.engine.resume()
        if restored is not None:
            self.load(restored)

    def load(self, restored: _engine.Restored) -> None:
        self._session.communicator.together(lambda: self._unpack(*restored))
        self._session.moved()

    def _pack(self) -> tuple[bytes, bytes]:
        own = {"data": self._cursor.state(), "buffers": self._session.buffers.current()}
        if self._sharded:
            return _to_bytes({}), _to_bytes(own | self._states())
        is_first = self._session.communicator.rank == 0
        return _to_bytes(self._states()) if is_first else b"", _to_bytes(own)

    def _states(self) -> dict[str, Any]:
        return {"states": [each.state_dict() for each in self._stateful]}

    def _unpack(self, shared: bytes, own: bytes, rank_count: int) -> None:
        ranks = self._session.communicator.size
        if self._sharded and rank_count != ranks:
            raise InputError(
                f"the checkpoint is sharded over a rank count of {rank_count}, but this run has "
                f"{ranks}"
            )
        saved = _from_bytes(shared) | _from_bytes(own)
        if len(saved["states"]) != len(self._stateful):
            raise InputError("the checkpoint holds other optimizers, schedulers or scalers")
        try:
            for holder, state in zip(self._stateful, saved["states"], strict=True):
                holder.load_state_dict(state)
            self._session.buffers.load(saved["buffers"])
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"the checkpoint does not fit this run: {error}") from error
        self._session.zero_grad()
        self._cursor.go_to(saved["data"])


def _to_bytes(state: dict[str, Any]) -> bytes:
    stream = io.BytesIO()
    torch.save({"version": _VERSION, **state}, stream)
    return stream.getvalue()


def _from_bytes(data: bytes) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals(_NUMPY_TYPES):
            state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"the checkpoint cannot be read by torch.load: {error}") from error
    if not isinstance(state, dict) or state.get("version") != _VERSION:
        raise InputError("the checkpoint was written by another program or a newer spikeguard")
    return state
