"""One rank's state at one moment: an outline and the live tensors, to be read from."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .holders import Holders, Scope
from .outline import Entry, tensor_names


class Capture:
    """`tensors`, `outline` and `read` are the engine's StateSource."""

    def __init__(self, holders: Holders, scope: Scope) -> None:
        self.scope = scope
        self.parts, split = holders.split(scope)
        self.entries, self.others = split.entries, split.others
        self.differing: list[str] = []
        self.outline = b""
        self._is_flat = bool(holders.weights) or (holders.is_fsdp1 and scope != "portable")
        self._ordered = list(self.entries.values())
        self._last_read: tuple[int, Tensor] | None = None

    def description(self) -> dict[str, Any]:
        """All that a `Restoring` needs beside the tensors' values."""
        return {
            "scope": self.scope,
            "parts": self.parts,
            "tensors": {name: _describe(entry) for name, entry in self.entries.items()},
            "differing": self.differing,
        }

    def digests(self) -> dict[str, int]:
        """Of what a rank of another count may or may not take over from this one."""
        data = self.parts["data"]
        outlines = {"loader": data.get("loader"), "first_items": data.get("first_items")}
        outlines |= {
            f"extra_state {name!r}": each for name, each in self.parts["extra_state"].items()
        }
        digests = {}
        for name, outline in outlines.items():
            # Large tensors would hold the run up, and the stores compare them anyway.
            entries = [self.entries[each] for each in tensor_names(outline)]
            heads = [each.local.flatten()[:4096] for each in entries if not each.is_shard]
            digests[name] = checksum(heads, zlib.crc32(repr(outline).encode(errors="replace")))
        return digests

    def tensors(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "type": type_name(entry.local),
                "shape": list(entry.local.shape),
                "bytes": entry.local.numel() * entry.local.element_size(),
                "is_trained": entry.is_trained,
                "weight_names": [] if self._is_flat else weight_names(entry),
                "whole_shape": list(entry.value.shape) if offsets is not None else [],
                "offsets": offsets or [],
            }
            for name, entry in self.entries.items()
            for offsets in [offsets_of(entry)]
        ]

    def read(self, index: int, offset: int, into: memoryview) -> None:
        # One that is not contiguous is copied once, and not for each piece.
        if self._last_read is None or self._last_read[0] != index:
            self._last_read = index, as_bytes(self._ordered[index].local)
        piece = self._last_read[1][offset : offset + len(into)]
        torch.frombuffer(into, dtype=torch.uint8).copy_(piece)


def as_bytes(tensor: Tensor) -> Tensor:
    """In row-major order. It shares the memory of a contiguous tensor."""
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    for tensor in tensors:
        start = zlib.crc32(as_bytes(tensor).cpu().numpy().data, start)
    return start


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def weight_names(entry: Entry) -> list[str]:
    return [path[1] for path in entry.paths if path[0] == "model" and len(path) == 2]


def offsets_of(entry: Entry) -> list[int] | None:
    """Where this rank's part of a DTensor begins. None for anything else, or for partial sums."""
    placements = getattr(entry.value, "placements", None) if entry.is_shard else None
    if placements is None or any(each.is_partial() for each in placements):
        return None
    if entry.value.device_mesh.get_coordinate() is None:
        return None
    return list(entry.value.__create_chunk_list__()[0].offsets)


def _describe(entry: Entry) -> dict[str, Any]:
    local = entry.local
    described: dict[str, Any] = {
        "paths": entry.paths,
        "type": type_name(local),
        "shape": tuple(local.shape),
        "is_trained": entry.is_trained,
        "is_on_host": local.is_cpu,
    }
    if not local.is_contiguous():
        described["strides"] = torch.empty_like(local, device="meta").stride()
    if entry.is_shard:
        described["whole_shape"] = tuple(entry.value.size())
        if hasattr(type(entry.value), "placements"):
            # A dimension for a shard, and None for a replica.
            described["dimensions"] = [
                getattr(each, "dim", None) for each in entry.value.placements
            ]
    return described
