"""Ordinary PyTorch operations, for the layouts and devices that the engine cannot read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

from .._errors import InputError

_HOST_TYPES = ("cpu",)
# The most elements that are ever converted at once, which bounds the working memory.
_PIECE = 1 << 18
# The most squares that are added in a row in single precision.
_ROW = 256


def is_device(device: torch.device) -> bool:
    """Whether work there is queued, so that reading a number makes the host wait."""
    return device.type not in _HOST_TYPES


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
        tensor = tensor.to(widest_type(tensor))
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
            is_sound = math.isfinite(norm) and (norm == 0 or has_safe_squares(tensor, norm))
            results[index] = (norm, 0) if is_sound else _measure_scaled(tensor)
    return results


def elements_of(tensors: list[Tensor]) -> list[float]:
    """One after another, in one wait."""
    device = next((each.device for each in tensors if not each.is_cpu), None)
    flat = [each.reshape(-1).to(device) for each in tensors]
    return torch.cat(flat).tolist() if flat else []


def has_safe_squares(tensor: Tensor, size: float) -> bool:
    """Whether `row_norms` keeps its digits on elements of about this size."""
    bound = 1e140 if tensor.dtype == torch.float64 else 1e12
    return 1 / bound < size < bound


def row_norms(tensor: Tensor) -> Tensor:
    """Along the last dimension, as the widest floats of the device, and with no copy."""
    length = tensor.size(-1)
    if length > _ROW:
        whole = length - length % _ROW
        parts = row_norms(row_norms(tensor[..., :whole].unflatten(-1, (-1, _ROW))))
        return parts if whole == length else parts.hypot(row_norms(tensor[..., whole:]))
    kind = torch.promote_types(tensor.dtype, torch.float32)
    # Only CUDA's kernel widens as it reads.
    if kind != tensor.dtype and not tensor.is_cuda and tensor.numel() > _PIECE:
        longest = max(range(tensor.dim() - 1), key=tensor.size)
        return torch.cat([row_norms(each) for each in tensor.chunk(2, longest)], longest)
    norms: Tensor = torch.linalg.vector_norm(tensor, dim=-1, dtype=kind)
    return norms.to(widest_type(tensor))


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """Views that are small enough to be copied."""
    if tensor.numel() <= _PIECE:
        yield tensor
        return
    for half in tensor.chunk(2, max(range(tensor.dim()), key=tensor.size)):
        yield from pieces_of(half)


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


def widest_type(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def _norm(tensor: Tensor) -> Tensor:
    """A norm of 0 is true, and not an underflow."""
    values = torch.atleast_1d(tensor)
    norm = torch.linalg.vector_norm(
        row_norms(values.movedim(max(range(values.dim()), key=values.size), -1))
    )
    return torch.where(norm == 0, torch.linalg.vector_norm(tensor, math.inf), norm)


def _measure_scaled(tensor: Tensor) -> tuple[float, int]:
    norm, count = 0.0, 0
    for piece in pieces_of(tensor):
        count += piece.numel() - int(piece.isfinite().sum())
        finite = piece.nan_to_num(0.0, 0.0, 0.0).to(widest_type(piece))
        if (peak := float(finite.abs().max())) > 0:
            norm = math.hypot(norm, peak * float(torch.linalg.vector_norm(finite / peak)))
    return norm, count
