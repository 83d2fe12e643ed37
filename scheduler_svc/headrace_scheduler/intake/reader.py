"""Move entries from the public intake stream into the backlog."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from headrace_protocol.queue.connection import explaining_failures
from headrace_protocol.queue.keys import INTAKE_GROUP
from headrace_protocol.queue.lora_store import LoraStore
from headrace_protocol.queue.scripts import split_for_redis
from headrace_protocol.service.request_log import log_request
from headrace_scheduler.intake.entries import Item, Terms, read_entry
from headrace_scheduler.intake.task_entries import settle_tasks
from headrace_scheduler.leasing.claims import Arrivals
from headrace_scheduler.membership import Membership

Entries = list[tuple[bytes, dict[bytes, bytes]]]

_BATCH = 32  # small, so that the first of a large batch start while the rest are read
_PER_CALL = 16  # admitting a request takes Redis twice as long as submitting one
# An entry that was read this long ago, and is still there, belongs to a scheduler that has died.
_ABANDONED_MS = 2000
# A thread holds the GIL for 5 ms at a time, and each call of the loop waits for that. So an entry
# is read on the loop if that takes about a turn: a short text, or many more token ids.
_TURN_S = 0.001
_INLINE_BYTES, _INLINE_ID_BYTES = 4096, 32_768
_TEXT_FIELDS = b"prompt", b"messages", b"bad_words"
# Entries are told apart by age alone, so every scheduler reads under one name.
_CONSUMER = "scheduler"


class Intake:
    def __init__(
        self,
        redis: Redis,
        member: Membership,
        terms: Terms,
        claim: Callable[[Arrivals], Awaitable[None]],
        claim_tokens: int,
    ) -> None:
        self._redis = redis
        self._member = member
        self._keys = member.keys
        self._terms = terms
        self._claim = claim
        self._claim_tokens = claim_tokens
        self._store = LoraStore(redis, member.keys)
        self._last_line = b""

    async def run(self) -> None:
        with explaining_failures():
            while True:
                try:
                    await self._take_abandoned()
                    until = time.monotonic() + _ABANDONED_MS / 1000
                    while time.monotonic() < until:
                        await self._take_new()
                except ResponseError as error:
                    if "NOGROUP" not in str(error):
                        raise
                    await self._member.run("open")

    async def _take_new(self) -> None:
        streams: Any = await self._redis.xreadgroup(
            INTAKE_GROUP, _CONSUMER, {self._keys.requests: ">"}, _BATCH, block=_ABANDONED_MS // 2
        )
        for _, entries in streams:
            await self._admit(entries)

    async def _take_abandoned(self) -> None:
        cursor = b"0-0"
        while True:
            cursor, entries, _ = await self._redis.xautoclaim(
                self._keys.requests, INTAKE_GROUP, _CONSUMER, _ABANDONED_MS, cursor, _BATCH
            )
            await self._admit(entries)
            if cursor == b"0-0":
                return

    async def _admit(self, entries: Entries) -> None:
        """These, and then any that are further back in the stream but more urgent.

        Other tenants get one turn too, so that a flood does not keep them out of the backlog.
        """
        turn = {"last_line": self._last_line}
        while entries:
            overtaking: list[Any] = []
            async for items in self._read(entries):
                parts = list(split_for_redis(await self._settle(items), _size, _PER_CALL))
                for part in parts:
                    arrivals = Arrivals({"entries": part, **turn})
                    if part is parts[-1] and not overtaking:
                        await self._claim(arrivals)
                        await asyncio.sleep(0)  # a plan goes out before more is read
                    found, line = arrivals.reply or await self._member.run(
                        "admit", **arrivals.arguments
                    )
                    overtaking += found
                    if turn:
                        self._last_line, turn = line, {}
            entries = [
                (entry_id, dict(zip(words[::2], words[1::2], strict=True)))
                for entry_id, words in overtaking
            ]

    async def _read(self, entries: Entries) -> AsyncIterator[list[Item]]:
        """In runs with as much prompt as an idle replica claims, which need not await the rest."""
        against = self._keys, self._member.admission, self._terms
        items, tokens, turn_ends = [], 0, time.monotonic() + _TURN_S
        for entry_id, fields in entries:
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN_S
            read = partial(read_entry, entry_id.decode(), fields, *against)
            items.append(read() if _is_quick(fields) else await asyncio.to_thread(read))
            tokens += items[-1].get("prompt_tokens", 0)
            if tokens >= self._claim_tokens:
                yield items
                items, tokens = [], 0
        yield items

    async def _settle(self, items: list[Item]) -> list[Item]:
        items = await settle_tasks(items, self._store, self._member.admission, self._terms)
        for item in (each for each in items if "error" in each):
            log_request(item["id"], "refused", model=self._keys.name, outcome=item["error"]["code"])
        return items


def _size(item: Item) -> int:
    return len(item.get("body", b""))


def _is_quick(fields: dict[bytes, bytes]) -> bool:
    """However short it is, a grammar may take long to translate."""
    size = sum(map(len, fields.values()))
    if size >= _INLINE_ID_BYTES or any(b"guided_" in each for each in fields.values()):
        return False
    packed = fields.get(b"request")
    return size < _INLINE_BYTES or not (packed is None or any(e in packed for e in _TEXT_FIELDS))
