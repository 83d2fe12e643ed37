"""Pull this rank's part of an offer from whichever ranks hold it, as they write its layers."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from headrace_protocol.replica.transfers import KvSource, Pull
from headrace_protocol.wire import unpack
from headrace_worker.models.decoder import KvShare
from headrace_worker.transfer.nixl_agents import NixlReader
from headrace_worker.transfer.pages import Block, Geometry, Pages
from headrace_worker.transfer.source_link import SourceLink, TransferError

_BLOCK_BYTES = 2**24  # so that each read is short beside the limit on silence
Tables = defaultdict[int, dict[int, int]]  # pages, by group and depth


class Part(NamedTuple):
    """What is to come from one source, in the whole model's numbers."""

    source: KvSource
    layers: range
    heads: range


def choose_parts(share: KvShare, sources: list[KvSource]) -> list[Part]:
    """Of sources that hold the same, the first serves."""
    parts: dict[tuple[range, range], Part] = {}
    for each in sources:
        layers = _overlap(share.layers, each.first_layer, each.end_layer)
        heads = _overlap(share.heads, each.first_head, each.end_head)
        if layers and heads:
            parts.setdefault((layers, heads), Part(each, layers, heads))
    found = sum(len(layers) * len(heads) for layers, heads in parts)
    if found != len(share.layers) * len(share.heads):
        raise TransferError("the offer's ranks do not hold the whole model")
    return list(parts.values())


async def all_bytes(reads: Iterable[Awaitable[int]]) -> int:
    """It raises a failure only once every read is over."""
    total = 0
    for outcome in await asyncio.gather(*reads, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        total += outcome
    return total


class Puller:
    def __init__(
        self,
        pages: Pages,
        share: KvShare,
        connect: Callable[[str], SourceLink],
        nixl: NixlReader | None,
        requires_nixl: bool,
    ) -> None:
        self.is_stopping = False
        self._pages = pages
        self._share = share
        self._connect = connect
        self._nixl = nixl
        self._requires_nixl = requires_nixl
        self._watches: dict[bytes, asyncio.Task[None]] = {}  # of sources, by NIXL's metadata

    async def pull(self, pull: Pull) -> int:
        """Returns the bytes. Even if it raises, it has stopped writing."""
        parts = choose_parts(self._share, pull.offer.sources)
        ours = _add_triples(defaultdict(dict), pull.pages.tolist())
        return await all_bytes(self._pull_part(pull.offer.ticket, part, ours) for part in parts)

    async def _pull_part(self, ticket: str, part: Part, ours: Tables) -> int:
        own, total = self._pages.geometry, 0
        with closing(self._connect(part.source.address)) as link:
            fields, metadata = unpack(await link.ask("describe", ticket))
            self._check(source := Geometry(*fields), metadata)
            if self._nixl and metadata and metadata not in self._watches:
                watch = self._watch(self._nixl, part.source.address, metadata)
                self._watches[metadata] = asyncio.create_task(watch)
            async for theirs, block in self._written(link, ticket, part, source, ours):
                if self._nixl and metadata:
                    await self._nixl.read(metadata, source, theirs, block)
                else:
                    self._pages.write(block, await link.ask("read", ticket, *theirs))
                total += own.num_bytes(block)
            # Had the offer ended meanwhile, another request might have overwritten its pages.
            await link.ask("confirm", ticket)
        return total

    async def _watch(self, nixl: NixlReader, address: str, metadata: bytes) -> None:
        with closing(self._connect(address)) as link:
            await link.until_gone()
        del self._watches[metadata]
        await nixl.forget(metadata)

    async def _written(
        self, link: SourceLink, ticket: str, part: Part, source: Geometry, ours: Tables
    ) -> AsyncIterator[tuple[Block, Block]]:
        """Each block as the source has it and as it belongs here, as soon as it may be read."""
        theirs: Tables = defaultdict(dict)
        end = 1 + max((max(table) for table in ours.values()), default=-1)
        offset, num_words = part.source.first_layer, 0
        seen = [0] * len(source.places)
        while any(seen[layer - offset] < end for layer in part.layers):
            depths, words = unpack(await link.ask("wait", ticket, seen, num_words))
            _add_triples(theirs, words)
            alike = defaultdict(list)
            for layer in part.layers:
                group, _ = self._share.places[layer - self._share.layers.start]
                alike[group, seen[layer - offset], depths[layer - offset]].append(layer)
            for (group, start, stop), layers in alike.items():
                pairs = [
                    (theirs[group][at], page)
                    for at, page in ours[group].items()
                    if start <= at < stop
                ]
                for blocks in self._blocks(part, source, layers, pairs):
                    self._refuse_if_stopping()
                    yield blocks
            self._refuse_if_stopping()
            seen, num_words = depths, num_words + len(words)

    def _blocks(
        self, part: Part, source: Geometry, layers: list[int], pairs: list[tuple[int, int]]
    ) -> Iterator[tuple[Block, Block]]:
        their_head = part.heads.start - part.source.first_head
        our_head = part.heads.start - self._share.heads.start
        their_places = [source.places[layer - part.source.first_layer] for layer in layers]
        our_places = [
            self._pages.geometry.places[layer - self._share.layers.start] for layer in layers
        ]
        theirs = Block(their_places, [0], their_head, their_head + len(part.heads))
        ours = Block(our_places, [0], our_head, our_head + len(part.heads))
        most = max(_BLOCK_BYTES // source.num_bytes(theirs), 1)
        for at in range(0, len(pairs), most):
            their_pages, our_pages = map(list, zip(*pairs[at : at + most], strict=True))
            yield theirs._replace(pages=their_pages), ours._replace(pages=our_pages)

    def _check(self, source: Geometry, metadata: bytes) -> None:
        if (theirs := source.head_form) != (ours := self._pages.geometry.head_form):
            raise TransferError(f"the source has {theirs}, but this replica has {ours}")
        if self._requires_nixl and not metadata:
            raise TransferError("kv_transport is nixl, but the source does not serve by NIXL")

    def _refuse_if_stopping(self) -> None:
        if self.is_stopping:
            raise TransferError("its epoch has ended")


def _overlap(own: range, start: int, stop: int) -> range:
    return range(max(own.start, start), min(own.stop, stop))


def _add_triples(tables: Tables, words: list[int]) -> Tables:
    for group, depth, page in zip(words[0::3], words[1::3], words[2::3], strict=True):
        tables[group][depth] = page
    return tables
