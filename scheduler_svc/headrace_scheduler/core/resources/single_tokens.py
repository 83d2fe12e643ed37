"""Let a worker run chunks of one token as decodes, which have graphs. A beam's step is such."""

from headrace_protocol.replica.plan import SINGLE_TOKENS, Capacity
from headrace_scheduler.core.resource import Resource
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.core.step import Step


class SingleTokens(Resource):
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity

    def end_plan(self, step: Step) -> None:
        """Other inputs may be for a chunk's rows."""
        all_sample = step.in_context and step.num_samples == step.num_tokens
        if all_sample and not step.inputs and all(map(self._writes_alone, step.in_context)):
            step.inputs[SINGLE_TOKENS] = True

    def _writes_alone(self, sequence: Sequence) -> bool:
        """A step of decodes stores KV as it attends, so no other row may read that page."""
        if self._capacity.holds_states:  # none is shared while it is written
            return True
        depth = (sequence.scheduled - 1) // self._capacity.page_size
        return all(table[depth].users == 1 for table in sequence.tables)
