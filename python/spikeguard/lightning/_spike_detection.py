from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from .. import _engine
from .._errors import Error, InputError
from .._options import PathLike, to_json
from .._torch.communicators import Communicator, communicator_for
from ._exception import TrainingSpikeException
from ._packages import CALLBACKS, TRAINERS

_RULE_OPTIONS = ("mode", "window", "warmup", "atol", "rtol", "finite_only")
_TRAINER_ARGUMENTS = ("trainer", "pl_module", "outputs", "batch", "batch_idx")
_FABRIC_ARGUMENTS = ("fabric", "loss", "batch", "batch_idx")


class SpikeDetection(*CALLBACKS):  # type: ignore[misc]
    """Lightning's SpikeDetection, for Trainer and Fabric, with its arguments, rule and timing.

    After a spike on any rank, every rank raises `TrainingSpikeException`, and the batch and the one
    before it are added to `skip_batches.json`. As in Lightning, that is after the optimizer step,
    and leaving those batches out is up to you; `GuardCallback` does better on both counts.
    """

    def __init__(
        self,
        mode: Literal["min", "max"] = "min",
        window: int = 10,
        warmup: int = 1,
        atol: float | None = None,
        rtol: float | None = 2.0,
        exclude_batches_path: PathLike | None = None,
        finite_only: bool = True,
    ) -> None:
        self.mode, self.window, self.warmup = mode, window, warmup
        self.atol, self.rtol, self.finite_only = atol, rtol, finite_only
        self.exclude_batches_path = exclude_batches_path
        self.bad_batches: list[int] = []
        self._communicator: Communicator | None = None
        self._rule = self._new_rule()

    @property
    def last_val(self) -> float:
        return self._rule.last()

    def setup(self, trainer: Any = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(trainer, TRAINERS) and trainer.state.fn == "fit":
            self._start(trainer.world_size, trainer.default_root_dir)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._communicator = None

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        """Takes `(trainer, pl_module, outputs, batch, batch_idx)`, as a Trainer passes them, or
        `(fabric, loss, batch, batch_idx)`."""
        if len(args) == len(_TRAINER_ARGUMENTS):
            host, _, loss, _, index = args
        else:
            host, loss, index = _bind(args, kwargs)
        if not isinstance(loss, Tensor):
            if loss == {}:  # training_step returned None, or the batch was left out
                return
            loss = _loss_in(loss)
        communicator = self._communicator or self._start(
            host.world_size, getattr(host, "default_root_dir", None)
        )

        value = loss.item()
        spikes: float = self._rule.is_spike(value, index)
        non_finite: float = not math.isfinite(value)
        if communicator.size > 1:
            spikes, non_finite = communicator.sum([spikes, non_finite])
        if spikes:
            self._record(communicator, index)
            raise TrainingSpikeException(batch_idx=index)
        if self.finite_only or not non_finite:
            self._rule.accept(value)

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1, "bad_batches": list(self.bad_batches), **self._learnt()}

    def on_save_checkpoint(
        self, trainer: Any = None, pl_module: Any = None, checkpoint: Any = None, **kwargs: Any
    ) -> None:
        # Lightning stores rank 0's state alone, but each rank has a window of its own.
        if isinstance(trainer, TRAINERS) and self._communicator and self._communicator.size > 1:
            ranks = self._communicator.share(self._learnt())
            checkpoint["callbacks"][self.state_key]["ranks"] = ranks

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of Lightning's own class. The present arguments stay in force."""
        if state_dict.get("version", 1) != 1:
            raise InputError("this state was saved by a newer spikeguard")
        ranks = state_dict.get("ranks", [state_dict])
        mine = ranks[self._communicator.rank % len(ranks) if self._communicator else 0]
        last = float(mine["last_val"])
        # Lightning's state has no window, so its last value stands in. It is 0 before the first.
        self._rule.restore(last, mine.get("values", [last] if last else []))
        self.bad_batches = _merged(self.bad_batches, state_dict["bad_batches"])

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in _RULE_OPTIONS and "_rule" in vars(self):
            old, self._rule = self._rule, self._new_rule()
            self._rule.restore(old.last(), old.window())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rule": self._learnt(), "_communicator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = dict(state)
        self._rule = self._new_rule()
        self._rule.restore(state["_rule"]["last_val"], state["_rule"]["values"])

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _RULE_OPTIONS}

    def _new_rule(self) -> _engine.LightningRule:
        options = self._options() | {"rule": "lightning", "finite_only": bool(self.finite_only)}
        return _engine.LightningRule(to_json(options))

    def _learnt(self) -> dict[str, Any]:
        return {"last_val": self._rule.last(), "values": self._rule.window()}

    def _path(self) -> Path:
        path = os.fspath(self.exclude_batches_path or "")
        return Path(path) if path.endswith(".json") else Path(path, "skip_batches.json")

    def _start(self, world_size: int, default_folder: str | None) -> Communicator:
        communicator = communicator_for(world_size)
        everyone = communicator.share(self._options())
        for rank, options in enumerate(everyone):
            for name, value in options.items():
                if value != everyone[0][name]:
                    raise InputError(
                        f"rank {rank}: the option {name} is {value!r}, but {everyone[0][name]!r} "
                        "on rank 0; all ranks need the same options"
                    )
        if self.exclude_batches_path is None:
            self.exclude_batches_path = default_folder or os.getcwd()
        if not os.fspath(self.exclude_batches_path).endswith(".json"):
            self.exclude_batches_path = str(self._path())
        communicator.on_rank_zero(lambda: _check_skip_file(self._path()))
        self._communicator = communicator
        return communicator

    def _record(self, communicator: Communicator, index: int) -> None:
        self.bad_batches = _merged(self.bad_batches, [index - 1, index])
        communicator.on_rank_zero(lambda: _add_to_skip_file(self._path(), self.bad_batches))


# Fabric calls any hook that a callback has, with arguments that are not the Trainer's.
for _hook in vars(CALLBACKS[0]).keys() - vars(SpikeDetection).keys():
    if _hook.startswith("on_"):
        setattr(SpikeDetection, _hook, lambda *args, **kwargs: None)


def _bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, int]:
    # In second place, Fabric has the loss and a Trainer the module.
    from_trainer = "outputs" in kwargs or (len(args) > 1 and not isinstance(args[1], Tensor))
    names = _TRAINER_ARGUMENTS if from_trainer else _FABRIC_ARGUMENTS
    given = dict(zip(names, args, strict=False), **kwargs) if args else kwargs
    try:
        return given[names[0]], given[names[-3]], given["batch_idx"]
    except KeyError as missing:
        raise TypeError(f"on_train_batch_end() lacks the argument {missing}") from None


def _loss_in(outputs: object) -> Any:
    if isinstance(outputs, Mapping):
        return outputs["loss"]
    raise TypeError(
        f"outputs is of type {type(outputs).__qualname__}, but must be a tensor, or a dictionary "
        'with the key "loss"'
    )


# Lightning's skip_batches.json is one list of batch indices.


def _check_skip_file(path: Path) -> None:
    """Raises now what would otherwise be raised at the first spike. Creates only the folder."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    _read_skip_file(path)


def _read_skip_file(path: Path) -> list[int]:
    if not path.exists():
        return []
    try:
        text = _engine.read_text(path)
        batches = json.loads(text) if text.strip() else []
    except (Error, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(batches, list) or not all(map(_is_whole, batches)):
        raise InputError(f"{path} must hold a list of batch indices, such as [3, 4]")
    return [int(batch) for batch in batches]


def _add_to_skip_file(path: Path, batches: Iterable[int]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _engine.replace_file(path, json.dumps(_merged(_read_skip_file(path), batches), indent=4))


def _merged(some: Iterable[int], others: Iterable[int]) -> list[int]:
    return sorted(batch for batch in {*some, *others} if batch >= 0)


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
