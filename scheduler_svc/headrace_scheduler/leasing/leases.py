"""Every call that a replica makes to Redis for the requests that it holds."""

import asyncio
from collections.abc import Iterator
from itertools import chain

from headrace_protocol.queue.scripts import split_for_redis
from headrace_scheduler.leasing.claims import Arrivals, Claims
from headrace_scheduler.leasing.handovers import Handovers
from headrace_scheduler.leasing.holdings import Holdings
from headrace_scheduler.leasing.lease import Claim, Lease, Write
from headrace_scheduler.membership import Membership
from headrace_scheduler.output.text import Vocabulary
from headrace_scheduler.reporting.debug_records import DebugRecords
from headrace_scheduler.reporting.recorder import Recorder

_MAX_RESPONSES_PER_CALL = 512
_MAX_PASSED_ON = 32


class Leases:
    """Each call raises UnavailableError if Redis fails. Then every lease must be doubted."""

    def __init__(
        self,
        member: Membership,
        claims: Claims,
        holdings: Holdings,
        recorder: Recorder,
        handovers: Handovers,
        vocabulary: Vocabulary,
        debug: DebugRecords,
    ) -> None:
        self._member = member
        self._claims = claims
        self._holdings = holdings
        self._recorder = recorder
        self._handovers = handovers
        self._vocabulary = vocabulary
        self._debug = debug
        self._arriving: dict[str, Claim] = {}  # claimed, while their logs are being read

    async def claim(self, arrivals: Arrivals | None) -> bool:
        """Take from the backlog what the core can start soon. Returns whether there was any."""
        if not self._arriving:  # else the last call failed while it read their logs
            self._arriving = {claim.id: claim for claim in await self._claims.take(arrivals)}
        claims = list(self._arriving.values())
        for lease in await self._open(claims):
            self._holdings.hold(lease)
        self._arriving = {}
        return bool(claims)

    async def write(self, is_last: bool = False) -> None:
        """Log and publish what is new, and hand over what is ready. Some may be left for later."""
        await self._restore()
        writes = self._holdings.take_writes(_MAX_RESPONSES_PER_CALL, is_last)
        ready = self._handovers.ready()
        await self._post_offers()
        await self._debug.store()  # so whoever hears a response can read its step
        await self._append(writes)
        await self._pass_on(list(filter(self._holdings.is_written, ready)), is_handover=True)

    async def renew(self) -> None:
        for part in self._parts():
            now_ms, refused, cancelled, must_register, others_with_room = await self._member.run(
                "renew",
                **self._claims.standing(),
                leases=[(each.id, each.fence) for each in part],
                stats=self._recorder.latest(),
            )
            refused = {request_id.decode() for request_id in refused}
            for lease in (each for each in part if isinstance(each, Lease)):
                if lease.id in refused:
                    self._holdings.doubted.add(lease)
                else:
                    lease.confirmed_ms = now_ms
            for request_id in cancelled:
                self._holdings.cancel(request_id.decode())
        if must_register:
            await self._member.register(self._recorder.latest())
        if others_with_room:
            await self._pass_on(self._holdings.paused()[:_MAX_PASSED_ON])

    async def hand_back(self, has_failed: bool) -> None:
        """Write all that was made, and leave the queue."""
        self._claims.is_accepting = False
        self._holdings.touch_all()
        while self._holdings.has_changes:
            await self.write(is_last=True)
        for part in self._parts():
            leases = [
                (each.id, each.fence, has_failed and _is_running(each), False, ()) for each in part
            ]
            await self._member.run("release", leases=leases, is_leaving=True)

    async def _append(self, writes: list[tuple[Lease, Write]]) -> None:
        news = self._recorder.take_unsent() | {"ended_offers": self._handovers.take_ended()}
        charges = self._holdings.take_charges()
        if not (writes or charges or any(news.values())):
            return
        self._recorder.queued, refused = await self._member.run(
            "append",
            writes=[write for _, write in writes],
            charges=charges,
            **self._claims.standing() | news,
        )
        refused = set(refused)
        for index, (lease, write) in enumerate(writes):
            if index in refused:
                self._holdings.doubted.add(lease)
            else:
                self._holdings.note_written(lease, write)

    async def _post_offers(self) -> None:
        for part in split_for_redis(self._handovers.unposted()):
            offers = [posting for _, posting in part]
            await self._member.run("offer", offers=offers, hold_ms=self._handovers.hold_ms)
            for lease, posting in part:
                self._handovers.note_posted(lease, posting)

    async def _pass_on(self, passed: list[Lease], is_handover: bool = False) -> None:
        """Return them to the backlog. What they have made but not written is made again."""
        leases = [
            (each.id, each.fence, False, is_handover, each.changed_fields(is_last=True))
            for each in passed
        ]
        for lease in passed:
            self._holdings.drop(lease, is_handover)
        for part in split_for_redis(leases):
            await self._member.run("release", leases=part, is_leaving=False)

    async def _open(self, claims: list[Claim]) -> list[Lease]:
        logs = await self._member.read_logs({claim.id: claim.log_length for claim in claims})
        leases = (Lease(claim, logs[claim.id], self._vocabulary) for claim in claims)
        if any(claim.is_resumed for claim in claims):  # then it remakes their text
            return await asyncio.to_thread(lambda: list(leases))
        return list(leases)

    async def _restore(self) -> None:
        doubted, self._holdings.doubted = self._holdings.doubted, set()
        for part in split_for_redis(doubted, lambda lease: len(lease.claim.record[b"body"])):
            lengths = await self._member.run("restore", leases=[_as_claimed(each) for each in part])
            for lease, length in zip(part, lengths, strict=True):
                self._holdings.settle_doubt(lease, length)

    def _parts(self) -> Iterator[list[Lease | Claim]]:
        """At least one, since the calls also speak for the replica itself."""
        everything: list[Lease | Claim] = [*self._holdings.held.values(), *self._arriving.values()]
        yield from split_for_redis(everything) if everything else [[]]


def _as_claimed(lease: Lease) -> tuple[object, ...]:
    record = lease.claim.record
    words = list(chain.from_iterable(record.items()))
    return lease.id, lease.fence, record[b"digest"], lease.confirmed_ms, words


def _is_running(held: Lease | Claim) -> bool:
    """Whether it could have caused a failure. One that is still being read could too."""
    return isinstance(held, Claim) or held.is_running
