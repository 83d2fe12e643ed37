"""One step: the plan for the worker, and who is in it."""

from array import array
from typing import Any

from headrace_protocol.replica.plan import Drafting, Extras, Plan, SlotStart
from headrace_scheduler.core.sequence import Sequence


class Step:
    def __init__(self, epoch: int, number: int, now: float) -> None:
        self.plan = Plan(epoch, number, [], array("i"), array("i"), array("i"), array("i"))
        self.inputs: dict[str, Any] = {}  # for the worker's feeds, by their names
        self.has_news = False  # for the worker, even if it has no rows and no inputs
        self.planned_at = now
        self.started: list[Sequence] = []  # the first of each request, the first time
        self.paused: set[Sequence] = set()
        self.context_bytes = 0  # of the tensors that its chunks will return
        self.other_tokens = 0  # the work that resources add to it, which counts against its budget
        self.in_encoder: list[Sequence] = []
        self.in_context: list[Sequence] = []
        self.in_generation: list[Sequence] = []
        self.num_beam_rows = 0  # of `in_context`, the beams that read only their latest token
        self.num_generated = 0  # tokens, once its result is in; a beam makes one too
        self.num_drafts = self.num_accepted = 0  # likewise

    @property
    def num_tokens(self) -> int:
        return len(self.plan.chunk_tokens) + len(self.in_generation)

    @property
    def size(self) -> int:
        """Steps of one size have tokens within a factor of two, and take about as long."""
        return (self.num_tokens + self.other_tokens).bit_length()

    @property
    def num_samples(self) -> int:
        return sum(self.plan.chunks[3::4]) + len(self.in_generation)

    def add_start(self, sequence: Sequence, slot: int, speculates: bool) -> None:
        request = sequence.request
        sampling = request.temperature, request.top_k, request.top_p, sequence.random_key()
        more = _extras(sequence), _drafting(sequence) if speculates else None
        self.plan.starts.append(SlotStart(slot, sequence.generation, *sampling, *more))
        if not (sequence.num_pauses or sequence.source):
            self.started.append(sequence)

    def add_chunk(self, sequence: Sequence, length: int) -> None:
        assert sequence.slot is not None
        start, end = sequence.scheduled, sequence.scheduled + length
        self.plan.chunks.extend((sequence.slot, start, length, end == len(sequence.tokens)))
        self.plan.chunk_tokens.extend(sequence.tokens[start:end])
        self.in_context.append(sequence)
        if sequence.request.beams and start == len(sequence.tokens) - 1:
            self.num_beam_rows += start >= len(sequence.request.prompt)
        if sequence.context_end >= 0:
            self.context_bytes += length * sequence.request.context_row_bytes


def _extras(sequence: Sequence) -> Extras | None:
    request, prompt = sequence.request, len(sequence.request.prompt)
    if not request.controls:
        return None
    context_from = prompt if sequence.context_end < 0 else sequence.context_end
    tokens = array("i", sequence.tokens)
    return Extras(request.packed_controls, sequence.id, tokens, prompt, context_from)


def _drafting(sequence: Sequence) -> Drafting:
    request, tokens = sequence.request, array("i", sequence.tokens)
    ends = len(request.prompt), sequence.max_length - 1
    return Drafting(tokens, *ends, request.draft_tokens, request.lookahead)
