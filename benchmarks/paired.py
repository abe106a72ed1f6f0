"""Times two pieces of work against each other, by the method of paired.hpp."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

Work = Callable[[], object]


class Paired(NamedTuple):
    """Medians: the seconds of one call of each, and the ratio of the two within a round."""

    ours: float
    peer: float
    ratio: float


def seconds_per_call(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def time_paired(ours: Work, peer: Work, rounds: int, calls: int = 1) -> Paired:
    counted = []
    for number in range(rounds + 1):
        turn = 1 if number % 2 == 0 else -1
        mine, theirs = [seconds_per_call(work, calls) for work in (ours, peer)[::turn]][::turn]
        counted.append(Paired(mine, theirs, mine / theirs))
    return Paired(*(median(column) for column in zip(*counted[1:], strict=True)))


def print_result(key: str, label: str, result: Paired) -> None:
    print(key, label, *result, sep="\t", flush=True)
