"""The guard for one run of a trainer, which draws the data and keeps the checkpoints."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from .. import _engine
from .._errors import InputError
from .._options import engine_options
from .._verdict import EventKind, Position, Verdict
from .batch_runner import BatchRunner
from .communicators import Communicator, describe_error
from .experiments import Experiment, describe_experiment, read_experiment
from .guarded_model import GuardedModel
from .samples import own_containers
from .saving import Saving, Stateful

_OF_SAVING = ("snapshot_every", "snapshot_memory")


def check_options(options: Mapping[str, Any]) -> _engine.GuardOptions:
    run = {name: value for name, value in options.items() if name not in _OF_SAVING}
    checked = engine_options(run)
    if not checked.recover and len(run) < len(options):
        raise InputError(f"inside a trainer, {' and '.join(_OF_SAVING)} need recover")
    return checked


@dataclass
class Parts:
    """What the trainer trains."""

    model: nn.Module
    optimizers: Sequence[Any]
    scaler: Any = None
    extra_state: Mapping[str, Stateful] = field(default_factory=dict)
    leaves_out_frozen: bool = False


class InTrainer:
    """Begin with `resume`, `join` or, at the first batch, `begin`. Those are collective."""

    def __init__(
        self,
        framework: str,
        communicator: Communicator,
        options: Mapping[str, Any],
        parts: Parts,
        loss_of: Callable[[Any], Tensor],
    ) -> None:
        """`loss_of` runs a micro-batch that was given to `hold` forward again."""
        self.communicator, self.parts, self.options = communicator, parts, dict(options)
        self._framework, self._loss_of = framework, loss_of
        self._base = Path(options["directory"]) if options.get("directory") else None
        self.subfolder = "."
        self._guarded: GuardedModel | None = None
        self._runner: BatchRunner | None = None
        self._experiment: Experiment | None = None
        self._items: list[Any] = []
        self._has_rerun, self._rerun_failure = False, ""
        self._change_is_announced = False
        self._events: Counter[str] = Counter()
        self._lr_scale = 1.0

    @property
    def is_running(self) -> bool:
        return self._guarded is not None and not self._guarded.is_closed

    @property
    def guarded(self) -> GuardedModel:
        assert self._guarded is not None
        return self._guarded

    @property
    def folder(self) -> Path | None:
        return self._base and self._base / self.subfolder

    def begin(self, first_item: object, name: str, size: int | None = None) -> None:
        def choose() -> str:
            if self._base is None or self.communicator.rank != 0:
                return "."
            self._experiment = describe_experiment(
                self.parts.model,
                first_item,
                order=dict(self.options["data_order"]),
                ranks=self.communicator.size,
                name=name,
                size=size,
            )
            return str(self._experiment.choose_folder(self._base).relative_to(self._base))

        self.subfolder = self.communicator.share(self.communicator.together(choose))[0]
        self._open()
        self._note_experiment(Experiment.note_in)

    def resume(self, state: str, subfolder: str, finite_before: Sequence[str], remedy: str) -> None:
        """`remedy` says how this trainer keeps older checkpoints."""
        self.subfolder = subfolder
        self._open()
        run = self.guarded.run
        run.withdraw_exemptions(finite_before)
        if why := self.communicator.together(lambda: run.why_outdated(state)):
            raise InputError(
                f"the saved state cannot be used: {why}. Resume from an older checkpoint, or start "
                "from the beginning, which follows the record; to go on from this one all the "
                f"same, take that back with `spikeguard include {self.folder} FIRST-LAST`. {remedy}"
            )
        self.guarded.load_state(state)
        if (folder := self.folder) and self.communicator.rank == 0:
            # A file that is damaged keeps no run from resuming.
            with suppress(InputError):
                self._experiment = read_experiment(folder)

    def join(self, position: Position, finite_before: Sequence[str]) -> None:
        """For a checkpoint of a run that was not guarded."""
        self._open()
        self.guarded.run.withdraw_exemptions(finite_before)
        self.guarded.load_state(
            json.dumps(json.loads(self.guarded.run.save_state()) | vars(position))
        )

    def follow(self, optimizers: Sequence[Any]) -> None:
        """Collective, between batches. A trainer may replace its optimizers during the run."""
        if list(map(id, optimizers)) == list(map(id, self.parts.optimizers)):
            return
        self.parts.optimizers = list(optimizers)
        self.reopen()

    def reopen(self) -> None:
        """Collective, between batches. Goes on with the present parts and options."""
        state = self.guarded.run.save_state()
        self.close()
        self._open()
        self.guarded.load_state(state)

    def announce_change(self) -> None:
        self._change_is_announced = True

    def hold(self, item: Any) -> None:
        """Before a micro-batch is run, which may take it apart."""
        if self._runner is not None:
            self._items.append(own_containers(item))

    def let_go(self) -> None:
        """The micro-batch that was held last has no loss."""
        del self._items[-1:]

    def check(self) -> Verdict:
        """Collective."""
        guarded, items, self._items = self.guarded, self._items, []
        if self._change_is_announced:
            self._change_is_announced = False
            guarded.run.announce_change()
        if not items or self._runner is None:
            return guarded.check()
        with self._runner.holding(self._rerun, items, None):
            verdict = guarded.check(self._runner)
        if self._has_rerun:
            self._give_up_failed_reruns()
        return verdict

    def note(self, verdict: Verdict) -> bool:
        """Whether the verdict changes what `counts` gives."""
        self._events.update(event.kind for event in verdict.events)
        is_new_scale = verdict.applied and (verdict.lr_scale == 1) != (self._lr_scale == 1)
        if verdict.applied:
            self._lr_scale = verdict.lr_scale
        return bool(verdict.events) or is_new_scale

    def counts(self) -> dict[str, float]:
        """For the trainer's loggers. Empty as long as nothing has happened."""
        run = self.guarded.run
        counts = {"excluded_batches": run.excluded_so_far(), "returns": run.returns()}
        if not (self._events or any(counts.values())):
            return {}
        events = {f"{kind}_events": self._events[kind] for kind in get_args(EventKind)}
        values = counts | events | {"lr_scale": self._lr_scale}
        return {f"spikeguard/{name}": float(value) for name, value in values.items()}

    def finish(self) -> None:
        """Collective. After a run that has come to its end."""
        self.guarded.run.finish()
        self._note_experiment(Experiment.note_end_in)

    def close(self) -> None:
        if self._guarded is not None:
            self._guarded.close()

    def _open(self) -> None:
        options: dict[str, Any] = self.options | {"directory": self.folder}
        saving = Saving(
            **{name: options.pop(name) for name in _OF_SAVING if name in options},
            extra_state=self.parts.extra_state,
            leaves_out_frozen=self.parts.leaves_out_frozen,
        )
        self._guarded = GuardedModel(
            self.parts.model,
            self.parts.optimizers,
            self.communicator,
            options,
            scaler=self.parts.scaler,
            saving=saving,
            framework=self._framework,
        )
        if saving.recovers and self._guarded.may_intervene:
            self._runner = BatchRunner(self._guarded.stack.model, self._guarded)

    def _note_experiment(self, write: Callable[[Experiment, Path], None]) -> None:
        experiment, run = self._experiment, self.guarded.run
        self.communicator.together(lambda: write(experiment, run.folder()) if experiment else None)

    def _rerun(self, item: Any) -> Tensor:
        """A step that cannot be run twice is not worth the run, and then all weights do alike."""
        assert self._runner is not None
        self._has_rerun = True
        try:
            with suppress(RuntimeError):
                return self._loss_of(item)
            # As for a gradient penalty, which takes derivatives itself.
            with torch.enable_grad(), self._runner.passes.unsynced():
                return self._loss_of(item).detach()
        except Exception as error:
            self._rerun_failure = describe_error(error)
            return torch.zeros(())

    def _give_up_failed_reruns(self) -> None:
        self._has_rerun = False
        if failure := next(filter(None, self.communicator.share(self._rerun_failure)), None):
            self._runner = None
            self.guarded.run.tell(
                f"a batch could not be run again ({_engine.printable(failure)}), so from now on "
                "recover judges by the level of the loss alone"
            )
