"""Lightning's skip_batches.json: one list of batch indices."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .. import _engine
from .._errors import Error, InputError


def check_skip_file(path: Path) -> None:
    """Raises now what would otherwise be raised at the first spike. Creates only the folder."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    read_skip_file(path)


def read_skip_file(path: Path) -> list[int]:
    if not path.exists():
        return []
    try:
        text = _engine.read_text(path)
        batches = json.loads(text) if text.strip() else []
    except (Error, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(batches, list) or not all(map(_is_whole, batches)):
        raise InputError(f"{path} must hold a list of batch indices, such as [3, 4]")
    return [int(batch) for batch in batches]


def add_to_skip_file(path: Path, batches: Iterable[int]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _engine.replace_file(path, json.dumps(merged(read_skip_file(path), batches), indent=4))


def merged(some: Iterable[int], others: Iterable[int]) -> list[int]:
    return sorted(batch for batch in {*some, *others} if batch >= 0)


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
