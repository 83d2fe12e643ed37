"""The loop's two verbs: `plan` a step, and `take_result` when it returns."""

from collections import deque
from itertools import islice

from headrace_protocol.errors import InvalidRequestError
from headrace_protocol.replica.plan import Capacity, Plan, StepResult, TokenOutput
from headrace_protocol.response import FinishReason
from headrace_scheduler.core.batch import Batch
from headrace_scheduler.core.budget import Budget
from headrace_scheduler.core.filling import Filler
from headrace_scheduler.core.kv.cache import KvCache
from headrace_scheduler.core.kv.states import StateCache
from headrace_scheduler.core.lazy_heap import LazyHeap
from headrace_scheduler.core.policy import Policy
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.core.step import Step

# Plans queue up behind the running steps until they cover this much time, which hides a round trip
# to the worker. Any more would only delay new requests.
_RUN_AHEAD_MS = 5.0


class Scheduler:
    def __init__(self, capacity: Capacity, policy: Policy, epoch: int) -> None:
        self.capacity = capacity
        self.policy = policy = policy.suited_to(capacity)
        self.cache = (StateCache if capacity.holds_states else KvCache)(capacity, policy)
        self.budget = Budget(capacity, policy)
        self.batch = Batch(capacity, policy, self.cache, self.budget, epoch)
        self._epoch = epoch
        self._now = 0.0
        self._deadlines: LazyHeap[Sequence] = LazyHeap(
            lambda each: None if each.finish_reason else each.deadline
        )
        self._filler = Filler(capacity, policy, self.batch, self.cache, self.budget)
        self._in_flight: deque[Step] = deque()
        self._step_ms: dict[int, float] = {}  # of the last step of each size

    def add(self, sequence: Sequence) -> None:
        self._check(sequence)
        self.budget.note_arrival(sequence.priority, self._now)
        self.enter(sequence)

    def enter(self, sequence: Sequence) -> None:
        """`add`, for a further sequence of a request that has been added."""
        self.batch.add(sequence)
        if sequence.deadline is not None:
            self._deadlines.push(sequence)

    def end(self, sequence: Sequence, reason: FinishReason) -> None:
        """Stop a sequence early, at any stage, and any group with it. Twice does nothing."""
        if sequence.group:
            sequence.group.end(reason)
        elif sequence.finish_reason is None:
            sequence.finish_reason = reason
            self._retire(sequence)

    def set_time(self, now: float) -> list[Sequence]:
        """In seconds from any start. Returns the sequences that have timed out."""
        self._now = now
        self.cache.pool.set_time(now)
        self.budget.set_time(now)
        self.batch.set_time(now)
        idle_since = now - self.policy.max_seq_idle_s
        ended = [each for each in self.batch.in_context if each.planned_at < idle_since]
        for sequence in ended:
            self.end(sequence, "timed_out")
        while overdue := self._deadlines.first(up_to=now):
            self.end(overdue, "timed_out")
            ended.append(overdue)
        return ended

    def sequences(self) -> list[Sequence]:
        return self.batch.running() + self.batch.waiting

    def num_sequences(self) -> int:
        return self.batch.num_running + len(self.batch.waiting)

    def plan(self) -> Plan | None:
        """The next step, or None if there is no work or enough is already in flight."""
        ahead = len(self._in_flight)
        queued = islice(self._in_flight, self.capacity.stages, None)
        queued_ms = sum(self._step_ms.get(each.size, _RUN_AHEAD_MS) for each in queued)
        if ahead == self.capacity.plans_in_flight or queued_ms >= _RUN_AHEAD_MS:
            return None
        step = Step(self._epoch, self.cache.pool.step, self._now)
        self._filler.fill(step, ahead)
        for resource in self.batch.resources:
            resource.end_plan(step)
        if not (step.num_tokens or step.inputs or step.has_news):
            return None
        new_pages, moves = self.cache.end_plan()
        step.plan = step.plan._replace(new_pages=new_pages, moves=moves, inputs=step.inputs or None)
        self._in_flight.append(step)
        return step.plan

    def take_result(self, result: StepResult) -> tuple[Step, list[Sequence]]:
        """Returns the step that has finished, and a sequence for each token that one gained."""
        step, pool = self._in_flight.popleft(), self.cache.pool
        self._step_ms[step.size] = result.busy_ms
        self.budget.note_step(step, result.busy_ms)
        pool.onloaded_step = max(pool.onloaded_step, result.onloaded_step)
        for resource in self.batch.resources:
            resource.take_result(step, result)
        advanced = self._take_context(step, result) if result.context else []
        in_generation, outputs = self.batch.in_generation, {e.sample: e for e in result.outputs}
        for sample, (slot, generation, token) in enumerate(
            zip(result.slots, result.generations, result.tokens, strict=True)
        ):
            sequence = in_generation.get(slot)
            if sequence is None or sequence.generation != generation:
                sequence = self.cache.late_owner(slot, generation)
                if sequence is None:
                    continue  # it ended, or was paused, after this step was planned
            if outputs and (output := outputs.get(sample)):
                if output.error or sequence.group:
                    advanced += self._take_report(step, sequence, output)
                    continue
                sequence.outputs.append(output)
            sequence.confirm(token)
            advanced.append(sequence)
            step.num_generated += 1
            if sequence.finish_reason or sequence.has_left:
                self._retire(sequence)
        for resource in self.batch.resources:
            resource.end_result(step, result)
        return step, advanced

    def _take_context(self, step: Step, result: StepResult) -> list[Sequence]:
        """Returns the sequences that this has ended."""
        reading, ended = {(each.slot, each.generation): each for each in step.in_context}, []
        for context in result.context:
            if sequence := reading.get((context.slot, context.generation)):
                sequence.take_context(context)
                if sequence.finish_reason:
                    self._retire(sequence)
                    ended.append(sequence)
        return ended

    def _take_report(self, step: Step, sequence: Sequence, output: TokenOutput) -> list[Sequence]:
        """A failure, or what a group goes on by. Returns its request's first, if that changed."""
        group = sequence.group
        if group and not output.error:
            return [group.first] if group.take_output(step, sequence, output, self._now) else []
        first = group.first if group else sequence
        first.error = output.error
        self.end(sequence, "cancelled")
        return [first]

    def _retire(self, sequence: Sequence) -> None:
        self.batch.remove(sequence)
        if sequence.finish_reason in ("end_id", "stop_words", "length"):
            self.budget.note_finished(sequence)

    def _check(self, sequence: Sequence) -> None:
        prompt, capacity = len(sequence.request.prompt), self.capacity
        if (length := prompt + sequence.request.max_tokens) > capacity.max_seq_len:
            raise InvalidRequestError(
                f"The request needs {length} tokens, but the context now holds "
                f"{capacity.max_seq_len}."
            )
        if self.policy.chunking_policy == "off" and prompt > capacity.step_tokens:
            raise InvalidRequestError(
                f"The prompt has {prompt} tokens, but with chunking off a step holds "
                f"{capacity.step_tokens}; shorten the prompt."
            )
