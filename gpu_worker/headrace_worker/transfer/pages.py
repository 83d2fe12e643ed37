"""A rank's KV cache as bytes, and the blocks in which it is read and written."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace_kernels.page_layout import as_bytes

Runs = NDArray[np.uint64]  # rows of address, length and device


class Block(NamedTuple):
    """Every token of some pages, for some layers and heads, all in one cache's own numbers."""

    places: list[int]
    pages: list[int]
    first_head: int
    end_head: int


class Geometry(NamedTuple):
    """What another rank must know of a cache to find a block in it."""

    dtype: str
    shape: list[int]  # of `as_bytes`: places, keys and values, pages, tokens, heads, bytes
    places: list[int]  # of each of the rank's layers
    address: int
    gpu: int  # -1 is the host

    @property
    def head_form(self) -> str:
        """Two caches can exchange blocks if this is the same."""
        tokens, _, size = self.shape[3:]
        cut = f"{tokens} tokens of " if tokens > 1 else ""
        return f"pages of {cut}{size} bytes a head in {self.dtype}"

    def num_bytes(self, block: Block) -> int:
        heads = block.end_head - block.first_head
        return len(block.places) * 2 * len(block.pages) * self.shape[3] * heads * self.shape[5]

    def is_whole(self, block: Block) -> bool:
        return block.end_head - block.first_head == self.shape[4]

    def runs(self, block: Block, by_page: bool) -> Runs:
        """One for each page, or else for each token."""
        _, _, pages, tokens, heads, size = self.shape
        planes = np.add.outer(np.multiply(block.places, 2), range(2))
        rows = np.add.outer(planes * pages, block.pages) * tokens
        if not by_page:
            rows = np.add.outer(rows, range(tokens))
        starts = self.address + (rows.ravel() * heads + block.first_head) * size
        length = (block.end_head - block.first_head) * size * (tokens if by_page else 1)
        return np.stack(np.broadcast_arrays(starts, length, max(self.gpu, 0)), 1).astype(np.uint64)


def joined(ours: Runs, theirs: Runs) -> tuple[Runs, Runs]:
    """The same bytes in fewer runs: those that adjoin on both sides become one."""
    both = np.stack([ours, theirs])[:, np.argsort(ours[:, 0])]
    starts, lengths = both[..., 0], both[..., 1]
    is_apart = (starts[:, 1:] != starts[:, :-1] + lengths[:, :-1]).any(axis=0)
    firsts = np.flatnonzero(np.concatenate([[True], is_apart]))
    fewer = np.ascontiguousarray(both[:, firsts])
    fewer[..., 1] = np.add.reduceat(lengths, firsts, axis=1)
    return fewer[0], fewer[1]


class Pages:
    """Its copies run on a stream of their own, and are over when they return."""

    def __init__(self, cache: Tensor, places: list[int]) -> None:
        self._bytes = as_bytes(cache)
        self._streams: Any = torch.get_device_module(cache.device)
        self._side = self._streams.Stream()
        shape = list(self._bytes.shape)
        self.geometry = Geometry(
            str(cache.dtype), shape, places, cache.data_ptr(), cache.get_device()
        )

    def read(self, block: Block) -> NDArray[np.uint8]:
        with self._beside_the_steps():
            return self._bytes[self._index(block)].contiguous().cpu().numpy()

    def write(self, block: Block, data: bytes) -> None:
        tokens, _, size = self.geometry.shape[3:]
        values = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        values = values.view(len(block.places), 2, len(block.pages), tokens, -1, size)
        with self._beside_the_steps():
            self._bytes[self._index(block)] = values.to(self._bytes.device)

    def clear(self, pages: list[int]) -> None:
        with self._beside_the_steps():
            self._bytes.index_fill_(
                2, torch.tensor(pages, dtype=torch.int64).to(self._bytes.device), 0
            )

    def mark(self) -> Any:
        """An event that is over once the steps' stream has done all that it has been given."""
        event = self._streams.Event()
        event.record()
        return event

    def _index(self, block: Block) -> tuple[Any, ...]:
        numbers = block.places, [0, 1], block.pages
        places, halves, pages = (torch.tensor(each, device=self._bytes.device) for each in numbers)
        heads = slice(block.first_head, block.end_head)
        return places[:, None, None], halves[:, None], pages, slice(None), heads

    @contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        with torch.inference_mode(), self._streams.stream(self._side):
            yield
        if self._bytes.is_cuda:
            self._side.synchronize()
