"""One loop of `Guard.batches`: the engine's Cursor, and the items that it hands out."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

from .._errors import InputError
from .guarded_model import GuardedModel
from .loaders import certain_length, reads_ahead_itself
from .wrapping import is_of_class


class BatchLoop:
    def __init__(
        self,
        guarded: GuardedModel,
        loader: Iterable[Any],
        accumulate: int | None,
        rereads_by: str,
        read_ahead: bool | None,
    ) -> None:
        """`rereads_by` is the guard's argument that needs a way back in the data, if any does."""
        # DeepSpeed's loader is its own iterator, and begins again all the same.
        is_used_up = isinstance(loader, Iterator) and not is_of_class(loader, "DeepSpeedDataLoader")
        self.can_go_back = not is_used_up
        if rereads_by and not self.can_go_back:
            raise InputError(
                f"a rollback must read the data again, so with {rereads_by} give batches a "
                "loader or another iterable, and not an iterator or generator"
            )
        self._guarded, self._cursor, self._loader = guarded, guarded.cursor, loader
        self._rereads_by, self._gives_lists = rereads_by, accumulate is not None
        self._count = accumulate or guarded.stack.accumulation()
        self._certain: int | None = None
        is_drawn_whole = self._gives_lists or self._count == 1
        wanted = reads_ahead_itself(loader) if read_ahead is None else read_ahead
        self._reads_ahead = wanted and is_drawn_whole
        self._items: list[Any] = []
        self._holds_batch = False

    @property
    def holds_list(self) -> bool:
        return self._holds_batch and self._gives_lists

    def close_batch(self) -> bool:
        """The batch in hand gets its verdict. False if there is none."""
        held, self._holds_batch = self._holds_batch, False
        return held

    def __iter__(self) -> Iterator[Any]:
        guarded = self._guarded
        if self._ends_inside_a_batch():
            yield from self._every_item()
            return
        self._begin()
        while not (guarded.is_closed and guarded.stopped) and guarded.run.next_batch(self):
            self._holds_batch = True
            try:
                yield self._items if self._gives_lists else self._items[0]
                if not self._gives_lists and self._count > 1:
                    yield from self._rest_of_batch()
            finally:
                unjudged = self.close_batch()
            if unjudged:
                raise InputError(
                    "each batch needs one call of step or check; to accumulate gradients, "
                    "use batches(loader, accumulate=n)"
                )

    # A stack that accumulates by itself gets its items one by one, since Accelerate ends a batch
    # when it sees the loader give its last.

    def _rest_of_batch(self) -> Iterator[Any]:
        for _ in range(self._count - 1):
            if self._holds_batch:
                yield from self._cursor.draw(1)

    def _ends_inside_a_batch(self) -> bool:
        loader = self._loader
        if self._gives_lists or self._count == 1 or self._guarded.stack.ends_batch_with(loader):
            return False
        length = None
        with suppress(TypeError):
            length = len(loader) if isinstance(loader, Sized) else None
        if length is None:
            return not self._rereads_by
        if length % self._count and self._rereads_by:
            raise InputError(
                f"an epoch of {length} items would end within a batch of {self._count}, where "
                f"{self._rereads_by} cannot find its place; use a multiple of {self._count} items"
            )
        return length % self._count > 0

    def _every_item(self) -> Iterator[Any]:
        """The gradients carry over into the next epoch, as they do in a loop without `batches`."""
        guarded, cursor = self._guarded, self._cursor
        cursor.start_epoch(self._loader, 1)
        if cursor.is_moving:
            cursor.follow(cursor.drawn_at_target(guarded.position.batch_in_epoch * self._count))
        while not guarded.stopped and (items := cursor.draw(1)):
            yield items[0]
        if not guarded.stopped:
            guarded.run.end_epoch()

    def _begin(self) -> None:
        guarded = self._guarded
        # As in a plain loop, iterating a loader again begins its next epoch.
        if guarded.position.batch_in_epoch > 0 and not (self._cursor.is_moving or guarded.stopped):
            guarded.run.end_epoch()
        guarded.run.begin_loop()
        guarded.run.claim("next_batch", False)
        guarded.run.take_claim("next_batch")
        self._cursor.start_epoch(self._loader, self._count)
        shown = {key: value for key, value in self._cursor.order().items() if key != "seed"}
        guarded.run.note_data_order(json.dumps(shown))
        # DDP and FSDP communicate before the verdict, so their ranks must know earlier than its
        # all-reduce that one has run out of data.
        spread = guarded.gradients.has("replicated") or guarded.gradients.has("sharded")
        if guarded.communicator.size > 1 and spread:
            lengths = guarded.communicator.share(certain_length(self._loader) // self._count)
            self._certain = min(lengths)

    # The rest is the engine's Cursor.

    def follow(self) -> None:
        if self._cursor.is_moving:
            self._guarded.run.take_claim("next_batch")
            self._cursor.follow(self._guarded.position.batch_in_epoch)

    def draw(self) -> str:
        guarded = self._guarded
        if guarded.values.logged and guarded.run.leaves_out_next():
            guarded.pass_on_logged()
        self._items = self._cursor.draw(self._count if self._gives_lists else 1)
        if self._certain is None or guarded.position.batch_in_epoch < self._certain:
            return "batch" if self._items else "nothing"
        all_have_it = guarded.run.take_claim("next_batch")
        if self._reads_ahead:
            guarded.run.claim("next_batch", bool(self._items) and self._cursor.read_ahead())
        if all_have_it:
            return "batch"
        communicator, items = guarded.communicator, len(self._items)
        total, squares = communicator.sum_on_host([items, items**2])
        if total > 0 and total**2 == squares * communicator.size:
            return "batch"
        return "surplus" if items * communicator.size > total else "nothing"

    def left_out(self) -> None:
        if not self._gives_lists and self._count > 1:
            self._cursor.draw(self._count - 1)
