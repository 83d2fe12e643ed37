"""A context and a generation replica on one card. This checks results, not speed."""

import pytest

from headrace import Executor
from tests.support.backends import DEVICE, needs_gpu
from tests.support.checkpoints import TOKENIZER_SIZE
from tests.support.engine import random_requests
from tests.support.oracle import greedy_tokens

pytestmark = needs_gpu

POOLS = {"context_replicas": 1, "generation_replicas": 1, "handover_min_tokens": 1}
LIMITS = {"max_batch_size": 8, "max_num_tokens": 64, "kv_cache_tokens": 4096}


@pytest.mark.parametrize("transport", ["zmq", "nixl"])
def test_kv_from_gpu_memory_gives_the_tokens_of_transformers(tiny_model, transport):
    """The longer prompts are pulled layer by layer."""
    requests = random_requests(12, TOKENIZER_SIZE, 300, 20, output={"perf_metrics": True})
    settings = POOLS | LIMITS | DEVICE | {"kv_transport": transport, "early_transfer_tokens": 150}

    with Executor.launch(tiny_model, **settings) as executor:
        outputs = executor.generate(requests, progress=False)

    for request, output in zip(requests, outputs, strict=True):
        prompt, count = request.input_token_ids, request.max_tokens
        assert output.token_ids == greedy_tokens(tiny_model, prompt, count)
        assert output.perf_metrics.kv_transfer_bytes or count == 1 or len(prompt) <= 16
