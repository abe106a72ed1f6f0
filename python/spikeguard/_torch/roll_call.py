"""Keeps a rank whose loss function has failed from leaving the others in a wrapper's backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .tensors import is_device

if TYPE_CHECKING:
    from .guarded_model import GuardedModel


class RollCall:
    """Under plain DDP the failed rank sends zeros in place of its gradients, which costs a healthy
    step nothing. Other wrappers cannot do that, so their ranks meet before each backward pass."""

    def __init__(
        self, model: nn.Module, guarded: GuardedModel, replicas: Sequence[DistributedDataParallel]
    ) -> None:
        self._guarded = guarded
        self._replica: Any = None
        if len(replicas) == 1 and not guarded.gradients.has("sharded"):
            has_own_collectives = any(
                isinstance(each, nn.SyncBatchNorm) for each in model.modules()
            )
            if not has_own_collectives and _is_ordinary(replicas[0]):
                self._replica = replicas[0]

    @contextmanager
    def before_backward(self) -> Iterator[None]:
        """Around a forward pass. After an error in it, the caller must make all ranks fail."""
        guarded = self._guarded
        communicator, device = guarded.communicator, guarded.gradients.device()
        if communicator.size == 1 or guarded.gradients.has("local"):
            yield
            return
        # The guard's own meeting would wait for the forward pass to end on the device.
        is_on_host = is_device(device) and communicator.sums_on(device)
        try:
            yield
        except Exception:
            if self._replica is not None:
                self._send_zeros()
            elif is_on_host:
                communicator.sum_on_host([1])
            raise
        if self._replica is None and (not is_on_host or communicator.sum_on_host([0])[0]):
            guarded.run.meet()

    def _send_zeros(self) -> None:
        """What DDP's own `join` does for a rank that has run out of data."""
        replica = self._replica
        replica.reducer._rebuild_buckets()
        replica._match_all_reduce_for_bwd_pass()
        if replica.find_unused_parameters:
            replica._match_unused_params_allreduce()
        replica.reducer._push_all_rebuilt_params()


def _is_ordinary(replica: Any) -> bool:
    special = ("static_graph", "mixed_precision", "_use_python_reducer", "_delay_all_reduce_params")
    return not any(getattr(replica, each, None) for each in special)
