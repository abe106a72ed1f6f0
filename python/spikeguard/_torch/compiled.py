"""Compiled code draws other dropout masks than eager code, so nothing may take its place."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class CompileWatch:
    """Notices whether a pass has called anything that `torch.compile` has wrapped."""

    def __init__(self) -> None:
        self.has_seen_any = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Each such call asks this function what to do, and nothing that is traced sees it.
        frames: Any = sys.modules.get("torch._dynamo.eval_frame")
        choose = getattr(frames, "_callback_from_stance", None)
        if choose is None or self.has_seen_any:
            yield
            return

        def noting(callback: Any) -> Any:
            # `torch.compiler.disable` asks with None.
            self.has_seen_any = self.has_seen_any or callback is not None
            return choose(callback)

        frames._callback_from_stance = noting
        try:
            yield
        finally:
            frames._callback_from_stance = choose


def compiled_with_dropout(model: nn.Module) -> set[nn.Module]:
    """The modules within compiled parts of the model, if any of those has dropout switched on."""
    inside: set[nn.Module] = set()
    for module in model.modules():
        if (inner := module._modules.get("_orig_mod")) is not None:
            inside.update(inner.modules())
        elif getattr(module, "_compiled_call_impl", None) is not None:
            inside.update(module.modules())
    return inside if any(map(_drops_out, inside)) else set()


def _drops_out(module: nn.Module) -> bool:
    is_dropout = "drop" in type(module).__name__.lower()
    rates = (value for name, value in vars(module).items() if is_dropout or "drop" in name)
    return module.training and any(isinstance(each, float) and each > 0 for each in rates)
