"""Each sequence's page tables: what it is promised, what it reuses, and what it leaves behind."""

from array import array
from itertools import takewhile
from operator import attrgetter

from headrace_protocol.replica.plan import Capacity, Int32s, PageMoves
from headrace_protocol.stats import KvCacheStats
from headrace_scheduler.core.kv.changes import Changes
from headrace_scheduler.core.kv.counts import PageCounts
from headrace_scheduler.core.kv.match import (
    Match,
    depths_in_sight,
    first_in_sight,
    in_sight,
    match_pages,
    match_part,
)
from headrace_scheduler.core.kv.page import Page
from headrace_scheduler.core.kv.pool import PagePool
from headrace_scheduler.core.kv.prefix import TOKEN_BYTES, child_key
from headrace_scheduler.core.policy import Policy
from headrace_scheduler.core.sequence import Sequence

_ONLOAD_STEP = attrgetter("onload_step")


class KvCache:
    """A sequence reserves pages before it takes them, so taking one never fails.

    A page that several use is counted once. In a windowed group it is counted for each, since a
    user that moves on needs another page whether or not the others let go of this one.
    """

    def __init__(self, capacity: Capacity, policy: Policy) -> None:
        self.changes = Changes(capacity, policy.kv_event_buffer)
        self.pool = PagePool(capacity, policy.offload_min_priority, self.changes)
        self.unreserved = capacity.pages
        self.growth = len(capacity.windows)  # the pages that one more token may take
        self._capacity = capacity
        self._reuses = policy.prefix_reuse
        self._reuses_parts = policy.prefix_reuse and policy.partial_reuse
        self._totals = PageCounts()
        self._new_pages = array("i")

    def match(self, sequence: Sequence) -> Match:
        may_match = self._reuses or sequence.source
        return match_pages(self._capacity, self.pool, sequence) if may_match else Match(0, [])

    def pages_to_start(self, tokens: int, match: Match) -> int:
        return self._capacity.pages_to_run(tokens) - _count_shared(match.pages)

    def start(self, sequence: Sequence, tokens: int) -> None:
        """Reserve for this many tokens. `reuse` must follow, and gives back what is shared."""
        sequence.tables = [{} for _ in self._capacity.windows]
        self._set_reserved(sequence, self._capacity.pages_to_run(tokens))

    def reserve_to_decode(self, sequence: Sequence, tokens: int) -> bool:
        self._leave_behind(sequence, sequence.scheduled)
        pages = self._capacity.pages_to_run(tokens, chunk=1)
        if pages - sequence.reserved_pages > self.unreserved:
            return False
        self._set_reserved(sequence, pages)
        sequence.reserved_tokens = 0 if any(self._capacity.windows) else tokens
        return True

    def reuse(self, sequence: Sequence, match: Match) -> None:
        """Move the sequence past all that is cached. At most once in a plan."""
        size, before = self._capacity.page_size, sequence.scheduled
        if match.length * size > before:
            self._take_over(sequence, match)
        else:
            self._leave_behind(sequence, before)
        if (self._reuses_parts or sequence.source) and sequence.scheduled % size == 0:
            self._copy_part(sequence)
        if not sequence.num_pauses:
            sequence.cached_tokens += sequence.scheduled - before

    def make_landing(self, holder: Sequence, match: Match) -> Int32s:
        """Take what is cached of a prompt, and return new pages for the rest, for a Pull."""
        capacity, pages = self._capacity, array("i")
        # Only what it will see: a page that one plan onloaded and let go could be offloaded unread.
        self._take_over(
            holder, Match(match.length, in_sight(capacity, holder.reusable, match.pages))
        )
        holder.cached_tokens = holder.scheduled
        lacking = range(match.length, capacity.pages_for(holder.reusable))
        for group, table in enumerate(holder.tables):
            depths = depths_in_sight(capacity, group, holder.reusable, lacking)
            self.pool.make_room(len(depths))
            for depth in depths:
                table[depth] = page = self.pool.take(group)
                page.depth = depth
                pages.extend((group, depth, page.number))
        holder.counts.new += len(pages) // 3
        self._totals.new += len(pages) // 3
        return pages

    def land(self, holder: Sequence) -> None:
        """Its new pages have been filled."""
        holder.scheduled = holder.reusable
        for table in holder.tables:
            for depth, page in table.items():
                if depth < holder.scheduled // self._capacity.page_size:
                    self._store(holder, depth, page)

    def adopt(self, sequence: Sequence, holder: Sequence) -> None:
        """In place of `reuse`, go on from where a holder has got to."""
        for table in holder.tables:
            for depth, page in table.items():
                self._enter(sequence, depth, page)
        sequence.scheduled, sequence.onload_step = holder.scheduled, holder.onload_step
        sequence.counts, sequence.cached_tokens = holder.counts, holder.cached_tokens
        self._set_reserved(holder, 0)

    def is_loading(self, sequence: Sequence) -> bool:
        return sequence.onload_step > self.pool.onloaded_step

    def cut(self, sequence: Sequence, length: int) -> int:
        """How much of a chunk of this length is to be read now."""
        return length

    def add_chunk(self, sequence: Sequence, length: int) -> None:
        size, start = self._capacity.page_size, sequence.scheduled
        self.pool.await_onloads(sequence.onload_step)
        depths = range(self._capacity.pages_for(start), self._capacity.pages_for(start + length))
        missed = self.grow([(sequence, depth) for depth in depths])
        sequence.counts.missed += missed
        self._totals.missed += missed
        sequence.scheduled += length
        for table in sequence.tables:
            for depth in range(start // size, self._capacity.pages_for(sequence.scheduled)):
                table[depth].written_step = self.pool.step
                if depth < sequence.scheduled // size:
                    self._store(sequence, depth, table[depth])

    def grow(self, places: list[tuple[Sequence, int]]) -> int:
        """Take a new page for each index, in each of its sequence's tables. Returns how many."""
        groups = range(len(self._capacity.windows))
        self.pool.make_room(taken := len(places) * len(groups))
        for sequence, depth in places:
            sequence.counts.new += len(groups)
            for group in groups:
                self._enter(sequence, depth, self.pool.take(group))
        self._totals.new += taken
        return taken

    def release(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            for depth, page in table.items():
                if not page.key:
                    self._store(sequence, depth, page)
            for page in reversed(table.values()):  # so that the first are the last to go
                self._let_go(page)
        self._set_reserved(sequence, 0)
        sequence.tables, sequence.onload_step = [], -1
        sequence.scheduled = sequence.reserved_tokens = 0

    def late_owner(self, slot: int, generation: int) -> Sequence | None:
        """Who takes a token that was sampled for an occupant that has since left its slot."""
        return None

    def end_plan(self) -> tuple[Int32s, PageMoves | None]:
        new_pages, self._new_pages = self._new_pages, array("i")
        return new_pages, self.pool.end_plan()

    def stats(self) -> KvCacheStats:
        capacity, (device, host) = self._capacity, self.pool.tiers
        on_device = capacity.pages, len(device.empty), device.num_idle
        on_host = capacity.host_pages, host.num_idle
        return self._totals.as_cache_stats(capacity.page_size, *on_device, *on_host)

    def _take_over(self, sequence: Sequence, match: Match) -> None:
        size = self._capacity.page_size
        for table in sequence.tables:
            if unfinished := table.pop(sequence.scheduled // size, None):
                self._let_go(unfinished)
        sequence.scheduled -= sequence.scheduled % size
        self._leave_behind(sequence, match.length * size)
        self.unreserved += _count_shared(match.pages)
        self.pool.acquire(match.pages)
        for page in match.pages:
            self._enter(sequence, page.depth, page)
        for page in match.pages if sequence.request.kv_cache_retention else ():
            self._retain(sequence, page)
        sequence.onload_step = max([sequence.onload_step, *map(_ONLOAD_STEP, match.pages)])
        sequence.scheduled = match.length * size
        sequence.counts.reused += len(match.pages)
        self._totals.reused += len(match.pages)

    def _copy_part(self, sequence: Sequence) -> None:
        length, sources = match_part(self._capacity, self.pool, sequence)
        # A copy moves the windows on, but a page that this plan onloads cannot be let go in it.
        is_onloading = sequence.onload_step == self.pool.step and any(self._capacity.windows)
        if not length or is_onloading:
            return
        depth = sequence.scheduled // self._capacity.page_size
        for page in self.pool.copy(sources):
            self._enter(sequence, depth, page)
        sequence.scheduled += length
        self._leave_behind(sequence, sequence.scheduled)
        sequence.counts.new += len(sources)
        self._totals.new += len(sources)

    def _leave_behind(self, sequence: Sequence, position: int) -> None:
        """Give back the pages that have passed out of the windows of the token at `position`."""
        capacity = self._capacity
        for table, window in zip(sequence.tables, capacity.windows, strict=True):
            if not window:
                continue
            end = min(
                first_in_sight(capacity, window, position), capacity.pages_for(sequence.scheduled)
            )
            behind = reversed(range(capacity.pages_for(capacity.sink_tokens), end))
            for depth in reversed(list(takewhile(table.__contains__, behind))):
                self._store(sequence, depth, table[depth])
                self._let_go(table.pop(depth))

    def _enter(self, sequence: Sequence, depth: int, page: Page) -> None:
        sequence.tables[page.group][depth], page.depth = page, depth
        if sequence.slot is not None:
            row = page.group * self._capacity.slots + sequence.slot
            self._new_pages.extend((row, depth, page.number))

    def _store(self, sequence: Sequence, depth: int, page: Page) -> None:
        """Index a page for the tokens that are both known and planned, unless another has them."""
        if page.key or not self._reuses:
            return
        chain, index = sequence.chain, self.pool.indexes[page.group]
        tokens = chain.content(depth, sequence.scheduled)
        is_full = len(tokens) == self._capacity.page_size * TOKEN_BYTES
        if not (is_full or (tokens and self._reuses_parts)):
            return
        parent = chain.key(depth)
        key = chain.key(depth + 1) if is_full else child_key(parent, tokens)
        if twin := index.pages.get(key):
            self._retain(sequence, twin)
        elif is_full or not index.has_longer(parent, tokens):
            page.key, page.parent, page.tokens = key, parent, tokens
            page.adapter = adapter.digest if (adapter := sequence.request.adapter) else None
            if retention := sequence.retention(depth):
                page.priority, page.duration_s = retention
            self.pool.index(page)

    def _retain(self, sequence: Sequence, page: Page) -> None:
        if page.key and (retention := sequence.retention(page.depth)):
            self.pool.retain(page, retention)

    def _let_go(self, page: Page) -> None:
        self.pool.release(page)
        if page.users and not page.is_windowed:
            self.unreserved -= 1

    def _set_reserved(self, sequence: Sequence, pages: int) -> None:
        self.unreserved -= pages - sequence.reserved_pages
        sequence.reserved_pages = pages


def _count_shared(pages: list[Page]) -> int:
    return sum(1 for page in pages if page.users and not page.is_windowed)
