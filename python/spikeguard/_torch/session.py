"""Lends a model to the engine's guard and undoes the batches that it refuses.

`Guard`, the Lightning callback and the Transformers mixin differ only in who draws the data and
who steps the optimizer.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, SupportsFloat

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .. import _engine
from .._errors import Error, InputError, TrainingSpikeException
from .._options import engine_options, require_count
from .._verdict import Position, Verdict, verdict_from
from .averaging import start_equal
from .communicators import Communicator
from .gradients import Gradients, Placement
from .run_log import RunLog
from .scaler import LossScaler
from .snapshot import Buffers, Generators

Number = Tensor | SupportsFloat

# A notebook cell that is run again makes its new guard while the old one still holds the lock.
_by_directory: weakref.WeakValueDictionary[Path, Session] = weakref.WeakValueDictionary()


class Session:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        communicator: Communicator,
        options: Mapping[str, Any],
        *,
        scaler: GradScaler | None = None,
        placement: Placement | None = None,
        checkpoint_every: int = 0,
        keep_checkpoints: int = 3,
        framework: str | None = None,
    ) -> None:
        """A `framework` averages the gradients and keeps the checkpoints itself."""

        def check_arguments() -> tuple[_engine.GuardOptions, Gradients]:
            require_count("checkpoint_every", checkpoint_every, 0)
            require_count("keep_checkpoints", keep_checkpoints, 1)
            checked = engine_options(options)
            if checked.asks_for_rollback() and not checkpoint_every:
                raise InputError(
                    f"rollback cannot be done inside {framework}; use raise, with lookback"
                    if framework
                    else "rollback needs checkpoint_every and directory"
                )
            otherwise: Placement = "replicated" if framework else "local"
            return checked, Gradients(model, optimizers, communicator, placement, otherwise)

        checked, self.gradients = communicator.together(check_arguments)
        self.communicator, self.optimizers = communicator, optimizers
        self.signals = checked.signals()
        self.buffers, self.generators = Buffers(model), Generators(model)
        self.scaler = LossScaler(scaler, optimizers) if scaler and scaler.is_enabled() else None
        self.logged: dict[str, float] = {}
        self._observed: list[tuple[str, Number, Number]] = []
        self._random_state: dict[str, Any] | None = None
        self._raised: str | None = None
        self._log: RunLog | None = None

        directory = Path(options["directory"]).resolve() if options.get("directory") else None
        if directory is not None and directory in _by_directory:
            _by_directory[directory].close()
        backend = communicator if communicator.size > 1 else None
        self._guard: _engine.Guard | None = _engine.Guard(
            backend, checked, checkpoint_every, keep_checkpoints
        )
        if directory is not None:
            _by_directory[directory] = self

        def open_logs() -> None:
            if directory is not None:
                _engine.replace_file(directory / "options.json", checked.to_json() + "\n")
                self._log = RunLog(directory, bool(options.get("tensorboard")))

        communicator.on_rank_zero(open_logs)
        if communicator.size > 1:
            start_equal(self.gradients.parameters("local"), communicator)

    @property
    def engine(self) -> _engine.Guard:
        if self._guard is None:
            raise Error("this guard was closed, or a newer one has taken over its directory")
        return self._guard

    @property
    def is_closed(self) -> bool:
        return self._guard is None

    @property
    def position(self) -> Position:
        return Position(*self.engine.position())

    def close(self) -> None:
        self._guard = self._log = None

    def begin_batch(self) -> None:
        """Marks the state to which a refused batch returns."""
        self.buffers.save()
        self._random_state = self.generators.state()

    def observe(self, signal: str, value: Number, weight: Number = 1.0) -> None:
        """Tensors are not read until the check, which waits for the device once."""
        if signal != "loss" and signal not in self.signals:
            raise InputError(f"the signal {signal!r} is not named in the option signals")
        self._observed.append((signal, _scalar(signal, value), _scalar("weight", weight)))

    def try_check(self, can_retry: bool = False, origin: str = "") -> Verdict | None:
        """Collective. None asks for a retry. A batch that is not applied has been undone."""
        observed, self._observed = self._observed, []
        if self.scaler is not None:
            self.scaler.unscale()
        tensors = [each for _, *pair in observed for each in pair if isinstance(each, Tensor)]
        fetched = iter(self.gradients.begin_check(tensors))
        for signal, *pair in observed:
            value, weight = (next(fetched) if isinstance(x, Tensor) else float(x) for x in pair)
            self.engine.observe(signal, value, weight)
        can_back_off = self.scaler is not None and self.scaler.can_back_off()
        fields = self.engine.check(self.gradients, can_retry, origin, can_back_off)

        verdict = None if fields is None else self._record(fields)
        if self.scaler is not None and verdict and (verdict.applied or verdict.overflow):
            self.scaler.update(verdict.overflow)
        if verdict is None or not verdict.applied:
            self._undo(overflow=verdict is not None and verdict.overflow)
        if verdict is not None:
            self._random_state = None
        if verdict is not None and self._raised is not None:
            error = TrainingSpikeException(self._raised)
            error.verdict = verdict
            raise error
        return verdict

    def check(self) -> Verdict:
        verdict = self.try_check()
        assert verdict is not None
        return verdict

    def pass_over(self) -> Verdict:
        return self._record(self.engine.pass_over())

    def end_data(self, has_more: bool) -> Verdict:
        """Collective. Ends the epoch, because some rank has no more data."""
        fields = (
            self.engine.check(None, False, "", False) if has_more else self.engine.end_of_data()
        )
        assert fields is not None
        return verdict_from(fields)

    @contextmanager
    def stepping(self, verdict: Verdict) -> Iterator[None]:
        """Around the optimizer step: the scaler stays out of it, and a rollback's cut applies."""
        groups = [group for each in self.optimizers for group in each.param_groups]
        with ExitStack() as undo:
            if self.scaler is not None:
                undo.enter_context(self.scaler.switched_off())
            for group in groups if verdict.lr_scale != 1 else ():
                undo.callback(group.__setitem__, "lr", group["lr"])
                group["lr"] = group["lr"] * verdict.lr_scale
            yield

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def load(self, state: str) -> None:
        """Collective."""
        self.communicator.together(lambda: self.engine.load(state))
        self.moved()

    def start_at(self, position: Position) -> None:
        """Collective. Joins a run that was not guarded so far."""
        self.load(json.dumps({**json.loads(self.engine.save()), **vars(position)}))

    def moved(self) -> None:
        """To be called when the engine has gone to another position."""
        self._observed.clear()
        if self._log is not None:
            self._log.rewind()

    def sync_log(self) -> None:
        if self._log is not None:
            self._log.sync()

    def _undo(self, overflow: bool) -> None:
        self.zero_grad()
        if self.scaler is not None:
            self.scaler.forget_batch()
        # An unguarded run keeps what an overflowed batch did, and a healthy run must equal it.
        if overflow:
            return
        self.buffers.restore()
        if self._random_state is not None:
            self.generators.restore(self._random_state)

    def _record(self, fields: dict[str, Any]) -> Verdict:
        self._raised = fields.pop("raised", None)
        verdict = verdict_from(fields)
        logged, self.logged = self.logged, {}
        if self._log is not None and verdict.stop != "uneven_data":
            values = dict(self.engine.readings())
            rate = self.optimizers[0].param_groups[0].get("lr")
            if verdict.applied and rate is not None:
                values["lr"] = float(rate) * verdict.lr_scale
            self._log.write(verdict, self.position.step, logged | values)
        return verdict


def _scalar(name: str, value: Any) -> Number:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise InputError(f"{name} has shape {tuple(value.shape)}, but must be one number")
        whole: Tensor = value.full_tensor() if hasattr(value, "full_tensor") else value
        # A copy, since the caller may go on to add to it in place.
        return whole.detach().clone()
    if not isinstance(value, SupportsFloat):
        raise InputError(f"{name} is {value!r}, but must be a number or a tensor")
    return float(value)
