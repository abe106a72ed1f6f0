"""The communicator over a process group of torch.distributed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .gloo_channel import GlooChannel, store_of
from .interface import DEFAULT_DEADLINE, Communicator

# Gloo counts in whole milliseconds, takes 0 for no limit, and overflows on infinity.
_SHORTEST_DEADLINE, _LONGEST_DEADLINE = 1e-3, 1e8


class TorchCommunicator(Communicator):
    """Gloo's waits end at `deadline`, or by default at the group's timeout, and name who is late.

    Other backends wait in their own way.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        model_device: torch.device | None,
        deadline: float | None = None,
    ) -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._root = dist.get_global_rank(group, 0)
        # Such as "cpu:gloo,cuda:nccl". Host memory saves a wait for the device.
        pairs = [pair.partition(":") for pair in str(dist.get_backend_config(group)).split(",")]
        self._backends = {kind: backend for kind, _, backend in pairs}
        self._device = torch.device("cpu" if "cpu" in self._backends else pairs[0][0])
        if model_device is not None and model_device.type == self._device.type:
            self._device = model_device
        self._deadline = None
        if deadline is not None and deadline is not DEFAULT_DEADLINE:
            seconds = min(max(deadline, _SHORTEST_DEADLINE), _LONGEST_DEADLINE)
            self._deadline = timedelta(seconds=seconds)
        has_gloo = self._backends.get("cpu") == "gloo"
        self._channel = GlooChannel(group, self._deadline) if has_gloo else None
        self._byte_channel = self._channel
        self._own_groups: list[dist.ProcessGroup] = []

    def keep_bytes_on_host(self) -> None:
        if "cpu" not in self._backends and self._byte_channel is None and dist.is_gloo_available():
            self._own_groups.append(self._new_gloo_group())
            self._byte_channel = GlooChannel(self._own_groups[-1], self._deadline)

    def for_background(self) -> TorchCommunicator:
        """The same ranks on a gloo group of their own, for another thread. Close it when done."""
        # Making a group names nobody who is late, so the ranks meet first.
        if self._byte_channel is not None:
            self._byte_channel.all_gather(b"")
        seconds = None if self._deadline is None else self._deadline.total_seconds()
        background = TorchCommunicator(self._new_gloo_group(), None, seconds)
        background._own_groups.append(background.group)
        return background

    def close(self) -> None:
        if self._own_groups:
            self._byte_channel = None
        while self._own_groups:
            # Destroying the default group destroys all, and the program may have done that.
            with suppress(ValueError):
                dist.destroy_process_group(self._own_groups.pop())

    def sum_tensor(self, tensor: Tensor) -> None:
        if channel := self._channel_for(tensor):
            channel.begin("sum")
            channel.sum_tensor(tensor)
        else:
            dist.all_reduce(tensor, group=self.group)

    def broadcast_tensor(self, tensor: Tensor) -> None:
        # NCCL cannot send a frozen parameter that is kept on the host.
        sent = tensor.to(self._device) if tensor.is_cpu else tensor
        if channel := self._channel_for(sent):
            channel.begin("broadcast_tensor")
            channel.broadcast_tensor(sent, 0)
        else:
            dist.broadcast(sent, self._root, group=self.group)
        tensor.copy_(sent)

    def all_gather(self, data: bytes) -> list[bytes]:
        if self._byte_channel:
            return self._byte_channel.all_gather(data)
        parts = [b""] * self.size
        self._send_objects(dist.all_gather_object, parts, data)
        return parts

    def gather(self, data: bytes) -> list[bytes]:
        if self._byte_channel:
            return self._byte_channel.gather(data)
        parts = [b""] * self.size if self.rank == 0 else None
        self._send_objects(dist.gather_object, data, parts, self._root)
        return parts or []

    def scatter(self, parts: list[bytes]) -> bytes:
        if self._byte_channel:
            return self._byte_channel.scatter(parts)
        mine = [b""]
        self._send_objects(dist.scatter_object_list, mine, parts or None, self._root)
        return mine[0]

    def broadcast(self, data: bytes) -> bytes:
        if self._byte_channel:
            return self._byte_channel.broadcast(data)
        box = [data]
        self._send_objects(dist.broadcast_object_list, box, self._root)
        return box[0]

    def sum(self, values: list[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        self.sum_tensor(tensor)
        return tensor.tolist()

    def sums_on(self, device: torch.device) -> bool:
        if self._device.index is None and self._device.type == device.type == "cuda":
            return device.index == torch.cuda.current_device()
        return device == self._device

    def sum_on_host(self, values: list[float]) -> list[float]:
        self.keep_bytes_on_host()
        if self._byte_channel is None:
            return self.sum(values)
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        self._byte_channel.begin("sum")
        self._byte_channel.sum_tensor(tensor)
        return tensor.tolist()

    def _channel_for(self, tensor: Tensor) -> GlooChannel | None:
        is_for_gloo = tensor.is_cpu or self._backends.get(tensor.device.type) == "gloo"
        return self._channel if is_for_gloo else None

    def _send_objects(self, collective: Callable[..., object], *arguments: object) -> None:
        # They go through the current device, which is 0 on every rank unless the user has set it.
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            collective(*arguments, group=self.group)

    def _new_gloo_group(self) -> dist.ProcessGroup:
        # `new_group` names a group by how many this process has made. Called by the ranks of a
        # sub-group alone, it leaves the counts unequal, and the program's next `new_group` hangs.
        c10d: Any = dist.distributed_c10d
        ranks, store = dist.get_process_group_ranks(self.group), store_of(self.group)
        name = f"spikeguard-{self.group.group_name}-{store.add(f'groups/{self.rank}', 1)}"
        timeout = self._deadline or self._timeout_of_group()
        group: dist.ProcessGroup = c10d._new_process_group_helper(
            self.size, self.rank, ranks, dist.Backend("gloo"), store, name, timeout=timeout
        )[0]
        c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
        return group

    def _timeout_of_group(self) -> timedelta:
        options = getattr(self.group._get_backend(self._device), "options", None)
        return getattr(options, "_timeout", dist.constants.default_pg_timeout)
