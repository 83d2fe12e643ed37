"""From logits to tokens for rows that have controls: stages, then sampling, then collectors."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace_kernels.interface import Kernels
from headrace_kernels.operands import SamplingState
from headrace_protocol.replica.plan import TokenOutput
from headrace_worker.copies import download, rows_of, upload
from headrace_worker.decoding.collector import Sampled, TokenFields, TokenReader
from headrace_worker.decoding.history import History
from headrace_worker.decoding.ragged import Ints
from headrace_worker.decoding.roster import Roster
from headrace_worker.decoding.stage import Batch

_NO_TOKEN = "The request's controls leave no token that could come next."
_NOT_A_NUMBER = "The next token's scores are not finite after the request's controls."


class Rows(NamedTuple):
    """Consecutive rows among those of a step that sample. Each field has an entry for each."""

    logits: Tensor
    hidden: Tensor | None
    slots: Tensor
    positions: Tensor
    host_slots: Ints
    host_positions: Ints

    def between(self, first: int, end: int) -> "Rows":
        return Rows._make(None if each is None else each[first:end] for each in self)


class _Failures(NamedTuple):
    """What tells which of the rows that went through the stages have failed."""

    samples: Ints
    errors: list[str]  # that stages have raised
    is_beam: NDArray[np.bool_]
    best: Tensor  # each row's highest score, which is NaN if any is

    def read(self) -> Iterator[tuple[int, str]]:
        columns = self.samples.tolist(), self.errors, self.is_beam, self.best.tolist()
        for sample, error, is_beam, best in zip(*columns, strict=True):
            if error:
                yield sample, error
            elif not best < math.inf:
                yield sample, _NOT_A_NUMBER
            elif best == -math.inf and not is_beam:  # a beam with no candidates just drops out
                yield sample, _NO_TOKEN


@dataclass
class Findings:
    """What a step's sampling is downloading, to be read once the step is over."""

    readers: list[tuple[Ints, TokenReader]] = field(default_factory=list)
    failures: list[_Failures] = field(default_factory=list)

    def read(self) -> list[TokenOutput]:
        outputs: defaultdict[int, TokenFields] = defaultdict(TokenFields)
        for samples, read in self.readers:
            read([outputs[sample] for sample in samples.tolist()])
        for each in self.failures:
            outputs.update((sample, TokenFields(error=error)) for sample, error in each.read())
        return [TokenOutput(sample, **vars(outputs[sample])) for sample in sorted(outputs)]


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        state: SamplingState,
        roster: Roster,
        history: History,
        vocabulary: int,
    ) -> None:
        self._kernels, self._state = kernels, state
        self._roster, self._history = roster, history
        self._vocabulary = vocabulary

    def sample(self, rows: Rows, findings: Findings, size: int) -> Tensor:
        """In pieces of `size` rows."""
        tokens = [
            self._sample_piece(rows.between(first, first + size), first, findings)
            for first in range(0, len(rows.host_slots), size)
        ]
        return torch.cat(tokens)

    def _sample_piece(self, rows: Rows, first: int, findings: Findings) -> Tensor:
        roster = self._roster
        is_staged = roster.facts["is_staged"][rows.host_slots]
        staged, scores, floors = rows.logits[:, : self._vocabulary], None, None
        if len(users := np.flatnonzero(is_staged)):
            batch = self._new_batch(rows, users)
            for stage, its_rows, settings in roster.users(roster.stages, batch.slots):
                stage.apply(batch, its_rows, settings)
            scores, best = batch.scores, batch.scores.amax(dim=1, keepdim=True)
            # These kernels also keep the stages' writes to the slots' state apart from the
            # sampling kernels, which read it before the kernel just before them has finished.
            staged = _for_sampling(rows.logits, users, scores, best)
            floors = _floors(batch, users, len(staged))
            errors = [sequence.error for sequence in batch.sequences]
            is_beam = roster.facts["is_beam"][batch.slots]
            findings.failures.append(
                _Failures(first + users, errors, is_beam, download(best[:, 0]))
            )
        tokens = self._kernels.sample(staged, rows.slots, rows.positions, self._state, floors)
        sampled = Sampled(
            rows.logits,
            rows.hidden,
            staged,
            tokens,
            self._state.temperature.index_select(0, rows.slots),
            partial(self._kernels.find_cutoffs, staged, rows.slots, self._without_top_p),
            scores,
            np.cumsum(is_staged) - 1,
        )
        for each, asking, settings in roster.users(roster.collectors.of_tokens, rows.host_slots):
            findings.readers.append((first + asking, each.collect(sampled, asking, settings)))
        return tokens

    @cached_property
    def _without_top_p(self) -> SamplingState:
        ones = np.ones(len(self._state.top_p), np.float32)
        return self._state._replace(top_p=upload(ones, self._state.top_p.device))

    def _new_batch(self, rows: Rows, users: Ints) -> Batch:
        slots, vocabulary = rows.host_slots[users], self._vocabulary
        facts = self._roster.facts[slots]
        logits = rows_of(rows.logits, users)
        padded = logits.new_empty(len(users), vocabulary // 16 * 16 + 16, dtype=torch.float32)
        padded[:, :vocabulary].copy_(logits[:, :vocabulary])
        if len(beams := np.flatnonzero(facts["is_beam"])):
            totals, at = padded.new_zeros(2, len(users), 1), upload(beams, logits.device)
            for term in totals.index_copy_(1, at, self._kernels.log_totals(rows_of(logits, beams))):
                padded -= term
        return Batch(
            padded,
            vocabulary,
            slots,
            lengths=rows.host_positions[users] + 1,
            prompt_lengths=facts["prompt_length"],
            sequences=self._roster.sequences[slots],
            floors=np.full(len(users), -np.inf, np.float32),
            history=self._history,
            sampling=self._state,
        )


def _for_sampling(logits: Tensor, users: Ints, scores: Tensor, best: Tensor) -> Tensor:
    """`logits` with the users' `scores`, in a type of which a cut-off has fewer bits to find.

    The best becomes 0, so that the likely tokens lose least by rounding, whatever was added to
    them. A row that has failed gets zeros for its NaNs, since its slot still needs some token.
    """
    vocabulary, width = scores.shape[1], logits.stride(0)  # or sampling would compile again
    shifted = logits.new_empty(len(users), width)[:, :vocabulary]
    torch.sub(scores, best, out=shifted).nan_to_num_(0.0, neginf=-torch.inf)
    if len(users) == len(logits):
        return shifted
    whole = logits.new_empty(len(logits), width)[:, :vocabulary].copy_(logits[:, :vocabulary])
    return whole.index_copy_(0, upload(users, logits.device), shifted)


def _floors(batch: Batch, users: Ints, rows: int) -> Tensor | None:
    if np.isinf(batch.floors).all():
        return None
    floors = np.full(rows, -np.inf, np.float32)
    floors[users] = batch.floors
    return batch.upload(floors)
