"""How much of a sequence the cache already has, in every group of layers at once."""

from collections.abc import Iterable
from typing import NamedTuple

from headrace_protocol.replica.plan import Capacity
from headrace_scheduler.core.kv.page import Page
from headrace_scheduler.core.kv.pool import PagePool
from headrace_scheduler.core.sequence import Sequence


class Match(NamedTuple):
    length: int  # in whole pages, from the sequence's start
    pages: list[Page]  # those that it lacks, and that its next token can see


def first_in_sight(capacity: Capacity, window: int, position: int) -> int:
    """The first page, besides the sinks', that the token at `position` attends to."""
    return max(position - window + 1, 0) // capacity.page_size if window else 0


def depths_in_sight(capacity: Capacity, group: int, position: int, among: range) -> list[int]:
    first = first_in_sight(capacity, capacity.windows[group], position)
    sinks = capacity.pages_for(capacity.sink_tokens)
    return [depth for depth in among if depth < sinks or depth >= first]


def in_sight(capacity: Capacity, position: int, pages: Iterable[Page]) -> list[Page]:
    if not any(capacity.windows):
        return list(pages)
    sinks = capacity.pages_for(capacity.sink_tokens)
    firsts = [first_in_sight(capacity, window, position) for window in capacity.windows]
    return [page for page in pages if page.depth < sinks or page.depth >= firsts[page.group]]


def match_pages(capacity: Capacity, pool: PagePool, sequence: Sequence) -> Match:
    size, sinks = capacity.page_size, capacity.pages_for(capacity.sink_tokens)
    length = start = sequence.scheduled // size
    found: list[Page] = []
    enough = 0  # the length from which no window sees a missing page
    inherited = _inherited(sequence) // size
    keys, groups = (
        sequence.chain.keys(start, sequence.reusable // size),
        list(enumerate(capacity.windows)),
    )
    for depth, key in enumerate(keys, start):
        for group, window in groups:
            of_source = _of_source(sequence, group, depth) if depth < inherited else None
            if page := of_source or pool.indexes[group].pages.get(key):
                found.append(page)
            elif window and depth >= sinks:
                enough = max(enough, depth + 1 + capacity.pages_for(window - 1))
            else:
                return _seen_after(length, found, capacity)
        if depth + 1 >= enough:
            length = depth + 1
    return _seen_after(length, found, capacity)


def match_part(capacity: Capacity, pool: PagePool, sequence: Sequence) -> tuple[int, list[Page]]:
    """How many tokens of its next page can be copied, and from which page of each group."""
    chain, depth = sequence.chain, sequence.scheduled // capacity.page_size
    if (length := min(_inherited(sequence), sequence.reusable) - sequence.scheduled) > 0:
        pages = [_of_source(sequence, group, depth) for group in range(len(capacity.windows))]
        if len(sources := [p for p in pages if p and pool.may_copy(p)]) == len(pages):
            return min(length, capacity.page_size), sources
    parent, tokens = chain.key(depth), chain.content(depth, sequence.reusable)
    length, sources = capacity.page_size, []
    for index in pool.indexes:
        usable = [each for each in index.closest(parent, tokens) if pool.may_copy(each[1])]
        if not usable:
            return 0, []
        alike, source = max(usable, key=lambda each: each[0])
        length = min(length, alike)
        sources.append(source)
    return length, sources


def _inherited(sequence: Sequence) -> int:
    """How many of a fork's positions its source holds. This needs no index."""
    return min(sequence.source.scheduled, sequence.fork_length) if sequence.source else 0


def _of_source(sequence: Sequence, group: int, depth: int) -> Page | None:
    assert sequence.source
    return sequence.source.tables[group].get(depth)


def _seen_after(length: int, found: list[Page], capacity: Capacity) -> Match:
    within = (page for page in found if page.depth < length)
    return Match(length, in_sight(capacity, length * capacity.page_size, within))
