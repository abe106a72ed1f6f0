from __future__ import annotations

import json
import operator
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from . import _engine
from ._errors import InputError, report
from ._options import PathLike


@dataclass(frozen=True)
class Exclusions:
    """An excluded-batches file. Iterating gives the batch indices, and `in` tests one."""

    ranges: list[range]
    """Sorted, and merged where they touch."""
    lines: list[dict[str, Any]]
    """The decisions that are in force, with the fields of the file.

    An `include` line among them takes its range out of the lines before it.
    """
    samples: list[int] = field(default_factory=list)
    """The dataset indices of the samples that `recover` has dropped, sorted and each once.

    Those whose loader could not tell an index are only in `lines`, by batch and place.
    """

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __contains__(self, batch: int) -> bool:
        batch = operator.index(batch)
        after = bisect_right(self.ranges, batch, key=lambda batches: batches.start)
        return after > 0 and batch in self.ranges[after - 1]


def read_exclusions(path: PathLike) -> Exclusions:
    """Reads an excluded-batches file, or a run folder's, without locking or changing it."""
    ranges, lines, samples = _engine.read_exclusions(path, report)
    return Exclusions(
        [range(first, last + 1) for first, last in ranges],
        [json.loads(line) for line in lines],
        samples,
    )


def exclude(path: PathLike, *batches: int | range, note: str = "") -> None:
    """Adds batches to an excluded-batches file, or a run folder's, as `spikeguard exclude` does.

    A new `path` becomes a run's folder, unless it ends in `.jsonl` or `.json`. A range that was
    added before is not added again. Refuses while a run has the file in use, and warns if the run
    can no longer resume from its newest checkpoint.
    """
    _engine.exclude(path, [first_and_last(each) for each in batches], note, report)


def include(path: PathLike, *batches: int | range, note: str = "") -> None:
    """Takes back the exclusion of batches, whoever excluded them, as `spikeguard include` does.

    `path` is an excluded-batches file or a run's folder, and must exist. Batches that are not
    excluded are passed over. Refuses while a run has the file in use, and warns if the run can no
    longer resume from its newest checkpoint.
    """
    _engine.include(path, [first_and_last(each) for each in batches], note, report)


def first_and_last(batches: int | range) -> tuple[int, int]:
    if not isinstance(batches, range):
        first = last = operator.index(batches)
    elif batches.step == 1 and batches:
        first, last = batches[0], batches[-1]
    else:
        raise InputError(f"{batches!r} must have a step of 1 and not be empty")
    if first < -(2**63) or last >= 2**63:
        raise InputError(f"{batches!r} is beyond any batch or step")
    return first, last
