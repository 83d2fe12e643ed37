"""One epoch of a replica: the tasks that join the core to its worker and to Redis.

Only `_plan` and `_take_results` are in the step loop, and neither waits for Redis.
"""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from redis.asyncio import Redis

from headrace_protocol.errors import UnavailableError
from headrace_protocol.model_card import ModelCard
from headrace_protocol.queue.connection import TIMEOUT_S
from headrace_protocol.queue.lora_store import LoraStore
from headrace_protocol.replica.adapters import AdapterLoaded
from headrace_protocol.replica.plan import Prepare, Prepared, Ready
from headrace_protocol.replica.transfers import Pulled
from headrace_protocol.service.waiting import first_of, next_time
from headrace_protocol.settings.scheduler import SchedulerSettings
from headrace_scheduler.adapter_loads import AdapterLoads
from headrace_scheduler.core.policy import Policy
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.intake.entries import Terms
from headrace_scheduler.intake.reader import Intake
from headrace_scheduler.leasing.claims import Arrivals, Claims
from headrace_scheduler.leasing.handovers import Handovers
from headrace_scheduler.leasing.holdings import Holdings
from headrace_scheduler.leasing.leases import Leases
from headrace_scheduler.membership import Membership
from headrace_scheduler.notices import BacklogGrew, Cancelled, OfferEnded, hear_notices
from headrace_scheduler.outage import Outages
from headrace_scheduler.output.text import Vocabulary
from headrace_scheduler.reporting.debug_records import DebugRecords
from headrace_scheduler.reporting.recorder import Recorder
from headrace_scheduler.reporting.stay import Observers, Stay
from headrace_scheduler.worker_link import WorkerLink

_RENEWALS_PER_LEASE = 5
_GATEWAY_RETURN_S = 10.0  # what gateways get to come back after Redis does
_DRAIN_POLL_S = 0.02
_log = logging.getLogger(__name__)


class Replica:
    def __init__(
        self,
        settings: SchedulerSettings,
        redis: Redis,
        worker: WorkerLink,
        ready: Ready,
        observers: Observers,
    ) -> None:
        self._settings = settings
        self._redis = redis
        self._worker = worker
        self._epoch = ready.epoch
        self._metrics = observers.metrics
        self._member = member = Membership(redis, settings, ModelCard.model_validate(ready.card))
        self._core = core = Scheduler(ready.capacity, Policy.of(settings), ready.epoch)
        self._recorder = recorder = Recorder(
            member.name, settings.role, core, ready.memory, settings.request_stats
        )
        sources = [each.kv_source for each in worker.readies if each.kv_source]
        self._handovers = handovers = Handovers(core, sources, settings.early_transfer_tokens)
        open_stay = partial(Stay, observers, member.name) if observers.is_anyone_watching else None
        self._holdings = holdings = Holdings(core, recorder, handovers, open_stay)
        vocabulary = Vocabulary(member.admission.tokenizer)
        self._claims = Claims(member, core, holdings, recorder, handovers, settings.cache_wait_ms)
        self._debug = debug = DebugRecords(redis, member.keys, member.name, settings.log_ttl_s)
        self._leases = Leases(
            member, self._claims, holdings, recorder, handovers, vocabulary, debug
        )
        store, adapters = LoraStore(redis, member.keys), member.admission.card.adapters
        self._loads = AdapterLoads(core, holdings, store, worker, ready.epoch, adapters)
        self._outages = Outages(on_failure=self._doubt_all)
        self._started_at = time.monotonic()
        self._is_registered = False
        self._claiming = asyncio.Lock()
        self._retry: asyncio.TimerHandle | None = None  # of a claim
        self._may_plan = asyncio.Event()
        self._may_claim = asyncio.Event()
        self._may_write = asyncio.Event()

    async def run(self, stopping: asyncio.Event) -> None:
        """Serve until the drain after `stopping` or the worker's leaving, or until it is lost."""
        has_failed = True
        self._metrics.open_epoch(self._recorder.reading)
        try:
            await first_of(
                self._worker.watch(),
                self._plan(),
                self._take_results(),
                self._serve_queue(),
                self._drain_after(stopping),
            )
            has_failed = False
        finally:
            with suppress(UnavailableError, TimeoutError):  # then the leases run out instead
                async with asyncio.timeout(TIMEOUT_S / 2):
                    await self._leases.hand_back(has_failed)
            self._holdings.note_end_of_epoch()
            self._metrics.close_epoch()

    def hindrance(self) -> str | None:
        """Why it takes no requests now. Any thread may ask."""
        if not self._claims.is_accepting:
            return "The replica is draining."
        if self._outages.is_away:
            return "Redis is unavailable."
        return None if self._is_registered else "The replica has not joined the queue yet."

    async def _plan(self) -> None:
        while await next_time(self._may_plan):
            self._holdings.pass_time()
            while plan := self._core.plan():
                await self._worker.send(plan)
                if plan.transfers:  # a long prompt is offered as it begins
                    self._may_write.set()
            self._loads.collect()
            for ticket, controls in self._holdings.take_preparations():
                await self._worker.send(Prepare(self._epoch, ticket, controls))

    async def _take_results(self) -> None:
        while True:
            result = await self._worker.next_result()
            if isinstance(result, Prepared):
                self._holdings.note_prepared(result.ticket, result.error)
            elif isinstance(result, Pulled):
                self._core.batch.pulls.finish(result)
                self._recorder.count_transfer(result)
            elif isinstance(result, AdapterLoaded):
                self._loads.note_loaded(result)
            else:
                step, advanced = self._core.take_result(result)
                queued_ms = self._holdings.note_starts(step)
                self._holdings.note_tokens(step, advanced)
                self._recorder.record(step, result, queued_ms)
                self._debug.note(step, result)
            self._wake()

    async def _serve_queue(self) -> None:
        await self._outages.persist(lambda: self._member.register(self._recorder.latest()))
        self._is_registered = True
        _log.info("Replica %s serves %r.", self._member.name, self._settings.queue_name)
        intake = Intake(
            self._redis,
            self._member,
            Terms(self._core.capacity.page_size, self._settings.handover_min_tokens),
            self._claim_now,
            self._core.batch.claim_tokens,
        )
        jobs = self._write, self._claim, self._renew, intake.run, self._loads.run
        # Notices only save waiting for a renewal, and a full Redis can refuse a subscription.
        listening = Outages(on_failure=self._look_at_backlog).persist(self._listen)
        await first_of(listening, *map(self._outages.persist, jobs))

    async def _write(self) -> None:
        while await next_time(self._may_write):
            await self._leases.write()
            if self._core.batch.offers.has_withdrawn:  # so there is room, and a puller to be told
                self._may_plan.set()
                self._may_claim.set()
            if self._holdings.has_changes or self._recorder.has_unsent:
                self._may_write.set()

    async def _claim(self) -> None:
        while await next_time(self._may_claim):
            await self._claim_now(None)

    async def _claim_now(self, arrivals: Arrivals | None) -> None:
        async with self._claiming:
            if self._is_settled() and await self._leases.claim(arrivals):
                self._wake()
            elif self._core.batch.pulls.has_begun:
                self._may_plan.set()
        if delay_ms := self._claims.retry_ms:
            if self._retry:
                self._retry.cancel()
            loop = asyncio.get_running_loop()
            self._retry = loop.call_later(delay_ms / 1000, self._look_at_backlog)
        self._claims.retry_ms = 0

    async def _renew(self) -> None:
        while True:
            await self._leases.renew()
            self._outages.note_answer()
            if self._is_settled():
                await self._clear_up()
            self._look_at_backlog()  # in case an announcement was missed
            self._wake()
            await asyncio.sleep(self._settings.lease_s / _RENEWALS_PER_LEASE)

    async def _listen(self) -> None:
        makes_offers = self._settings.role == "context"
        async for notice in hear_notices(self._redis, self._member.keys, makes_offers):
            match notice:
                case BacklogGrew(priority):
                    self._look_at_backlog(priority)
                case Cancelled(request_id):
                    self._holdings.cancel(request_id)
                    self._wake()
                case OfferEnded(ticket):
                    self._core.batch.offers.withdraw(ticket)
                    self._wake()

    async def _clear_up(self) -> None:
        calm_s = min(self._outages.calm_s, time.monotonic() - self._started_at)
        self._holdings.forget_old()
        until = time.monotonic() + self._settings.lease_s / _RENEWALS_PER_LEASE
        while time.monotonic() < until:
            if not await self._member.run("reap", attendants=calm_s > _GATEWAY_RETURN_S):
                return

    async def _drain_after(self, stopping: asyncio.Event) -> None:
        await first_of(stopping.wait(), self._worker.leaving.wait())
        self._claims.is_accepting = False
        async with self._claiming:
            _log.info("Draining %d requests.", len(self._holdings.held))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_s):
                while self._holdings.held or self._core.batch.offers.held():  # noqa: ASYNC110
                    await asyncio.sleep(_DRAIN_POLL_S)

    def _is_settled(self) -> bool:
        """When Redis returns, replicas first get time to renew and restore what was theirs."""
        return self._outages.calm_s > self._settings.lease_s / 2

    def _look_at_backlog(self, priority: float = 1.0) -> None:
        self._claims.may_be_outranked |= self._core.batch.holds_lower_than(priority)
        self._may_claim.set()

    def _doubt_all(self) -> None:
        self._holdings.doubt_all()
        self._may_write.set()

    def _wake(self) -> None:
        """The core has changed. Tasks wake in this order, so the worker is served first."""
        self._may_plan.set()
        if self._recorder.queued:
            self._may_claim.set()
        self._may_write.set()
