"""One request's tokens, and how far the worker has been asked to take them."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from headrace_protocol.admitted import AdmittedRequest
from headrace_protocol.replica.plan import ContextOutput, TokenOutput
from headrace_protocol.replica.transfers import Offer, Pulled
from headrace_protocol.response import FinishReason
from headrace_protocol.retention import Retention
from headrace_scheduler.core.group import Group
from headrace_scheduler.core.kv.counts import PageCounts
from headrace_scheduler.core.kv.page import Page
from headrace_scheduler.core.kv.prefix import Chain
from headrace_scheduler.core.resource import Resource


@dataclass(eq=False, slots=True)
class Sequence:
    id: str
    request: AdmittedRequest
    tokens: list[int]  # the prompt, then every confirmed token
    deadline: float | None = None
    index: int = 0  # among its request's
    finish_reason: FinishReason | None = None
    error: str = ""  # why the worker could not go on with it
    is_prepared: bool = True  # else its grammar is still being compiled
    outputs: list[TokenOutput] = field(default_factory=list)  # of the last tokens, until taken
    context: list[ContextOutput] = field(default_factory=list)
    context_end: int = -1  # how far `context` reaches, while more is wanted
    wants_encoder_output: bool = False  # until a plan asks for it
    encoder_output: bytes = b""  # until taken
    source: "Sequence | None" = None  # it forks from this one, after this many tokens:
    fork_length: int = 0
    group: Group | None = None
    slots: int = 1  # more, while it keeps slots for the beams that will fork from it
    score: float = 0  # of a beam
    has_reported: bool = False  # a beam that waits for the others of its step
    paused: bool = False
    num_pauses: int = 0
    paused_state: tuple[int, Page] | None = None  # of a recurrent model, and how much it has read
    cached_tokens: int = 0  # reused before any pause
    counts: PageCounts = field(default_factory=PageCounts)
    num_drafts: int = 0
    num_accepted_drafts: int = 0

    # With pools:
    is_prompt_only: bool = False  # another replica goes on after its first token
    has_left: bool = False  # it has got that far
    is_offered: bool = False  # its prompt's KV is, under this ticket once it has begun:
    ticket: str = ""
    offer: Offer | None = None  # of its prompt's KV by another replica, until it starts
    pulled: Pulled | None = None

    # While it holds a slot:
    slot: int | None = None
    generation: int = 0
    # Positions whose KV some plan writes. It runs ahead of `tokens`. While the sequence decodes,
    # `Decodes` counts on, and this is brought up to date at each page, by `note_position`.
    scheduled: int = 0
    planned_at: float = 0  # when it last had a turn at a step's prompt tokens
    tables: list[dict[int, Page]] = field(default_factory=list)  # for each group, by index
    reserved_pages: int = 0
    reserved_tokens: int = 0  # up to here its tables only grow, within that reservation
    onload_step: int = -1  # the last plan that onloads a page of its own

    max_length: int = field(init=False)
    # Once a scheduler has it:
    rank: tuple[float, int, int] = field(init=False)  # the lowest goes first
    chain: Chain = field(init=False)
    resources: list[Resource] = field(init=False)  # those that concern it

    def __post_init__(self) -> None:
        self.max_length = len(self.request.prompt) + self.request.max_tokens

    @property
    def priority(self) -> float:
        return self.request.priority

    @property
    def unplanned(self) -> int:
        return len(self.tokens) - self.scheduled

    def confirm(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.request.end_ids:
            self.finish_reason = "end_id"
        elif self.request.stop_words and self.request.ends_with_stop_words(self.tokens):
            self.finish_reason = "stop_words"
        elif len(self.tokens) == self.max_length:
            self.has_left = self.is_prompt_only
            self.finish_reason = None if self.has_left else "length"

    def note_position(self, position: int, draft_depth: int) -> None:
        """Of its next decode. Drafts that were accepted reach their own cells a step later."""
        self.scheduled = max(self.scheduled, min(position, self.max_length - 1) - draft_depth)

    def figures(self) -> dict[str, Any]:
        """As a request's stats and metrics name them."""
        return self.counts.as_fields() | {
            "num_draft_tokens": self.num_drafts,
            "num_accepted_draft_tokens": self.num_accepted_drafts,
        }

    def stop_after_prompt(self) -> None:
        self.is_prompt_only, self.max_length, self.slots = True, len(self.tokens) + 1, 1

    def take_context(self, output: ContextOutput) -> None:
        self.context.append(output)
        end = output.start + output.length
        self.context_end = end if end < len(self.request.prompt) else -1
        if not self.request.max_tokens:
            self.finish_reason = "length"

    @property
    def reusable(self) -> int:
        """The positions that may come from the cache. Only computing one gives its logits."""
        return len(self.tokens) - 1 if self.context_end < 0 else self.context_end

    def retention(self, depth: int) -> Retention | None:
        """What the request asks for the page at this index."""
        if not (config := self.request.kv_cache_retention):
            return None
        start = depth * self.chain.page_size
        return config.of_tokens(start, start + self.chain.page_size, len(self.request.prompt))

    def random_key(self) -> int:
        """Spreads the seed over 64 bits, so that seeds 1, 2, 3 and forks are unrelated."""
        seed = self.request.seed.to_bytes(8, "little")
        digest = hashlib.blake2b(seed, digest_size=8, person=b"sample/%d" % self.index).digest()
        return int.from_bytes(digest, "little", signed=True)
