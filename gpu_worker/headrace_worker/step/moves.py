"""Carry out a plan's page moves. Streams wait for each other, and the host for neither.

The main stream runs the steps. A side stream does all that touches the host tier, in order. On the
CPU, torch's streams and events do nothing, so each move is over when its call returns.
"""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace_kernels.interface import Kernels
from headrace_kernels.page_layout import as_bytes
from headrace_protocol.replica.plan import Capacity, Int32s, PageMoves
from headrace_worker.host_tier import HostTier

# Staging is cut into pieces: a ring of them for offloads, and one more for onloads.
_RING_PIECES = 8
_MAX_STAGING_BYTES = 2**30
_MAX_COPY_BYTES = 2**25
# Lists of pages reach the device from pinned buffers of one size, which torch keeps and reuses.
_LIST_WORDS, _LISTS = 2**14, 32


def staging_pages(capacity: Capacity, page_bytes: int) -> int:
    """Enough for the offloads that make room for one step's tokens, within a bound."""
    if not capacity.host_pages:
        return 0
    step_pages = capacity.pages_for(capacity.step_tokens) * len(capacity.windows)
    most = max(_MAX_STAGING_BYTES // ((_RING_PIECES + 1) * page_bytes), 1)
    return min(-(-step_pages // _RING_PIECES), most) * (_RING_PIECES + 1)


class Mover:
    def __init__(self, cache: Tensor, capacity: Capacity, kernels: Kernels) -> None:
        self._kernels = kernels
        # [the layers' keys and values, pages, words]: what the words mean does not matter here.
        self._pool = as_bytes(cache).flatten(3).flatten(0, 1).view(torch.int32)
        page = self._pool[:, 0]
        self._host = HostTier(capacity.host_pages, page)
        self._streams: Any = torch.get_device_module(cache.device)
        self._side = self._streams.Stream(priority=-1)  # its kernels are short, and hold up PCIe
        self._piece_pages = staging_pages(capacity, page.nbytes) // (_RING_PIECES + 1)
        staging = page.new_empty(_RING_PIECES + 1, self._piece_pages, *page.shape)
        if capacity.host_pages and staging.is_cuda:
            staging.record_stream(self._side)
        self._onload_piece = staging[0]
        self._ring = deque((piece, self._streams.Event()) for piece in staging[1:])
        self._onloading: deque[tuple[int, Any]] = deque()  # a step, and the end of its onloads

    @property
    def pinned_bytes(self) -> int:
        return self._host.pinned_bytes + (_LISTS * _LIST_WORDS * 4 if self._pool.is_cuda else 0)

    def rehearse(self) -> None:
        """Compile and allocate now, by moving page 0 to where it is."""
        held = [self._new_list(0) for _ in range(_LISTS)]
        del held
        zero = np.zeros(1, np.int32)
        self._copy(zero, zero)
        if self._piece_pages:
            self._offload(zero, zero)
            self._onload(zero, zero)
        self.settle()

    def move(self, step: int, moves: PageMoves) -> None:
        """Order the moves after the main stream's work so far, and before its next."""
        self._await_onloads(moves.awaited_step)
        if moves.offloads:
            self._offload(*_columns(moves.offloads))
        if moves.copies:
            self._copy(*_columns(moves.copies))
        if moves.onloads:
            self._onload(*_columns(moves.onloads))
            over = self._streams.Event()
            over.record(self._side)
            self._onloading.append((step, over))
            self._await_onloads(moves.awaited_step)

    def onloaded_step(self, finished_step: int) -> int:
        """The last step, up to this one, by which every onload is over."""
        while self._onloading and self._onloading[0][1].query():
            self._onloading.popleft()
        return min(finished_step, self._onloading[0][0] - 1) if self._onloading else finished_step

    def settle(self) -> None:
        """Make the main stream wait for every transfer, so that the pages can start afresh."""
        self._streams.current_stream().wait_stream(self._side)
        self._onloading.clear()

    def _await_onloads(self, last_step: int) -> None:
        for step, over in self._onloading:
            if step <= last_step:
                over.wait(self._streams.current_stream())

    def _offload(self, pages: NDArray[np.int32], host_pages: NDArray[np.int32]) -> None:
        # In the host's order, so that neighbours meet, and only the last for each host page.
        host_pages, last = np.unique(host_pages[::-1], return_index=True)
        main, sources = self._streams.current_stream(), self._upload(pages[::-1][last])
        for rows in self._pieces(len(host_pages)):
            piece, drained = self._ring[0]
            self._ring.rotate()
            staged = piece[: rows.stop - rows.start]
            drained.wait(main)
            self._kernels.gather_pages(staged, self._pool, sources[rows])
            self._side.wait_stream(main)
            with self._streams.stream(self._side):
                self._host.store(host_pages[rows], staged)
            drained.record(self._side)

    def _copy(self, from_pages: NDArray[np.int32], to_pages: NDArray[np.int32]) -> None:
        """Every page at once, since one may be both read and written, but a few layers of each."""
        sources, targets = self._upload(np.concatenate([from_pages, to_pages])).chunk(2)
        planes = max(_MAX_COPY_BYTES // (len(sources) * self._pool[0, 0].nbytes), 1)
        for part in self._pool.split(planes):
            held = part.new_empty(len(sources), len(part), part.shape[2])
            self._kernels.gather_pages(held, part, sources)
            self._kernels.scatter_pages(part, targets, held)

    def _onload(self, host_pages: NDArray[np.int32], pages: NDArray[np.int32]) -> None:
        order = np.argsort(host_pages)
        host_pages = host_pages[order]
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            targets = self._upload(pages[order])
            for rows in self._pieces(len(host_pages)):
                staged = self._onload_piece[: rows.stop - rows.start]
                self._host.load(host_pages[rows], staged)
                self._kernels.scatter_pages(self._pool, targets[rows], staged)

    def _pieces(self, pages: int) -> list[slice]:
        size = self._piece_pages
        return [slice(at, min(at + size, pages)) for at in range(0, pages, size)]

    def _upload(self, pages: NDArray[np.int32]) -> Tensor:
        """For the current stream alone."""
        listed = self._new_list(len(pages))
        listed.numpy()[:] = pages
        return listed.to(self._pool.device, non_blocking=True)

    def _new_list(self, length: int) -> Tensor:
        words = max(length, _LIST_WORDS)
        return torch.empty(words, dtype=torch.int32, pin_memory=self._pool.is_cuda)[:length]


def _columns(pairs: Int32s) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    numbers = np.frombuffer(pairs, np.int32)
    return numbers[0::2], numbers[1::2]
