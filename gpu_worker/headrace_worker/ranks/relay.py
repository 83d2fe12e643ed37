"""Pass the stream from stage to stage, and sampled tokens to the ranks that embed them.

The rank that samples sends its last token of every slot, so a later message replaces an earlier.
Under speculation it sends every slot's position and drafts too, and to every stage.
"""

from array import array
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from headrace_protocol.replica.plan import Capacity, Int32s
from headrace_worker.ranks.sharded_decoder import ShardedDecoder
from headrace_worker.step.feed import Feed, Staged

_SENDS_AT_ONCE = 2


class _Tokens(NamedTuple):
    number: int  # counted over the steps that sample
    work: Any
    last_token: Tensor


class Relay(Feed):
    name = "relay"

    def __init__(
        self,
        model: ShardedDecoder,
        capacity: Capacity,
        stages: dist.ProcessGroup | None,
        tokens: dist.ProcessGroup | None,  # the rank that samples and those that it tells, if in it
    ) -> None:
        grid, seat = model.shard.grid, model.shard.seat
        self._model, self._stages, self._tokens = model, stages, tokens
        self._sampler, self._samples = grid.sampler, grid.rank(seat) == grid.sampler
        self._previous, self._next = (grid.rank(seat._replace(pp=seat.pp + n)) for n in (-1, 1))
        largest = model.handover(0 if model.shard.is_last_stage else capacity.step_tokens)
        self._sends: deque[tuple[Any, Tensor]] = deque(
            (None, torch.empty_like(largest)) for _ in range(_SENDS_AT_ONCE)
        )
        self._returning: deque[_Tokens] = deque()
        self._most_returning = capacity.plans_in_flight
        self._sampled_at = np.zeros(capacity.slots, np.int64)  # the number of each slot's tokens
        self._count = 0

    def connect(self, last_token: Tensor) -> None:
        """NCCL connects, and takes its memory, when a pair of ranks first talks."""
        self._receive(1, array("i"), last_token)
        self.end(last_token)
        self._pass_on(1, np.zeros(1, np.int32), last_token)
        self._finish_tokens(self._count, last_token)

    def before(self, staged: Staged) -> None:
        if staged.shape.rows:
            self._receive(staged.shape.all_rows, staged.plan.decodes, staged.sampled)

    def end(self, sampled: Tensor) -> None:
        if not self._stages:
            dist.broadcast(sampled, self._sampler, self._tokens)

    def after(self, staged: Staged) -> None:
        if staged.shape.rows:
            self._pass_on(staged.shape.all_rows, staged.slots, staged.sampled)

    def _receive(self, rows: int, decodes: Int32s, last_token: Tensor) -> None:
        """Wait for what this step reads, and for nothing newer. On a GPU, the stream waits."""
        if not self._stages:
            return
        if not self._model.shard.is_first_stage:
            dist.recv(self._model.handover(rows), self._previous, self._stages)
        if decodes and self._tokens and not self._samples:
            needed = self._sampled_at[np.frombuffer(decodes, np.int32)[::2]].max()
            self._finish_tokens(int(needed), last_token)

    def _pass_on(self, rows: int, sampled_slots: NDArray[np.int32], last_token: Tensor) -> None:
        if not self._stages:
            return
        if not self._model.shard.is_last_stage:
            self._send(self._model.handover(rows))
        if self._tokens and len(sampled_slots):
            self._count += 1
            self._sampled_at[sampled_slots] = self._count
            self._finish_tokens(self._count - self._most_returning, last_token)
            copy = last_token.clone()
            work = dist.broadcast(copy, self._sampler, self._tokens, async_op=True)
            self._returning.append(_Tokens(self._count, work, copy))

    def _send(self, rows: Tensor) -> None:
        """From a copy, so that the next step need not wait for the next stage."""
        work, buffer = self._sends.popleft()
        if work:
            work.wait()
        work = dist.isend(buffer[: len(rows)].copy_(rows), self._next, self._stages)
        self._sends.append((work, buffer))

    def _finish_tokens(self, up_to: int, last_token: Tensor) -> None:
        newest = None
        while self._returning and self._returning[0].number <= up_to:
            newest = self._returning.popleft()
            newest.work.wait()
        if newest and not self._samples:
            last_token.copy_(newest.last_token)
