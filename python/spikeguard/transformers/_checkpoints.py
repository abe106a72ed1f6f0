"""Each rank's guard in the checkpoints of a Trainer."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import _engine
from .._torch.in_trainer import InTrainer
from .._verdict import Position

_OLDER_CHECKPOINTS = "A save_total_limit above 1 keeps older ones."


def save_state(guard: InTrainer, folder: Path) -> None:
    guard.guarded.run.sync_log()
    state = json.loads(guard.guarded.run.save_state()) | {"subfolder": guard.subfolder}
    path = _state_file(folder, guard.communicator.rank)
    guard.communicator.together(lambda: _engine.replace_file(path, json.dumps(state)))


def resume(guard: InTrainer, folder: Path, state: Any, finite_before: Sequence[str]) -> None:
    """`state` is the Trainer's."""

    def read() -> tuple[str, str] | None:
        files = (_state_file(folder, rank) for rank in (guard.communicator.rank, 0))
        text = next((_engine.read_text(file) for file in files if file.exists()), None)
        return None if text is None else (text, _subfolder_in(text))

    saved = guard.communicator.together(read)
    if all(guard.communicator.share(saved is not None)) and saved is not None:
        guard.resume(*saved, finite_before, _OLDER_CHECKPOINTS)
    else:
        position = Position(state.global_step, state.global_step, int(state.epoch), 0)
        guard.join(position, finite_before)
    # A checkpoint from an epoch's last step is written before that epoch has ended.
    if guard.guarded.position.epoch < int(state.epoch):
        guard.guarded.run.end_epoch()


def _state_file(folder: Path, rank: int) -> Path:
    return folder / f"spikeguard_state_{rank}.json"


def _subfolder_in(state: str) -> str:
    try:
        return str(json.loads(state).get("subfolder", "."))
    except (ValueError, AttributeError):
        # The engine names the damage.
        return "."
