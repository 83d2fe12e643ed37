"""Ask for each step's drafts, and count those that it accepts."""

from headrace_protocol.replica.plan import StepResult
from headrace_scheduler.core.decodes import Decodes
from headrace_scheduler.core.draft_pacer import DraftPacer
from headrace_scheduler.core.resource import Resource
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.core.step import Step


class Drafts(Resource):
    def __init__(
        self, pacer: DraftPacer, decodes: Decodes, in_generation: dict[int, Sequence]
    ) -> None:
        self._pacer, self._decodes, self._in_generation = pacer, decodes, in_generation
        self._drafted: list[tuple[Sequence, int]] = []  # with their lengths before the step

    def end_plan(self, step: Step) -> None:
        step.plan = step.plan._replace(drafts=self._pacer.choose(step))

    def take_result(self, step: Step, result: StepResult) -> None:
        for slot, generation, checked, accepted in result.drafts:
            sequence = self._in_generation.get(slot)
            if sequence and sequence.generation == generation:
                step.num_drafts += checked
                sequence.num_drafts += checked
                self._decodes.skip(slot, accepted)
                self._drafted.append((sequence, len(sequence.tokens)))

    def end_result(self, step: Step, result: StepResult) -> None:
        for sequence, length in self._drafted:  # those accepted after its end do not count
            gained = max(len(sequence.tokens) - length - 1, 0)
            sequence.num_accepted_drafts += gained
            step.num_accepted += gained
        self._drafted.clear()
        self._pacer.note_step(step, result.busy_ms)
