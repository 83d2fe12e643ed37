"""A request's sequences, and the transcripts that tell of them: forks, or a beam search."""

from collections import defaultdict
from typing import Any, Protocol

from headrace_protocol.admitted import AdmittedRequest
from headrace_protocol.replica.plan import TokenOutput
from headrace_scheduler.core.beams import BeamSearch
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.searches import add_search
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.output.context_phase import give_first_token
from headrace_scheduler.output.text import Vocabulary
from headrace_scheduler.output.transcript import Fields, Transcript, made_tokens, repeated_outputs


class Answer(Protocol):
    first: Sequence  # which reads the prompt
    open_indexes: list[int]  # of the sequences that have had no last response

    @property
    def num_tokens(self) -> int:
        """All that have been made."""

    def join(self, core: Scheduler) -> None: ...

    def sequences(self) -> list[Sequence]:
        """Those that the core has, or had."""

    def respond(self, core: Scheduler, may_speak: bool) -> list[Fields]: ...

    def progress(self) -> list[Any]:
        """What was made, but is in no response."""


def open_answer(
    blank: Sequence, vocabulary: Vocabulary, logged: list[Fields], progress: list[Any]
) -> Answer:
    """Goes on from another replica's responses and saved progress, if there are any."""
    by_index = defaultdict(list)
    for response in logged:
        by_index[response["sequence_index"]].append(response)
    ended = {each["sequence_index"] for each in logged if each["is_sequence_final"]}
    indexes = [index for index in range(blank.request.num_sequences) if index not in ended]
    if blank.request.beams:
        return Beams(blank, indexes, vocabulary, by_index)
    return Forks(blank, indexes, vocabulary, by_index, progress)


class Forks:
    def __init__(
        self,
        blank: Sequence,
        indexes: list[int],
        vocabulary: Vocabulary,
        logged: dict[int, list[Fields]],
        progress: list[Any],
    ) -> None:
        self.open_indexes = indexes
        saved = {index: (tokens, outputs) for index, tokens, outputs in progress}
        self._transcripts = []
        for index in indexes:
            made, outputs = _resume(blank.request, logged[index], *saved.get(index, ([], [])))
            sequence = Sequence(blank.id, blank.request, blank.tokens + made, blank.deadline, index)
            sequence.outputs = outputs
            if blank.request.context_phase and not made:
                give_first_token(sequence, blank.request.context_phase)
            self._transcripts.append(Transcript(sequence, vocabulary, logged[index]))
        self.first, *forks = self._unfinished() or self.sequences()
        for fork in forks:
            fork.source, fork.fork_length = self.first, len(blank.tokens)

    @property
    def num_tokens(self) -> int:
        return sum(each.read - len(each.sequence.request.prompt) for each in self._transcripts)

    def join(self, core: Scheduler) -> None:
        for sequence in self._unfinished():
            core.add(sequence)

    def sequences(self) -> list[Sequence]:
        return [each.sequence for each in self._transcripts]

    def respond(self, core: Scheduler, may_speak: bool) -> list[Fields]:
        responses = []
        for each in self._transcripts:
            each.read_on()
            if each.reason:
                core.end(each.sequence, each.reason)
            if may_speak and (parts := each.respond()):
                responses += parts
                if each.is_over:
                    self.open_indexes.remove(each.sequence.index)
        return responses

    def progress(self) -> list[Any]:
        """A sequence that has ended is left out, since its last token would not end it again."""
        if self.first.request.streaming or self.first.request.generation_row_bytes:
            return []
        return [each.progress() for each in self._transcripts if not each.reason]

    def _unfinished(self) -> list[Sequence]:
        return [each for each in self.sequences() if not each.finish_reason]


class Beams:
    """A search that moves starts again. What it tells then does not repeat what it told."""

    def __init__(
        self,
        blank: Sequence,
        indexes: list[int],
        vocabulary: Vocabulary,
        logged: dict[int, list[Fields]],
    ) -> None:
        self.first = blank
        self.open_indexes = indexes
        self._search = BeamSearch(blank)
        self._vocabulary = vocabulary
        self._logged = logged
        self._told_length = len(made_tokens(logged[0]))

    @property
    def num_tokens(self) -> int:
        return self._search.num_tokens

    def join(self, core: Scheduler) -> None:
        add_search(core, self._search)

    def sequences(self) -> list[Sequence]:
        return self._search.beams or [self.first]

    def respond(self, core: Scheduler, may_speak: bool) -> list[Fields]:
        search, request = self._search, self.first.request
        if may_speak and search.results is not None:
            indexes, self.open_indexes = self.open_indexes, []
            return [part for index in indexes for part in self._tell(index, search.results)]
        if may_speak and request.replaces and search.length > self._told_length:
            self._told_length = search.length
            known = self.open_indexes[: len(search.beams)]
            return [part for index in known for part in self._tell(index, search.beams)]
        return []

    def progress(self) -> list[Any]:
        return []

    def _tell(self, index: int, ranked: list[Sequence]) -> list[Fields]:
        """A guide may allow fewer texts than were asked for. Then the last is repeated."""
        beam, logged = ranked[min(index, len(ranked) - 1)], self._logged[index]
        told = Sequence(beam.id, beam.request, beam.tokens, None, index, beam.finish_reason)
        if beam.request.replaces:  # all that the transcript must know is whether it is the first
            logged = [{"token_ids": []}] if logged else []
        told.outputs, told.score = beam.outputs[len(made_tokens(logged)) :], beam.score
        parts = Transcript(told, self._vocabulary, logged).respond()
        self._logged[index] = parts
        return parts


def _resume(
    request: AdmittedRequest, logged: list[Fields], saved_tokens: list[int], saved: list[Any]
) -> tuple[list[int], list[TokenOutput]]:
    if made := made_tokens(logged):
        return made, repeated_outputs(logged[-1]) if request.replaces else []
    return saved_tokens, [TokenOutput(*each) for each in saved]
