"""Data parallelism for parameters that nothing else keeps equal across the ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._errors import InputError
from .communicators import Communicator

# Bounds the memory that packing takes.
_BUCKET_ELEMENTS = 1 << 22


@torch.no_grad()
def start_equal(
    trained: Sequence[Tensor], others: Sequence[Tensor], communicator: Communicator
) -> None:
    """Gives every rank the weights of rank 0, as DDP does.

    If `others` differ in shape among the ranks, they are each rank's own and are left alone.
    """
    shapes = [[(tuple(each.shape), str(each.dtype)) for each in part] for part in (trained, others)]
    layouts = communicator.share(shapes)
    for rank, layout in enumerate(layouts):
        if layout[0] != layouts[0][0]:
            raise InputError(
                f"rank {rank} has other parameters than rank 0, so their gradients cannot be "
                'averaged; if each rank holds its own part of the model, pass gradients="sharded"'
            )
    for parameter in trained:
        if (values := _values_of_rank_zero(parameter, communicator)) is not None:
            parameter.copy_(values)
    for parameter in others if layouts.count(shapes) == len(layouts) else ():
        # Its memory may be shared or read-only, as that of a mapped file is.
        if (values := _values_of_rank_zero(parameter, communicator)) is not None:
            parameter.data = torch.empty_like(parameter).copy_(values)


def _values_of_rank_zero(parameter: Tensor, communicator: Communicator) -> Tensor | None:
    """None if this rank has them already."""
    if parameter.layout != torch.strided or parameter.numel() == 0:
        return None
    # As bytes, since a backend need not know the type.
    own = values = parameter.detach().contiguous().reshape(-1).view(torch.uint8)
    for start in range(0, len(own), _BUCKET_ELEMENTS):
        place = slice(start, start + _BUCKET_ELEMENTS)
        piece = own[place].clone()
        communicator.broadcast_tensor(piece)
        if not torch.equal(piece, own[place]):
            values = own.clone() if values is own else values
            values[place] = piece
    return None if values is own else values.view(parameter.dtype).view(parameter.shape)


class Averaging:
    """The ranks must know which gradients any of them has, and that seldom changes."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._kinds: list[float] = []
        self._counts: list[float] = []
        # Whether all ranks have said that theirs are `as_before`.
        self.are_all_as_before: Callable[[], bool] = lambda: False

    def as_before(self, parameters: Sequence[Tensor]) -> bool:
        return _kinds_of(parameters) == self._kinds

    def average(self, parameters: Sequence[Tensor]) -> None:
        """A gradient that only some ranks have counts as 0 on the others."""
        if not self.are_all_as_before():
            self._kinds = _kinds_of(parameters)
            self._counts = self._communicator.sum(self._kinds)
        _average(parameters, self._counts, self._communicator)


def _kinds_of(parameters: Sequence[Tensor]) -> list[float]:
    """For each whether it has a gradient, then whether that is sparse."""
    grads = [parameter.grad for parameter in parameters]
    present = [float(grad is not None) for grad in grads]
    return present + [float(grad is not None and grad.is_sparse) for grad in grads]


@torch.no_grad()
def _average(parameters: Sequence[Tensor], counts: list[float], communicator: Communicator) -> None:
    dense, sparse = [], []
    for parameter, holders, sparse_holders in zip(
        parameters, counts, counts[len(parameters) :], strict=False
    ):
        if not holders:
            continue
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        parameter.grad = grad
        dense.append(torch.view_as_real(grad) if grad.is_complex() else grad)
        if sparse_holders == holders:
            sparse.append((parameter, grad))

    for bucket in _buckets(dense):
        packed = torch.cat([grad.reshape(-1) for grad in bucket]).to(_transfer_type(bucket[0]))
        communicator.sum_tensor(packed)
        packed.div_(communicator.size)
        parts = zip(bucket, packed.split([grad.numel() for grad in bucket]), strict=True)
        torch._foreach_copy_(bucket, [part.view(grad.shape) for grad, part in parts])
    for parameter, grad in sparse:
        parameter.grad = grad.to_sparse(1)


def _transfer_type(grad: Tensor) -> torch.dtype:
    """Half precision would lose the small terms of a sum over many ranks, or overflow."""
    return torch.promote_types(grad.dtype, torch.float32)


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    for alike in kinds.values():
        bucket: list[Tensor] = []
        size = 0
        for tensor in alike:
            if bucket and size + tensor.numel() > _BUCKET_ELEMENTS:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.numel()
        yield bucket
