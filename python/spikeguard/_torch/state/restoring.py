"""One rank's way back to a saved state: where each tensor goes, and whether it has arrived."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._errors import InputError
from .capture import as_bytes, type_name
from .holders import Holders
from .outline import Entry, Path, first_difference, joined, local_memory, place_of


@contextmanager
def refusing_misfits() -> Iterator[None]:
    try:
        yield
    except (InputError, RuntimeError, ValueError, KeyError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(f"the checkpoint does not fit this run: {error}") from error


class Restoring:
    """Fill the `targets`, by `write` or otherwise, and then call `finish`."""

    def __init__(self, holders: Holders, saved: dict[str, Any]) -> None:
        self.saved, self._holders = saved, holders
        self.warnings: list[str] = []
        self._is_portable = saved["scope"] == "portable"
        self._staged: Tensor | None = None
        self.in_place = False
        with refusing_misfits(), holders.in_groups():
            holders.begin_load(saved["parts"])
            self._live = self._entries_by_path()[1]
            self._parameters = holders.parameters()
            self._taken: set[int] = set()
            self.targets = {
                name: self._target(name, each) for name, each in saved["tensors"].items()
            }
        self._ordered = list(self.targets.values())
        del self._live

    def write(self, index: int, offset: int, piece: memoryview) -> None:
        target = self._ordered[index].local
        if offset == 0:
            self._staged = target if target.is_contiguous() else target.new_empty(target.shape)
        assert self._staged is not None
        destination = as_bytes(self._staged)
        destination[offset : offset + len(piece)].copy_(torch.frombuffer(piece, dtype=torch.uint8))
        if offset + len(piece) == len(destination) and self._staged is not target:
            target.copy_(self._staged)

    def finish(self) -> dict[str, Any]:
        """Returns the state of the data, which is not this class's to load."""
        parts = joined(self.saved["parts"], lambda name: self.targets[name].value)
        with refusing_misfits(), self._holders.in_groups():
            self._holders.load(parts, self._is_portable, self.in_place)
        for name in self._holders.extra_state.keys() - parts["extra_state"].keys():
            self.warnings.append(
                f"the checkpoint has no extra_state {name!r}, so that stays as it is"
            )
        self._check()
        data: dict[str, Any] = parts["data"]
        return data

    def _entries_by_path(self) -> tuple[dict[str, Any], dict[Path, Entry]]:
        outlines, split = self._holders.split(self.saved["scope"])
        return outlines, {path: each for each in split.entries.values() for path in each.paths}

    def _target(self, name: str, saved: dict[str, Any]) -> Entry:
        paths = [tuple(path) for path in saved["paths"]]
        live = next((self._live[path] for path in paths if path in self._live), None)
        if live is not None and live.is_restored_in_place and id(live) not in self._taken:
            if self._fits(live, saved):
                if type_name(live.local) == saved["type"] and _can_be_written(live.local):
                    self._taken.add(id(live))
                    return live
            elif paths[0][0] == "model" and saved["is_trained"]:
                shape = list(saved.get("whole_shape", saved["shape"]))
                raise InputError(
                    f"its {name} has the shape {shape}, of which this rank had "
                    f"{list(saved['shape'])}, but the model's is {list(live.local.shape)} here"
                    if "whole_shape" in saved
                    else f"its {name} has the shape {shape}, but the model's is "
                    f"{list(live.local.shape)}"
                )
        value = self._new_tensor(name, saved, live)
        local = local_memory(value)
        assert local is not None
        return Entry(value, local, paths)

    def _fits(self, live: Entry, saved: dict[str, Any]) -> bool:
        whole = tuple(saved.get("whole_shape", saved["shape"]))
        if self._is_portable and "key" not in saved:
            return tuple(live.value.size()) == whole
        return (tuple(live.value.size()), tuple(live.local.shape)) == (whole, tuple(saved["shape"]))

    def _new_tensor(self, name: str, saved: dict[str, Any], live: Entry | None) -> Any:
        kind = getattr(torch, saved["type"])
        path = tuple(saved["paths"][0])
        # An optimizer's state lies as its parameter does.
        owner: Any = live.value if live is not None else None
        if owner is None and len(path) > 2 and path[0] in self._holders.optimizers:
            of_model = self._live.get(("model", path[2]))
            owner = of_model.value if of_model else self._parameters.get(path[2])
        if owner is None:
            owner = next(iter(self._parameters.values()))
        is_spread = "whole_shape" in saved and type(owner) not in (Tensor, torch.nn.Parameter)
        if is_spread:
            return _new_shard(name, saved, owner, kind)
        if "whole_shape" in saved and not self._is_portable:
            raise InputError(f"its {name} is sharded, but this run's is not")
        device = "cpu" if saved["is_on_host"] else owner.device
        if "strides" in saved and "whole_shape" not in saved:
            return torch.empty_strided(saved["shape"], saved["strides"], dtype=kind, device=device)
        return torch.empty(saved.get("whole_shape", saved["shape"]), dtype=kind, device=device)

    def _check(self) -> None:
        """A `load_state_dict` may drop or change what it is given."""
        outlines, now = self._entries_by_path()
        for name, target in self.targets.items():
            path = tuple(self.saved["tensors"][name]["paths"][0])
            # The data goes back at the next draw, and a buffer that is a cache may have grown.
            is_renamed = path[0] == "model" and path not in now
            goes_on = self.in_place and (is_renamed or path[0] in ("groups", "steppers"))
            if goes_on or path[0] in ("data", "buffers") or target.local.numel() == 0:
                continue
            if path not in now or not _have_same_values(now[path].local, target.local):
                raise InputError(
                    f"{name} did not come back as it was saved; the load_state_dict that it was "
                    "given to has to restore all that state_dict gives"
                )
        for name, saved in self.saved["parts"]["extra_state"].items():
            now_given = outlines["extra_state"][name]
            if changed := first_difference(saved, now_given, ("extra_state", name)):
                self.warnings.append(f"{'.'.join(changed)} did not come back as it was saved")


def _new_shard(name: str, saved: dict[str, Any], owner: Any, kind: torch.dtype) -> Any:
    whole = tuple(saved["whole_shape"])
    if tuple(owner.size()) == whole:
        if type(owner).__name__ == "ShardedTensor":
            return owner.clone().to(kind)
        return torch.empty_like(owner.detach(), dtype=kind)
    from torch.distributed import tensor

    dimensions = saved.get("dimensions")
    if dimensions is None or len(dimensions) != len(getattr(owner, "placements", ())):
        raise InputError(f"its {name} is sharded over another kind of mesh")
    placements = [tensor.Replicate() if each is None else tensor.Shard(each) for each in dimensions]
    return tensor.empty(whole, dtype=kind, device_mesh=owner.device_mesh, placements=placements)


def _can_be_written(tensor: Tensor) -> bool:
    """An expanded tensor cannot."""
    return all(step or size <= 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _have_same_values(now: Tensor, saved: Tensor) -> bool:
    if place_of(now) == place_of(saved):
        return True
    # A model that was given another type for the restart has cast the values on purpose.
    cast = saved.to(now.device, now.dtype)
    return now.shape == cast.shape and torch.equal(as_bytes(now), as_bytes(cast))
