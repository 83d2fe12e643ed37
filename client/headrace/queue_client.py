"""One connection to one model's queue, shared by any number of readers."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager

from redis.asyncio import Redis

from headrace.canceller import Canceller
from headrace.inbox import Inbox
from headrace.receiver import Receiver
from headrace.request_queue import Progress, RequestQueue
from headrace.submission import Submission
from headrace.subscription import GRACE_S, Listener, Subscription
from headrace_protocol.errors import HeadraceError, UnavailableError, UnknownRequestError
from headrace_protocol.queue.connection import TIMEOUT_S
from headrace_protocol.request import Request
from headrace_protocol.service.waiting import cancel_all

_FIND_INTERVAL_S = 0.25

logger = logging.getLogger(__name__)


class QueueClient:
    """The executors and the gateway are built on this. Use it inside `running`."""

    def __init__(self, redis: Redis, name: str) -> None:
        self.redis = redis
        self.queue = RequestQueue(redis, name)
        self._reply_channel = self.queue.keys.reply_channel(uuid.uuid4().hex)
        self._subscription = Subscription(redis)
        self._canceller = Canceller(self.queue)
        self.receiver = Receiver(self.queue, self._subscription, self._reply_channel)

    @asynccontextmanager
    async def running(self, listeners: Mapping[str, Listener] | None = None) -> AsyncIterator[None]:
        """Receive responses, and the messages of the channels in `listeners`."""
        for channel, listener in (listeners or {}).items():
            self._subscription.add(channel, listener)
        jobs = [self._subscription.run, self._canceller.run]
        jobs += [self.receiver.mend_gaps, self.receiver.check_silences]
        tasks = [asyncio.create_task(job()) for job in jobs]
        for task in tasks:
            task.add_done_callback(self._fail_if_crashed)
        try:
            await self._wait_until_subscribed()
            yield
        finally:
            self.receiver.fail_all(UnavailableError("The client closed before the request ended."))
            await cancel_all(tasks)
            await self._canceller.try_once_more()

    async def submit(
        self, submission: Submission, attendant: str | None = None, cancel_on_failure: bool = False
    ) -> set[str]:
        """Queue all of a batch or none. Returns the ids that the queue already had.

        A failure may leave the batch stored. Then the requests whose ids the caller never learns
        are cancelled, or all of them with `cancel_on_failure`.
        """
        self._canceller.spare(submission.ids)
        try:
            return await self.queue.submit(submission, attendant)
        except (UnavailableError, asyncio.CancelledError):
            unwanted = submission.ids if cancel_on_failure else submission.made_up_ids
            self._canceller.cancel_soon(unwanted)
            raise

    async def enqueue(
        self,
        requests: Iterable[Request],
        inbox: Inbox,
        attendant: str | None = None,
        cancel_on_failure: bool = False,
    ) -> list[str]:
        """Queue all of the requests or none, and send their responses to the inbox.

        Those of an `attendant` last no longer than it does, nor outlast a failure here.
        """
        submission = Submission(requests, self.queue.keys, self._reply_channel)
        # Cursors open first, because a response can arrive before the script's own reply.
        cursors = [
            self.receiver.open(entry.id, entry.channel, inbox)
            for entry in submission.entries
            if entry.id not in inbox
        ]
        try:
            repeated = await self.submit(
                submission, attendant, cancel_on_failure or bool(attendant)
            )
        except BaseException:
            for cursor in cursors:
                self.receiver.close(cursor)
                inbox.take(cursor.request_id)
            raise
        for cursor in cursors:
            is_heard_from_start = cursor.channel == self._reply_channel
            self.receiver.confirm(cursor, cursor.request_id in repeated or not is_heard_from_start)
        return submission.ids

    async def find(self, request_id: str, was_seen: bool = False) -> Progress:
        """As the queue's `find`, but waits for a request that Redis may have lost in a restart.

        A new client knows of no restart, so it waits only if the request `was_seen` before.
        """
        give_up_at = time.monotonic() + GRACE_S
        while True:
            try:
                return await self.queue.find(request_id)
            except UnknownRequestError:
                is_suspect = was_seen or self._subscription.has_failed
                is_over = self._subscription.is_settled() or time.monotonic() >= give_up_at
                if is_over or not is_suspect:
                    raise
            await asyncio.sleep(_FIND_INTERVAL_S)

    async def follow(self, request_id: str, offset: int, inbox: Inbox) -> None:
        """Send anybody's request to the inbox, from `offset` on. Raises UnknownRequestError."""
        progress = await self.find(request_id, was_seen=offset > 0)
        cursor = self.receiver.open(request_id, progress.channel, inbox, offset)
        self.receiver.confirm(cursor, may_be_behind=True)

    def unfollow(self, inbox: Inbox) -> None:
        """Stop receiving the inbox's requests, which run on."""
        for cursor in list(inbox.cursors.values()):
            self.receiver.close(cursor)

    def abandon(self, inbox: Inbox) -> None:
        """Stop receiving the inbox's requests, and cancel them as soon as Redis can be reached."""
        self._canceller.cancel_soon(inbox.cursors)
        self.unfollow(inbox)

    def _fail_if_crashed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            logger.error("The client stopped receiving.", exc_info=task.exception())
            self.receiver.fail_all(HeadraceError("The client stopped receiving; see its log."))

    async def _wait_until_subscribed(self) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await self._subscription.connected.wait()
        except TimeoutError:
            raise UnavailableError("Redis is unavailable: it accepts no subscription.") from None
