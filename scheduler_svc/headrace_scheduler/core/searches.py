"""A beam search in a replica: which beams enter the batch, go on in it, and leave it."""

from headrace_protocol.replica.plan import TokenOutput
from headrace_protocol.response import FinishReason
from headrace_scheduler.core.beams import BeamSearch
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.core.step import Step


def add_search(core: Scheduler, search: BeamSearch) -> None:
    core.add(search.first)
    search.first.group = _Beams(core, search)


class _Beams:
    def __init__(self, core: Scheduler, search: BeamSearch) -> None:
        self.first = search.first
        self._core, self._batch, self._search = core, core.batch, search

    def end(self, reason: FinishReason) -> None:
        self._bury(self._search.give_up(reason))

    def take_output(self, step: Step, member: Sequence, output: TokenOutput, now: float) -> bool:
        if member.is_prompt_only:  # a search that moves starts again
            member.has_left = True
            self._batch.remove(member)
            return True
        self._search.reports[member], member.has_reported = output, True
        step.num_generated += 1
        if is_whole := self._search.has_all_reports:
            self._advance(now)
        return is_whole

    def _advance(self, now: float) -> None:
        dead, continuing, born = self._search.advance()
        self._bury(dead)
        for beam in continuing:
            beam.has_reported, beam.planned_at = False, now
            self._batch.continue_beam(beam)
        for beam in born:
            beam.group = self
            self._core.enter(beam)

    def _bury(self, beams: list[Sequence]) -> None:
        for beam in beams:
            beam.group, beam.finish_reason = None, "cancelled"
            (self._batch.set_aside if beam.has_reported else self._batch.remove)(beam)
