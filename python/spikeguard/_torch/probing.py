"""The engine's Pass: runs a batch, and on a second attempt looks for where a NaN is born."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .compiled import CompileWatch

if TYPE_CHECKING:
    from .guarded_model import GuardedModel


class Passes:
    def __init__(self, model: nn.Module, guarded: GuardedModel) -> None:
        self._model, self._guarded = model, guarded
        self._watch = CompileWatch()
        # During a pass that does not count, and whose failure no other rank needs to hear of.
        self.is_aside = False
        self.replicas = [
            each for each in model.modules() if isinstance(each, DistributedDataParallel)
        ]

    def run(self, run_batch: Callable[[], None], probed: bool) -> str:
        """Returns the origin, if it was sought and found."""
        if probed and not self._watch.has_seen_any:
            return self._probe(run_batch)
        # Other ranks would wait for the shards of one whose eager pass has failed.
        is_sharded = self._guarded.communicator.size > 1 and self._guarded.gradients.has("sharded")
        origin = self._probe_aside(run_batch) if probed and not is_sharded else ""
        with self._watch.watching():
            run_batch()
        return origin

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self.replicas:
                stack.enter_context(each.no_sync())
            yield

    @contextmanager
    def unnoticed_by_replicas(self) -> Iterator[None]:
        """A pass that is not averaged would make DDP leave out its next broadcast of buffers."""
        flags = [each.require_forward_param_sync for each in self.replicas]
        try:
            yield
        finally:
            for each, flag in zip(self.replicas, flags, strict=True):
                each.require_forward_param_sync = flag

    def _probe(self, run_batch: Callable[[], None]) -> str:
        from .anomaly import detect_anomaly

        with detect_anomaly(self._model, stop=False) as probe:
            run_batch()
        return str(probe.finding or "")

    def _probe_aside(self, run_batch: Callable[[], None]) -> str:
        """The probe runs eagerly, so its pass does not count. It may not even fit in memory."""
        guarded, buffers, origin = self._guarded, self._guarded.buffers_aside, ""
        generators, observed = guarded.generators.state(), list(guarded.values.observed)
        buffers.save()
        self.is_aside = True
        try:
            with suppress(Exception), self.unnoticed_by_replicas(), self.unsynced():
                origin = self._probe(run_batch)
        finally:
            self.is_aside = False
        guarded.clear_gradients()
        guarded.values.observed = observed
        buffers.restore()
        guarded.generators.restore(generators)
        return origin
