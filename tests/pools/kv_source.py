"""Caches in which every value says where it belongs, and a process that offers one."""

import multiprocessing
import os
from array import array
from contextlib import contextmanager

import torch

from headrace_kernels.page_layout import laid_out
from headrace_protocol.replica.transfers import Offered, Transfers
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.models.decoder import KvShare
from headrace_worker.transfer.exchange import Exchange
from tests.support.forked import CONTEXT

LAYERS, HEADS, DEPTH, PAGES, PAGE_SIZE, HEAD_SIZE = 4, 4, 5, 32, 16, 8
SECRET = "the same for both pools"
# The prompt's KV: layers, keys and values, depths, tokens, heads, values. None of it is 0.
_SHAPE = LAYERS, 2, DEPTH, PAGE_SIZE, HEADS, HEAD_SIZE
TRUTH = torch.arange(1, torch.Size(_SHAPE).numel() + 1, dtype=torch.float32).view(_SHAPE)
_BYTES = torch.randint(
    1, 127, _SHAPE, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)
FP8_TRUTH = _BYTES.view(torch.float8_e4m3fn)


class Rank:
    """Even layers are one group, and odd ones another. `pages` has a list for each."""

    def __init__(
        self,
        layers,
        heads,
        pages,
        role,
        dtype=torch.float32,
        device="cpu",
        drafter="",
        size=PAGES,
        **settings,
    ):
        places = [(layer % 2, (layer - layers.start) // 2) for layer in layers]
        self.share, self.pages = KvShare(layers, heads, places), pages
        shape = -(-len(layers) // 2), 2, size, PAGE_SIZE, len(heads), HEAD_SIZE
        self.cache = laid_out(torch.zeros(shape, dtype=dtype, device=device))
        settings = WorkerSettings(model="none", role=role, **{"plan_secret": SECRET} | settings)
        self.exchange = Exchange(self.cache, self.share, settings)
        self.drafts = torch.full((1, 2, PAGES + 3, PAGE_SIZE, 1, 4), -1.0, device=device)
        if drafter:
            self.exchange.add_drafter(self.drafts, drafter)
        self.exchange.open(rank=0)

    def triples(self):
        rows = ((g, d, page) for g, pages in enumerate(self.pages) for d, page in enumerate(pages))
        return array("i", (word for row in rows for word in row))

    def truth(self, layer):
        whole = FP8_TRUTH if self.cache.dtype == FP8_TRUTH.dtype else TRUTH
        return whole[layer, :, :, :, self.share.heads.start : self.share.heads.stop]

    def has(self, layer):
        group, place = self.share.places[layer - self.share.layers.start]
        held = self.cache[place][:, self.pages[group]].cpu()
        return torch.equal(held.float(), self.truth(layer).float())

    def begin_offering(self, ticket):
        """Returns a function that computes a layer, as a step's attention would."""

        def attend(_, layer):
            group, place = self.share.places[layer - self.share.layers.start]
            self.cache[place][:, self.pages[group]] = self.truth(layer).to(self.cache)

        self.exchange.begin_step(0, Transfers([], [Offered(ticket, DEPTH, self.triples())], []))
        [watched] = self.exchange.watching([attend])
        return lambda layer: watched(None, layer)

    def offer(self, ticket):
        compute = self.begin_offering(ticket)
        for layer in self.share.layers:
            compute(layer)
        self.exchange.end_step()
        return self.exchange.source


def whole_source(**settings):
    pages = [[7, 3, 30, 4, 5], [0, 12, 11, 10, 31]]
    return Rank(range(LAYERS), range(HEADS), pages, "context", **settings)


@contextmanager
def source_apart(transport, **settings):
    """Gives the id of a process that offers "ticket", and where."""
    is_on_a_gpu = settings.get("device") == "cuda"  # which a forked process cannot open
    context = multiprocessing.get_context("spawn") if is_on_a_gpu else CONTEXT
    ours, theirs = context.Pipe()
    process = context.Process(target=_offer, args=[transport, settings, dict(os.environ), theirs])
    process.start()
    theirs.close()
    try:
        yield process.pid, ours.recv()
    finally:
        process.kill()
        process.join()


def _offer(transport, settings, variables, pipe):
    os.environ.update(variables)
    source = whole_source(kv_transport=transport, **settings)
    pipe.send(source.offer("ticket"))
    pipe.recv()
