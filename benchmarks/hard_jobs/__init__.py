"""Small jobs that fail by themselves, and healthy ones that look alarming."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.optim import SGD, Adam, AdamW, RMSprop

from .job import Job, constant, cosine, steps_down, up_and_down
from .tasks import Gpt, Gru, Table, autoencoder, code, digits, flow, prices, table

__all__ = ["FAILING", "HEALTHY", "Job"]

MakeJob = Callable[[bool], Job]
"""A failing job is made with True for its cure: a good rate, or clean data."""

ADAM = partial(Adam, lr=1e-2)


def dead_units(cured: bool) -> Job:
    return digits(partial(SGD, lr=0.1 if cured else 1.5, momentum=0.9), up_and_down(0.3), False)


def hot_gpt(cured: bool) -> Job:
    return code(Gpt(), partial(AdamW, lr=0.01 if cured else 0.3), cosine(0.25))


def hot_start(cured: bool) -> Job:
    return code(Gpt(), partial(AdamW, lr=0.01 if cured else 0.3), cosine(0.02))


def saturated_gates(cured: bool) -> Job:
    return code(Gru(), partial(RMSprop, lr=0.01 if cured else 0.2), steps_down)


def runaway_variance(cured: bool) -> Job:
    return autoencoder(partial(Adam, lr=0.01 if cured else 0.2), up_and_down(0.4))


def runaway_flow(cured: bool) -> Job:
    return flow(partial(Adam, lr=0.005 if cured else 0.15), cosine(0.3))


def cold_start(cured: bool) -> Job:
    return table(partial(SGD, lr=0.1 if cured else 2.0, momentum=0.9, nesterov=True), steps_down)


def slip_in_the_schedule(cured: bool) -> Job:
    def schedule(done: float) -> float:
        return 2000 if round(1200 * done) == 800 and not cured else cosine(0.02)(done)

    return table(ADAM, schedule)


def wrong_unit(cured: bool) -> Job:
    def draw(index: int) -> Table:
        rows = prices(48)
        rows["price"][(torch.rand(48) < 0.002) & (not cured)] *= 1e4
        return rows

    return table(ADAM, cosine(0.02), draw, reduction="mean")


def dead_pixels(cured: bool) -> Job:
    job = digits(partial(SGD, lr=0.05, momentum=0.9), steps_down, batch_norm=True)
    for images, _ in job.batches:
        images[(torch.rand(len(images)) < 0.005) & (not cured), 0, 5, 5] = math.inf
    return job


def heavy_tails(cured: bool) -> Job:
    def draw(count: int) -> Table:
        rows = prices(count)
        size = rows["features"][:, 4].add(1).div(2).add(2e-3).pow(-0.7)
        rows["features"][:, 4] = size.log()
        return rows | {"price": rows["price"] + size}

    return table(ADAM, cosine(0.02), lambda _: draw(48), draw(20_000))


def other_market(count: int, shift: float) -> Table:
    rows = prices(count)
    rows["features"][:, 5] += 4
    return rows | {"price": shift - 2 * rows["price"]}


def both_markets(shift: float) -> Table:
    parts = prices(1500), other_market(1500, shift)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def rare_market(cured: bool) -> Job:
    def draw(index: int) -> Table:
        return other_market(48, 6) if index % 40 == 39 else prices(48)

    return table(ADAM, cosine(0.02), draw, both_markets(6), reduction="mean")


def new_market(cured: bool) -> Job:
    def draw(index: int) -> Table:
        return other_market(48, 3) if index >= 600 else prices(48)

    return table(ADAM, cosine(0.02), draw, other_market(3000, 3))


def cycles(done: float) -> float:
    return 0.02 + 1 - abs(8 * done % 2 - 1)


FAILING: dict[str, MakeJob] = {
    each.__name__: each
    for each in (
        dead_units,
        hot_gpt,
        hot_start,
        saturated_gates,
        runaway_variance,
        runaway_flow,
        cold_start,
        slip_in_the_schedule,
        wrong_unit,
        dead_pixels,
    )
}
HEALTHY: dict[str, MakeJob] = {
    "heavy_tails": heavy_tails,
    "rare_market": rare_market,
    "new_market": new_market,
    "cyclic_rate": lambda _: table(partial(Adam, lr=0.05), cycles),
    "one_cycle": lambda _: digits(partial(SGD, lr=0.3, momentum=0.9), up_and_down(0.3), True),
    "two_samples": lambda _: table(partial(SGD, lr=0.05), constant, lambda _: prices(2)),
    "no_warm_up": lambda _: saturated_gates(cured=True),
    "flow": lambda _: runaway_flow(cured=True),
    "autoencoder": lambda _: runaway_variance(cured=True),
}
