"""A tiny random Mamba gives what `transformers` gives, however it is scheduled."""

import random
from collections import Counter
from unittest.mock import patch

import psutil
import pytest
import torch

from headrace_protocol.admission.admit import Admission
from headrace_protocol.errors import HeadraceError, InvalidRequestError
from headrace_protocol.replica.plan import Memory
from headrace_protocol.request import Request
from headrace_protocol.settings.worker import WorkerSettings
from headrace_protocol.tensors import InputTensor
from headrace_scheduler.core.beams import BeamSearch
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.searches import add_search
from headrace_scheduler.core.sequence import Sequence
from headrace_worker.loading import load
from tests.support.backends import HAS_GPU
from tests.support.bare_replica import DEFAULT_POLICY, forks_of
from tests.support.checkpoints import TOKENIZER_SIZE
from tests.support.engine import random_requests, run_to_end
from tests.support.mamba import assert_greedy, logits_after, save_tiny_mamba
from tests.support.oracle import greedy_tokens, reference_model

SMALL = {"device": "auto", "dtype": "float32", "max_batch_size": 4, "max_num_tokens": 16}
PROMPT = list(range(50, 87))


def loaded(model, **settings):
    return load(WorkerSettings(model=model, **SMALL | settings))


@pytest.fixture(scope="module")
def worker(mamba):
    return loaded(mamba)


def new_sequence(worker, **fields):
    request = Admission(worker.card).admit(Request(**{"input_token_ids": PROMPT} | fields))
    return Sequence("", request, list(request.prompt))


@torch.inference_mode()
def drive(worker, core, most_steps=10**6):
    """Returns how many tokens were read in chunks. Plans are left in flight."""
    num_read = 0
    while (core.sequences() or worker.runner.is_busy) and (most_steps := most_steps - 1) >= 0:
        while plan := core.plan():
            worker.runner.launch(plan)
            num_read += len(plan.chunk_tokens)
        while not (result := worker.runner.take_result(Memory(0, 0, 0))):
            pass
        core.take_result(result._replace(busy_ms=0.1))
    return num_read


def new_core(worker):
    return Scheduler(worker.runner.capacity, DEFAULT_POLICY, epoch=0)


def prompt_logits(worker):
    sequence = new_sequence(worker, max_tokens=1, output={"context_logits": True})
    sequence.context_end = 0
    (core := new_core(worker)).add(sequence)
    drive(worker, core)
    data = bytearray().join(each.tensors["context_logits"] for each in sequence.context)
    return torch.frombuffer(data, dtype=torch.float32).view(-1, TOKENIZER_SIZE)


@pytest.mark.parametrize("policy", ["first_come_first_served", "equal_progress"])
def test_mixed_batches_of_chunked_prompts(mamba, worker, policy):
    requests = random_requests(9, TOKENIZER_SIZE, 50, 12)

    sequences = run_to_end(worker.runner, worker.card, requests, chunking_policy=policy)

    assert_greedy(mamba, sequences)
    first = sequences[0]
    prompt, count = first.request.prompt, first.request.max_tokens
    assert first.tokens == prompt + greedy_tokens(mamba, prompt, count)


def test_a_tied_head_no_biases_and_a_shorter_convolution(tmp_path):
    fields = {"tie_word_embeddings": True, "use_bias": False, "use_conv_bias": False}
    model = save_tiny_mamba(tmp_path, conv_kernel=2, time_step_rank="auto", expand=3, **fields)

    found = prompt_logits(loaded(model))

    torch.testing.assert_close(found, logits_after(model, PROMPT), atol=2e-4, rtol=0)


def test_streamed_weights(mamba):
    found = prompt_logits(loaded(mamba, gpu_weights_fraction=0))

    torch.testing.assert_close(found, logits_after(mamba, PROMPT), atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "fp8"}], ids=str)
def test_narrow_types_stay_close(mamba, settings):
    found = prompt_logits(loaded(mamba, **settings | ({"dtype": "bfloat16"} if HAS_GPU else {})))

    exact = logits_after(mamba, PROMPT)
    assert 1e-4 < (found - exact).norm() / exact.norm() < 0.2


def test_only_a_state_that_has_read_the_same_tokens_is_reused(mamba, worker):
    core, shared = new_core(worker), random.Random(0).choices(range(TOKENIZER_SIZE), k=70)
    prompts = [[*shared, 1, 2], [*shared, 3, 4], [*shared, 5], [*shared, 1, 2, 6], shared[:-1]]
    sequences = [new_sequence(worker, input_token_ids=each, max_tokens=4) for each in prompts]

    for sequence in sequences:
        core.add(sequence)
        drive(worker, core)

    assert [each.cached_tokens for each in sequences] == [0, 0, 70, 72, 0]
    assert_greedy(mamba, sequences)


@pytest.mark.parametrize(
    ("states", "is_kept"),
    [({"device_states": 4}, True), ({"host_states": 4}, True), ({}, False)],
    ids=["on the device", "on the host", "lost"],
)
def test_after_a_pause_with_plans_in_flight(mamba, states, is_kept):
    worker = loaded(mamba, max_batch_size=1, **{"device_states": 1} | states)
    core, fields = new_core(worker), {"ignore_eos": True, "output": {"log_probs": True}}
    core.add(paused := new_sequence(worker, max_tokens=20, **fields))
    drive(worker, core, most_steps=8)
    assert worker.runner.is_busy
    core.add(urgent := new_sequence(worker, input_token_ids=[7, 8], max_tokens=6, priority=1.0))

    num_read = drive(worker, core)

    assert (paused.num_pauses, num_read == 2 + 1) == (1, is_kept)
    assert_greedy(mamba, [paused, urgent])
    expected = logits_after(mamba, paused.tokens)[len(PROMPT) - 1 : -1].log_softmax(1).amax(1)
    assert [each.log_prob for each in paused.outputs] == pytest.approx(expected.tolist(), abs=2e-4)


def test_a_state_that_has_read_one_prompt_table_does_not_serve_another(mamba, worker):
    core, embedding = new_core(worker), reference_model(mamba).get_input_embeddings().weight.data
    for token, rest in (5, PROMPT), (6, [*PROMPT, 1]):
        tuning = {"embedding_table": InputTensor.of(embedding[token : token + 1])}
        fields = {"prompt_tuning": tuning, "max_tokens": 3, "ignore_eos": True}
        core.add(
            sequence := new_sequence(worker, input_token_ids=[TOKENIZER_SIZE, *rest], **fields)
        )
        drive(worker, core)

        assert sequence.cached_tokens == 0
        assert sequence.tokens[-3:] == greedy_tokens(mamba, [token, *rest], 3)


def test_forks_sample_as_if_each_had_read_the_prompt(worker):
    sampling = {"temperature": 1.0, "seed": 1, "num_return_sequences": 3, "presence_penalty": 1.0}
    first = new_sequence(worker, max_tokens=8, ignore_eos=True, sampling=sampling)
    alone = [Sequence("", first.request, PROMPT[:], index=index) for index in range(3)]
    for sequence in alone:
        (core := new_core(worker)).add(sequence)
        drive(worker, core)
    core, family = new_core(worker), [first, *forks_of(first, 3)]
    for sequence in family:
        core.add(sequence)

    assert drive(worker, core) == len(PROMPT) + 2
    assert [each.tokens for each in family] == [each.tokens for each in alone]
    assert len({tuple(each.tokens) for each in family}) == 3


def test_beams_and_their_scores(mamba, worker):
    core, sampling = new_core(worker), {"beam_width": 3}
    search = BeamSearch(new_sequence(worker, max_tokens=7, ignore_eos=True, sampling=sampling))
    add_search(core, search)
    core.add(other := new_sequence(worker, input_token_ids=[9, 9, 4], max_tokens=12))

    drive(worker, core)

    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "use_cache": False}
    options |= {"eos_token_id": None, "output_scores": True, "return_dict_in_generate": True}
    expected = reference_model(mamba).generate(
        torch.tensor([PROMPT]),
        attention_mask=torch.ones(1, len(PROMPT)),
        max_new_tokens=7,
        **options,
    )
    assert [each.tokens for each in search.results] == expected.sequences.tolist()
    scores = pytest.approx(expected.sequences_scores.tolist(), rel=1e-4)
    assert [each.score for each in search.results] == scores
    assert_greedy(mamba, [other])


@pytest.mark.skipif(HAS_GPU, reason="the other tests run on the GPU itself")
def test_padded_graphs_on_a_mock_gpu(mamba):
    pytest.importorskip("triton")
    from tests.support.mock_gpu import mock_gpu

    prompts = [PROMPT[:10], [3], PROMPT[:11]]
    requests = [Request(input_token_ids=each, max_tokens=2, ignore_eos=True) for each in prompts]
    small, seen = {"max_batch_size": 2, "max_num_tokens": 8, "kv_cache_tokens": None}, Counter()

    with mock_gpu(mamba, **small) as worker:
        sequences = run_to_end(worker.runner, worker.card, requests, seen)

    assert seen["cached tokens"] == 10
    assert_greedy(mamba, sequences)


def test_the_context_does_not_shrink_with_memory(mamba):
    state_bytes = 2 * (6 + 3) * 64 * 4
    memory = psutil.virtual_memory()._replace(available=state_bytes * 12)

    with patch.object(psutil, "virtual_memory", lambda: memory):
        worker = loaded(mamba, device="cpu")
        with pytest.raises(HeadraceError, match=r"13 states of .* lower device_states"):
            loaded(mamba, device="cpu", device_states=13)
        with pytest.raises(HeadraceError, match="lower host_states"):
            loaded(mamba, device="cpu", host_states=13)

    assert (worker.runner.capacity.pages, worker.card.max_seq_len) == (3, 131_072)


@pytest.mark.parametrize(
    "setting",
    [
        {"speculation": "ngram"},
        {"role": "context"},
        {"cp": 2},
        {"accept_lora": True},
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_tokens": 64},
        {"host_cache_tokens": 64},
        {"attention_windows": "8"},
        {"prompt_attention": "triton"},
    ],
    ids=str,
)
def test_what_needs_kv_is_refused_by_name(mamba, setting):
    with pytest.raises(HeadraceError, match=f"{next(iter(setting))} is .* this recurrent model"):
        loaded(mamba, **setting)


@pytest.mark.parametrize("name", ["device_states", "host_states"])
def test_a_decoder_has_no_states(tiny_model, name):
    with pytest.raises(HeadraceError, match=f"{name} is 4, .* this decoder model"):
        loaded(tiny_model, **{name: 4})


def test_position_ids_are_refused(worker):
    with pytest.raises(InvalidRequestError, match="position_ids: this model is recurrent"):
        new_sequence(worker, input_token_ids=[1], position_ids=[5], max_tokens=1)
