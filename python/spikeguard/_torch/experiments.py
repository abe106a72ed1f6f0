"""Keeps apart the experiments that a trainer runs in one folder.

A restart has to find its record again, and another experiment must not inherit it: its batch
indices would stand for other data. So each folder notes what its run began with.
"""

from __future__ import annotations

import json
import zlib
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from torch import nn

from .. import _engine
from .._errors import InputError, report
from .communicators import describe_error
from .loaders import checksums
from .modules import named_parameters

_FILE, _RECORD, _VERSION = "experiment.json", "excluded_batches.jsonl", 1


@dataclass
class Experiment:
    model: int
    """A checksum of the parameters' names and shapes."""
    order: dict[str, int]
    ranks: int
    first_item: list[int]
    name: str
    """What the trainer calls this run. A restart may get a new name too."""
    size: int | None = None
    """What else an index depends on: a batch size that was searched for, or an epoch's length."""
    record_size_at_end: int | None = None

    def note_in(self, folder: Path) -> None:
        _engine.replace_file(folder / _FILE, json.dumps({"version": _VERSION} | asdict(self)))

    def note_end_in(self, folder: Path) -> None:
        self.record_size_at_end = _record_size(folder)
        self.note_in(folder)

    def choose_folder(self, base: Path) -> Path:
        """`base`, unless that holds the exclusions of another experiment."""
        for number in count(1):
            folder = base if number == 1 else base / f"experiment-{number}"
            earlier = read_experiment(folder)
            is_in_the_way = earlier and (_excludes_something(folder) or earlier.order != self.order)
            why = earlier and is_in_the_way and self._differs_from(earlier, folder)
            if not why:
                break
            if number == 1:
                first_why = why
        if folder != base:
            where = _engine.printable(str(folder))
            report(f"the run on record {first_why}, so this one has the folder {where}")
        return folder

    def _differs_from(self, earlier: Experiment, folder: Path) -> str:
        if self.name != earlier.name and earlier.record_size_at_end == _record_size(folder):
            return "has finished"
        if self.model != earlier.model:
            return "trained another model"
        # The record itself refuses another order, which is more often a slip than an experiment.
        if (self.order, self.ranks) != (earlier.order, earlier.ranks):
            return ""
        if self.size != earlier.size:
            return "had another size of batch or epoch"
        if _engine.are_other_samples([earlier.first_item], [self.first_item]):
            return "began with other data"
        return ""


def describe_experiment(model: nn.Module, first_item: object, **rest: Any) -> Experiment:
    shapes = [(name, tuple(each.shape)) for name, each in _with_shapes(model)]
    return Experiment(
        zlib.crc32(ascii(shapes).encode()), first_item=list(checksums(first_item)), **rest
    )


def read_experiment(folder: Path) -> Experiment | None:
    path = folder / _FILE
    if not path.exists():
        return None
    try:
        fields = json.loads(_engine.read_text(path))
        if fields.pop("version") != _VERSION:
            raise ValueError(f"it is not of version {_VERSION}")
        experiment = Experiment(**{name: fields[name] for name in Experiment.__annotations__})
        if not all(type(each) is int and 0 <= each < 2**32 for each in experiment.first_item):
            raise ValueError("first_item must be a list of checksums")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            _engine.printable(f"{path} cannot be used ({describe_error(error)})")
            + "; delete it if this run is the one on record there, or use another directory"
        ) from error
    return experiment


def _with_shapes(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [pair for pair in named_parameters(model) if not nn.parameter.is_lazy(pair[1])]


def _excludes_something(folder: Path) -> bool:
    return (folder / _RECORD).exists() and bool(_engine.read_exclusions(folder, lambda _: None)[0])


def _record_size(folder: Path) -> int:
    return (folder / _RECORD).stat().st_size if (folder / _RECORD).exists() else 0
