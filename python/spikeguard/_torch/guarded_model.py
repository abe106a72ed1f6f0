"""The PyTorch adapter: does to a model and its optimizers what the engine asks.

`Guard`, the Lightning callback and the Transformers mixin hand their calls to its `run`. They
differ only in who draws the data and who steps the optimizer.
"""

from __future__ import annotations

import atexit
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .. import _engine
from .._errors import Error, InputError, TrainingSpikeException, report
from .._options import engine_options
from .._scan import TensorList
from .._verdict import Event, Position, Verdict
from .averaging import start_equal
from .batch_values import BatchValues, Number
from .closures import OwnClosures
from .communicators import Communicator
from .communicators.interface import describe_error
from .data import Cursor
from .gradients import Gradients, Placement
from .graphs import RefillCheck, refuse_capture
from .non_finite_state import NonFiniteTensor, find_non_finite, live_buffers, non_finite_buffers
from .samples import DatasetIndices
from .saving import Saving
from .set_up_check import SetUpCheck
from .stacks import Stack, stack_of
from .state.holders import Holders, WeightView
from .state.training_state import TrainingState
from .tally import Tallier
from .tensors import is_device, local_part
from .undo import Buffers, Generators

# A notebook cell that is run again makes its new guard while the old one still holds the lock.
_by_directory: weakref.WeakValueDictionary[Path, GuardedModel] = weakref.WeakValueDictionary()


@atexit.register
def _note_exit_of_open_guards() -> None:
    # At a prompt, the last error may be any earlier command's.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for guarded in list(_by_directory.values()):
        guarded.note_exit(error)


class GuardedModel:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        communicator: Communicator,
        options: Mapping[str, Any],
        *,
        schedulers: Sequence[Any] = (),
        scaler: GradScaler | None = None,
        placement: Placement | None = None,
        saving: Saving | None = None,
        framework: str | None = None,
        gradients_in_place: bool = False,
    ) -> None:
        """Collective. A `framework` averages the gradients and keeps the checkpoints itself."""
        saving = saving or Saving()

        def check_arguments() -> tuple[_engine.GuardOptions, Stack, Gradients]:
            saving.check()
            checked = engine_options(options)
            saving.recovers = checked.recover
            saving.has_directory = bool(options.get("directory")) and not framework
            if checked.asks_for_rollback() and (framework or not saving.has_restore_points):
                raise InputError(
                    f"rollback cannot be done inside {framework}; use recover, which goes back "
                    "by itself, or raise with lookback"
                    if framework
                    else "rollback needs checkpoint_every and directory, or snapshot_every"
                )
            stack = stack_of(model, optimizers, scaler)
            if stack.weights is not None and saving.store not in (None, "folder"):
                raise InputError('DeepSpeed\'s partitions can only be saved with store="folder"')
            stack.keeps_gradients = gradients_in_place
            otherwise: Placement = "replicated" if framework else "local"
            return checked, stack, stack.gradients(communicator, placement, otherwise)

        checked, self.stack, self.gradients = communicator.together(check_arguments)
        model, optimizers = self.stack.model, self.stack.optimizers
        self.communicator, self.optimizers = communicator, optimizers
        self.signals, self.may_intervene = checked.signals(), checked.may_intervene()
        self.recovers, self.on_event = checked.recover, options.get("on_event")
        self.buffers, self.generators = Buffers(model), Generators(model)
        self.buffers_aside = Buffers(model)
        self.scaler = self.stack.scaler
        is_declared = (options.get("data_order") or {}).get("global_batch_size") is not None
        self.cursor = Cursor(self.generators, communicator, is_declared)
        self.cursor.indices = DatasetIndices() if saving.recovers else None
        self._model = model
        # A DeepSpeed engine steps its own, which the user may name as well.
        own = self.stack.schedulers
        self._schedulers = [
            each for each in schedulers if getattr(each, "scheduler", each) not in own
        ]
        weights = self.stack.weights
        if weights is None and saving.leaves_out_frozen:
            weights = WeightView(self.gradients.named_parameters())
        holders = Holders(
            model,
            optimizers,
            [*own, *self._schedulers],
            [self.scaler.scaler] if self.scaler else [],
            saving.extra_state,
            self.buffers,
            self.cursor,
            weights,
        )
        # A weak one, since a guard that is dropped should free its folder at once.
        myself = weakref.proxy(self)
        self.state = TrainingState(holders, communicator, lambda text: myself.run.tell(text))
        self.values, self.tallier = BatchValues(self.signals), Tallier(myself)
        self._reads_gradients = checked.reads_gradients(self.scaler is not None)
        self._is_reading = False
        self._refills = RefillCheck()
        self._random_states: dict[int, dict[str, Any]] = {}
        self._was_stopped = False
        self._interrupt: BaseException | None = None
        self._closures = OwnClosures(lambda loss: myself.run.average_pass(loss, 1))
        weakref.finalize(self, self._closures.expect, ())
        self._hooks = ExitStack()

        directory = Path(options["directory"]).resolve() if options.get("directory") else None
        if directory is not None and directory in _by_directory:
            _by_directory[directory].close()
        backend = communicator if communicator.size > 1 else None
        if saving.has_checkpoints:
            communicator.keep_bytes_on_host()
        self._hooks.callback(communicator.close)
        self._store: Any = None if isinstance(saving.store, str) else saving.store
        if saving.is_distributed:
            from .state.distributed_store import DistributedStore

            self._store = DistributedStore(self.state, communicator, lambda: myself.run.folder())
            self._hooks.callback(self._store.close)
        self._run: _engine.GuardedRun | None = _engine.GuardedRun(
            backend, self, checked, saving, self._store, bool(options.get("tensorboard"))
        )
        if directory is not None:
            _by_directory[directory] = self
        self._run.start()
        outside = holders.outside_parameters() if saving.has_restore_points else {}
        if outside:
            self._run.tell(
                f"the optimizer holds {len(outside)} parameters that the model does not. They are "
                "saved, but the buffers of their module only if you give it in extra_state"
            )
        self.set_up = SetUpCheck(model, optimizers, communicator, framework)
        self._hooks.callback(self.set_up.close)
        self.stack.take_over(self._hooks)
        self._averages = communicator.size > 1 and self.gradients.has("local")
        if self._averages:
            self.gradients.averaging.are_all_as_before = lambda: myself.run.take_claim(
                "same_gradients"
            )
        if communicator.size > 1 and not framework and not self.gradients.has("sharded"):
            self._closures.watch(optimizers, self._hooks)

    @property
    def run(self) -> _engine.GuardedRun:
        if self._run is None:
            raise Error("this guard was closed, or a newer one has taken over its directory")
        return self._run

    @property
    def is_closed(self) -> bool:
        return self._run is None

    @property
    def stopped(self) -> bool:
        return self._was_stopped if self._run is None else self._run.stopped()

    @property
    def position(self) -> Position:
        return Position(*self.run.position())

    def note_exit(self, error: BaseException | None) -> None:
        """So that `spikeguard inspect` can tell how the run ended."""
        if self._run is not None:
            text = None
            if error is not None and not isinstance(error, SystemExit):
                text = _engine.printable(describe_error(error).removesuffix(": "))
            self._run.note_exit(text)

    def close(self) -> None:
        # A save in the background must end before the folder's lock is given up.
        self._hooks.close()
        self._was_stopped, self._run = self.stopped, None
        self.state.release_memory()

    def observe(self, signal: str, value: Number, weight: Number = 1.0) -> None:
        """Tensors are not read until the check, which waits for the device once."""
        refuse_capture("observe")
        self.values.observe(signal, value, weight)
        if signal == "loss":
            self._refills.note_loss(value)

    def log(self, name: str, value: Number) -> None:
        number = value.detach() if isinstance(value, Tensor) else value
        waits = isinstance(number, Tensor) and number.numel() == 1 and is_device(number.device)
        # A name that the engine would refuse is refused now.
        if (waits or self.values.logged) and isinstance(name, str) and name.isprintable():
            self.values.log(name, number)
        else:
            self.pass_on_logged()
            self.run.log(name, float(number))

    def pass_on_logged(self) -> None:
        """Before a row is written. Where that has no check, this waits for the device."""
        for name, value in self.values.take_logged():
            self.run.log(name, value)

    def put_off(self, interrupt: BaseException) -> None:
        """It takes effect once the verdict is carried out."""
        self._interrupt = interrupt

    def judge(self, decide: Callable[[], Verdict]) -> Verdict:
        """Collective. Around each call for the engine's verdict on a batch that was run."""
        self.set_up.may_step = False
        try:
            verdict = decide()
        except TrainingSpikeException:
            self.stack.end_without_step(False)
            raise
        finally:
            self.set_up.may_step = self._is_reading = False
            interrupt, self._interrupt = self._interrupt, None
        if not verdict.applied:
            self.stack.end_without_step(verdict.overflow)
            self.stack.show_step(self.counts_as_step(verdict))
        if interrupt is not None:
            raise interrupt
        return verdict

    def check(self, rerun: object = None) -> Verdict:
        """Collective. The verdict for a caller that steps by itself."""
        verdict = self.judge(lambda: self.run.check(rerun))
        self._closures.expect(self.optimizers if verdict.applied else ())
        if verdict.applied:
            self._allow_step()
        self.gradients.let_go()
        return verdict

    def counts_as_step(self, verdict: Verdict) -> bool:
        """Whether the schedule moves on."""
        return verdict.applied or (verdict.excluded and self.run.counts_as_step(verdict.batch))

    def _allow_step(self) -> None:
        self.set_up.allow_step(self.gradients)
        self.stack.show_step(True)

    @contextmanager
    def stepping(self, lr_scale: float) -> Iterator[None]:
        """Around the optimizer step: the scaler stays out of it, and a cut or a cap applies."""
        groups = [group for each in self.optimizers for group in each.param_groups]
        with ExitStack() as undo:
            if self.scaler is not None:
                undo.enter_context(self.scaler.switched_off())
            for group in groups if lr_scale != 1 else ():
                undo.callback(group.__setitem__, "lr", group["lr"])
                group["lr"] = group["lr"] * lr_scale
            yield

    def require_finite_state(self, on_all_ranks: bool = True) -> None:
        """Before a framework saves. Where the other ranks may not be here, it can only warn."""
        if on_all_ranks or self.communicator.size == 1:
            self.run.require_finite_state()
        elif name := self.run.non_finite_state():
            rank = self.communicator.rank
            report(f"{name} is not finite on rank {rank}; do not use what is saved from now on")

    def load_state(self, state: str) -> None:
        """Collective."""
        self.communicator.together(lambda: self.run.load_state(state))
        self.drop_observations()

    # The rest is what the engine asks for; `Adapter` in its adapter.hpp describes each request.

    def share_weights(self) -> None:
        if self.communicator.size > 1:
            trained, others = self.gradients.parameters("local"), self.gradients.other_parameters()
            start_equal(trained, others, self.communicator)

    def is_on_a_device(self) -> bool:
        return is_device(self.gradients.device())

    def has_same_gradients(self) -> bool:
        return self._averages and self.gradients.are_as_before()

    def begin_reading(self) -> None:
        """Queues all that `take_observations` waits for."""
        values, gradients = self.values, self.gradients
        settings = [each for each in self._rates() if isinstance(each, Tensor)]
        settings += self.scaler.settings() if self.scaler else []
        has_loss = any(each[0] == "loss" for each in values.observed)
        fetched = values.lay_out(settings, gradients.device())
        self.state.streams.hold_back_devices()
        self._refills.before_verdict(has_loss, gradients)
        self.set_up.before_verdict(has_loss, gradients)
        if self.scaler is not None:
            self.scaler.unscale()
        gradients.begin_check(fetched, self._reads_gradients)
        self._is_reading = True

    def take_observations(self) -> list[tuple[str, float, float]]:
        if not self._is_reading:
            self.begin_reading()
        self._is_reading = False
        observations = self.values.fill(self.gradients.end_check())
        self.pass_on_logged()
        return observations

    def scaler_can_back_off(self) -> bool:
        return self.scaler is not None and self.scaler.can_back_off(self.values.read)

    def update_scaler(self, overflow: bool) -> None:
        if self.scaler is not None:
            self.scaler.update(overflow)

    def drop_observations(self) -> None:
        self.values.observed.clear()

    def clear_gradients(self) -> None:
        self.gradients.let_go()
        self._refills.before_dropping(self.gradients)
        self.stack.clear_gradients()

    def remember_generators(self, moment: int) -> None:
        self._random_states[moment] = self.generators.state()

    def restore_generators(self, moment: int) -> None:
        self.generators.restore(self._random_states[moment])

    def may_have_drawn_data(self, since: int) -> bool:
        if not self.cursor.items_are_numbers:
            return False
        return self.generators.have_moved(self._random_states[since])

    def announce(self, fields: dict[str, Any]) -> None:
        """Its random draws would otherwise move those of rank 0 alone."""
        assert self.on_event is not None
        state = self.generators.state()
        try:
            self.on_event(Event(**fields))
        except KeyboardInterrupt as interrupt:
            # It is no error of the function's.
            self.put_off(interrupt)
        finally:
            self.generators.restore(state)

    def non_finite_tensors(self, remembered: bool, only_buffers: bool) -> list[NonFiniteTensor]:
        if only_buffers:
            return non_finite_buffers(self._model)
        buffers = live_buffers(self._model) | (self.buffers.remembered() if remembered else {})
        held = self.gradients.named_parameters()
        return find_non_finite(self._model, self.optimizers, held, buffers)

    def _rates(self) -> list[Number | None]:
        return [group.get("lr") for each in self.optimizers for group in each.param_groups]

    def learning_rate(self) -> float | None:
        rate = self.optimizers[0].param_groups[0].get("lr")
        return None if rate is None else self.values.read(rate)

    def highest_rate(self) -> float:
        return max(0.0 if rate is None else self.values.read(rate) for rate in self._rates())

    def weight_sizes(self) -> list[tuple[str, int, float]]:
        named = {
            name: local_part(each).detach()
            for name, each in self.gradients.named_parameters().items()
            if each.requires_grad and not nn.parameter.is_lazy(each)
        }
        norms = TensorList(list(named.values())).norms()
        return [
            (name, each.numel(), norm)
            for (name, each), norm in zip(named.items(), norms, strict=True)
        ]

    def step(self, lr_scale: float, evaluate: Callable[[], float] | None) -> None:
        if not self.set_up.may_step:
            self._allow_step()
        self._closures.expect(())
        self.gradients.let_go()
        with self.stepping(lr_scale):
            self.stack.step(evaluate)
        for scheduler in self._schedulers:
            scheduler.step()

    def step_unless(self, is_held: Tensor, lr_scale: float) -> bool:
        if not self.stack.can_hold_step([self._closures.hook]):
            return False
        self._closures.expect(())
        try:
            with self.stepping(lr_scale):
                self.stack.step_unless(is_held)
        except BaseException as error:
            # As where the step follows the verdict, the batch has counted by the time of the error.
            self.put_off(error)
        return True

    def step_schedulers(self) -> None:
        self.stack.show_step(True)
        for scheduler in (*self.stack.schedulers, *self._schedulers):
            scheduler.step()
