"""Check what a request asks of the worker against a model, and settle it as Controls."""

from headrace_protocol.admission.model_tokens import ModelTokens
from headrace_protocol.admitted import AdmittedRequest
from headrace_protocol.errors import refuse
from headrace_protocol.grammars.forms import Grammars
from headrace_protocol.model_card import ModelCard
from headrace_protocol.output import FLOAT_BYTES, MAX_PROMPT_LOG_PROBS, MAX_TENSOR_BYTES
from headrace_protocol.replica.controls import Controls
from headrace_protocol.request import Request

# Sequences times the square of their length, when each response repeats its sequence.
MAX_REPEATED_TOKENS = 2**24
MAX_BAD_TOKENS = 16_384  # in all bad words together
_AS_THEY_ARE = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
_AS_THEY_ARE |= {"no_repeat_ngram_size", "min_tokens", "min_p", "top_p_decay", "top_p_min"}
_OF_OUTPUT = {"log_probs", "normalize_log_probs", "prompt_log_probs", "top_log_probs"}
_NONE = Controls()
_PLAIN = {"prompt", "messages", "input_token_ids", "max_tokens", "stop", "ignore_eos", "streaming"}
_PLAIN |= {"id", "reply_to", "priority", "tenant", "sampling", "output"}
_PLAIN |= {"temperature", "top_k", "top_p", "seed", "top_log_probs"}  # the last needs `log_probs`


class ControlChecks:
    def __init__(self, card: ModelCard, tokens: ModelTokens, tries_grammars: bool) -> None:
        self._card = card
        self._tokens = tokens
        self._grammars = Grammars(card, tries_grammars)

    def settle(self, request: Request, admitted: AdmittedRequest) -> None:
        """Set `admitted.controls`, if the request needs any, and the sizes of its tensors."""
        if _is_plain(request):
            return
        sampling = request.sampling
        controls = Controls(
            **sampling.model_dump(include=_AS_THEY_ARE, exclude_none=True),
            **request.output.model_dump(include=_OF_OUTPUT),
            tensors=request.output.tensors,
            bad_words=self._bad_words(request.bad_words),
            position_ids=_position_ids(request, admitted, self._card.max_seq_len),
            post_processor=self._post_processor(request.logits_post_processor_name),
            client_id=request.client_id if request.logits_post_processor_name else None,
        )
        if controls.position_ids and self._card.is_recurrent:
            refuse("position_ids", "this model is recurrent, and has no positions")
        controls.bias_ids, controls.bias_values = self._biases(request)
        if sampling.top_p_reset_ids is not None:
            self._tokens.check_ids("sampling.top_p_reset_ids", [sampling.top_p_reset_ids])
            controls.top_p_reset_id = sampling.top_p_reset_ids
        if sampling.min_tokens > admitted.max_tokens:
            refuse(
                "sampling.min_tokens", f"it is more than the {admitted.max_tokens} that may be made"
            )
        if request.guided_decoding:
            self._check_guide(request, admitted)
            controls.grammar = self._grammars.of(request.guided_decoding)
        if controls.min_tokens or controls.grammar:
            controls.end_ids = admitted.end_ids
        if admitted.beams:  # enough that the best which do not end are among them
            endings = len(admitted.end_ids) + len(admitted.stop_words)
            wanted = max(admitted.num_slots + endings, controls.top_log_probs)
            controls.candidates = min(wanted, self._card.vocab_size)
        if controls != _NONE:
            admitted.controls = controls
            self._measure_outputs(controls, admitted)
        _check_repetition(admitted)

    def _bad_words(self, words: list[list[int] | str]) -> list[list[int]]:
        """A text is banned both as it is, and after a space."""
        texts = [
            form for each in words if isinstance(each, str) for form in (each, f" {each.lstrip()}")
        ]
        banned = [each for each in words if not isinstance(each, str)]
        banned += self._tokens.encode("bad_words", texts, add_special_tokens=False) if texts else []
        self._tokens.check_ids("bad_words", [token for each in banned for token in each])
        if (count := sum(map(len, banned))) > MAX_BAD_TOKENS:
            refuse("bad_words", f"they have {count} tokens, but the limit is {MAX_BAD_TOKENS}")
        return [list(each) for each in dict.fromkeys(map(tuple, banned)) if each]

    def _biases(self, request: Request) -> tuple[list[int], list[float]]:
        dense, size = request.embedding_bias, self._card.vocab_size
        if dense is not None and len(dense) != size:
            refuse("embedding_bias", f"it has {len(dense)} values, but the vocabulary has {size}")
        biases = {token: bias for token, bias in enumerate(dense or []) if bias}
        for token, bias in request.logit_bias.items():
            biases[int(token)] = biases.get(int(token), 0) + bias
        self._tokens.check_ids("logit_bias", list(biases))
        return list(biases), list(biases.values())

    def _post_processor(self, name: str | None) -> str:
        if name and name not in self._card.post_processors:
            known = ", ".join(self._card.post_processors) or "none"
            refuse(
                "logits_post_processor_name", f"{name!r} is not registered; this model has {known}"
            )
        return name or ""

    def _check_guide(self, request: Request, admitted: AdmittedRequest) -> None:
        self._tokens.require_tokenizer("guided_decoding")
        if request.ignore_eos or not admitted.end_ids:
            field = "ignore_eos" if request.ignore_eos else "end_id"
            refuse(field, "a guided text needs an end id, with which to end once it is complete")
        if request.sampling.min_tokens:
            refuse(
                "sampling.min_tokens", "it cannot go with a guide, which decides where a text ends"
            )

    def _measure_outputs(self, controls: Controls, admitted: AdmittedRequest) -> None:
        prompt = len(admitted.prompt)
        values = prompt * (1 + controls.top_log_probs)
        if controls.prompt_log_probs and values > MAX_PROMPT_LOG_PROBS:
            refuse(
                "output.prompt_log_probs",
                f"that is {values} values, but the limit is {MAX_PROMPT_LOG_PROBS}",
            )
        for name in controls.tensors:
            width = self._card.vocab_size if name.endswith("logits") else self._card.hidden_size
            if name.startswith("context"):
                admitted.context_row_bytes += width * FLOAT_BYTES
            else:
                admitted.generation_row_bytes += width * FLOAT_BYTES
        rows = admitted.max_tokens * admitted.num_slots
        size = prompt * admitted.context_row_bytes + rows * admitted.generation_row_bytes
        if size > MAX_TENSOR_BYTES:
            reason = f"the tensors may take {size} bytes, but the limit is {MAX_TENSOR_BYTES}"
            refuse("output", f"{reason}; shorten the prompt, or lower max_tokens")


def _is_plain(request: Request) -> bool:
    """As most requests are. A field that is not known to be plain counts as a control."""
    for part in (request, request.sampling, request.output):
        for name in part.model_fields_set - _PLAIN:
            if (value := getattr(part, name)) is not None and value is not False:
                return False
    return True


def _position_ids(request: Request, admitted: AdmittedRequest, max_seq_len: int) -> list[int]:
    if (ids := request.position_ids) is None:
        return []
    if len(ids) != len(admitted.prompt):
        refuse(
            "position_ids",
            f"there are {len(ids)}, but the prompt has {len(admitted.prompt)} tokens",
        )
    if admitted.open_ended:
        admitted.max_tokens = max(min(admitted.max_tokens, max_seq_len - ids[-1]), 1)
    if (highest := max(*ids, ids[-1] + admitted.max_tokens - 1)) >= max_seq_len:
        refuse(
            "position_ids",
            f"with the output they reach {highest}, but the last is {max_seq_len - 1}",
        )
    return ids


def _check_repetition(admitted: AdmittedRequest) -> None:
    if admitted.replaces and admitted.num_sequences * admitted.max_tokens**2 > MAX_REPEATED_TOKENS:
        most = int((MAX_REPEATED_TOKENS / admitted.num_sequences) ** 0.5)
        refuse("return_all_generated_tokens", f"it needs a max_tokens of at most {most}")
