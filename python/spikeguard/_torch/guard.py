"""The guard for a PyTorch loop of your own."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeVar, overload

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._errors import Error, InputError, RankFailure
from .._options import RunOptions, require_count
from .._verdict import Position, Verdict, waiting_verdict
from .batch_loop import BatchLoop
from .batch_runner import BatchRunner
from .batch_values import Number
from .communicators import DEFAULT_DEADLINE, MpiCommunicator, describe_error, find_communicator
from .data import for_another_rank
from .gradients import Placement
from .graphs import refuse_capture
from .guarded_model import GuardedModel
from .saving import Saving, Stateful, Store

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")

_STATE_VERSION = 2


class Guard:
    """Judges each batch on all ranks, and steps the optimizer only if the batch is sound.

    The guard unscales, averages, clips and zeroes the gradients, and steps the optimizers, the
    schedulers and the scaler. All ranks must create it, and call it in the same order. It takes the
    models and optimizers of Accelerate, Lightning Fabric and DeepSpeed as they are.

    :param model: The model, already on its device. If it is wrapped, as in DDP, pass the wrapper.
    :param optimizer: One optimizer, or a list of optimizers that step together.
    :param scheduler: One scheduler or a list. The guard steps them after each applied batch. One
        that you step yourself, as once an epoch, belongs in `extra_state` instead.
    :param scaler: The loss scaler, if you use one. Call `scaler.scale(loss).backward()`, and give
        the guard the unscaled loss.
    :param communicator: How the ranks reach each other: a process group, an mpi4py communicator, or
        "single" for one process. The default is `torch.distributed`, if that is initialised.
    :param deadline: How many seconds to wait for the other ranks, or None for no limit. On a
        process group, the group's own timeout applies unless you pass a number.
    :param gradients: "local" if the guard is to average the gradients, "replicated" if they are
        averaged already, or "sharded" if each rank holds a different part. By default the guard
        finds this out from the model.
    :param gradients_in_place: Fill the gradients with zeros instead of dropping them, as a captured
        CUDA graph needs.
    :param checkpoint_every: The steps between checkpoints, or 0 for no regular ones. The guard
        resumes from the newest checkpoint when it is created, and can roll back to one.
    :param keep_checkpoints: How many of the newest checkpoints to keep, beside those that a
        rollback may need.
    :param store: Where checkpoints go. "folder", the default, has rank 0 write them into
        `directory`. With "distributed", each rank writes its share. You can also pass a store of
        your own.
    :param snapshot_every: The steps between snapshots, which are copies of the state in each rank's
        memory that the guard can roll back to. 0 takes none, except under `recover`.
    :param snapshot_memory: The most bytes that snapshots may take on a rank. The default is half of
        the rank's share of the free memory.
    :param extra_state: Objects of yours with `state_dict` and `load_state_dict`, by name.
        Checkpoints and snapshots hold them too.
    :param options: `directory`, `recover`, `watch` and the other keys of :class:`.RunOptions`, and
        `max_grad_norm`, `loss`, `config` and the other keys of :class:`.Options`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        scaler: GradScaler | None = None,
        communicator: object = None,
        deadline: float | None = DEFAULT_DEADLINE,
        gradients: Placement | None = None,
        gradients_in_place: bool = False,
        checkpoint_every: int = 0,
        keep_checkpoints: int = 3,
        store: Literal["folder", "distributed"] | Store | None = None,
        snapshot_every: int = 0,
        snapshot_memory: int | None = None,
        extra_state: Mapping[str, Stateful] | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        optimizers, schedulers = _as_list(optimizer), _as_list(scheduler)
        _check_parts(model, optimizers, schedulers)
        self._model = model
        device = next((parameter.device for parameter in model.parameters()), None)
        self._saving = Saving(
            checkpoint_every,
            keep_checkpoints,
            store,
            snapshot_every,
            snapshot_memory,
            {} if extra_state is None else extra_state,
        )
        self._guarded = GuardedModel(
            model,
            optimizers,
            find_communicator(communicator, device, deadline),
            options,
            schedulers=schedulers,
            scaler=scaler,
            placement=gradients,
            saving=self._saving,
            gradients_in_place=gradients_in_place,
        )
        self._cursor = self._guarded.cursor
        self._runner = BatchRunner(self._guarded.stack.model, self._guarded)
        self._loop: BatchLoop | None = None
        # A micro-batch of a stack that accumulates was dropped, and its batch is yet to end.
        self._drop_reason: str | None = None
        # The argument that makes the guard go back in the data, if there is one.
        asked = {
            "checkpoint_every": checkpoint_every,
            "snapshot_every": snapshot_every and not self._saving.recovers,
            "store": store is not None,
        }
        self._rereads_by = next((name for name, is_set in asked.items() if is_set), "")
        self._weights_version: int | None = self._version_of_weights()
        steps_one = schedulers or self._guarded.stack.schedulers
        if not steps_one and _misses_a_scheduler(optimizers, self._saving):
            self._guarded.run.tell(
                "the optimizer has a scheduler that the guard was not given, so a resume or a "
                "return would leave the schedule out of step; pass it as scheduler if it steps "
                "after each batch, or in extra_state if you step it yourself"
            )
        if isinstance(self._guarded.communicator, MpiCommunicator):
            # Under mpirun, a rank that ends early would leave the others waiting.
            atexit.register(self._leave_at_exit)

    @property
    def position(self) -> Position:
        """Where the run stands. It follows a resume and a rollback."""
        return self._guarded.position

    @property
    def stopped(self) -> bool:
        """Whether the ranks have agreed to stop, after `request_stop` on any of them."""
        return self._guarded.stopped

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but follows a resume and a rollback, and ends after a stop.

        At its end it leaves a checkpoint, where they are on. It raises TrainingSpikeException if
        the last one was refused for state that is not finite.
        """
        first = True
        while self._guarded.run.next_epoch(first) and self.position.epoch < count:
            first = False
            yield self.position.epoch
        self._guarded.run.finish_epochs()

    @overload
    def batches(self, loader: Iterable[T], *, read_ahead: bool | None = None) -> Iterator[T]: ...
    @overload
    def batches(
        self, loader: Iterable[T], *, accumulate: int, read_ahead: bool | None = None
    ) -> Iterator[list[T]]: ...
    def batches(
        self,
        loader: Iterable[Any],
        *,
        accumulate: int | None = None,
        read_ahead: bool | None = None,
    ) -> Iterator[Any]:
        """One epoch of `loader`, without the excluded batches. Each needs one `step` or `run`.

        With `accumulate`, a batch is a list of that many items. The epoch ends on all ranks when
        any has no more data. After a resume or rollback it goes on from the restored place.

        Under DDP or FSDP, the ranks must agree before each batch of a stream that all have one.
        With `read_ahead` they hold the next batch, and agree within the verdict. That is the
        default for a DataLoader with workers. Any other stream must then not depend on the model,
        draw from the global random generators or write a batch into the memory of the last.
        """
        if accumulate is not None:
            require_count("accumulate", accumulate, 1)
        self._loop = BatchLoop(self._guarded, loader, accumulate, self._rereads_by, read_ahead)
        for batch in self._loop:
            self._weights_version = None
            yield batch

    def observe(
        self,
        loss: Number | None = None,
        weight: Number = 1.0,
        signals: Mapping[str, Number] | None = None,
    ) -> None:
        """Adds one micro-batch's unscaled loss, and values of the option `signals`.

        `weight`, such as a count of tokens, is how much they count in the mean over all ranks. With
        weight 0, as where every label is masked, the values are not looked at.
        """
        if loss is not None:
            self._guarded.observe("loss", loss, weight)
        for name, value in (signals or {}).items():
            self._guarded.observe(name, value, weight)

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Adds columns to the row of metrics.csv that the next verdict writes.

        A tensor on a device is not read until then.
        """
        refuse_capture("log")
        for name, value in values.items():
            self._guarded.log(name, value)

    def check(self) -> Verdict:
        """The verdict on what was observed, without a step.

        If it is `applied`, the gradients are ready and the scaler is updated: call the optimizer's
        own `step` and `zero_grad`. If not, the batch has been undone.
        """
        refuse_capture("check")
        if self._saving.recovers:
            raise InputError("with recover the guard sets the rate of a step, so use step or run")
        if why_not := self._guarded.stack.why_not_check:
            raise InputError(f"{why_not}, so use step or run")
        if self._guarded.stack.takes_micro_batch():
            return waiting_verdict(self.position.batch)
        if self._drop_reason is not None:
            return self._carry_out_drop()
        self._close_batch()
        return self._guarded.check()

    def step(
        self,
        loss: Number | Callable[[], Number | None] | None = None,
        weight: Number = 1.0,
        signals: Mapping[str, Number] | None = None,
    ) -> Verdict:
        """Judges the batch after its backward pass, and steps the optimizer if it is sound.

        This is `observe`, `check` and the step in one call, and it takes the arguments of
        `observe`. It raises TrainingSpikeException on every rank for the action `raise`.

        `loss` may be a function that runs the forward and backward pass and returns the loss. After
        a NaN or infinity it is then run again, to find where that was born. An optimizer that needs
        a closure, as LBFGS does, runs it as often as it likes, with the results averaged.

        Where Accelerate or DeepSpeed accumulates, call it for each micro-batch. Only the last one's
        verdict can be `applied`, and the others have the `reason` "accumulating".
        """
        refuse_capture("step")
        run_pass, stack = None, self._guarded.stack
        if callable(loss) and stack.accumulation() > 1:
            # It is one micro-batch of several, which cannot be run again by itself.
            loss = loss()
        if callable(loss):
            run_pass = partial(
                self._runner.passes.run, lambda: self.observe(loss(), weight, signals)
            )
        elif stack.needs_closure:
            raise InputError(
                "this optimizer runs a batch several times, so give step a function that runs it"
            )
        else:
            self.observe(loss, weight, signals)
        if run_pass is None and stack.takes_micro_batch():
            return waiting_verdict(self.position.batch)
        if self._drop_reason is not None:
            return self._carry_out_drop()
        self._close_batch()
        return self._guarded.judge(lambda: self._guarded.run.step(run_pass))

    def run(
        self,
        loss_of: Callable[[Any], Tensor],
        batch: Any,
        *,
        select: Callable[[Any, list[int]], Any] | None = None,
    ) -> Verdict:
        """One batch: `loss_of(batch)` runs forward, and the guard runs backward and steps.

        `loss_of` returns the mean loss, or one loss for each sample. With `accumulate`, it gets
        each item in turn. Under `recover` it is also called with the same batch again, with part of
        it, with an earlier one and under older weights, so it should have no side effects.

        If the samples are not the rows of the batch's tensors, pass `select`. The guard calls
        `select(batch, places)` to get a batch of just the samples at those places.
        """
        refuse_capture("run")
        if not callable(loss_of):
            raise InputError(f"loss_of is of type {type(loss_of).__name__}, but must be a function")
        is_list = self._loop is not None and self._loop.holds_list
        if is_list and not isinstance(batch, list | tuple):
            raise InputError("with accumulate, give run the list of items that batches gave")
        if not is_list and (count := self._guarded.stack.accumulation()) > 1:
            raise InputError(f"run takes a whole batch, so use batches(loader, accumulate={count})")
        self._close_batch()
        try:
            with self._runner.holding(loss_of, batch if is_list else [batch], select):
                return self._guarded.judge(lambda: self._guarded.run.run(self._runner))
        except BaseException:
            self._guarded.run.discard_batch()
            raise

    def drop(self, reason: str) -> Verdict:
        """In place of `step`: all ranks skip the batch and put it on record, as after this rank
        has run out of memory. The others may call either.
        """
        self._drop_reason = str(reason)
        if self._guarded.stack.takes_micro_batch():
            return waiting_verdict(self.position.batch)
        return self._carry_out_drop()

    def _carry_out_drop(self) -> Verdict:
        reason, self._drop_reason = str(self._drop_reason), None
        # A step whose function has failed has taken the batch from the loop already.
        if self._loop is not None:
            self._loop.close_batch()
        self._guarded.pass_on_logged()
        return self._guarded.judge(lambda: self._guarded.run.drop(reason))

    def announce_change(self) -> None:
        """Says that the loss changes on purpose with the next verdict. One rank's call is enough.

        The guard then learns the new level afresh, and does not take it for damage.
        """
        self._guarded.run.announce_change()

    def request_stop(self) -> None:
        """Ends `batches` on all ranks after the next verdict. Safe in a signal handler."""
        self._guarded.run.request_stop()

    def save_checkpoint(self) -> bool:
        """Collective, between batches. Saves now, and returns when the checkpoint is complete.

        False, and nothing is saved, if the state is not finite on some rank.
        """
        if not self._saving.has_checkpoints:
            raise InputError(
                'save_checkpoint needs checkpoint_every, or a store such as "folder"; without '
                "either, a restart would not look for the checkpoint"
            )
        return self._guarded.run.save_checkpoint()

    def state_dict(self) -> dict[str, Any]:
        """This rank's detectors, place in the data and random generators. Not collective."""
        communicator = self._guarded.communicator
        own = {
            "rank": [communicator.rank, communicator.size],
            "guard": self._guarded.run.save_state(),
            "data": self._cursor.state(),
        }
        # torch.distributed.checkpoint keeps one rank's value of a key, and loads only the keys
        # that a fresh guard has too. It does not look into a tuple.
        return {"version": _STATE_VERSION, f"rank_{communicator.rank}": (own,)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state, with the present options. Load the weights first.

        Given another rank's state, this rank keeps its own random generators, and its own detectors
        warm up again. Raises InputError if the state has trained on a batch that is now excluded.
        """
        communicator = self._guarded.communicator
        own = communicator.together(lambda: _state_for_rank(state, communicator.rank))
        self._guarded.load_state(own["guard"])
        rank, ranks = own["rank"]
        is_mine = (rank, ranks) == (communicator.rank, communicator.size)
        self._cursor.go_to(
            own["data"]
            if is_mine
            else for_another_rank(own["data"], ranks, communicator.size, self._guarded.generators)
        )
        self._weights_version = self._version_of_weights()

    def close(self) -> None:
        """Releases the directory. Leaving a `with` block does the same."""
        try:
            if not self._guarded.is_closed:
                self._guarded.run.finish()
        finally:
            self._leave(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._leave(error)

    def _close_batch(self) -> None:
        if not (self._loop and self._loop.close_batch()) and self._rereads_by:
            raise InputError(f"with {self._rereads_by}, each batch must come from guard.batches")
        if self._weights_version not in (None, self._version_of_weights()):
            # Weights were loaded after the guard was made, and newer buffers with them.
            self._guarded.buffers.save_finite()
        self._weights_version = None

    def _version_of_weights(self) -> int:
        parameter = next(self._model.parameters(), None)
        return 0 if parameter is None else parameter._version

    def _leave_at_exit(self) -> None:
        from mpi4py import MPI

        if not MPI.Is_finalized():
            self._leave(getattr(sys, "last_value", None))

    def _leave(self, error: BaseException | None) -> None:
        guarded = self._guarded
        guarded.note_exit(error)
        if isinstance(guarded.communicator, MpiCommunicator) and not guarded.is_closed:
            # `leave` would swallow the refusal. The guard stays open, for the right thread.
            guarded.communicator.require_allowed_thread()
            try:
                if error is not None and not isinstance(error, Error | SystemExit):
                    guarded.run.fail(describe_error(error))
            except RankFailure:
                pass
            guarded.run.leave()
        atexit.unregister(self._leave_at_exit)
        guarded.close()


def _state_for_rank(state: Any, rank: int) -> Any:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version == 1:
        return state
    saved = [key for key in state if key != "version"] if version == _STATE_VERSION else []
    if not saved:
        raise InputError(f"this is not a version 1 or {_STATE_VERSION} state of a Guard")
    return state.get(f"rank_{rank}", state[saved[0]])[0]


def _as_list(parts: T | Sequence[T] | None) -> list[T]:
    if parts is None:
        return []
    return list(parts) if isinstance(parts, Sequence) else [parts]


def _misses_a_scheduler(optimizers: Sequence[Optimizer], saving: Saving) -> bool:
    # PyTorch's schedulers leave this key in the groups.
    is_scheduled = any("initial_lr" in group for each in optimizers for group in each.param_groups)
    is_saved = any(hasattr(each, "get_last_lr") for each in saving.extra_state.values())
    return saving.has_restore_points and is_scheduled and not is_saved


def _check_parts(model: object, optimizers: Sequence[object], schedulers: Sequence[object]) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is of type {type(model).__name__}, but must be an nn.Module")
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise InputError("optimizer must be a torch.optim.Optimizer, or a list of them")
    if any(isinstance(each, ReduceLROnPlateau) for each in schedulers):
        raise InputError(
            "ReduceLROnPlateau needs a metric, so step it yourself, and pass it in extra_state"
        )
