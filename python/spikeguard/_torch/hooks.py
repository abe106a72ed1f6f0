"""Forward hooks that last for one `with` block."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .tensors import named_tensors


def watch_modules(
    undo: ExitStack,
    modules: Iterable[nn.Module],
    before: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None],
    after: Callable[[nn.Module, Any, Any], None],
) -> None:
    """`after` is also called when the forward pass raises. Compiled code runs eagerly meanwhile."""
    if hasattr(torch.compiler, "set_stance") and _has_compiled_code():
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule):
            undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(after, always_call=True))


def named_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its path after the word for the input: none where there is only one."""
    yield from named_tensors(args[0] if len(args) == 1 else args)
    yield from named_tensors(kwargs)


def _has_compiled_code() -> bool:
    return "torch._dynamo" in sys.modules
