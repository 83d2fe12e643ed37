"""Run chunks of one token as decodes, which have graphs for any number. A beam's step is such."""

from headrace_protocol.replica.plan import Plan
from headrace_worker.step.feed import Feed
from headrace_worker.step.inputs import Shape


class SingleTokens(Feed):
    name = "single_tokens"

    def shape(self, plan: Plan, needed: Shape) -> Shape:
        """Only a chunk can start a sequence, or have inputs that other feeds put in its rows."""
        all_sample = needed.chunks and needed.samples == needed.rows
        if not all_sample or plan.inputs or 0 in plan.chunks[1::4]:
            return needed
        return needed._replace(chunks=0, decodes=needed.rows)
