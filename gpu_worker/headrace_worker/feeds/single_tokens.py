"""Run chunks of one token as decodes, where the scheduler has found that to be safe."""

from headrace_protocol.replica.plan import SINGLE_TOKENS, Plan
from headrace_worker.step.feed import Feed
from headrace_worker.step.inputs import Shape


class SingleTokens(Feed):
    name = SINGLE_TOKENS

    def shape(self, plan: Plan, needed: Shape) -> Shape:
        return needed._replace(chunks=0, decodes=needed.rows) if self.given(plan) else needed
