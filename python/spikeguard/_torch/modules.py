"""A model's modules: their names, and forward hooks on them that last for one `with` block.

Names are as the model's author knows them, without the wrappers of DDP, FSDP and torch.compile.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .tensors import named_tensors

_WRAPPED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside DDP and torch.compile, whose state does not depend on how it is run."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def named_modules(model: nn.Module) -> dict[nn.Module, str]:
    """A wrapper has the name of what it wraps, and a shared module its first name."""
    names: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str) -> None:
        if module in names:
            return
        names[module] = name
        parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        for key, child in module.named_children():
            visit(child, name if parallel or key in _WRAPPED else _join(name, key))

    visit(model, "")
    return names


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    seen = set()
    for module, prefix in named_modules(model).items():
        for key, parameter in module.named_parameters(recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield _join(prefix, key), parameter


def named_buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each buffer's name, its module, and its key in that module."""
    for module, prefix in named_modules(model).items():
        for key in module._buffers:
            yield _join(prefix, key), module, key


def watch_modules(
    undo: ExitStack,
    modules: Iterable[nn.Module],
    before: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None],
    after: Callable[[nn.Module, Any, Any], None],
    runs_eagerly: bool = True,
) -> None:
    """`after` is also called when the forward pass raises. Compiled code calls no new hook."""
    if runs_eagerly and hasattr(torch.compiler, "set_stance") and "torch._dynamo" in sys.modules:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule):
            undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(after, always_call=True))


def named_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its path after the word for the input: none where there is only one."""
    yield from named_tensors(args[0] if len(args) == 1 else args)
    yield from named_tensors(kwargs)


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
