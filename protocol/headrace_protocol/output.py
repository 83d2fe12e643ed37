"""What a request may ask for besides tokens and text, and the forms in which that comes."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from headrace_protocol.fields import ClosedMap, Data, Flag

MAX_TOP_LOG_PROBS = 20
MAX_PROMPT_LOG_PROBS = 2**18  # the prompt's tokens * (1 + top_log_probs)
MAX_TENSOR_BYTES = 256 * 2**20  # of one request in all
MAX_PART_BYTES = 2**20  # of the tensors in one response, unless one token's rows take more
FLOAT_BYTES = 4  # of each value of a tensor
LOWEST_LOG_PROB = -9999.0  # stands for an impossible token, since JSON has no infinity

TopCount = Annotated[int, Field(strict=True, ge=0, le=MAX_TOP_LOG_PROBS)]
TensorName = Literal[
    "context_logits",
    "generation_logits",
    "context_hidden_states",
    "generation_hidden_states",
    "encoder_output",
]


class AdditionalOutput(ClosedMap):
    """`hidden_states` is what the model's head reads: the last layer's output, normed."""

    name: Literal["hidden_states"]
    gather_context: Flag = False


class OutputConfig(ClosedMap):
    perf_metrics: Flag = False
    log_probs: Flag = False
    prompt_log_probs: Flag = False
    top_log_probs: TopCount = 0
    normalize_log_probs: Flag = False
    context_logits: Flag = False
    generation_logits: Flag = False
    encoder_output: Flag = False
    embedding: Flag = False
    exclude_input_from_output: Flag = True
    additional_model_outputs: list[AdditionalOutput] = Field(default_factory=list, max_length=1)

    @property
    def tensors(self) -> list[TensorName]:
        hidden = self.additional_model_outputs
        wanted: dict[TensorName, bool] = {
            "context_logits": self.context_logits,
            "context_hidden_states": any(each.gather_context for each in hidden),
            "generation_logits": self.generation_logits,
            "generation_hidden_states": bool(hidden),
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if self.top_log_probs and not (self.log_probs or self.prompt_log_probs):
            raise ValueError("top_log_probs needs log_probs or prompt_log_probs")
        if self.normalize_log_probs and not self.log_probs:
            raise ValueError("normalize_log_probs needs log_probs")
        return self


class TensorRows(BaseModel):
    """Rows of a float32 matrix, from the row `start`. `data` is little-endian; in JSON, base64."""

    start: int
    shape: tuple[int, int]
    data: Data = Field(repr=False)
