"""The runner's step, with drafts.

A step of decodes may check a tree for each. Any other is a plain step, at positions that only the
device knows. After either, the rank that samples drafts for the next.
"""

from array import array
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headrace_kernels.operands import Residual
from headrace_protocol.replica.plan import Memory, Plan, StepResult
from headrace_worker.copies import upload
from headrace_worker.decoding.controller import ControlledStep
from headrace_worker.models.decoder import Section, Taps
from headrace_worker.speculation.drafter import Drafter
from headrace_worker.speculation.method import Method
from headrace_worker.speculation.proposer import Proposer, Seats
from headrace_worker.speculation.slot_trees import SlotTrees
from headrace_worker.speculation.trees import cells_of
from headrace_worker.speculation.verifier import Forest, Verdict, typical
from headrace_worker.speculation.walk import Level, Walk, read_levels
from headrace_worker.step.inputs import Inputs, Shape, place_decodes
from headrace_worker.step.moves import Mover
from headrace_worker.step.runner import Launched, Runner


class SpeculativeRunner(Runner):
    def __init__(self, method: Method, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._needs, proposer, self._typical_threshold = method
        self._trees = SlotTrees(self.capacity, self._model.device)
        self._sampled = self._trees.shared
        self._walk = Walk(self.capacity, self._controller)
        self._levels: deque[list[Level]] = deque()  # of each step in flight
        sampling = self._slots.sampling
        self._sampling = sampling._replace(last_token=F.pad(sampling.last_token, (0, 1)))
        self.drafter = self._new_drafter(proposer) if proposer else None

    def rehearse(self, shape: Shape) -> None:
        super().rehearse(shape)
        if shape.drafts and self.drafter:
            self.drafter.draft(shape)
        if shape == self.largest:
            if self.drafter:
                self.drafter.proposer.rehearse()
            for drafts in self.capacity.draft_counts:
                self.rehearse(Shape.of_decodes(self.capacity.most_trees(drafts), drafts))

    def capture(self, shapes: list[Shape]) -> None:
        super().capture(shapes)
        if self.drafter:
            self.drafter.capture([each for each in shapes if each.drafts and not each.variant])

    def launch(self, plan: Plan, after_waiting: Callable[[], None] = lambda: None) -> None:
        if plan.starts:
            self._trees.start(plan.starts)
            self._walk.start(plan.starts)
        self._levels.append([])
        super().launch(plan, after_waiting)

    def _new_drafter(self, proposer: Proposer) -> Drafter:
        capacity, model, trees = self.capacity, self._model, self._trees
        width = model.parts.embedding.shape[1] * max(len(self._needs.taps), 1)
        features = model.parts.embedding.new_zeros(capacity.slots + 1, width)
        guesses, table = torch.full_like(trees.tokens, -1), self._slots.page_tables[0]
        seats = Seats(capacity, trees, self._sampling, table, features, guesses)
        drafter, cache = Drafter(proposer, model, seats), proposer.cache
        if cache and cache.follows_pages:
            self.movers.append(Mover(cache.tensor, capacity, model.kernels))
        return drafter

    def _needs_own_pass(self, step: ControlledStep) -> bool:
        return True  # a graph would also accept drafts

    def _before_step(self, plan: Plan) -> None:
        if self.drafter:
            self.drafter.proposer.note_plan(plan)

    def _after_step(self, plan: Plan, samples: int, section: Section) -> None:
        if samples and plan.drafts and self.drafter:
            with section("drafting"):
                self.drafter.launch(Shape.of_decodes(samples, plan.drafts))
        if samples:
            self._end()

    def _result(self, launched: Launched, memory: Memory) -> StepResult:
        result, levels = super()._result(launched, memory), self._levels.popleft()
        if not (self.drafter and Shape.of(launched.plan).drafts):  # other ranks have no verdict
            return result
        slots, generations, width = launched.slots, launched.generations, self._words_per_sample
        report = launched.lane.tokens.numpy()[: len(slots) * width].reshape(-1, width)
        checked, accepted, made = report[:, 0], report[:, 1], report[:, 2:]
        counts = accepted + 1
        return result._replace(
            slots=array("i", slots.repeat(counts).tobytes()),
            generations=array("i", generations.repeat(counts).tobytes()),
            tokens=array("i", made[np.arange(made.shape[1]) < counts[:, None]].tobytes()),
            outputs=sorted(read_levels(levels, np.cumsum(counts) - counts)),
            drafts=np.stack([slots, generations, checked, accepted], axis=1)[checked > 0].tolist(),
        )

    @property
    def _words_per_sample(self) -> int:
        """The drafts that were checked and accepted, and the tokens."""
        return 2 + self.capacity.draft_depth + 1

    def _step(
        self, shape: Shape, inputs: Inputs[Tensor], section: Section, step: ControlledStep | None
    ) -> list[Tensor]:
        step = self._walk.placed(step) if step else None
        self._slots.sampling.last_token[: self.capacity.slots] = self._trees.tokens[:-1, 0]
        if shape.decodes and not self._needs.is_chain:
            is_decode = inputs.tokens[inputs.sample_rows] < 0
            self._compact(torch.where(is_decode, inputs.sample_slots, -1))
        taps = self.drafter.begin_step(inputs.sample_slots) if self.drafter else {}
        run = self._check_trees if shape.drafts else self._sample_once
        return [run(step, inputs, shape, taps, section)]

    def _compact(self, slots: Tensor) -> None:
        """Move the KV of the drafts that were last accepted to their positions.

        It waits for the slot's next step, since a pipeline's earlier stages learn of them late.
        """
        moves = self._trees.moves(slots)
        for table in self._slots.page_tables:
            cells = cells_of(table, self.capacity.page_size, slots, moves).chunk(2, dim=1)
            self._model.kernels.move_cells(self._cache, *(each.contiguous() for each in cells))

    def _sample_once(
        self,
        step: ControlledStep | None,
        inputs: Inputs[Tensor],
        shape: Shape,
        taps: Taps,
        section: Section,
    ) -> Tensor:
        model, needs, shifts = self._model, self._needs, _position_shifts(step, inputs)
        fed = self._controller.feed(step) if step else None
        place_decodes(inputs, self._trees.positions)
        position_ids = self._shifted(inputs.positions, shifts)
        embedded, attends = self._enter(shape, inputs, position_ids, section)
        takes_every_row = bool(step and step.reads_hidden) or not shape.chunks
        is_whole = takes_every_row or (needs.follows and not needs.taps)
        wanted = None if is_whole else inputs.sample_rows
        residual = model.stream(embedded, attends, self._caches, wanted, section, taps)
        features = self.drafter.features(residual, taps) if self.drafter else None
        if residual and is_whole and not takes_every_row:
            residual = Residual(model.settled(residual).index_select(0, inputs.sample_rows))
        slots, positions = inputs.sample_slots, inputs.sample_positions
        tokens = inputs.tokens.new_empty(0)
        if step and fed:
            tokens = self._controller.finish(step, fed, residual, inputs, section)
        elif residual and shape.samples:
            _, tokens = self._sample(residual, slots, positions, section)
        if self.drafter:
            self._trees.add_tokens(slots, positions, tokens)
            self.drafter.note_samples(inputs, features, is_whole or bool(taps))
        return tokens

    def _check_trees(
        self,
        step: ControlledStep | None,
        inputs: Inputs[Tensor],
        shape: Shape,
        taps: Taps,
        section: Section,
    ) -> Tensor:
        model, slots, shifts = self._model, inputs.slots, _position_shifts(step, inputs)
        forest = Forest.of(self._trees, slots, shape.drafts, self._needs)
        ids = self._shifted(forest.positions, None if shifts is None else shifts[:, None])
        size = self.capacity.page_size
        groups = [forest.in_pages(table, size, ids) for table in self._slots.page_tables]
        embedded, layout = self._embed(forest.tokens.flatten(), groups[0].layout, section)
        if layout.position_ids is not None:
            ids = layout.position_ids.view_as(forest.positions)
            groups = [each._replace(position_ids=ids) for each in groups]
        attends = self._wrap(list(map(model.kernels.tree_attention, groups)), layout)
        residual = model.stream(embedded, attends, self._caches, None, section, taps)
        if residual is None:
            return slots.new_empty(0)
        logits, sampled = self._sample(residual, layout.slots, layout.positions, section)
        if not self.drafter:  # it only had its share of the head to give
            return slots.new_empty(0)
        with section("verifying"):
            sampled = sampled.view(len(slots), -1)
            verdict = self._judge(step, forest, layout.slots, residual, logits, sampled)
            self._trees.advance(slots, forest.roots, verdict.made, verdict.accepted, verdict.strays)
        features = self.drafter.features(residual, taps)
        self.drafter.note_verdict(forest, verdict, layout, sampled, features)
        checked = forest.is_draft.sum(dim=1, keepdim=True, dtype=torch.int32)
        return torch.cat([checked, verdict.accepted[:, None], verdict.made], dim=1).flatten()

    def _judge(
        self,
        step: ControlledStep | None,
        forest: Forest,
        slots: Tensor,  # of each row
        residual: Residual,
        logits: Tensor,
        sampled: Tensor,
    ) -> Verdict:
        passes, state = forest.matching(sampled), self._slots.sampling
        if threshold := self._typical_threshold:
            real = logits[:, : self._num_real_tokens]
            cutoffs = self._model.kernels.find_cutoffs(real, slots, state)
            passes |= typical(forest, real, cutoffs, state.temperature[slots], threshold)
        last_nodes = forest.deepest(passes)
        last_tokens = sampled.gather(1, last_nodes[:, None])[:, 0]
        if step:
            hidden = self._model.hidden_states(residual) if step.reads_hidden else None
            self._levels[-1] = self._walk.verify(
                step, forest, logits, hidden, last_nodes, last_tokens
            )
        return Verdict.of(forest, last_nodes, last_tokens, self._needs.depth)

    def _sample(
        self, residual: Residual, slots: Tensor, positions: Tensor, section: Section
    ) -> tuple[Tensor, Tensor]:
        """Each row's logits and token. No slot's last token changes."""
        with section("head"):
            logits = self._model.head(residual)
        with section("sampling"):
            real = logits[:, : self._num_real_tokens]
            return logits, self._model.kernels.sample(real, slots, positions, self._sampling)

    def _shifted(self, positions: Tensor, shifts: Tensor | None) -> Tensor | None:
        """A request's own position ids. Only rows whose output is thrown away are clamped."""
        if shifts is None:
            return None
        return (positions + shifts).clamp_(0, self.capacity.max_seq_len - 1)


def _position_shifts(step: ControlledStep | None, inputs: Inputs[Tensor]) -> Tensor | None:
    """Of each row's position id from the position that the plan gave it."""
    if not step or step.position_ids is None:
        return None
    return upload(step.position_ids, inputs.positions.device) - inputs.positions
