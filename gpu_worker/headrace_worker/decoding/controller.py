"""Follow the sequences that have controls through each plan, and finish the steps they are in."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace_kernels.operands import Residual, SamplingState
from headrace_protocol.replica.plan import Capacity, ContextOutput, Plan, TokenOutput
from headrace_worker.copies import Arriving, upload
from headrace_worker.decoding.collector import Collectors
from headrace_worker.decoding.context import ChunkContext
from headrace_worker.decoding.history import History
from headrace_worker.decoding.memory import piece_rows
from headrace_worker.decoding.ragged import Ints
from headrace_worker.decoding.roster import Roster
from headrace_worker.decoding.sampler import Findings, Rows, Sampler
from headrace_worker.decoding.stage import Stage
from headrace_worker.models.decoder import Decoder, Section
from headrace_worker.step.inputs import Inputs


class ControlledStep(NamedTuple):
    """A step that a plain one cannot stand in for."""

    slots: Ints  # of the rows that sample
    positions: Ints
    is_decode: NDArray[np.bool_]
    position_ids: Ints | None  # of every row, if any differs from its position
    contexts: list[ChunkContext]
    reads_hidden: bool
    findings: Findings
    after_waiting: Callable[[], None] = lambda: None  # for the step before it

    def read(self) -> tuple[list[TokenOutput], list[ContextOutput]]:
        """Once it is over."""
        return self.findings.read(), [each.read() for each in self.contexts]


class Fed(NamedTuple):
    """What was launched before a step's forward pass."""

    position_ids: Tensor | None
    last_tokens: Arriving | None  # of every slot, if a stage needs any on the host


class Controller:
    def __init__(
        self,
        model: Decoder,
        capacity: Capacity,
        state: SamplingState,
        vocabulary: int,
        stages: list[Stage[Any]],
        collectors: Collectors,
    ) -> None:
        self._model, self._state, self._vocabulary = model, state, vocabulary
        self._roster = Roster(capacity.slots, stages, collectors)
        self._history = History(capacity, model.device)
        self._piece_rows = partial(piece_rows, capacity, model.vocab_size)
        self._sampler = Sampler(model.kernels, state, self._roster, self._history, vocabulary)

    def take(self, plan: Plan, after_waiting: Callable[[], None]) -> ControlledStep | None:
        """Note every plan, on the host alone. None if its step is plain."""
        roster = self._roster
        for start in plan.starts:
            roster.start(start)
            if start.extras:
                self._history.forget_from(start.slot, 0)
        if not roster.occupied:
            return None
        chunks = np.frombuffer(plan.chunks, np.int32).reshape(-1, 4)
        decodes = np.frombuffer(plan.decodes, np.int32).reshape(-1, 2)
        contexts = self._take_chunks(plan, chunks)
        ending = chunks[chunks[:, 3] == 1]
        slots = np.concatenate([ending[:, 0], decodes[:, 0]])
        positions = np.concatenate([ending[:, 1] + ending[:, 2] - 1, decodes[:, 1]])
        position_ids, facts = self._position_ids(chunks, decodes), roster.facts[slots]
        if position_ids is None and not contexts and not facts["changes_sampling"].any():
            return None
        is_decode = np.arange(len(slots)) >= len(ending)
        reads_hidden = bool(contexts or facts["reads_hidden"].any())
        rows = slots, positions, is_decode, position_ids
        return ControlledStep(*rows, contexts, reads_hidden, Findings(), after_waiting)

    def feed(self, step: ControlledStep) -> Fed:
        """Before the forward pass: bring the tokens that it is fed to where stages read them."""
        facts, last_token = self._roster.facts[step.slots], self._state.last_token
        is_awaited = (facts["tokens_on_host"] & step.is_decode).any()
        last_tokens = Arriving(last_token) if is_awaited else None
        if (rows := facts["tokens_on_device"] & ~step.is_decode).any():
            known = [each.tokens for each in self._roster.sequences[step.slots[rows]]]
            self._history.add_known(step.slots[rows], step.positions[rows], known)
        if (rows := facts["tokens_on_device"] & step.is_decode).any():
            self._history.add_sampled(step.slots[rows], step.positions[rows], last_token)
        ids = step.position_ids
        return Fed(None if ids is None else upload(ids, last_token.device), last_tokens)

    def finish(
        self,
        step: ControlledStep,
        fed: Fed,
        residual: Residual | None,
        inputs: Inputs[Tensor],
        section: Section,
    ) -> Tensor:
        """The tokens. `residual` has the rows that sample, or all if hidden states are read."""
        model, hidden = self._model, None
        if residual is not None and step.reads_hidden:
            with section("context"):
                hidden = self._collect_context(step, residual)
            hidden = hidden.index_select(0, inputs.sample_rows)
            residual = Residual(residual.total.index_select(0, inputs.sample_rows))
        if residual is None or not len(step.slots):
            return inputs.tokens.new_empty(0)
        with section("head"):
            logits = model.head(residual)
        on_device = inputs.sample_slots, inputs.sample_positions
        with section("sampling"):
            return self._choose(
                step, fed, Rows(logits, hidden, *on_device, step.slots, step.positions)
            )

    def choose(
        self, step: ControlledStep, fed: Fed, logits: Tensor, hidden: Tensor | None = None
    ) -> Tensor:
        """`finish`, where the logits of the rows that sample are already there."""
        on_host = step.slots, step.positions
        slots, positions = (upload(each.astype(np.int32), logits.device) for each in on_host)
        return self._choose(step, fed, Rows(logits, hidden, slots, positions, *on_host))

    def changes_sampling(self, slots: Ints) -> NDArray[np.bool_]:
        uses: NDArray[np.bool_] = self._roster.facts["changes_sampling"][slots]
        return uses

    def sample(
        self,
        slots: Ints,
        positions: Ints,
        logits: Tensor,
        hidden: Tensor | None,
        findings: Findings,
    ) -> Tensor:
        """`feed` and `choose` at once, for decodes."""
        step = ControlledStep(
            slots, positions, np.ones(len(slots), bool), None, [], False, findings
        )
        return self.choose(step, self.feed(step), logits, hidden)

    def _choose(self, step: ControlledStep, fed: Fed, rows: Rows) -> Tensor:
        if fed.last_tokens:
            self._add_to_host(step, fed.last_tokens.wait())
            step.after_waiting()
        size = self._piece_rows(longest=int(step.positions.max()) + 1)
        return self._sampler.sample(rows, step.findings, size)

    def _take_chunks(self, plan: Plan, chunks: Ints) -> list[ChunkContext]:
        """Note their tokens, which for a beam are news. Returns those that are collected."""
        contexts, end_row = [], 0
        for slot, start, length, _ in chunks.tolist():
            row, end_row = end_row, end_row + length
            if (sequence := self._roster.sequences[slot]) is None:
                continue
            # A prompt is known already, with the ids of a table's rows, which chunks lack.
            if (known := max(sequence.prompt_length - start, 0)) < length:
                news = plan.chunk_tokens[row + known : end_row]
                sequence.tokens[start + known : start + length] = news
            self._history.forget_from(slot, start)
            first = max(start, int(self._roster.facts["context_from"][slot]))
            if positions := range(first, min(start + length, sequence.prompt_length)):
                contexts.append(ChunkContext(sequence, row + first - start, positions))
        return contexts

    def _position_ids(self, chunks: Ints, decodes: Ints) -> Ints | None:
        has_ids, shifts = (
            self._roster.facts[name] for name in ("has_position_ids", "position_shift")
        )
        if not (has_ids[chunks[:, 0]].any() or has_ids[decodes[:, 0]].any()):
            return None
        parts = []
        for slot, start, length, _ in chunks.tolist():
            parts.append(np.arange(start, start + length) + shifts[slot])
            if has_ids[slot]:
                ids = self._roster.sequences[slot].recipe.controls.position_ids
                given = ids[start : start + length]
                parts[-1][: len(given)] = given
        return np.concatenate([*parts, decodes[:, 1] + shifts[decodes[:, 0]]], dtype=np.int32)

    def _collect_context(self, step: ControlledStep, residual: Residual) -> Tensor:
        """Returns every row's hidden state."""
        model, collectors = self._model, self._roster.collectors.of_context
        hidden, size = model.hidden_states(residual), self._piece_rows()

        def logits_of(rows: slice) -> Tensor:
            return model.head(Residual(residual.total[rows]))

        for each in step.contexts:
            each.collect(collectors, hidden, logits_of, self._vocabulary, size)
        return hidden

    def _add_to_host(self, step: ControlledStep, last_tokens: Tensor) -> None:
        rows = self._roster.facts["tokens_on_host"][step.slots] & step.is_decode
        slots = step.slots[rows]
        tokens = last_tokens.numpy()[slots].tolist()
        for sequence, token in zip(self._roster.sequences[slots], tokens, strict=True):
            sequence.tokens.append(token)
