"""Keyword options, named and nested as in an options file. The engine checks them."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Literal, TypedDict

import numpy as np

from . import _engine
from ._errors import InputError
from ._verdict import Action, Event

PathLike = str | os.PathLike[str]


class DetectorOptions(TypedDict, total=False):
    window: int
    threshold: float
    warmup: int
    finite_only: bool
    mode: Literal["min", "max"]
    atol: float | None
    rtol: float | None
    rule: Literal["adaptive", "lightning"]


class SignalOptions(DetectorOptions, total=False):
    on_spike: Action
    on_drift: Action
    on_level_shift: Action


class SkipBudget(TypedDict, total=False):
    in_a_row: int
    share: float
    window: int


class RollbackOptions(TypedDict, total=False):
    lookback: int
    max_attempts: int
    probation: int
    lr_scale: float
    lr_batches: int


class RecoveryOptions(TypedDict, total=False):
    budget: float
    max_attempts: int
    signal: str


class DataOrder(TypedDict, total=False):
    seed: int | None
    global_batch_size: int | None
    data_size: int | None


class Options(TypedDict, total=False):
    config: PathLike | None
    preset: Literal["lightning"]
    on_spike: Action
    loss: SignalOptions
    grad_norm: SignalOptions
    signals: Mapping[str, SignalOptions]
    on_non_finite_gradient: Action
    max_grad_norm: float | None
    lookback: int
    budget: SkipBudget
    rollback: RollbackOptions


class RunOptions(Options, total=False):
    directory: PathLike | None
    excluded: PathLike | None
    data_order: DataOrder
    enabled: bool
    watch: bool
    recover: bool
    recovery: RecoveryOptions
    tensorboard: bool
    on_event: Callable[[Event], object] | None


class TrainerOptions(RunOptions, total=False):
    snapshot_every: int
    snapshot_memory: int | None


def to_json(options: Mapping[str, object]) -> str:
    return json.dumps({name: _plain(value, name) for name, value in options.items()})


def split_config(options: Mapping[str, object]) -> tuple[PathLike | None, str]:
    """The options file, and the options that override it as JSON."""
    rest = dict(options)
    config = _pop_path(rest, "config")
    return config, to_json(rest)


def engine_options(options: Mapping[str, object]) -> _engine.GuardOptions:
    """Checks `RunOptions` on this rank."""
    rest = dict(options)
    rest.pop("tensorboard", None)
    on_event = rest.pop("on_event", None)
    if on_event is not None and not callable(on_event):
        raise InputError(f"on_event is {on_event!r}, but must be a function")
    paths = [_pop_path(rest, name) for name in ("directory", "excluded")]
    run = {name: rest.pop(name) for name in ("data_order", "enabled") if name in rest}
    return _engine.run_options(*split_config(rest), to_json(run), *paths)


def require_count(name: str, value: object, least: int) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) < 2**31
    ):
        raise InputError(f"{name} is {value!r}, but must be a whole number of at least {least}")


def _pop_path(options: dict[str, object], name: str) -> PathLike | None:
    path = options.pop(name, None)
    if path is not None and not isinstance(path, str | os.PathLike):
        raise InputError(f"{name} is {path!r}, but must be a path")
    return path


def _plain(value: object, name: str) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise InputError(f"{name} is {value!r}, but must be a number, a string or a dictionary")
