"""How the ranks reach each other: the engine's Communicator over torch.distributed or mpi4py."""

from __future__ import annotations

import os
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error, InputError, RankFailure

T = TypeVar("T")

_RANK_COUNT_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Communicator(ABC):
    """Every method is collective."""

    rank = 0
    size = 1

    @abstractmethod
    def sum_tensor(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def broadcast_tensor(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def all_gather(self, data: bytes) -> list[bytes]: ...

    @abstractmethod
    def gather(self, data: bytes) -> list[bytes]: ...

    @abstractmethod
    def scatter(self, parts: list[bytes]) -> bytes: ...

    @abstractmethod
    def broadcast(self, data: bytes) -> bytes: ...

    @abstractmethod
    def sum(self, values: list[float]) -> list[float]: ...

    def share(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [pickle.loads(each) for each in self.all_gather(pickle.dumps(value))]

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. If it fails on any, that error is raised on all."""
        cause = None
        try:
            result = work()
        except Exception as error:
            cause = error
        mine = None if cause is None else (isinstance(cause, InputError), describe_error(cause))
        outcomes = self.share(mine)
        for rank, outcome in enumerate(outcomes):
            if outcome is None:
                continue
            unanimous = outcomes.count(outcome) == self.size
            if unanimous and isinstance(cause, Error):
                raise cause
            is_input, message = outcome
            kind = InputError if is_input else Error
            raise kind(message if unanimous else f"rank {rank}: {message}") from cause
        return result

    def on_rank_zero(self, work: Callable[[], None]) -> None:
        """The same for work that only rank 0 does."""
        self.together(work if self.rank == 0 else lambda: None)


class SingleProcess(Communicator):
    def sum_tensor(self, tensor: Tensor) -> None:
        pass

    def broadcast_tensor(self, tensor: Tensor) -> None:
        pass

    def all_gather(self, data: bytes) -> list[bytes]:
        return [data]

    def gather(self, data: bytes) -> list[bytes]:
        return [data]

    def scatter(self, parts: list[bytes]) -> bytes:
        return parts[0]

    def broadcast(self, data: bytes) -> bytes:
        return data

    def sum(self, values: list[float]) -> list[float]:
        return values


class TorchCommunicator(Communicator):
    def __init__(self, group: dist.ProcessGroup, model_device: torch.device | None) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._root = dist.get_global_rank(group, 0)
        # Such as "cpu:gloo,cuda:nccl". Host memory saves a wait for the device.
        kinds = [pair.split(":")[0] for pair in str(dist.get_backend_config(group)).split(",")]
        self._device = torch.device("cpu" if "cpu" in kinds else kinds[0])
        if model_device is not None and model_device.type == self._device.type:
            self._device = model_device

    def sum_tensor(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._group)

    def broadcast_tensor(self, tensor: Tensor) -> None:
        # NCCL cannot send a frozen parameter that is kept on the host.
        sent = tensor.to(self._device) if tensor.is_cpu else tensor
        dist.broadcast(sent, self._root, group=self._group)
        tensor.copy_(sent)

    def all_gather(self, data: bytes) -> list[bytes]:
        parts = [b""] * self.size
        self._send_objects(dist.all_gather_object, parts, data)
        return parts

    def gather(self, data: bytes) -> list[bytes]:
        parts = [b""] * self.size if self.rank == 0 else None
        self._send_objects(dist.gather_object, data, parts, self._root)
        return parts or []

    def scatter(self, parts: list[bytes]) -> bytes:
        mine = [b""]
        self._send_objects(dist.scatter_object_list, mine, parts or None, self._root)
        return mine[0]

    def broadcast(self, data: bytes) -> bytes:
        box = [data]
        self._send_objects(dist.broadcast_object_list, box, self._root)
        return box[0]

    def sum(self, values: list[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        self.sum_tensor(tensor)
        return tensor.tolist()

    def _send_objects(self, collective: Callable[..., object], *arguments: object) -> None:
        # They go through the current device, which is 0 on every rank unless the user has set it.
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            collective(*arguments, group=self._group)


class MpiCommunicator(Communicator):
    """Works on a duplicate, so that its messages never meet the user's."""

    def __init__(self, communicator: Any, deadline: float | None) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        # pkl5 carries messages above 2 GiB, as checkpoints are.
        self._comm = pkl5.Intracomm(communicator.Dup())
        self._in_place = MPI.IN_PLACE
        self._deadline = deadline
        self.rank, self.size = self._comm.rank, self._comm.size

    def sum_tensor(self, tensor: Tensor) -> None:
        host = tensor.cpu()
        self._wait(self._comm.Iallreduce(self._in_place, host.numpy()))
        if host is not tensor:
            tensor.copy_(host)

    def broadcast_tensor(self, tensor: Tensor) -> None:
        host = tensor.cpu()
        self._comm.Bcast(host.numpy())
        tensor.copy_(host)

    def all_gather(self, data: bytes) -> list[bytes]:
        return list(self._comm.allgather(data))

    def gather(self, data: bytes) -> list[bytes]:
        return self._comm.gather(data) or []

    def scatter(self, parts: list[bytes]) -> bytes:
        return bytes(self._comm.scatter(parts or None))

    def broadcast(self, data: bytes) -> bytes:
        return bytes(self._comm.bcast(data))

    def sum(self, values: list[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        self.sum_tensor(tensor)
        return tensor.tolist()

    def _wait(self, request: Any) -> None:
        from mpi4py.run import set_abort_status

        start = time.monotonic()
        while not request.Test():
            if self._deadline and time.monotonic() - start > self._deadline:
                # MPI_Finalize would wait for the missing rank too.
                set_abort_status(1)
                raise RankFailure(
                    f"rank {self.rank} waited {self._deadline:g} s for the others, which is the "
                    "deadline; some rank has stalled"
                )
            os.sched_yield()


def find_communicator(
    given: object, model_device: torch.device | None = None, deadline: float | None = None
) -> Communicator:
    if deadline is not None and not (isinstance(deadline, int | float) and deadline > 0):
        raise InputError(f"deadline is {deadline!r}, but must be above 0, or None")
    if given is None and dist.is_available() and dist.is_initialized():
        given = dist.group.WORLD
    if given is None:
        _refuse_to_decide_alone()
    if given is None or given == "single":
        return SingleProcess()
    if dist.is_available() and isinstance(given, dist.ProcessGroup):
        return TorchCommunicator(given, model_device)
    if hasattr(given, "Iallreduce"):
        return MpiCommunicator(given, deadline)
    raise InputError(
        f"communicator is {given!r}, but must be a process group, an mpi4py communicator or "
        '"single"'
    )


def communicator_for(world_size: int) -> Communicator:
    """The one of a framework that knows its own rank count."""
    if world_size == 1:
        return SingleProcess()
    if not (dist.is_available() and dist.is_initialized()):
        raise InputError(
            f"this job has {world_size} ranks, but does not use torch.distributed, so they cannot "
            "agree on a verdict"
        )
    return find_communicator(None)


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _refuse_to_decide_alone() -> None:
    for name in _RANK_COUNT_VARIABLES:
        count = os.environ.get(name, "")
        if count.isdecimal() and int(count) > 1:
            raise InputError(
                f"this process is one of {count} ({name}), and must not decide alone. Call "
                "torch.distributed.init_process_group first, or pass communicator=MPI.COMM_WORLD; "
                'if the processes are separate runs, pass communicator="single"'
            )
