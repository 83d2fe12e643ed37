"""Keep a proposer told of each step, and run it afterwards, in a graph of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace_kernels.operands import Layout, Residual
from headrace_worker.models.decoder import Decoder, Taps
from headrace_worker.speculation.proposer import Proposer, Seats
from headrace_worker.speculation.verifier import Forest, Verdict
from headrace_worker.step.graphs import Graphs
from headrace_worker.step.inputs import Inputs, Shape


class Drafter:
    def __init__(self, proposer: Proposer, model: Decoder, seats: Seats) -> None:
        self.proposer = proposer
        self._model, self._seats, self._needs = model, seats, proposer.needs
        self._slots = torch.full_like(seats.trees.last_positions, -1)  # that last sampled
        self._graphs = Graphs([], self.draft)
        if proposer.cache:
            proposer.cache.open(seats.capacity, seats.page_table)
        proposer.open(seats)

    def capture(self, shapes: list[Shape]) -> None:
        self._graphs = Graphs(shapes, self.draft)
        for shape in shapes:
            self._graphs.replay(shape)

    def launch(self, needed: Shape) -> None:
        if graphed := self._graphs.smallest_holding(needed):
            self._graphs.replay(graphed)
        else:
            self.draft(needed)

    def draft(self, shape: Shape) -> list[Tensor]:
        slots = self._slots[: shape.samples]
        self._seats.trees.add_drafts(slots, *self.proposer.propose(slots, shape.drafts))
        return []

    def begin_step(self, sample_slots: Tensor) -> Taps:
        self._slots.fill_(-1)[: len(sample_slots)] = sample_slots
        return dict.fromkeys(self._needs.taps)

    def features(self, residual: Residual | None, taps: Taps) -> Tensor | None:
        if taps:
            return torch.cat([each for each in taps.values() if each is not None], dim=1)
        if residual and self._needs.reads_features:
            return self._model.hidden_states(residual)
        return None

    def note_samples(self, inputs: Inputs[Tensor], features: Tensor | None, is_whole: bool) -> None:
        """After a plain step. `features` has all its rows, or else those that sampled."""
        seats, slots = self._seats, inputs.sample_slots
        if self._needs.reads_guesses:
            seats.guesses[slots] = torch.full_like(slots[:, None], -1)
        if features is not None:
            seats.features[slots] = features[inputs.sample_rows] if is_whole else features
            if self._needs.follows:
                self.proposer.follow(inputs.slots, inputs.positions, features)

    def note_verdict(
        self,
        forest: Forest,
        verdict: Verdict,
        layout: Layout,
        sampled: Tensor,
        features: Tensor | None,
    ) -> None:
        """After a step of trees, in which `sampled` is the token after each node."""
        seats, (trees, nodes) = self._seats, sampled.shape
        if self._needs.reads_guesses:
            guesses = torch.where(forest.is_draft | (forest.depths == 0), sampled, -1)
            unchecked = seats.guesses.shape[1] - nodes
            seats.guesses[forest.slots] = F.pad(guesses, (0, unchecked), value=-1)
        if features is not None:
            rows = verdict.last_nodes + nodes * torch.arange(trees, device=sampled.device)
            seats.features[forest.slots] = features[rows]
            if self._needs.follows:
                kept = torch.where(verdict.is_kept.flatten(), layout.slots, -1)
                self.proposer.follow(kept, layout.positions, features)
