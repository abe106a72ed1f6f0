"""Lightning comes as `lightning` and as `pytorch_lightning`, whose classes refuse each other.

So each class here derives from that of every package that is installed.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any

TESTED = "Lightning 2.6"

# The modules of the Trainer and of Fabric, by the name of their package.
_MODULES = {
    "lightning": ("lightning.pytorch", "lightning.fabric"),
    "pytorch_lightning": ("pytorch_lightning", "lightning_fabric"),
}
_installed = [names for package, names in _MODULES.items() if find_spec(package)]
if not _installed:
    raise ModuleNotFoundError("spikeguard.lightning needs lightning", name="lightning")

CALLBACKS: tuple[Any, ...] = tuple(import_module(name).Callback for name, _ in _installed)
TRAINERS: tuple[Any, ...] = tuple(import_module(name).Trainer for name, _ in _installed)
SPIKE_EXCEPTIONS: tuple[Any, ...] = tuple(
    import_module(f"{name}.utilities.spike").TrainingSpikeException for _, name in _installed
)
