"""Gets between a library's object and its callers, where no hook can stop a step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from .._errors import InputError


def wrap_method(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Until `undo` closes, `wrapper` is called instead, with the original as first argument."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


def require_attributes(owner: object, names: tuple[str, ...], tested: str) -> None:
    """For what only a private name gives. `tested` is the library and its version."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise InputError(
            f"{type(owner).__name__} has no {missing[0]}, so this version cannot be guarded; "
            f"spikeguard was tested with {tested}"
        )


def is_of_class(thing: object, *names: str) -> bool:
    """`isinstance` for the classes of a library that need not be installed."""
    return any(base.__name__ in names for base in type(thing).__mro__)
