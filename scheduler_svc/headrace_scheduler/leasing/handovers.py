"""A replica's part in the pools: what it offers and hands over, and what it pulls."""

from typing import NamedTuple

from headrace_protocol.admitted import AdmittedRequest
from headrace_protocol.replica.transfers import KvSource, Offer
from headrace_protocol.wire import pack, unpack
from headrace_scheduler.core.kv.prefix import Chain
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.leasing.lease import Lease


class Posting(NamedTuple):
    """One offer's part of a call to offer.lua."""

    id: str
    fence: int
    ticket: str
    offer: bytes
    goes_on: bool
    is_early: bool


class Handovers:
    def __init__(self, core: Scheduler, sources: list[KvSource], early_tokens: int) -> None:
        self.hold_ms = round(core.policy.kv_hold_s * 1000)
        self._core = core
        self._sources = sources
        self._early_tokens = early_tokens
        self._offering: dict[Lease, Posting | None] = {}  # with what Redis last got
        self._ended: list[str] = []

    def prepare(self, lease: Lease) -> None:
        """Before its sequences join the core."""
        claim, first = lease.claim, lease.answer.first
        goes_on = claim.hands_over and first.max_length > len(first.tokens) + 1
        if goes_on or (first.request.is_context_only and self._sources):
            first.is_offered, self._offering[lease] = True, None
            for sequence in lease.answer.sequences() if goes_on else []:
                sequence.stop_after_prompt()
        elif claim.offer:
            offer = Offer.from_fields(unpack(claim.offer))
            if not first.request.context_phase or offer.prompt_key == self._key(first):
                for sequence in lease.answer.sequences():
                    sequence.offer = offer

    def pull_ahead(self, body: bytes, offer: bytes) -> None:
        request = AdmittedRequest.model_validate(unpack(body))
        expected = Sequence("", request, request.prompt, offer=Offer.from_fields(unpack(offer)))
        self._core.batch.pull_ahead(expected)

    def note_start(self, lease: Lease) -> None:
        if lease.claim.offer:
            self._ended.append(lease.claim.record[b"ticket"].decode())

    def take_ended(self) -> list[str]:
        """The tickets of other replicas' offers that are of no more use."""
        ended, self._ended = self._ended, []
        return ended

    def unposted(self) -> list[tuple[Lease, Posting]]:
        """An offer is posted once its prompt has been read, and a long one as it begins too."""
        postings = []
        for lease, posted in self._offering.items():
            first, is_early = lease.answer.first, not _has_left(lease)
            is_long = len(first.request.prompt) - first.cached_tokens >= self._early_tokens
            is_due = not is_early or (is_long and first.is_prompt_only)
            is_posted = posted and (posted.ticket, posted.is_early) == (first.ticket, is_early)
            if first.ticket and is_due and not is_posted:
                key = self._key(first) if first.request.is_context_only else b""
                offer = pack(Offer(first.ticket, key, self._sources))
                fields = lease.id, lease.fence, first.ticket, offer, first.is_prompt_only, is_early
                postings.append((lease, Posting(*fields)))
        return postings

    def note_posted(self, lease: Lease, posting: Posting) -> None:
        if lease in self._offering:
            self._offering[lease] = posting

    def ready(self) -> list[Lease]:
        """Those that another replica must go on with."""
        return [
            lease
            for lease in self._offering
            if lease.answer.first.is_prompt_only and _has_left(lease) and not lease.is_over
        ]

    def let_go(self, lease: Lease, is_handed_over: bool) -> None:
        """Once its sequences have left the core. Pages stay only if somebody may come for them."""
        first, posted = lease.answer.first, self._offering.pop(lease, None)
        is_answered = first.request.is_context_only and lease.has_context_phase
        if not (posted and (is_handed_over or is_answered)):
            self._core.batch.offers.withdraw(first.ticket)

    def _key(self, first: Sequence) -> bytes:
        """Shows that a generation-only request has the prompt that its caller says."""
        chain = Chain(first.request, first.request.prompt, self._core.capacity.page_size)
        return chain.key_of_first(len(first.request.prompt) - 1)


def _has_left(lease: Lease) -> bool:
    return all(each.has_left or each.finish_reason for each in lease.answer.sequences())
