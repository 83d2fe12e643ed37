"""What a sequence or a step may need besides slots and KV pages."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from headrace_protocol.replica.plan import StepResult

if TYPE_CHECKING:
    from headrace_scheduler.core.sequence import Sequence
    from headrace_scheduler.core.step import Step


class Resource:
    """It is asked only about the sequences that it concerns, and talks through the plan."""

    def concerns(self, sequence: "Sequence") -> bool:
        """Once, as it arrives. Raises a HeadraceError if it can never be served."""
        return False

    def is_ready(self, sequence: "Sequence", step: "Step") -> bool:
        """For one that is next in line. Others overtake it meanwhile, so this may begin a load."""
        return True

    def has_room(self, sequence: "Sequence", without: Collection["Sequence"]) -> bool:
        """If the running sequences `without` were paused. None overtakes one that has no room."""
        return True

    def in_the_way(self, sequence: "Sequence") -> Collection["Sequence"]:
        """The running sequences to pause first, for one that is ready."""
        return ()

    def abandon(self, sequence: "Sequence") -> None:
        """It has ended while it waited."""

    def reserve(self, sequence: "Sequence", step: "Step") -> None:
        """It has just got its slot, for the first time or after a pause."""

    def unplanned(self, sequence: "Sequence") -> int:
        """What it has yet to add to steps' `other_tokens`."""
        return 0

    def add_chunk(self, sequence: "Sequence", step: "Step", length: int) -> None:
        """The step's last rows are now this many of its tokens, from `sequence.scheduled`."""

    def release(self, sequence: "Sequence") -> None:
        """It is about to lose its slot. Plans in flight may still use what it had."""

    def end_plan(self, step: "Step") -> None:
        """Every step, once it has its rows. It is dropped if it is then still empty."""

    def take_result(self, step: "Step", result: StepResult) -> None:
        """Of every step, before its tokens are taken."""

    def end_result(self, step: "Step", result: StepResult) -> None:
        """Once they have been."""

    def stats(self) -> dict[str, object]:
        """Fields of IterationStats. Any thread may ask."""
        return {}
