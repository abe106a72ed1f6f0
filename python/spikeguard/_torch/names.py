"""Names as the model's author knows them, without the wrappers of DDP, FSDP and torch.compile."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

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


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
