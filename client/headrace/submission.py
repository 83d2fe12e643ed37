"""Put a batch of requests in the form that the submit script takes."""

import uuid
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from headrace_protocol.errors import IdConflictError, InvalidRequestError
from headrace_protocol.queue.figures import estimate_tokens
from headrace_protocol.queue.keys import QueueKeys
from headrace_protocol.queue.lora_store import task_of
from headrace_protocol.request import MAX_REQUEST_BYTES, Request
from headrace_protocol.wire import pack

MAX_BATCH_BYTES = 256 * 2**20
_MAX_NUMBER_BYTES = 5  # of a packed token id, or of a list's length


class Entry:
    """Making one raises all that can be wrong with its request.

    A prompt's ids are most of the work, and cannot be wrong. They are packed and hashed only when
    needed, so the first requests of a large batch can run while the rest are being encoded.
    """

    def __init__(self, request: Request, keys: QueueKeys, reply_to: str | None) -> None:
        self.request = request
        self.id = request.id or uuid.uuid4().hex
        self.tenant, self.slots = request.tenant or "", request.sampling.num_slots
        self._fields = request.model_copy(update={"input_token_ids": None}).to_map()
        self._fields["id"] = self.id
        self._fields.get("lora", {}).pop("weights", None)  # they go to the store, in pieces
        if reply_to := request.reply_to or reply_to:
            self._fields["reply_to"] = reply_to
        if (token_ids := request.input_token_ids) is None:
            self.most_bytes = len(self.packed)
        else:
            rest = pack(self._fields | {"input_token_ids": None})
            self.most_bytes = len(rest) + _MAX_NUMBER_BYTES * (1 + len(token_ids))
            self._fields["input_token_ids"] = token_ids
        if self.most_bytes > MAX_REQUEST_BYTES and (size := len(self.packed)) > MAX_REQUEST_BYTES:
            raise InvalidRequestError(
                f"The request takes {size} bytes, but the limit is {MAX_REQUEST_BYTES}."
            )
        self.channel = keys.response_channel(self.id, reply_to)

    @cached_property
    def packed(self) -> bytes:
        return pack(self._fields)

    @cached_property
    def digest(self) -> str:
        return self.request.digest()

    def row(self, weights: str) -> tuple[Any, ...]:
        """For submit.lua. `weights` is the digest of those that came with it, or empty."""
        request = self.request
        indexes = pack(list(range(request.sampling.num_sequences)))
        terms = request.priority, self.tenant, request.allotted_time_ms or 0
        sizes = self.slots, indexes, estimate_tokens(request)
        adapter = task_of(request), weights
        return self.id, self.digest, self.channel, self.packed, *terms, *sizes, *adapter


class Submission:
    """`ids` has one id for each request; `entries` leaves out the repeats.

    `reply_to` is for the requests that name no channel themselves.
    """

    def __init__(
        self, requests: Iterable[Request], keys: QueueKeys, reply_to: str | None = None
    ) -> None:
        entries = [Entry(request, keys, reply_to) for request in requests]
        self.ids = [entry.id for entry in entries]
        self.made_up_ids = [entry.id for entry in entries if not entry.request.id]
        self.entries = _distinct(entries)
        loras = ((entry.id, entry.request.lora) for entry in entries)
        self.with_weights = {id: lora for id, lora in loras if lora and lora.weights}
        if sum(entry.most_bytes for entry in self.entries) > MAX_BATCH_BYTES:
            _check_size(self.entries)


def _check_size(entries: list[Entry]) -> None:
    if (size := sum(len(entry.packed) for entry in entries)) > MAX_BATCH_BYTES:
        raise InvalidRequestError(
            f"The batch takes {size} bytes, but the limit is {MAX_BATCH_BYTES}; split it."
        )


def _distinct(entries: list[Entry]) -> list[Entry]:
    by_id: dict[str, Entry] = {}
    for entry in entries:
        first = by_id.setdefault(entry.id, entry)
        if first is not entry and first.digest != entry.digest:
            raise IdConflictError(f"id: two different requests in the batch have {entry.id!r}.")
    return list(by_id.values())
