"""What a worker does beside its steps, and tells the scheduler the end of."""

from collections.abc import Sequence
from typing import Any

from headrace_protocol.replica.plan import Ready


class Errand:
    """The steps' thread calls all of it, so none may wait while the worker serves."""

    takes: tuple[type, ...] = ()  # the scheduler's messages that are for it

    def open(self, rank: int) -> None:
        """Once, before the first epoch."""

    def open_epoch(self, ready: Ready) -> Ready:
        """May add to what the scheduler is told."""
        return ready

    def take(self, message: Any) -> None:
        raise NotImplementedError

    @property
    def is_pending(self) -> bool:
        raise NotImplementedError

    def take_finished(self) -> Sequence[Any]:
        """Messages for the scheduler, each with its epoch."""
        raise NotImplementedError
