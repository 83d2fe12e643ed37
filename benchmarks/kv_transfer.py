"""Measure how fast a generation replica pulls a prompt's KV from a context replica.

    python -m benchmarks.kv_transfer [--transport nixl] [--input-len 8000] [--requests 5] [MODEL]

Weights are random, at the shape of Llama-3.1-8B unless MODEL is a folder with another config.json.
Requests go one at a time, and each pull starts once its whole prompt has been read, so that its
time has no waiting in it. With one GPU, the two replicas share it.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from headrace import Executor, Request
from headrace_cli.bench.weightless import write_checkpoint

OUTPUT_TOKENS = 2  # the second needs the KV


def pull(executor, prompt):
    """Its bytes and seconds."""
    asked = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "output": {"perf_metrics": True}}
    [output] = executor.generate([Request(input_token_ids=prompt, **asked)], progress=False)
    metrics = output.perf_metrics
    if not metrics.kv_transfer_bytes:
        raise SystemExit("No KV was pulled; the log says why.")
    return metrics.kv_transfer_bytes, metrics.kv_transfer_end_time - metrics.kv_transfer_start_time


def measure(model, transport, input_len, requests):
    length, draw = input_len + OUTPUT_TOKENS, random.Random(0)
    settings = {
        "context_replicas": 1,
        "generation_replicas": 1,
        "kv_transport": transport,
        "handover_min_tokens": 1,
        "early_transfer_tokens": length,
        "max_seq_len": length,
        "kv_cache_tokens": 2 * length,
        "max_batch_size": 1,
    }
    with Executor.launch(model, random_weights=True, **settings) as executor:
        prompts = ([draw.randrange(100) for _ in range(input_len)] for _ in range(1 + requests))
        _connecting, *pulls = [pull(executor, prompt) for prompt in prompts]
    size, seconds = map(statistics.median, zip(*pulls, strict=True))
    rate = size / seconds / 1e9
    return {"bytes": size, "ms": round(1000 * seconds, 1), "gb_per_s": round(rate, 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--transport", choices=["nixl", "zmq"], default="nixl")
    parser.add_argument("--input-len", type=int, default=8000)
    parser.add_argument("--requests", type=int, default=5)
    given = parser.parse_args()
    if min(given.input_len, given.requests) < 1:
        parser.error("--input-len and --requests must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        model = given.model or write_checkpoint("Llama-3.1-8B", Path(folder))
        print(json.dumps(measure(model, given.transport, given.input_len, given.requests)))
