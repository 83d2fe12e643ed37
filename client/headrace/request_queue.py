"""What a client asks of one model's queue in Redis."""

import asyncio
import uuid
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError
from redis.asyncio import Redis

from headrace.submission import Entry, Submission
from headrace_protocol.errors import IdConflictError, QueueFullError, UnknownRequestError
from headrace_protocol.queue.connection import explaining_failures
from headrace_protocol.queue.figures import read_queue_stats
from headrace_protocol.queue.keys import QueueKeys
from headrace_protocol.queue.lora_store import LoraStore
from headrace_protocol.queue.scripts import QueueScripts, split_for_redis
from headrace_protocol.request import RequestId
from headrace_protocol.response import Response, Stage
from headrace_protocol.stats import QueueStats
from headrace_protocol.wire import check_format, unpack

# Keeps one read from holding Redis for long.
MAX_RESPONSES_PER_READ = 2048
_FALLBACK_TTL_MS = 3_600_000  # until a scheduler has stored its own
_INTAKE_WAITS_S = (0.01, 0.04, 0.15, 0.3)
_REQUEST_ID: TypeAdapter[str] = TypeAdapter(RequestId)


@dataclass
class Progress:
    """A request at one instant, with the part of its log that was read."""

    stage: Stage
    channel: str
    log_length: int
    responses: list[Response]

    @property
    def is_final(self) -> bool:
        return self.stage == "generation_complete"


class RequestQueue:
    """Every call raises UnavailableError if Redis fails."""

    def __init__(self, redis: Redis, name: str) -> None:
        self.keys = QueueKeys(name)
        self.adapters = LoraStore(redis, self.keys)
        self._redis = redis
        self._scripts = QueueScripts(redis, self.keys)

    async def submit(self, submission: Submission, attendant: str | None = None) -> set[str]:
        """Queue all of a batch or none. Returns the ids that the queue already had.

        If `attendant` stops running the script `attend`, the requests are cancelled.
        """
        entries, repeated = submission.entries, set[str]()
        weights = await self.adapters.keep_all(submission.with_weights)
        call = partial(self._submit, batch=uuid.uuid4().hex, attendant=attendant or "")
        if len(list(split_for_redis(entries, _size))) > 1:
            named = (each for each in entries if each.request.id)  # no other id can be taken
            for trial in split_for_redis((each.id, each.digest) for each in named):
                repeated |= await call(requests=trial, is_trial=True)
            entries = [each for each in entries if each.id not in repeated]
        later = _count_by_tenant(entries)
        for part in split_for_redis(entries, _size):
            later -= _count_by_tenant(part)
            rows = [each.row(weights.get(each.id, "")) for each in part]
            repeated |= await call(requests=rows, later=later)
        return repeated

    async def _submit(self, **arguments: Any) -> set[str]:
        outcome, *details = await self._scripts.run("submit", **arguments)
        if outcome == b"conflict":
            raise IdConflictError(f"id: a different request already has {details[0].decode()!r}.")
        if outcome == b"full":
            queued, limit, wanted, tenant = details
            whose = f"The queue of {tenant.decode()}" if tenant else "The queue"
            raise QueueFullError(
                f"{whose} holds {queued} requests, and {wanted} more would "
                f"pass its limit of {limit}; try again later."
            )
        return {request_id.decode() for request_id in details[0]}

    async def cancel(self, request_id: str) -> bool:
        """Returns whether there is such a request."""
        return _is_id(request_id) and bool(await self._scripts.run("cancel", id=request_id))

    async def attend(self, attendant: str, ttl_s: float, held: int = 0, held_s: float = 0) -> None:
        """Keep the attendant's requests from being cancelled for this much longer.

        `held` more count as queued meanwhile, of which the first has waited `held_s`.
        """
        times = {"ttl_ms": round(ttl_s * 1000), "held_ms": round(held_s * 1000)}
        await self._scripts.run("attend", attendant=attendant, held=held, **times)

    async def remember_first(self, name: str, value: str) -> str:
        """The first value given under this name. It is kept for as long as a log is."""
        key = self.keys.idempotency_key(name)
        with explaining_failures():
            ttl_ms = await self._redis.hget(self.keys.model, "log_ttl_ms") or _FALLBACK_TTL_MS
            first: Any = await self._redis.set(key, value, px=int(ttl_ms), nx=True, get=True)
        return str(first.decode()) if first else value

    async def store(
        self, request_id: str, tenant: str | None, response: bytes, ttl_s: float, max_bytes: int
    ) -> bool:
        """Keep a gateway's response beside its request. Returns whether there is such a request."""
        limits = {"tenant": tenant or "", "ttl_ms": round(ttl_s * 1000), "max_bytes": max_bytes}
        return bool(await self._scripts.run("store", id=request_id, response=response, **limits))

    async def read_stored(self, request_id: str) -> bytes | None:
        with explaining_failures():
            response: Any = await self._redis.get(self.keys.response(request_id))
        return bytes(response) if response else None

    async def unstore(self, request_id: str, tenant: str | None) -> None:
        await self._scripts.run("unstore", id=request_id, tenant=tenant or "")

    async def stats(self) -> QueueStats:
        return await read_queue_stats(self._scripts)

    async def read(
        self, places: list[tuple[str, int]], max_responses: int = MAX_RESPONSES_PER_READ
    ) -> list[Progress | None]:
        """Read on from each (id, offset). A long log takes several reads; None is no request."""
        found = await self._scripts.run("read", requests=places, max_responses=max_responses)
        return [_progress(*fields) if fields else None for fields in found]

    async def read_all(self, request_id: str, progress: Progress) -> Progress:
        """Fill in every response that a request had when it was found."""
        while len(progress.responses) < progress.log_length:
            [more] = await self.read([(request_id, len(progress.responses))])
            if more is None or not more.responses:
                raise unknown_request(request_id)
            progress.responses += more.responses[: progress.log_length - len(progress.responses)]
        return progress

    async def find(self, request_id: str) -> Progress:
        """A request without its responses. Raises UnknownRequestError."""
        if not _is_id(request_id):
            raise unknown_request(request_id)
        # After a bare XADD, a request has no record until a scheduler has read its entry.
        for wait_s in (*_INTAKE_WAITS_S, 0):
            with explaining_failures():
                may_be_in_intake = await self._redis.xlen(self.keys.requests) > 0
            [progress] = await self.read([(request_id, 0)], max_responses=0)
            if progress:
                return progress
            if not may_be_in_intake:
                break
            await asyncio.sleep(wait_s)
        raise unknown_request(request_id)


def unknown_request(request_id: str) -> UnknownRequestError:
    return UnknownRequestError(f"No request has the id {request_id[:128]!r}, or its log expired.")


def _count_by_tenant(entries: list[Entry]) -> Counter[str]:
    return Counter(each.tenant for each in entries for _ in range(each.slots))


def _size(entry: Entry) -> int:
    return entry.most_bytes


def _is_id(text: str) -> bool:
    try:
        _REQUEST_ID.validate_python(text)
    except ValidationError:
        return False
    return True


def _progress(
    version: int, stage: Any, channel: bytes, log_length: int, log: list[bytes]
) -> Progress:
    check_format(version, "The request's record")
    responses = [Response.model_validate(unpack(packed)) for packed in log]
    return Progress(stage.decode(), channel.decode(), log_length, responses)
