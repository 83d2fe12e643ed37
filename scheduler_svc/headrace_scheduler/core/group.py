"""Sequences that go on and end together, rather than each by its own token."""

from typing import TYPE_CHECKING, Protocol

from headrace_protocol.replica.plan import TokenOutput
from headrace_protocol.response import FinishReason

if TYPE_CHECKING:
    from headrace_scheduler.core.sequence import Sequence
    from headrace_scheduler.core.step import Step


class Group(Protocol):
    @property
    def first(self) -> "Sequence":
        """The one that stands for all."""

    def end(self, reason: FinishReason) -> None: ...

    def take_output(
        self, step: "Step", member: "Sequence", output: TokenOutput, now: float
    ) -> bool:
        """In place of its token. Returns whether the group has news for its request."""
