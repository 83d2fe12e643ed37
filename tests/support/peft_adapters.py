"""Random LoRA adapters, made and saved by `peft`, and what it generates with them."""

import copy
import random
import time
import warnings
from functools import cache
from itertools import cycle, islice

import peft
import torch

from headrace_protocol.request import Request
from headrace_worker.adapters.loader import AdapterLoader
from tests.support.oracle import reference_model

# Between them: ranks above and below a kernel's block, modules of one product with different
# ranks or none, a layer with no adapter, and each way to scale.
STYLES = {
    "whole": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "patterned": {
        "r": 3,
        "lora_alpha": 2,
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"k_proj": 18, "0.mlp.up_proj": 1, r"1\.attn\.c_.*": 18},
        "alpha_pattern": {"down_proj": 5, "^model.layers.0.self_attn.q_proj": 7, "c_fc": 5},
    },
    "sparse": {
        "r": 8,
        "lora_alpha": 16,
        "target_modules": ["v_proj", "gate_proj", "c_proj"],
        "layers_to_transform": [0],
    },
}


def save_adapter(folder, model, seed=0, dtype=torch.float32, **config):
    """It is strong enough to change nearly every token."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # of patterns that match nothing in this family
        adapted = peft.get_peft_model(_copy_of(model), peft.LoraConfig(**config))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.normal_(0, 0.25).to(dtype)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def save_each_style(parent, model):
    for seed, (name, config) in enumerate(STYLES.items()):
        save_adapter(parent / name, model, seed, **config)
    return parent


@cache
def adapted_model(model, adapter):
    if adapter is None:
        return reference_model(model)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(_copy_of(model), adapter).eval()


@torch.inference_mode()
def peft_logits(model, adapter, tokens):
    return adapted_model(model, adapter)(torch.tensor([tokens])).logits[0]


def assert_greedy(model, adapter, prompt, tokens):
    """One pass over the whole text, which costs less than generating it."""
    logits = peft_logits(model, adapter, [*prompt, *tokens])[len(prompt) - 1 : -1]
    assert list(tokens) == logits.argmax(dim=1).tolist()


def assert_as_peft(model, parent, requests, sequences):
    for request, each in zip(requests, sequences, strict=True):
        prompt, name = request.input_token_ids, request.lora and request.lora.name
        assert_greedy(model, name and str(parent / name), prompt, each.tokens[len(prompt) :])


def mixed_requests(count, prompt_length, max_tokens):
    """Each style in turn, and then no adapter."""
    draw = random.Random(0)
    return [
        Request(
            input_token_ids=draw.choices(range(200), k=prompt_length + number),
            max_tokens=max_tokens,
            ignore_eos=True,
            lora=name,
        )
        for number, name in enumerate(islice(cycle([*STYLES, None]), count))
    ]


def loader_of(worker):
    return next(each for each in worker.runner.errands if isinstance(each, AdapterLoader))


def finish_loads(worker, *commands):
    loader, answers = loader_of(worker), []
    for command in commands:
        loader.take(command)
    while loader.is_pending:
        time.sleep(0.001)
        answers += loader.take_finished()
    return answers


def _copy_of(model):
    return copy.deepcopy(reference_model(model))
