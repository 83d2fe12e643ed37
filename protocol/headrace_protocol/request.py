"""The native request: one map for the JSON body, the stream entry and the Python object."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from headrace_protocol.chat import Messages, TemplateVariables, Tools
from headrace_protocol.context_phase import ContextPhaseParams, RequestType
from headrace_protocol.drafts import ExternalDraftTokens, LookaheadConfig
from headrace_protocol.errors import InvalidRequestError, refuse
from headrace_protocol.fields import (
    EMPTY_LIST,
    MAX_DURATION_MS,
    ClosedMap,
    Flag,
    Fraction,
    Label,
    Text,
    TokenCount,
    TokenId,
    TokenIds,
)
from headrace_protocol.guide import GuidedDecoding
from headrace_protocol.lora import Lora
from headrace_protocol.output import OutputConfig
from headrace_protocol.prompt_inputs import MropeConfig, PromptTuningConfig
from headrace_protocol.retention import KvCacheRetention
from headrace_protocol.sampling import SamplingConfig
from headrace_protocol.tensors import InputTensor
from headrace_protocol.trace_context import TraceContext, TraceParent, TraceState
from headrace_protocol.wire import digest_of

MAX_REQUEST_BYTES = 32 * 2**20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_WORDS = 1024
MAX_WORD_TOKENS = 64
MAX_LOGIT_BIASES = 4096
MAX_VOCABULARY = 2**20
_PARTS: dict[str, type[ClosedMap]] = {
    "sampling": SamplingConfig,
    "output": OutputConfig,
    "guided_decoding": GuidedDecoding,
}
_PART_OF_FIELD = {name: part for part, fields in _PARTS.items() for name in fields.model_fields}


def _with_text_keys(biases: Any) -> Any:
    if not isinstance(biases, dict):
        return biases
    if len(biases) > MAX_LOGIT_BIASES:
        raise ValueError(f"there are {len(biases)} tokens, but the limit is {MAX_LOGIT_BIASES}")
    return {str(token): bias for token, bias in biases.items()}


RequestId = Annotated[str, Field(strict=True, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@=+~-]{0,127}$")]
Tenant = Annotated[str, Field(strict=True, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}$")]
Channel = Annotated[str, Field(strict=True, min_length=1, max_length=512)]
AllottedTimeMs = Annotated[int, Field(strict=True, ge=1, le=MAX_DURATION_MS)]
StopString = Annotated[str, Field(strict=True, min_length=1, max_length=MAX_STOP_CHARACTERS)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)]
StopTokenIds = Annotated[list[TokenId], Field(max_length=MAX_STOP_TOKEN_IDS, fail_fast=True)]
Word = Annotated[list[TokenId], Field(min_length=1, max_length=MAX_WORD_TOKENS, fail_fast=True)]
Words = Annotated[list[Word], Field(max_length=MAX_WORDS, fail_fast=True)]
BadWords = Annotated[list[Word | StopString], Field(max_length=MAX_WORDS, fail_fast=True)]
Bias = Annotated[float, Field(strict=True, ge=-1e38, le=1e38, allow_inf_nan=False)]
Biases = Annotated[list[Bias], Field(max_length=MAX_VOCABULARY, fail_fast=True)]
# Token ids are written as text, as JSON must and msgpack's readers expect.
LogitBias = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Bias], BeforeValidator(_with_text_keys)
]
ClientId = Annotated[int, Field(strict=True, ge=0, lt=2**64)]


class Request(ClosedMap):
    """One prompt to continue. A `max_tokens` of None runs to the end of the context."""

    prompt: Text | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template_kwargs: TemplateVariables | None = None
    input_token_ids: TokenIds | None = None
    max_tokens: TokenCount | None
    id: RequestId | None = None
    streaming: Flag = False
    priority: Fraction = 0.5
    tenant: Tenant | None = None
    reply_to: Channel | None = None
    ignore_eos: Flag = False
    end_id: TokenId | None = None
    stop: StopStrings = EMPTY_LIST
    stop_token_ids: StopTokenIds = EMPTY_LIST
    sampling: SamplingConfig = SamplingConfig()
    output: OutputConfig = Field(default_factory=OutputConfig)  # pydantic would deep-copy a default
    allotted_time_ms: AllottedTimeMs | None = None
    cache_salt: Label | None = None
    kv_cache_retention: KvCacheRetention | None = None
    stop_words: Words = EMPTY_LIST
    bad_words: BadWords = EMPTY_LIST
    embedding_bias: Biases | None = None
    logit_bias: LogitBias = Field(default_factory=dict)
    pad_id: TokenId | None = None
    position_ids: TokenIds | None = None
    prompt_tuning: PromptTuningConfig | None = None
    mrope: MropeConfig | None = None
    encoder_input_token_ids: TokenIds | None = None
    encoder_input_features: InputTensor | None = None
    encoder_output_length: TokenCount | None = None
    cross_attention_mask: InputTensor | None = None
    skip_cross_attn_blocks: Flag = False
    guided_decoding: GuidedDecoding | None = None
    logits_post_processor_name: Label | None = None
    client_id: ClientId | None = None
    return_all_generated_tokens: Flag = False
    request_type: RequestType = "context_and_generation"
    context_phase_params: ContextPhaseParams | None = None
    external_draft_tokens: ExternalDraftTokens | None = None
    lookahead: LookaheadConfig | None = None
    language_adapter_uid: TokenId | None = None
    lora: Lora | None = None
    traceparent: TraceParent | None = None
    tracestate: TraceState | None = None

    @property
    def names_encoder_input(self) -> bool:
        return self.encoder_input_token_ids is not None or self.encoder_input_features is not None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        given = 3 - [self.prompt, self.messages, self.input_token_ids].count(None)
        if given > 1 or not (given or self.names_encoder_input):
            raise ValueError("give exactly one of prompt, messages and input_token_ids")
        if self.tools and not self.messages:
            raise ValueError("tools need messages")
        if self.chat_template_kwargs and not self.messages:
            raise ValueError("chat_template_kwargs needs messages")
        return self

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.sampling.beam_widths and self.stop:
            raise ValueError("stop cannot go with beam search; give stop_words, as token ids")
        if self.sampling.beam_widths and self.output.normalize_log_probs:
            raise ValueError("output.normalize_log_probs cannot go with beam search")
        if self.tracestate and not self.traceparent:
            raise ValueError("tracestate needs traceparent")
        if self.return_all_generated_tokens and not self.streaming:
            raise ValueError("return_all_generated_tokens needs streaming")
        if self.return_all_generated_tokens and self.output.tensors:
            raise ValueError("return_all_generated_tokens cannot go with logits or hidden states")
        if (self.request_type == "generation_only") != (self.context_phase_params is not None):
            raise ValueError("request_type generation_only and context_phase_params go together")
        return self

    @classmethod
    def from_map(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            refusal = InvalidRequestError.from_validation(error, cls.model_fields)
        if part := _PART_OF_FIELD.get(name := refusal.field or ""):
            refuse(name, f'it belongs in {part}; send {{"{part}": {{"{name}": ...}}}}')
        raise refusal

    def to_map(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    def digest(self) -> str:
        """Tell a repeat from a different request under the same id.

        Defaults are left out, so that adding a field does not change stored digests.
        """
        asked = self.model_dump(
            exclude_defaults=True, exclude={"id", "reply_to", *TraceContext._fields}
        )
        if self.lora and self.lora.weights:  # which a whole batch may share
            asked["lora"]["weights"] = self.lora.outline.digest
        return digest_of(asked)
