"""Measure what FP8 costs in perplexity, through the CPU's form of the kernels.

    python -m benchmarks.perplexity HuggingFaceTB/SmolLM2-135M-Instruct

The text is the Python language reference, as it comes with Python, unless a file is given.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.loading import load
from tests.support.engine import logits_of

PRECISIONS = {
    "bf16": {},
    "FP8 weights and inputs": {"quantization": "fp8"},
    "FP8 KV": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def spread_passages(tokens, count, length):
    """With no count, as many as the text holds."""
    count = count or max(len(tokens) // length, 1)
    spacing = len(tokens) // count
    if spacing < length:
        raise SystemExit(f"The text has {len(tokens)} tokens, but {count * length} are needed.")
    return [tokens[n * spacing :][:length] for n in range(count)]


def losses_of(model, passages):
    losses = [
        F.cross_entropy(logits_of(model, passage)[:-1].float(), torch.tensor(passage[1:]))
        for passage in passages
    ]
    return torch.stack(losses)


def figures(losses, in_bf16):
    """The error is that of the differences, passage by passage."""
    excess = losses - in_bf16
    ratio = excess.mean().exp().item()
    return {
        "passages": len(losses),
        "perplexity": round(losses.mean().exp().item(), 3),
        "percent_above_bf16": round(100 * (ratio - 1), 2),
        "standard_error": round(100 * ratio * excess.std().item() / len(excess) ** 0.5, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--passages", type=int, help="All of the text, if unset")
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    text = args.text.read_text() if args.text else "\n".join(dict.fromkeys(topics.values()))
    losses = {}
    for name, precision in PRECISIONS.items():
        model, card, _ = load(
            WorkerSettings(model=args.model, device="cpu", dtype="bfloat16", **precision)
        )
        tokens = Tokenizer.from_str(card.tokenizer_json).encode(text).ids
        losses[name] = losses_of(model, spread_passages(tokens, args.passages, args.length))
        print(json.dumps({"precision": name} | figures(losses[name], losses["bf16"])), flush=True)


if __name__ == "__main__":
    main()
