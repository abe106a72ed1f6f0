"""Ordinary PyTorch operations, for the layouts and devices that the engine cannot read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

from .._errors import InputError

# Below this, the squares of doubles lose digits.
_SMALLEST_SAFE_NORM = 1e-140


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, sharing its memory; any other tensor as it is."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    return tensor


def plain(tensor: Tensor) -> Tensor:
    """The numbers of a tensor as a real, strided one. It shares the memory where it can."""
    tensor = local_part(tensor).detach()
    if tensor.is_meta:
        raise InputError("a tensor on the meta device has no values")
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        tensor = tensor.to(_widest(tensor))
    return tensor


def measure(tensors: list[Tensor]) -> list[tuple[float, int]]:
    """Each tensor's norm and non-finite count, in one wait per device if all is well."""
    by_device = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device].append(index)
    results = [(0.0, 0)] * len(tensors)
    for indices in by_device.values():
        norms = torch.stack([_norm(tensors[index]) for index in indices]).tolist()
        for index, norm in zip(indices, norms, strict=True):
            tensor = tensors[index]
            imprecise = tensor.dtype == torch.float64 and norm < _SMALLEST_SAFE_NORM
            results[index] = (
                (norm, 0) if math.isfinite(norm) and not imprecise else _measure_scaled(tensor)
            )
    return results


def named_tensors(value: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors in nested containers, each with its path after `name`."""
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}[{index}]")
    elif is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            yield from named_tensors(getattr(value, field.name, None), f"{name}.{field.name}")


def _widest(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=_widest(tensor))
    return norm


def _measure_scaled(tensor: Tensor) -> tuple[float, int]:
    count = tensor.numel() - int(tensor.isfinite().sum())
    finite = tensor.nan_to_num(0.0, 0.0, 0.0).to(_widest(tensor))
    peak = float(finite.abs().max())
    return (peak * float(_norm(finite / peak)) if peak > 0 else 0.0), count
