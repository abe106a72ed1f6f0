"""What is remembered so that a batch can be undone: the random generators and the buffers."""

from __future__ import annotations

import random
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from .modules import named_buffers
from .tensors import local_part


class Generators:
    """The global random generators of PyTorch, NumPy, Python and the model's devices."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._devices: list[torch.device] | None = None

    def state(self) -> dict[str, Any]:
        return {
            "torch": torch.get_rng_state(),
            "devices": [_backend(each).get_rng_state(each) for each in self._accelerators()],
            "numpy": np.random.get_state(legacy=False),
            "python": random.getstate(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"].cpu())
        for device, saved in zip(self._accelerators(), state["devices"], strict=False):
            # Any call makes cuDNN seed the dropout of its RNNs anew.
            if not torch.equal(_backend(device).get_rng_state(device), saved.cpu()):
                _backend(device).set_rng_state(saved.cpu(), device)
        np.random.set_state(state["numpy"])
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words), gaussian))

    def have_moved(self, since: dict[str, Any]) -> bool:
        def plain(state: dict[str, Any]) -> object:
            tensors = [each.numpy().tobytes() for each in (state["torch"], *state["devices"])]
            return tensors, storable(state["numpy"]), state["python"]

        return plain(self.state()) != plain(since)

    def _accelerators(self) -> list[torch.device]:
        if self._devices is None:
            devices = dict.fromkeys(each.device for each in self._model.parameters())
            if torch.cuda.is_initialized():
                # With offloading, the parameters are not where the work is done.
                devices[torch.device("cuda", torch.cuda.current_device())] = None
            self._devices = [each for each in devices if hasattr(_backend(each), "get_rng_state")]
        return self._devices


def storable(value: Any) -> Any:
    """Without NumPy's types, which `torch.load` refuses by default."""
    if isinstance(value, dict):
        return {key: storable(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


class Buffers:
    """A copy of a model's buffers, such as BatchNorm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        named = list(named_buffers(model))
        self._names = [name for name, _, _ in named]
        self._slots = [(module._buffers, key) for _, module, key in named]
        self._originals: list[Tensor | None] = []
        # By name, the buffers that have a copy.
        self._copied: dict[str, Tensor] = {}
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._layouts: list[tuple[object, ...]] = []
        # The places of those of each type and device, which one kernel can copy.
        self._kinds: dict[tuple[object, ...], list[int]] = {}

    def current(self) -> list[Tensor | None]:
        return [buffers.get(key) for buffers, key in self._slots]

    def remembered(self) -> dict[str, Tensor | None]:
        """By name, each buffer's copy, or the buffer itself if it could not be copied."""
        originals = dict(zip(self._names, self._originals, strict=False))
        return originals | dict(zip(self._copied, self._copies, strict=True))

    @torch.no_grad()
    def save(self) -> None:
        if not self._slots:
            return
        # BatchNorm's kernels leave the version counter alone, so every buffer is copied each time.
        self._originals = self.current()
        named = zip(self._names, self._originals, strict=True)
        self._copied = {name: each for name, each in named if _has_values(each)}
        self._live = [local_part(each) for each in self._copied.values()]
        if (layouts := list(map(_layout, self._live))) != self._layouts:
            self._copies = [each.detach().clone() for each in self._live]
            self._layouts, self._kinds = layouts, {}
            for place, each in enumerate(self._live):
                kind = each.dtype, each.device, each.stride() == self._copies[place].stride()
                self._kinds.setdefault(kind, []).append(place)
            return
        for places in self._kinds.values():
            torch._foreach_copy_([self._copies[i] for i in places], [self._live[i] for i in places])

    @torch.no_grad()
    def save_finite(self) -> None:
        """Renews the copies of those buffers that are still finite."""
        for live, copy in zip(self._live, self._copies, strict=True):
            if _layout(live) == _layout(copy) and live.isfinite().all():
                copy.copy_(live)

    @torch.no_grad()
    def restore(self) -> None:
        for live, copy in zip(self._live, self._copies, strict=True):
            # Reading first spares a constant buffer that cannot be written, as an expanded one.
            if _layout(live) == _layout(copy) and not torch.equal(live, copy):
                live.copy_(copy)
        for (buffers, key), original in zip(self._slots, self._originals, strict=False):
            now = buffers.get(key)
            if original is None or now is None or now is original:
                continue
            # A cache that has grown stays, since its module may have noted the new length.
            if _layout(now) == _layout(original):
                buffers[key] = original

    def load(self, saved: list[Tensor | None]) -> None:
        self.load_named(dict(zip(self._names, saved, strict=True)))

    @torch.no_grad()
    def load_named(self, saved: dict[str, Tensor | None]) -> None:
        for name, now in zip(self._names, self.current(), strict=True):
            value = saved.get(name)
            if now is value or not (_has_values(now) and _has_values(value)):
                continue
            if now.shape == value.shape and not torch.equal(now, value.to(now.device)):
                now.copy_(value)


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def _has_values(buffer: Tensor | None) -> TypeGuard[Tensor]:
    if buffer is None or nn.parameter.is_lazy(buffer):
        return False
    return buffer.layout == torch.strided and not buffer.is_meta


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
