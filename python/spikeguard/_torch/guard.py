"""The guard for a PyTorch loop of your own."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar, overload

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._errors import Error, InputError, RankFailure, report
from .._options import RunOptions, require_count
from .._verdict import Position, Verdict
from .checkpoints import Checkpoints
from .communicators import MpiCommunicator, describe_error, find_communicator
from .data import Cursor, certain_length, for_another_rank
from .gradients import Placement
from .names import unwrapped
from .session import Number, Session

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from .. import _engine

T = TypeVar("T")

_STATE_VERSION = 1


class Guard:
    """Judges each batch on all ranks, and steps the optimizer only if the batch is sound.

    The guard unscales, averages, clips and zeroes the gradients, and steps the optimizers, the
    schedulers and the scaler. All ranks must create it, and call it in the same order. `options`
    are those of an options file, and `directory`, `excluded`, `data_order` and `config`.

    With `checkpoint_every`, it saves checkpoints in `directory`, resumes from the newest when it is
    created, and can roll back.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        scaler: GradScaler | None = None,
        communicator: object = None,
        deadline: float | None = 1800,
        gradients: Placement | None = None,
        checkpoint_every: int = 0,
        keep_checkpoints: int = 3,
        **options: Unpack[RunOptions],
    ) -> None:
        optimizers, self._schedulers = _as_list(optimizer), _as_list(scheduler)
        _check_parts(model, optimizers, self._schedulers)
        self._model = model
        device = next((parameter.device for parameter in model.parameters()), None)
        self._session = session = Session(
            model,
            optimizers,
            find_communicator(communicator, device, deadline),
            options,
            scaler=scaler,
            placement=gradients,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
        )
        self._cursor = Cursor(session.generators, session.communicator.size)
        self._checkpoints: Checkpoints | None = None
        self._rolled_back: _engine.Restored | None = None
        self._stopped = self._holds_batch = self._counts_epochs = False
        if checkpoint_every:
            scalers = [session.scaler.scaler] if session.scaler else []
            stateful = [unwrapped(model), *optimizers, *self._schedulers, *scalers]
            self._checkpoints = Checkpoints(session, self._cursor, stateful)
            self._checkpoints.resume()
        session.buffers.save()
        self._weights_version: int | None = self._version_of_weights()
        if isinstance(session.communicator, MpiCommunicator):
            # Under mpirun, a rank that ends early would leave the others waiting.
            atexit.register(self._leave_at_exit)

    @property
    def position(self) -> Position:
        return self._session.position

    @property
    def stopped(self) -> bool:
        """Whether the ranks have agreed to stop, after `request_stop` on any of them."""
        return self._stopped

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but follows a resume and a rollback, and ends after a stop."""
        self._counts_epochs = True
        while self.position.epoch < count and not self._stopped:
            epoch = self.position.epoch
            yield epoch
            if self.position.epoch == epoch and not (self._stopped or self._rolled_back):
                self._session.engine.end_epoch()

    @overload
    def batches(self, loader: Iterable[T]) -> Iterator[T]: ...
    @overload
    def batches(self, loader: Iterable[T], *, accumulate: int) -> Iterator[list[T]]: ...
    def batches(self, loader: Iterable[Any], *, accumulate: int | None = None) -> Iterator[Any]:
        """One epoch of `loader`, without the excluded batches. Call `step` once for each.

        With `accumulate`, a batch is a list of that many items. The epoch ends on all ranks when
        any has no more data. After a resume or rollback it goes on from the restored place.
        """
        session = self._session
        count = 1 if accumulate is None else accumulate
        require_count("accumulate", count, 1)
        self._start_epoch(loader, count)
        agreed = self._batches_on_all_ranks(loader, count)
        epoch = self.position.epoch
        while not self._stopped and self.position.epoch == epoch:
            self._rolled_back = None
            if self._checkpoints is not None and session.engine.checkpoint_due():
                self._checkpoints.save()
            place = self.position.batch_in_epoch
            items = self._cursor.draw(place)
            if agreed is not None and place >= agreed and self._data_has_ended(len(items)):
                return
            if not items:
                session.end_data(has_more=False)
            elif session.engine.next_is_excluded():
                self._stopped = session.pass_over().stop == "requested"
            else:
                session.begin_batch()
                self._holds_batch, self._weights_version = True, None
                try:
                    yield items[0] if accumulate is None else items
                finally:
                    unjudged, self._holds_batch = self._holds_batch, False
                if unjudged:
                    raise InputError(
                        "each batch needs one call of step or check; to accumulate gradients, "
                        "use batches(loader, accumulate=n)"
                    )
            if self._stopped and self._checkpoints is not None:
                self._checkpoints.save()

    def observe(
        self,
        loss: Number | None = None,
        weight: Number = 1.0,
        signals: Mapping[str, Number] | None = None,
    ) -> None:
        """Adds one micro-batch's unscaled loss, and values of the option `signals`.

        With weight 0, as where every label is masked, the values are not looked at.
        """
        if loss is not None:
            self._session.observe("loss", loss, weight)
        for name, value in (signals or {}).items():
            self._session.observe(name, value, weight)

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Adds columns to the row of metrics.csv that the next verdict writes."""
        self._session.logged.update((name, float(value)) for name, value in values.items())

    def check(self) -> Verdict:
        """The verdict on what was observed, without a step.

        If it is `applied`, the gradients are ready and the scaler is updated: call the optimizer's
        own `step` and `zero_grad`. If not, the batch has been undone.
        """
        return self._judge(self._session.check)

    def step(
        self,
        loss: Number | Callable[[], Number | None] | None = None,
        weight: Number = 1.0,
        signals: Mapping[str, Number] | None = None,
    ) -> Verdict:
        """`observe`, `check`, and the step. Raises TrainingSpikeException for the action `raise`.

        `loss` may be a function that runs the forward and backward pass and returns the loss. After
        a NaN or infinity it is then run again, to find where that was born.
        """
        session = self._session
        if callable(loss):
            verdict = self._judge(lambda: self._run(lambda: self.observe(loss(), weight, signals)))
        else:
            self.observe(loss, weight, signals)
            verdict = self.check()
        if verdict.applied:
            with session.stepping(verdict):
                for optimizer in session.optimizers:
                    optimizer.step()
            for scheduler in self._schedulers:
                scheduler.step()
            session.zero_grad()
        return verdict

    def request_stop(self) -> None:
        """Ends `batches` on all ranks after the next verdict. Safe in a signal handler."""
        self._session.engine.request_stop()

    def state_dict(self) -> dict[str, Any]:
        """This rank's detectors, place in the data and random generators. Not collective."""
        communicator = self._session.communicator
        return {
            "version": _STATE_VERSION,
            "rank": [communicator.rank, communicator.size],
            "guard": self._session.engine.save(),
            "data": self._cursor.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state, with the present options. Load the weights first.

        Given another rank's state, this rank keeps its own random generators, and its own detectors
        warm up again. Raises InputError if the state has trained on a batch that is now excluded.
        """
        communicator = self._session.communicator

        def check_format() -> None:
            if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
                raise InputError(f"this is not a version {_STATE_VERSION} state of a Guard")

        communicator.together(check_format)
        self._session.load(state["guard"])
        is_mine = list(state["rank"]) == [communicator.rank, communicator.size]
        self._cursor.go_to(state["data"] if is_mine else for_another_rank(state["data"]))
        self._session.buffers.save()
        self._stopped, self._weights_version = False, self._version_of_weights()

    def close(self) -> None:
        """Releases the directory. Leaving a `with` block does the same."""
        self._leave(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)

    def _judge(self, check: Callable[[], Verdict]) -> Verdict:
        session = self._session
        if self._checkpoints is not None and not self._holds_batch:
            raise InputError("with checkpoint_every, each batch must come from guard.batches")
        if self._weights_version not in (None, self._version_of_weights()):
            # Weights were loaded after the guard was made, and newer buffers with them.
            session.buffers.save_finite()
        from_loader, self._holds_batch, self._weights_version = self._holds_batch, False, None
        verdict = check()
        self._stopped = self._stopped or verdict.stop == "requested"
        if verdict.rollback is not None:
            self._roll_back(verdict.rollback.to_batch)
        elif (verdict.applied or verdict.overflow) and not from_loader:
            session.buffers.save()
        return verdict

    def _run(self, run_batch: Callable[[], None]) -> Verdict:
        from .anomaly import detect_anomaly

        session = self._session
        random_state = session.generators.state()
        run_batch()
        verdict = session.try_check(can_retry=True)
        if verdict is None:
            session.generators.restore(random_state)
            with detect_anomaly(self._model, stop=False) as probe:
                run_batch()
            verdict = session.try_check(origin=self._first_origin(probe.finding))
        assert verdict is not None
        return verdict

    def _first_origin(self, finding: object) -> str:
        # DDP spreads a NaN gradient to all ranks, and only its own rank saw it being born.
        origins = self._session.communicator.share(str(finding or ""))
        found = [(rank, origin) for rank, origin in enumerate(origins) if origin]
        if len(found) in (0, len(origins)) or self._session.gradients.has("local"):
            return str(finding or "")
        return f"{found[0][1]}, on rank {found[0][0]}"

    def _roll_back(self, to_batch: int) -> None:
        assert self._checkpoints is not None
        epoch = self.position.epoch
        self._rolled_back = self._session.engine.roll_back(to_batch)
        self._checkpoints.load(self._rolled_back)
        went_back = self.position.epoch != epoch
        if went_back and not self._counts_epochs and self._session.communicator.rank == 0:
            report(
                f"the rollback returned to epoch {self.position.epoch}, so the present loop over "
                "batches ends; guard.epochs(count) follows that, and range(count) does not"
            )

    def _start_epoch(self, loader: Iterable[Any], count: int) -> None:
        if self._checkpoints is not None and isinstance(loader, Iterator):
            raise InputError(
                "a rollback must read the data again, so with checkpoint_every give batches a "
                "loader or another iterable, and not an iterator or generator"
            )
        if self._checkpoints is not None and self._rolled_back is not None:
            # Undoes what the caller did at the end of the epoch that the rollback abandoned.
            self._checkpoints.load(self._rolled_back)
        if self.position.batch_in_epoch > 0 and not (self._cursor.is_moving or self._stopped):
            self._session.engine.end_epoch()
        self._cursor.start_epoch(loader, count)

    def _batches_on_all_ranks(self, loader: object, count: int) -> int | None:
        """None where the verdict's own all-reduce can tell that a rank has run out of data.

        DDP and FSDP communicate before the verdict, so their ranks must know it earlier.
        """
        session = self._session
        spread = session.gradients.has("replicated") or session.gradients.has("sharded")
        if session.communicator.size == 1 or not spread:
            return None
        return min(session.communicator.share(certain_length(loader) // count))

    def _data_has_ended(self, items: int) -> bool:
        communicator = self._session.communicator
        total, squares = communicator.sum([items, items**2])
        if total > 0 and total**2 == squares * communicator.size:
            return False
        self._session.end_data(has_more=items * communicator.size > total)
        return True

    def _version_of_weights(self) -> int:
        parameter = next(self._model.parameters(), None)
        return 0 if parameter is None else parameter._version

    def _leave_at_exit(self) -> None:
        from mpi4py import MPI

        if not MPI.Is_finalized():
            self._leave(getattr(sys, "last_value", None))

    def _leave(self, error: BaseException | None) -> None:
        session = self._session
        atexit.unregister(self._leave_at_exit)
        if isinstance(session.communicator, MpiCommunicator) and not session.is_closed:
            try:
                if error is not None and not isinstance(error, Error | SystemExit):
                    session.engine.fail(describe_error(error))
            except RankFailure:
                pass
            session.engine.leave()
        session.close()


def _as_list(parts: T | Sequence[T] | None) -> list[T]:
    if parts is None:
        return []
    return list(parts) if isinstance(parts, Sequence) else [parts]


def _check_parts(model: object, optimizers: Sequence[object], schedulers: Sequence[object]) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is of type {type(model).__name__}, but must be an nn.Module")
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise InputError("optimizer must be a torch.optim.Optimizer, or a list of them")
    if any(isinstance(each, ReduceLROnPlateau) for each in schedulers):
        raise InputError("ReduceLROnPlateau needs a metric, so step it yourself")
