"""On a GPU, in bfloat16, with the tuned kernels, flash-attn and graphs as they are served."""

import pytest
import torch
import transformers

from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker import loading
from headrace_worker.step.graphs import Graphs
from tests.support.backends import needs_gpu
from tests.support.engine import generate, random_requests, whole_logits

pytestmark = needs_gpu

VOCABULARY, CONTEXT, SLOTS = 2048, 1024, 48
SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
SHAPE |= {"num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 6}
GEMMA = {"sliding_window": 200, "tie_word_embeddings": False, "query_pre_attn_scalar": 168}
WIDE_HEADS = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
LOW_CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}


def refuse_to_compile(**kernel):
    pytest.fail(f"A request waited for {kernel['repr']} to compile.")


@torch.inference_mode()
def served_logits(folder, requests, arrivals=1, **settings):
    """Each request's tokens, and the logits that the sampler was given for them."""
    from triton import knobs

    from headrace_kernels import gpu

    # A slot and a position name a row for good, as long as there is a slot for each request.
    seen = torch.zeros(SLOTS + 1, CONTEXT, VOCABULARY, dtype=torch.bfloat16, device="cuda")
    sample = gpu.sample

    def recording_sample(logits, slots, positions, state):
        seen[slots.long(), positions.long()] = logits
        return sample(logits, slots, positions, state)

    limits = {"max_batch_size": SLOTS, "max_num_tokens": 300, "kv_cache_tokens": SLOTS * CONTEXT}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "sample", recording_sample)
        _, card, runner = loading.load(WorkerSettings(model=folder, **limits | settings))
        patch.setattr(knobs.runtime, "jit_cache_hook", refuse_to_compile)
        outputs = generate(runner, card, requests, arrivals=arrivals)
    starts = [len(request.input_token_ids) - 1 for request in requests]
    logits = [seen[slot, at : at + len(outputs[slot])] for slot, at in enumerate(starts)]
    return outputs, torch.cat(logits).float()


@torch.inference_mode()
def reference_logits(folder, requests, outputs, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
    if model.config.model_type == "gemma2":  # its default attention leaves out soft-capping
        model.set_attn_implementation("eager")
    logits = [
        model(torch.tensor([request.input_token_ids + output[:-1]]).cuda()).logits[
            0, -len(output) :
        ]
        for request, output in zip(requests, outputs, strict=True)
    ]
    return torch.cat(logits).float()


def row_errors(logits, exact):
    return (logits - exact).norm(dim=1) / exact.norm(dim=1)


def save_model(path, family, **fields):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, **SHAPE | fields
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(path)
    return str(path)


@pytest.fixture(params=["llama", "qwen3"])
def folder(request, tmp_path):
    return save_model(tmp_path, request.param)


def overlapping_requests(count):
    """None ends before the last has started, so request i has slot i. Then they thin out to one."""
    requests = random_requests(count, VOCABULARY, longest_prompt=700, most_tokens=1)
    return [each.model_copy(update={"max_tokens": 90 + 3 * n}) for n, each in enumerate(requests)]


@pytest.mark.parametrize("prompt_attention", ["flash-attn", "triton"])
def test_logits_are_as_close_to_float32_as_those_of_transformers(folder, prompt_attention):
    assert_as_close_as_transformers(folder, prompt_attention)


@pytest.mark.parametrize(
    ("family", "fields", "prompt_attention"),
    [
        ("mistral", {"sliding_window": 200}, "flash-attn"),
        ("gemma2", GEMMA | WIDE_HEADS | LOW_CAPS, "triton"),
        ("gemma3_text", GEMMA | WIDE_HEADS | {"num_key_value_heads": 1}, "triton"),
        ("gemma3_text", GEMMA, "flash-attn"),
    ],
    ids=["mistral", "gemma2", "gemma3-heads-of-256", "gemma3-heads-of-128"],
)
def test_windowed_logits_are_as_close_as_those_of_transformers(
    tmp_path, family, fields, prompt_attention
):
    assert_as_close_as_transformers(save_model(tmp_path, family, **fields), prompt_attention)


@pytest.mark.parametrize("prompt_attention", ["flash-attn", "triton"])
def test_a_small_models_full_steps_replay_graphs(tmp_path, monkeypatch, prompt_attention):
    choices, choose = [], Graphs.smallest_holding

    def noting(graphs, needed):
        choices.append((needed, chosen := choose(graphs, needed)))
        return chosen

    monkeypatch.setattr(Graphs, "smallest_holding", noting)

    folder = save_model(tmp_path, "qwen3")
    assert_as_close_as_transformers(folder, prompt_attention, arrivals=24, max_num_tokens=6000)

    assert any(needed.rows > 4096 and needed.chunks > 8 for needed, _ in choices)
    assert all(chosen for _, chosen in choices)


def assert_as_close_as_transformers(folder, prompt_attention, **settings):
    requests = overlapping_requests(24)

    outputs, ours = served_logits(folder, requests, prompt_attention=prompt_attention, **settings)

    exact = reference_logits(folder, requests, outputs, torch.float32)
    theirs = reference_logits(folder, requests, outputs, torch.bfloat16)
    our_errors, their_errors = row_errors(ours, exact), row_errors(theirs, exact)
    print(f"mean error {our_errors.mean():.5f}, transformers {their_errors.mean():.5f}")
    assert our_errors.mean() <= their_errors.mean()
    assert our_errors.max() <= 1.1 * their_errors.max()


def test_graphs_and_eager_steps_agree(folder):
    requests = overlapping_requests(24)

    outputs, logits = served_logits(folder, requests)
    eager_outputs, eager_logits = served_logits(folder, requests, cuda_graphs=False)

    # Padding changes the order of sums, so a near tie can part the two. Compare them until it does.
    same_input = []
    for output, eager in zip(outputs, eager_outputs, strict=True):
        same_input += [output[:at] == eager[:at] for at in range(len(output))]
    exact = reference_logits(folder, requests, outputs, torch.float32)
    rounding = row_errors(logits, exact).max()
    assert sum(same_input) > 10 * len(requests)
    assert row_errors(logits, eager_logits)[same_input].max() <= 1.5 * rounding


@pytest.mark.parametrize("prompt_attention", ["flash-attn", "triton"])
def test_fp8_logits_are_as_close_to_float32_as_those_of_the_cpu_form(folder, prompt_attention):
    """Rounding to FP8 magnifies any difference, so the two cannot be compared with each other."""
    settings = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    # In a graph, flash-attn is never given an FP8 cache.
    on_gpu = {"prompt_attention": prompt_attention, "cuda_graphs": prompt_attention == "triton"}
    requests = overlapping_requests(24)

    outputs, ours = served_logits(folder, requests, **on_gpu, **settings)

    errors = row_errors(ours, reference_logits(folder, requests, outputs, torch.float32))
    shortest = min(range(len(requests)), key=lambda n: len(requests[n].input_token_ids))
    request, output = requests[shortest], outputs[shortest]
    on_cpu = whole_logits(folder, request.input_token_ids + output[:-1], **settings)
    exact = reference_logits(folder, [request], [output], torch.float32)
    cpu_errors = row_errors(on_cpu[-len(output) :].cuda(), exact)
    its_errors = errors.split([len(each) for each in outputs])[shortest]
    print(f"mean error {its_errors.mean():.5f}, CPU form {cpu_errors.mean():.5f}")
    assert its_errors.mean() <= 1.1 * cpu_errors.mean()
    assert errors.max() <= 1.5 * cpu_errors.max()
