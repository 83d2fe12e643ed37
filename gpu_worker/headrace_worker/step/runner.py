"""Launch steps without waiting for the device, and hand back their results in order."""

from array import array
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace_kernels.interface import Attend
from headrace_kernels.operands import Layout
from headrace_protocol.replica.plan import (
    MAX_CHUNKS_PER_PLAN,
    Capacity,
    Memory,
    Plan,
    StepResult,
)
from headrace_worker.copies import upload
from headrace_worker.decoding.collector import Collectors
from headrace_worker.decoding.controller import ControlledStep, Controller
from headrace_worker.decoding.stage import Stage
from headrace_worker.errand import Errand
from headrace_worker.models.decoder import Decoder, Section
from headrace_worker.step.feed import Feed, Report, Staged
from headrace_worker.step.graphs import Graphs
from headrace_worker.step.inputs import EMPTY_PLAN, Inputs, Shape, divide, fill, words_for
from headrace_worker.step.moves import Mover
from headrace_worker.step.profiling import Profiler
from headrace_worker.step.slots import Slots
from headrace_worker.step.timeline import CpuSpan, GpuSpan, Span


class _Lane(NamedTuple):
    """The host's buffers for one step in flight."""

    inputs: Tensor
    tokens: Tensor
    span: Span


class Launched(NamedTuple):
    plan: Plan
    lane: _Lane
    slots: NDArray[np.int32]
    generations: NDArray[np.int32]
    controlled: ControlledStep | None
    reports: dict[str, Report]


class Runner:
    def __init__(
        self,
        model: Decoder,
        capacity: Capacity,
        cache: Tensor,
        num_real_tokens: int,
        flash: bool,
        profiler: Profiler,
        stages: list[Stage[Any]],
        collectors: Collectors,
        feeds: list[Feed],
        errands: list[Errand],
    ) -> None:
        self.capacity = capacity
        self._model = model
        self._cache = cache
        self._caches = model.attention_layers(cache)
        self._num_real_tokens = num_real_tokens
        self._flash = flash
        self._profiler = profiler
        self._kv_heads = model.parts.kv_heads
        self._slots = Slots(capacity, model.device)
        self._controller = Controller(
            model, capacity, self._slots.sampling, num_real_tokens, stages, collectors
        )
        self._sampled = self._slots.sampling.last_token
        self.feeds, self.errands = feeds, errands
        self.movers = [Mover(cache, capacity, model.kernels)]  # of each cache with these pages
        rows, slots = capacity.step_tokens, capacity.slots
        context = rows + capacity.max_seq_len
        self.largest = Shape(rows, MAX_CHUNKS_PER_PLAN, slots, slots, context=context)
        words = words_for(self.largest, self._kv_heads) + 2 * self._slots.usual_changes
        self._inputs = torch.zeros(words, dtype=torch.int32, device=model.device)
        self._lanes = deque(self._new_lane() for _ in range(capacity.plans_in_flight))
        self._launched: deque[Launched] = deque()
        self._graphs = Graphs([], self._run)

    @property
    def pinned_bytes(self) -> int:
        buffers = (buffer for lane in self._lanes for buffer in (lane.inputs, lane.tokens))
        own = sum(buffer.nbytes for buffer in buffers) if self._inputs.is_cuda else 0
        own += self._model.parts.store.pinned_bytes
        return own + sum(each.pinned_bytes for each in self.movers)

    @property
    def is_busy(self) -> bool:
        return bool(self._launched)

    def rehearse(self, shape: Shape) -> None:
        """Run a GPU step that is all padding: it compiles and allocates, and changes nothing."""
        self._stage_padding(shape)
        self._run(shape)

    def capture(self, shapes: list[Shape]) -> None:
        self._graphs = Graphs(shapes, self._run)
        for shape in shapes:  # a graph's first replay also uploads it, which takes milliseconds
            self._stage_padding(shape)
            self._graphs.replay(shape)

    def launch(self, plan: Plan, after_waiting: Callable[[], None] = lambda: None) -> None:
        """No more than `capacity.plans_in_flight` may await `take_result`.

        If it has to wait for the step before, `after_waiting` may then take that one's result.
        """
        lane = self._lanes[0]
        self._lanes.rotate()
        needed = Shape.of(plan)
        for feed in self.feeds:
            needed = feed.shape(plan, needed)
        is_profiled = needed.rows > 0 and self._profiler.takes_next_step()
        controlled = self._controller.take(plan, after_waiting)
        is_eager = is_profiled or (controlled and self._needs_own_pass(controlled))
        is_eager = is_eager or any(each.bars_graphs(plan) for each in self.feeds)
        graphed = None if is_eager else self._graphs.smallest_holding(needed)
        shape = graphed or needed
        inputs = divide(lane.inputs.numpy(), shape, self._kv_heads)
        slots = fill(inputs, plan, self._kv_heads)
        if graphed and controlled:  # the graph is only to make the logits
            inputs.sample_slots[:] = -1
        changes = self._slots.take_changes(plan)

        staged = Staged(plan, shape, slots, self._sampled)
        for feed in self.feeds:
            feed.before(staged)
        lane.span.begin()
        self._upload(lane.inputs, len(lane.inputs) - len(inputs.rest), changes)
        self._move_pages(plan)
        for feed in self.feeds:
            feed.take(plan)
        self._before_step(plan)
        if needed.rows:
            section = self._profiler.section if is_profiled else nullcontext
            with self._profiler.step() if is_profiled else nullcontext():
                if graphed:
                    tokens = self._replay(shape, controlled)
                else:
                    tokens, *_ = self._run(shape, section, controlled)
                lane.tokens[: len(tokens)].copy_(tokens, non_blocking=True)
                self._after_step(plan, len(slots), section)
        for feed in self.feeds:
            feed.after(staged)
        reports = {each.name: read for each in self.feeds if (read := each.report(plan))}
        lane.span.end()
        generations = self._slots.generations[slots]
        self._launched.append(Launched(plan, lane, slots, generations, controlled, reports))

    def take_result(self, memory: Memory) -> StepResult | None:
        """The oldest step's result, if it is over."""
        if not self._launched or not self._launched[0].lane.span.is_over():
            return None
        return self._result(self._launched.popleft(), memory)

    def _needs_own_pass(self, step: ControlledStep) -> bool:
        """Rather than a graph's logits."""
        return step.position_ids is not None or step.reads_hidden

    def _before_step(self, plan: Plan) -> None:
        """Once its slots and pages are in place."""

    def _after_step(self, plan: Plan, samples: int, section: Section) -> None:
        """Outside its graph."""

    @property
    def _words_per_sample(self) -> int:
        return 1

    def _result(self, launched: Launched, memory: Memory) -> StepResult:
        plan, lane, slots, generations, controlled, reports = launched
        outputs, context = controlled.read() if controlled else ((), ())
        return StepResult(
            plan.epoch,
            plan.step,
            slots=array("i", slots.tobytes()),
            generations=array("i", generations.tobytes()),
            tokens=array("i", lane.tokens.numpy()[: len(slots)].tobytes()),
            busy_ms=lane.span.milliseconds(),
            memory=memory,
            onloaded_step=min(each.onloaded_step(plan.step) for each in self.movers),
            outputs=outputs,
            context=context,
            reports={name: read() for name, read in reports.items()} or None,
        )

    def _move_pages(self, plan: Plan) -> None:
        for mover in self.movers:
            if plan.step == 0:  # the last epoch may have left onloads running
                mover.settle()
            if plan.moves:
                mover.move(plan.step, plan.moves)

    def _upload(self, staged: Tensor, end: int, changes: NDArray[np.int32]) -> None:
        """Copy the inputs, which reach `end`, to the device, and with them the slots' changes."""
        fitting = changes.size if end + changes.size <= len(staged) else 0
        staged.numpy()[end : end + fitting] = changes.ravel()[:fitting]
        self._inputs[: end + fitting].copy_(staged[: end + fitting], non_blocking=True)
        if fitting:
            self._slots.apply(self._inputs[end : end + fitting].view(2, -1))
        elif changes.size:
            self._slots.apply(upload(changes, self._inputs.device))

    def _replay(self, shape: Shape, step: ControlledStep | None) -> Tensor:
        if not step:
            return self._graphs.replay(shape)[0]
        fed = self._controller.feed(step)
        tokens, *logits = self._graphs.replay(shape)
        if logits:  # which only the ranks with a head have
            tokens = self._controller.choose(step, fed, logits[0][: len(step.slots)])
        self._end()
        return tokens

    def _run(
        self, shape: Shape, section: Section = nullcontext, controlled: ControlledStep | None = None
    ) -> list[Tensor]:
        for feed in self.feeds:
            feed.begin(shape)
        return self._step(shape, divide(self._inputs, shape, self._kv_heads), section, controlled)

    def _step(
        self, shape: Shape, inputs: Inputs[Tensor], section: Section, step: ControlledStep | None
    ) -> list[Tensor]:
        """From the staged inputs to the sampled tokens, and of a plain step any logits."""
        if step:
            outputs = [self._controlled_step(shape, inputs, section, step)]
        else:
            outputs = self._plain_step(shape, inputs, section)
        if shape.samples:
            self._end()
        return outputs

    def _plain_step(self, shape: Shape, inputs: Inputs[Tensor], section: Section) -> list[Tensor]:
        kernels, state = self._model.kernels, self._slots.sampling
        embedded, attends = self._enter(shape, inputs, None, section)
        wanted = inputs.sample_rows if shape.chunks else None
        logits = self._model.logits(embedded, attends, self._caches, wanted, section)
        if logits is None:
            return [inputs.tokens.new_empty(0)]
        real = logits[:, : self._num_real_tokens]
        with section("sampling"):
            tokens = kernels.sample(real, inputs.sample_slots, inputs.sample_positions, state)
        return [tokens, logits]

    def _controlled_step(
        self, shape: Shape, inputs: Inputs[Tensor], section: Section, step: ControlledStep
    ) -> Tensor:
        """With stages and collectors, outside a graph, and so with no padding."""
        fed = self._controller.feed(step)
        embedded, attends = self._enter(shape, inputs, fed.position_ids, section)
        wanted = inputs.sample_rows if shape.chunks and not step.reads_hidden else None
        residual = self._model.stream(embedded, attends, self._caches, wanted, section)
        return self._controller.finish(step, fed, residual, inputs, section)

    def _end(self) -> None:
        for feed in self.feeds:
            feed.end(self._sampled)

    def _enter(
        self, shape: Shape, inputs: Inputs[Tensor], position_ids: Tensor | None, section: Section
    ) -> tuple[Tensor, list[Attend]]:
        """What the layers take: the embedded rows, and each group's attention."""
        first_table, *other_tables = self._slots.page_tables
        layout = Layout(
            inputs.slots,
            inputs.positions,
            first_table,
            inputs.chunk_rows,
            inputs.chunk_slots,
            inputs.chunk_ends,
            inputs.decode_parts,
            position_ids,
            shape.context if shape.context <= self.largest.context else 0,  # or memory would lack
        )
        embedded, layout = self._embed(inputs.tokens, layout, section)
        layouts = [layout, *(layout._replace(page_table=table) for table in other_tables)]
        attends = [self._model.kernels.attention(each, self._flash) for each in layouts]
        return embedded, self._wrap(attends, layout)

    def _embed(self, tokens: Tensor, layout: Layout, section: Section) -> tuple[Tensor, Layout]:
        with section("embedding"):
            for feed in self.feeds:
                layout = feed.place(layout)
            embedded = self._model.embed(tokens, self._slots.sampling.last_token, layout)
            for feed in self.feeds:
                embedded = feed.fill(embedded, layout)
        return embedded, layout

    def _wrap(self, attends: list[Attend], layout: Layout) -> list[Attend]:
        for feed in self.feeds:
            attends = feed.wrap(attends, layout)
        return attends

    def _stage_padding(self, shape: Shape) -> None:
        inputs = np.zeros(len(self._inputs), np.int32)
        fill(divide(inputs, shape, self._kv_heads), EMPTY_PLAN, self._kv_heads)
        self._inputs.copy_(torch.from_numpy(inputs))

    def _new_lane(self) -> _Lane:
        is_gpu = self._inputs.is_cuda
        inputs, tokens = (
            torch.zeros(size, dtype=torch.int32, pin_memory=is_gpu)
            for size in (len(self._inputs), self.capacity.slots * self._words_per_sample)
        )
        return _Lane(inputs, tokens, GpuSpan() if is_gpu else CpuSpan())
