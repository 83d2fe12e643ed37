"""Compile every kernel and capture every graph at start, rather than while a request waits."""

import torch

from headrace_kernels import fp8
from headrace_worker.models.decoder import Decoder
from headrace_worker.ranks.world import World
from headrace_worker.step.graphs import graph_shapes
from headrace_worker.step.inputs import Shape
from headrace_worker.step.runner import Runner


def take_working_memory(probe: Runner) -> None:
    """torch keeps the memory of the largest step, so the cache can be given what is then free."""
    for shape in _with_variants([probe.largest], probe):
        probe.rehearse(shape)
    for feed in probe.feeds:
        feed.rehearse()


def warm_up(runner: Runner, model: Decoder, cuda_graphs: bool, world: World | None) -> None:
    from headrace_kernels.gpu.attention.short_chunks import MOST_ROWS
    from headrace_kernels.gpu.linear import rows_to_compile

    capacity, products = runner.capacity, model.products
    most = capacity.step_tokens
    weights = sum(each.weight.numel() for each in model.layers[0].products)
    counts = rows_to_compile(products, most)
    if world:  # ranks' products may differ in size, but their steps must not
        weights = max(world.gather("layer weights", weights)) // world.grid.cp
        own_rows = {count for its in world.gather("rows", counts) for count in its}
        counts = sorted({min(count * world.grid.cp, most) for count in own_rows})
    # In a graph, prompts over FP8 pages attend without flash-attn, which long ones would miss.
    full_steps = model.cache_dtype != fp8.DTYPE
    shapes = _with_variants(graph_shapes(capacity, weights, full_steps), runner)
    long = min(MOST_ROWS + 1, most)
    prompts = [Shape(rows, 1, 0, 1) for rows in counts]
    prompts += [Shape(long, 1, 0, 1, context=context) for context in (0, long)]
    decodes = [min(2**power, capacity.slots) for power in range(capacity.slots.bit_length() + 1)]
    mixed = [Shape(count, 1, count, count) for count in decodes]
    for feed in runner.feeds:
        feed.rehearse()
    for shape in shapes + _with_variants(prompts + mixed, runner):
        runner.rehearse(shape)
    for spare in 0, -model.vocab_size % 16, 1:  # gathered from ranks, rows may lie further apart
        logits = model.parts.embedding.new_zeros(2, model.vocab_size + spare)
        model.kernels.log_totals(logits[:, : model.vocab_size])
    if cuda_graphs:
        runner.capture(shapes)
    for mover in runner.movers:
        mover.rehearse()
    torch.cuda.synchronize()
    if world:  # or the first to finish would count the others as hung
        world.gather("warm", None)


def _with_variants(shapes: list[Shape], runner: Runner) -> list[Shape]:
    return shapes + [each for feed in runner.feeds for each in feed.variants(shapes)]
