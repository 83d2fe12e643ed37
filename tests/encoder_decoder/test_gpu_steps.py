"""The encoder stage and padded graphs with the Triton kernels, on a mock of a GPU."""

import pytest
import torch

from headrace_protocol.request import Request
from headrace_protocol.tensors import InputTensor
from tests.support.backends import HAS_GPU
from tests.support.encoder_decoders import assert_greedy, encoder_fields, save_encoder_decoder
from tests.support.engine import run_to_end
from tests.support.speculation import loaded

pytest.importorskip("triton")

from tests.support.mock_gpu import mock_gpu

pytestmark = pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")

TINY = {"max_batch_size": 2, "max_num_tokens": 4, "kv_cache_tokens": 128, "max_seq_len": 32}
_AS_BART = {"decoder_layers": 1, "decoder_attention_heads": 1, "encoder_attention_heads": 1}
ONE_HEAD = {"t5": {"num_decoder_layers": 1, "num_heads": 1}, "bart": _AS_BART, "whisper": _AS_BART}


@pytest.mark.parametrize("family", ONE_HEAD)
def test_graphs_follow_masks_and_nothing_compiles_late(tmp_path, family):
    model = save_encoder_decoder(tmp_path, family, **ONE_HEAD[family])
    mask = InputTensor.of([[True, False, False], [False, True, True], [False, False, True]])
    masked = encoder_fields(family, 3, seed=1) | {"cross_attention_mask": mask}
    requests = [Request(max_tokens=3, ignore_eos=True, **masked)]
    if family == "bart":
        requests.append(Request(input_token_ids=[7], max_tokens=1, skip_cross_attn_blocks=True))
    plain = loaded(model, **TINY)
    run_to_end(plain.runner, plain.card, requests)

    with mock_gpu(model, **TINY) as worker:
        sequences = run_to_end(worker.runner, worker.card, requests)

    assert_greedy(model, requests, sequences)
    for holder in (lambda runner: runner, lambda runner: runner.feeds[1]):  # padding wrote nothing
        assert torch.allclose(holder(worker.runner)._cache, holder(plain.runner)._cache, atol=1e-4)
