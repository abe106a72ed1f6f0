"""The engine's TrainingState, which its training_state.hpp describes, for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._errors import InputError
from ..communicators import Communicator
from ..data import RankChange
from .capture import Capture
from .holders import Holders, Scope
from .host_copy import HostCopy, SideStreams, host_bytes
from .outline import Path, from_bytes, place_of, require_loadable, to_bytes
from .restoring import Restoring, refusing_misfits
from .settings import Settings


@dataclass
class Target:
    """The engine's StateTarget."""

    write: Callable[[int, int, memoryview], None]
    finish: Callable[[], None]


class TrainingState:
    def __init__(
        self, holders: Holders, communicator: Communicator, tell: Callable[[str], None]
    ) -> None:
        self.holders, self.streams = holders, SideStreams()
        self._communicator, self._tell = communicator, tell
        optimizers = [each.optimizer for each in holders.optimizers.values()]
        settings = Settings(optimizers, holders.steppers)
        self.settings, self.change_setting = settings.values, settings.change
        self._loadable: set[tuple[Path, type]] = set()
        self._prepared: Capture | None = None
        self._snapshots: dict[int, tuple[dict[str, Any], HostCopy]] = {}
        # By slot and name, the live tensors behind a snapshot's copies of the parameters.
        self._weights: dict[int, dict[str, torch.Tensor]] = {}

    def capture(self, scope: Scope) -> Capture:
        """Collective. The state for a checkpoint, which is known to load again."""

        def checked() -> tuple[Capture, dict[str, int]]:
            capture = Capture(self.holders, scope)
            for path, value in capture.others if scope != "trained" else ():
                if (path, type(value)) not in self._loadable:
                    require_loadable(path, value)
                    self._loadable.add((path, type(value)))
            return capture, {} if scope == "trained" else capture.digests()

        capture, own = self._communicator.together(checked)
        everyones = self._communicator.share(own)
        capture.differing = [
            name for name in own if any(each.get(name) != own[name] for each in everyones)
        ]
        return capture

    def begin_save(self, scope: Scope) -> Capture:
        capture = self.capture(scope)
        if scope != "trained":
            capture.outline = self._communicator.together(lambda: to_bytes(capture.description()))
        return capture

    def begin_load(self, outline: bytes, rank_count: int) -> Target:
        def read() -> dict[str, Any]:
            saved = from_bytes(outline)
            for name, tensor in saved["tensors"].items():
                if "whole_shape" in tensor:
                    self._require_rank_count(rank_count, f"its {name}")
            return saved

        restoring = self.begin_restoring(self._communicator.together(read))
        return Target(restoring.write, lambda: self.finish_restoring(restoring, rank_count))

    def begin_restoring(self, saved: dict[str, Any]) -> Restoring:
        """Collective, as is `finish_restoring`."""
        self.streams.hold_back_devices()
        return self._communicator.together(lambda: Restoring(self.holders, saved))

    def finish_restoring(self, restoring: Restoring, rank_count: int) -> None:
        differing = restoring.saved["differing"]
        data = self._communicator.together(restoring.finish)
        if not restoring.in_place:
            self._go_to(data, rank_count, differing)
        everyones = self._communicator.share(restoring.warnings)
        for warning in dict.fromkeys(each for warnings in everyones for each in warnings):
            self._tell(warning)
        for name in differing if rank_count != self._communicator.size else ():
            if name.startswith("extra_state"):
                self._tell(
                    f"the {rank_count} ranks that saved held different {name}; each rank now has "
                    f"that of its number modulo {rank_count}"
                )

    def load_whole(self, shared: bytes, own: bytes, rank_count: int) -> None:
        holders = self.holders
        optimizers = list(holders.optimizers.values())

        def load() -> dict[str, Any]:
            common, mine = from_bytes(shared, version=1), from_bytes(own, version=1)
            if "states" in mine:
                self._require_rank_count(rank_count, "the checkpoint")
            saved = common | mine
            stateful = [holders.model, *(each.optimizer for each in optimizers), *holders.steppers]
            if len(saved["states"]) != len(stateful):
                raise InputError("the checkpoint holds other optimizers, schedulers or scalers")
            with refusing_misfits():
                for each in optimizers:
                    each.begin_load(None, {})
                for holder, state in zip(stateful, saved["states"], strict=True):
                    holder.load_state_dict(state)
                for each in optimizers:
                    each.finish_load(None)
                holders.buffers.load(saved["buffers"])
            data: dict[str, Any] = saved["data"]
            return data

        self._go_to(self._communicator.together(load), rank_count, ["loader", "first_items"])
        if holders.extra_state or holders.outside_parameters():
            self._tell(
                "a checkpoint of format version 1 holds no extra_state and no parameter outside "
                "the model, so those stay as they are"
            )

    def prepare_snapshot(self, scope: Scope) -> int:
        self._prepared = self._communicator.together(lambda: Capture(self.holders, scope))
        return host_bytes(self._prepared.entries)

    def take_snapshot(self, slot: int) -> bool | None:
        """None if there is no memory for it."""
        capture, self._prepared = self._prepared, None
        assert capture is not None
        copy = self._snapshots[slot][1] if slot in self._snapshots else HostCopy(self.streams)
        self._snapshots[slot] = capture.description(), copy
        self._weights[slot] = {
            name: entry.local
            for name, entry in capture.entries.items()
            if entry.is_trained and entry.paths[0][0] not in self.holders.optimizers
        }
        try:
            is_finite = copy.take(capture.entries)
        except MemoryError:
            return None
        return is_finite and not any(isinstance(each, torch.Tensor) for _, each in capture.others)

    def load_snapshot(self, slot: int, in_place: bool) -> None:
        saved, copy = self._snapshots[slot]
        self.streams.wait()
        # In place, the moment at which the run has added a group will not come again.
        pairs = zip(self.holders.optimizers.values(), saved["parts"]["groups"], strict=True)
        added = [(each.optimizer, each.optimizer.param_groups[len(then) :]) for each, then in pairs]
        restoring = self.begin_restoring(saved)
        restoring.in_place = in_place
        for name, target in restoring.targets.items():
            target.local.copy_(copy.tensors[name])
            # Pruning keeps a weight under another name.
            live = self._weights[slot].get(name) if in_place else None
            if live is not None and place_of(live) != place_of(target.local):
                live.copy_(target.local)
        self.finish_restoring(restoring, self._communicator.size)
        for optimizer, groups in added if in_place else ():
            for group in groups:
                optimizer.add_param_group(group)

    @torch.no_grad()
    def swap_weights(self, slot: int) -> None:
        self.streams.wait()
        copies, frozen = self._snapshots[slot][1].tensors, self.holders.frozen_places()
        for name, live in self._weights[slot].items():
            if place_of(live) not in frozen:
                present = live.clone()
                live.copy_(copies[name])
                copies[name].copy_(present)
        if self.holders.weights is not None:
            self.holders.weights.give_to_model()
        # It holds casts of the weights, if the caller's autocast spans the whole step.
        torch.clear_autocast_cache()

    def free_snapshot(self, slot: int) -> None:
        self._weights.pop(slot, None)
        self._snapshots.pop(slot, None)

    def release_memory(self) -> None:
        self._prepared = None
        self._snapshots.clear()
        self._weights.clear()

    def _go_to(self, data: dict[str, Any], rank_count: int, differing: list[str]) -> None:
        if rank_count != self._communicator.size and "rank_change" not in data:
            data["rank_change"] = RankChange(
                saved_ranks=rank_count,
                loaders_differed="loader" in differing or rank_count == 1,
                items_differed="first_items" in differing,
            )
        self.holders.cursor.go_to(data)

    def _require_rank_count(self, rank_count: int, what: str) -> None:
        if rank_count != self._communicator.size:
            raise InputError(
                f"{what} is sharded over a rank count of {rank_count}, but this run has "
                f'{self._communicator.size}; only store="distributed" can change that'
            )
