"""Ask Redis for the requests that the core can start soon, and say how much room it has."""

from dataclasses import dataclass
from typing import Any

from headrace_scheduler.core.batch import Room
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.leasing.handovers import Handovers
from headrace_scheduler.leasing.holdings import Holdings
from headrace_scheduler.leasing.lease import Claim
from headrace_scheduler.membership import Membership
from headrace_scheduler.reporting.recorder import Recorder

_TOKENS_PER_PRIORITY = 2**40  # in the cost of a pause, priority comes before length


@dataclass
class Arrivals:
    """A call to admit.lua. If a claim is made, it carries this, which saves a round trip."""

    arguments: dict[str, Any]
    reply: Any = None


class Claims:
    def __init__(
        self,
        member: Membership,
        core: Scheduler,
        holdings: Holdings,
        recorder: Recorder,
        handovers: Handovers,
        cache_wait_ms: int,
    ) -> None:
        self.is_accepting = True
        self.may_be_outranked = True  # a replica with no room asks only while this is set
        self.retry_ms = 0  # when something that was left for another replica is free to take
        self._member = member
        self._core = core
        self._holdings = holdings
        self._recorder = recorder
        self._handovers = handovers
        self._blocked_priority = -1.0  # of the request for which there was last no room
        capacity = core.capacity
        self._terms = {
            "cache_wait_ms": cache_wait_ms if core.policy.prefix_reuse else 0,
            "page_size": capacity.page_size,
            "page_limits": [
                min(
                    capacity.most_pages(window, capacity.step_tokens),
                    capacity.pages_for(capacity.max_seq_len),
                )
                for window in capacity.windows
            ],
            "max_pages": capacity.pages,
            "overcommits": core.policy.overcommits,
        }

    async def take(self, arrivals: Arrivals | None) -> list[Claim]:
        """First into spare room, and failing that in place of lower priorities."""
        batch = self._core.batch
        room = batch.room(0)
        if not self._may_take() or not (self.may_be_outranked or min(room) > 0):
            return []
        self.may_be_outranked = False
        claims = await self._claim(room, -1, arrivals)
        if (priority := self._blocked_priority) > 0 and batch.room(priority) != batch.room(0):
            self.may_be_outranked = True
            if not claims and min(batch.room(priority)) > 0:
                return await self._claim(batch.room(priority), priority, None)
        return claims

    def standing(self) -> dict[str, float]:
        """What other replicas go by. Each is -1 if this one has no room, or nothing to pause."""
        if not self._may_take():
            return {"load": -1, "pause_cost": -1}
        batch = self._core.batch
        has_room = self._blocked_priority < 0 and min(batch.room(0)) > 0
        victim = batch.next_victim()
        cost = victim.priority * _TOKENS_PER_PRIORITY + victim.scheduled if victim else -1
        return {"load": self._core.num_sequences() if has_room else -1, "pause_cost": cost}

    def _may_take(self) -> bool:
        return self.is_accepting and self._core.num_sequences() < self._holdings.crowd()

    async def _claim(self, room: Room, displacing: float, arrivals: Arrivals | None) -> list[Claim]:
        reply = await self._member.run(
            "claim",
            **self._terms | self.standing() | room._asdict() | {"load": self._core.num_sequences()},
            max_slots=self._core.budget.batch_size,
            crowd=self._holdings.crowd(),
            displacing=displacing,
            **arrivals.arguments if arrivals else {},
        )
        self._recorder.queued, rows, blocked, self.retry_ms, bookings, *admitted = reply
        if arrivals and admitted:
            [arrivals.reply] = admitted
        if displacing < 0:
            self._blocked_priority = float(blocked)
        for body, offer in bookings:
            self._handovers.pull_ahead(body, offer)
        claims = [_claim(row) for row in rows]
        for record in (claim.record for claim in claims):
            self._recorder.count_claimed(int(record.get(b"queued_tokens", 0)), b"pool" in record)
        return claims


def _claim(row: list[Any]) -> Claim:
    request_id, now_ms, queued_ms, crowd, log_length, hands_over, offer, words = row
    record = dict(zip(words[::2], words[1::2], strict=True))
    return Claim(
        request_id.decode(), now_ms, queued_ms, crowd, log_length, bool(hands_over), offer, record
    )
