"""Launch an encoder's steps without waiting for the device, and hand back their results in order.

Every chunk of a plan is a whole prompt. Its pages are only counted, since nothing is cached.
"""

from array import array
from collections import deque
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace_protocol.replica.plan import (
    MAX_CHUNKS_PER_PLAN,
    Capacity,
    ContextOutput,
    Memory,
    Plan,
    SlotStart,
    StepResult,
)
from headrace_protocol.wire import unpack
from headrace_worker.copies import download, upload
from headrace_worker.embedding.pooling import Pooling
from headrace_worker.errand import Errand
from headrace_worker.models.decoder import Section
from headrace_worker.models.text_encoder import TextEncoder
from headrace_worker.step.graphs import Graphs
from headrace_worker.step.inputs import Shape, section_starts
from headrace_worker.step.profiling import Profiler
from headrace_worker.step.timeline import CpuSpan, GpuSpan, Span

# A step's inputs are its sequences' bounds, their languages, and each row's token and position.
_, _LANGUAGES, _ROWS = section_starts([MAX_CHUNKS_PER_PLAN + 1, MAX_CHUNKS_PER_PLAN])


class _Output(NamedTuple):
    """Of one prompt. Its tensors are on the host, and are filled once the step is over."""

    start: SlotStart
    length: int
    embedding: Tensor
    hidden: Tensor | None  # of its last positions, if it wants any

    def read(self) -> ContextOutput:
        tensors, count = {}, 0
        if self.hidden is not None:
            tensors["context_hidden_states"] = self.hidden.numpy().tobytes()
            count = len(self.hidden)
        place = self.start.slot, self.start.generation, self.length - count, count
        return ContextOutput(*place, [], [], [], tensors, self.embedding.numpy().tobytes())


class EmbeddingRunner:
    pinned_bytes = 0

    def __init__(
        self, model: TextEncoder, pooling: Pooling, capacity: Capacity, profiler: Profiler
    ) -> None:
        self.capacity = capacity
        self.errands: list[Errand] = []
        self._model, self._pooling, self._profiler = model, pooling, profiler
        words = _ROWS + 2 * capacity.step_tokens
        self._inputs = torch.zeros(words, dtype=torch.int32, device=model.device)
        self._embeddings = torch.zeros(MAX_CHUNKS_PER_PLAN, pooling.dimensions, device=model.device)
        self._starts: dict[int, SlotStart] = {}  # by slot
        self._launched: deque[tuple[Plan, Span, list[_Output]]] = deque()
        self._graphs = Graphs([], self._step)

    @property
    def is_busy(self) -> bool:
        return bool(self._launched)

    def warm_up(self, row_counts: list[int], graphed_counts: list[int]) -> None:
        """Compile and capture, with steps that are all padding."""
        shapes = [Shape(rows, MAX_CHUNKS_PER_PLAN, 0, 0) for rows in graphed_counts]
        for shape in [*(Shape(rows, 1, 0, 0) for rows in row_counts), *shapes]:
            self._step(shape)
        self._graphs = Graphs(shapes, self._step)
        for shape in shapes:
            self._graphs.replay(shape)

    def launch(self, plan: Plan, after_waiting: object = None) -> None:
        """It never waits."""
        self._starts |= {start.slot: start for start in plan.starts}
        span = GpuSpan() if self._inputs.is_cuda else CpuSpan()
        span.begin()
        outputs = self._run(plan) if plan.chunks else []
        span.end()
        self._launched.append((plan, span, outputs))

    def take_result(self, memory: Memory) -> StepResult | None:
        if not self._launched or not self._launched[0][1].is_over():
            return None
        (plan, span, outputs), none = self._launched.popleft(), array("i")
        context = [each.read() for each in outputs]
        return StepResult(
            plan.epoch, plan.step, none, none, none, span.milliseconds(), memory, context=context
        )

    def _run(self, plan: Plan) -> list[_Output]:
        starts, lengths = [self._starts[slot] for slot in plan.chunks[::4]], plan.chunks[2::4]
        self._upload(plan, starts)
        needed = Shape(len(plan.chunk_tokens), len(starts), 0, 0)
        if self._profiler.takes_next_step():
            with self._profiler.step():
                [hidden] = self._step(needed, self._profiler.section)
        elif graphed := self._graphs.smallest_holding(needed):
            [hidden] = self._graphs.replay(graphed)
        else:
            [hidden] = self._step(needed)
        outputs, end = [], 0
        embeddings = _kept(self._embeddings[: len(starts)])
        for start, length, embedding in zip(starts, lengths, embeddings, strict=True):
            wanted, end = length - start.extras.context_from if start.extras else 0, end + length
            states = _kept(hidden[end - wanted : end]) if wanted else None
            outputs.append(_Output(start, length, embedding, states))
        return outputs

    def _upload(self, plan: Plan, starts: list[SlotStart]) -> None:
        tokens = np.frombuffer(plan.chunk_tokens, np.int32)
        lengths = np.frombuffer(plan.chunks, np.int32)[2::4]
        words = np.zeros(_ROWS + 2 * len(tokens), np.int32)
        words[1:_LANGUAGES] = len(tokens)
        words[1 : 1 + len(starts)] = np.cumsum(lengths)
        words[_LANGUAGES : _LANGUAGES + len(starts)] = [_language(each) for each in starts]
        words[_ROWS::2], words[_ROWS + 1 :: 2] = tokens, self._model.positions(tokens, lengths)
        self._inputs[: len(words)].copy_(upload(words, self._inputs.device))

    def _step(self, shape: Shape, section: Section = nullcontext) -> list[Tensor]:
        """Fills the embeddings, and returns the hidden states. Padding has an old step's tokens."""
        bounds = self._inputs[: shape.chunks + 1]
        languages = self._inputs[_LANGUAGES : _LANGUAGES + shape.chunks]
        tokens, positions = self._inputs[_ROWS : _ROWS + 2 * shape.rows].view(-1, 2).unbind(1)
        with section("encoder"):
            hidden = self._model.hidden_states(tokens, positions, bounds, languages)
        with section("pooling"):
            self._embeddings[: shape.chunks].copy_(self._pooling(hidden, bounds))
        return [hidden]


def _language(start: SlotStart) -> int:
    return int(unpack(start.extras.controls).get("language_adapter", 0)) if start.extras else 0


def _kept(rows: Tensor) -> Tensor:
    """On the host, where the next step cannot overwrite them."""
    return download(rows.to(torch.float32, copy=True))
