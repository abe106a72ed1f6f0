from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import Tensor, nn

from .._errors import InputError
from .._options import TrainerOptions
from .._torch.in_trainer import check_options
from .._torch.wrapping import require_attributes
from .._verdict import Verdict
from ._train_call import TESTED, TrainCall

T = TypeVar("T")


class GuardMixin:
    """Adds the guard to a `Trainer` class of your own.

    Put it before the trainer's class: `class Guarded(GuardMixin, Trainer): ...`. The keyword
    `guard` takes a dictionary of :class:`.TrainerOptions`. `directory` defaults to the folder
    `spikeguard` in `output_dir`. Apart from `announce_change`, its methods extend the trainer's.
    """

    if TYPE_CHECKING:
        # All else comes from the trainer.
        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any("_inner_training_loop" in vars(base) for base in _bases_before_mixin(cls)):
            raise InputError(f"{cls.__name__} must list GuardMixin before the trainer's class")

    def __init__(self, *args: Any, guard: TrainerOptions | None = None, **kwargs: Any) -> None:
        check_options(guard or {})
        super().__init__(*args, **kwargs)
        # Were these no longer called, a resume would lose the guard's state in silence.
        require_attributes(super(), ("_save_rng_state", "_load_optimizer_and_scheduler"), TESTED)
        self.verdict: Verdict | None = None
        """The verdict on the last batch."""
        self._train_call = TrainCall(self, guard or {})

    def announce_change(self) -> None:
        """Says that the loss changes on purpose with the next verdict, as `Guard`'s does."""
        self._train_call.change_is_announced = True

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._train_call.running():
            output = super().train(*args, **kwargs)  # type: ignore[misc]
            # Not in `on_train_end`, which a pruned trial of a search calls on one rank alone.
            self._train_call.finish()
            return self._train_call.logs.corrected_output(output)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        return self._train_call.run_micro_batch(
            super().training_step,  # type: ignore[misc]
            model,
            inputs,
            num_items_in_batch,
        )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self._train_call.complete_logs(logs)
        super().log(logs, *args, **kwargs)  # type: ignore[misc]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # A checkpoint begins with this call, on all ranks. Any other may be on one rank alone.
        is_checkpoint = _internal_call and output_dir is not None
        self._train_call.require_finite_state(on_all_ranks=is_checkpoint)
        super().save_model(output_dir, _internal_call)  # type: ignore[misc]

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        self._train_call.save(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        self._train_call.checkpoint = checkpoint


def guarded(trainer_class: type[T], /) -> type[T]:
    """The guarded form of any subclass of `Trainer`: `guarded(SFTTrainer)(..., guard={...})`."""
    if not (isinstance(trainer_class, type) and hasattr(trainer_class, "_inner_training_loop")):
        raise InputError(
            f"guarded takes a class such as Trainer or SFTTrainer, and not {trainer_class!r:.60}; "
            "write guarded(Trainer)(model, ...)"
        )
    return _with_mixin(cast("type", trainer_class))


@cache
def _with_mixin(base: type) -> type:
    if issubclass(base, GuardMixin):
        return base
    # TRL names a model card after the class.
    return type(base.__name__, (GuardMixin, base), {"__module__": base.__module__})


def _bases_before_mixin(cls: type) -> tuple[type, ...]:
    return cls.__mro__[1 : cls.__mro__.index(GuardMixin)]
