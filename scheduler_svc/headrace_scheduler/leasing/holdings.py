"""The leases that one replica holds, kept in step with its core. Nothing here waits."""

import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import count

from headrace_protocol.errors import HeadraceError, InvalidRequestError
from headrace_protocol.output import MAX_PART_BYTES
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.core.step import Step
from headrace_scheduler.leasing.handovers import Handovers
from headrace_scheduler.leasing.lease import Lease, Write
from headrace_scheduler.reporting.recorder import Recorder
from headrace_scheduler.reporting.stay import Stay

# A finished request is remembered for this long, in case Redis loses its end.
_KEEP_FINISHED_S = 10.0
# No step is planned while responses are made, so that must end before the worker runs out of plans.
# A share of the changed leases is answered all the same, or planning could starve the streams.
_RESPONDING_S, _LEAST_SHARE = 0.002, 1 / 8


class Holdings:
    def __init__(
        self,
        core: Scheduler,
        recorder: Recorder,
        handovers: Handovers,
        open_stay: Callable[[Lease], Stay] | None,
    ) -> None:
        self.held: dict[str, Lease] = {}  # until Redis has the final response
        self.doubted: set[Lease] = set()  # Redis must be asked what it has of these
        self._core = core
        self._recorder = recorder
        self._handovers = handovers
        self._open_stay = open_stay
        self._stays: dict[Lease, Stay] = {}
        self._changed: dict[str, Lease] = {}
        self._preparing: dict[int, Lease] = {}  # by ticket
        self._tickets = count()
        self._unasked: list[tuple[int, bytes]] = []
        self._charges = Counter[bytes]()
        self._suspects: set[Lease] = set()
        self._finished: deque[tuple[float, Lease]] = deque()

    @property
    def has_changes(self) -> bool:
        return bool(self._changed or self.doubted)

    def is_written(self, lease: Lease) -> bool:
        """Redis has all that it has to say so far."""
        is_held = self.held.get(lease.id) is lease and lease not in self.doubted
        return is_held and lease.is_stored and lease.id not in self._changed

    def crowd(self) -> int:
        """The most requests that the replica may hold."""
        return min((each.claim.crowd for each in self._suspects), default=2**31)

    def hold(self, lease: Lease) -> None:
        if earlier := self.held.get(lease.id):  # that lease ran out unnoticed
            self.drop(earlier)
        self.held[lease.id] = lease
        if self._open_stay:
            self._stays[lease] = self._open_stay(lease)
        if lease.claim.crowd:
            self._suspects.add(lease)
        self.pass_time()
        request = lease.answer.first.request
        self._handovers.prepare(lease)
        if request.context_phase:  # it has its first token
            self._changed[lease.id] = lease
        try:
            lease.answer.join(self._core)
        except HeadraceError as error:  # from its first sequence, so the core has none of them
            for sequence in lease.answer.sequences():
                sequence.finish_reason = "cancelled"
            self._fail(lease, error)
        if request.controls and request.controls.grammar and not lease.is_over:
            for sequence in lease.answer.sequences():
                sequence.is_prepared = False
            self._preparing[ticket := next(self._tickets)] = lease
            self._unasked.append((ticket, request.packed_controls))

    def take_preparations(self) -> list[tuple[int, bytes]]:
        """What the worker must compile: a ticket, and packed controls."""
        unasked, self._unasked = self._unasked, []
        return unasked

    def note_prepared(self, ticket: int, error: str) -> None:
        lease = self._preparing.pop(ticket)
        if error and self.held.get(lease.id) is lease:
            self._fail(lease, InvalidRequestError(f"guided_decoding: {error}", "guided_decoding"))
        for sequence in lease.answer.sequences():
            sequence.is_prepared = True

    def fail(self, request_id: str, error: HeadraceError) -> None:
        self._fail(self.held[request_id], error)

    def drop(self, lease: Lease, is_handed_over: bool = False) -> None:
        self.doubted.discard(lease)
        if stay := self._stays.pop(lease, None):
            stay.leave(is_handed_over)
        if self.held.get(lease.id) is lease:
            self._end(lease)
            self._handovers.let_go(lease, is_handed_over)
            del self.held[lease.id]
            self._changed.pop(lease.id, None)
            self._suspects.discard(lease)

    def note_end_of_epoch(self) -> None:
        while self._stays:
            self._stays.popitem()[1].leave(is_handed_over=False)

    def note_tokens(self, step: Step, advanced: list[Sequence]) -> None:
        for sequence in advanced:
            lease = self._changed[sequence.id] = self.held[sequence.id]
            if sequence.request.perf_metrics:
                lease.measures.note_token(step.plan.step)
            if sequence.finish_reason:
                self._note_finish(lease, sequence)

    def note_starts(self, step: Step) -> float:
        """Returns the sum of the milliseconds that the step's new requests had waited."""
        waited_s = 0.0
        for sequence in step.started:
            if lease := self.held.get(sequence.id):
                lease.started_at = step.planned_at
                self._handovers.note_start(lease)
                lease.measures.note_start(step.plan.step, time.monotonic() - step.planned_at)
                waited_s += max(step.planned_at - lease.arrived_at, 0)
        return 1000 * waited_s

    def pass_time(self) -> None:
        for sequence in self._core.set_time(time.monotonic()):
            self._changed[sequence.id] = self.held[sequence.id]
            self._count_if_complete(self.held[sequence.id])

    def paused(self) -> list[Lease]:
        """Those of which nothing runs. A search would have to start again."""
        ids = (
            each.id for each in self._core.batch.waiting if each.paused and not each.request.beams
        )
        leases = (self.held[request_id] for request_id in dict.fromkeys(ids))
        return [lease for lease in leases if not lease.is_running]

    def cancel(self, request_id: str) -> None:
        if lease := self.held.get(request_id):
            self._end(lease)
            self._count_if_complete(lease)
            self._changed[request_id] = lease

    def take_writes(self, room: int, is_last: bool) -> list[tuple[Lease, Write]]:
        """For the leases that changed first, as many as fill `room` responses, or a megabyte.

        A slow host leaves more for the next call, by when their tokens may share a response.
        """
        writes, size, now = [], 0, time.monotonic()
        least = len(self._changed) * _LEAST_SHARE
        for taken, lease in enumerate(list(self._changed.values())):
            is_late = taken >= least and time.monotonic() - now >= _RESPONDING_S
            if room <= 0 or size >= MAX_PART_BYTES or is_late:
                break
            del self._changed[lease.id]
            lease.respond(self._core)
            if lease.is_over:
                self._count_if_complete(lease)
            self._charges[lease.claim.record[b"line"]] += (made := lease.take_uncharged())
            if 0 < made == lease.answer.num_tokens:
                self._recorder.count_first_token(now - lease.arrived_at)
            if made > 0 and (stay := self._stays.get(lease)):
                stay.note_tokens(made, now)
            if write := lease.next_write(room, is_last):
                writes.append((lease, write))
                room -= len(write.responses) or 1
                size += sum(map(len, write.responses))
        return writes

    def take_charges(self) -> dict[bytes, int]:
        """The tokens made, for each line of the backlog."""
        charges, self._charges = self._charges, Counter()
        return charges

    def note_written(self, lease: Lease, write: Write) -> None:
        lease.note_stored(write.offset + len(write.responses))
        if write.is_final:
            if stay := self._stays.pop(lease, None):
                stay.finish()
            self.drop(lease)
            self._finished.append((time.monotonic(), lease))
        elif not lease.is_stored and self.held.get(lease.id) is lease:
            self._changed[lease.id] = lease

    def doubt_all(self) -> None:
        self.doubted.update(self.held.values(), (lease for _, lease in self._finished))

    def settle_doubt(self, lease: Lease, log_length: int) -> None:
        """Redis has this much of the log; below 0, the lease is gone."""
        if log_length < 0 or self.held.get(lease.id, lease) is not lease:
            self.drop(lease)
        elif lease.is_over or lease.id in self.held:
            lease.note_stored(log_length)
            lease.doubt_record()
            self.held[lease.id] = self._changed[lease.id] = lease

    def touch_all(self) -> None:
        self._changed = dict(self.held)

    def forget_old(self) -> None:
        while self._finished and time.monotonic() - self._finished[0][0] > _KEEP_FINISHED_S:
            self._finished.popleft()

    def _note_finish(self, lease: Lease, sequence: Sequence) -> None:
        if sequence.error:
            self._fail(lease, InvalidRequestError(sequence.error))
        self._count_if_complete(lease)

    def _fail(self, lease: Lease, error: HeadraceError) -> None:
        self._end(lease)
        lease.fail(error)
        self._changed[lease.id] = lease

    def _end(self, lease: Lease) -> None:
        for sequence in lease.answer.sequences():
            self._core.end(sequence, "cancelled")

    def _count_if_complete(self, lease: Lease) -> None:
        if not lease.is_counted and all(each.finish_reason for each in lease.answer.sequences()):
            lease.is_counted = True
            self._recorder.count_completed()
