from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from . import _engine


@dataclass(frozen=True)
class Finding:
    """Where a NaN or infinity was born. It prints as one sentence."""

    direction: Literal["forward", "backward"]
    module: str | None
    """Its name in `named_modules()`: "" for the model itself, None for code outside the model."""
    operator: str | None
    """None where no operator made the value: it was in `source` already."""
    source: str | None
    """The input, parameter or buffer that held it."""
    value: Literal["NaN", "infinity"]
    shape: tuple[int, ...]
    indices: list[tuple[int, ...]]
    """The first few places in that tensor."""
    line: str = ""
    """The file and line that called the operator."""
    reaches: str = ""
    """Where it did harm: an output such as `output['aux'][1]`, the loss, or a gradient."""

    def __str__(self) -> str:
        place = {None: "outside the model", "": "in the model's own forward"}.get(
            self.module, f"in module {self.module}"
        )
        if self.operator is None:
            text = f"{self.value} that was already in {self.source}"
        else:
            text = f"{self.value} from {self.operator} {place}"
            text += f" ({self.line})" if self.line else ""
            text += f", in the {self.direction} pass"
        if self.shape:
            places = ", ".join(str(list(index)) for index in self.indices)
            text += f"; shape {list(self.shape)}, at {places}"
        return _engine.printable(f"{text}; it reaches {self.reaches}" if self.reaches else text)
