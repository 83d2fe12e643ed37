"""The output collectors."""

from headrace_kernels.interface import Kernels
from headrace_worker.decoding.collector import Collectors
from headrace_worker.decoding.collectors.candidates import Candidates
from headrace_worker.decoding.collectors.log_probs import (
    NormalizedLogProbs,
    OwnLogProbs,
    PromptLogProbs,
)
from headrace_worker.decoding.collectors.tensors import ContextTensor, GenerationTensor


def all_collectors(kernels: Kernels) -> Collectors:
    return Collectors(
        of_tokens=[
            OwnLogProbs(kernels),
            NormalizedLogProbs(),
            Candidates(),
            GenerationTensor("generation_logits", reads_hidden=False),
            GenerationTensor("generation_hidden_states", reads_hidden=True),
        ],
        of_context=[
            PromptLogProbs(kernels),
            ContextTensor("context_logits", reads_hidden=False),
            ContextTensor("context_hidden_states", reads_hidden=True),
        ],
    )
