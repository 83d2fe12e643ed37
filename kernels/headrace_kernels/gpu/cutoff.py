"""Find the lowest logit that top-k and top-p keep, without sorting the vocabulary.

A row is read as blocks, one upon another. The two highest logits of each column are its leaders,
and stay in registers, where a search is quick. It is also right, if it ends above all the other
logits. If not, it is made again over the whole row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.chaining import await_inputs, chained
from headrace_kernels.operands import SamplingState

# How many leading bits of a float32 tell apart any two values of each type, rounded up to even.
_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}
_BLOCK = 8192


def find_cutoffs(logits: Tensor, slots: Tensor, state: SamplingState) -> Tensor:
    rows, vocabulary = logits.shape
    cutoffs = torch.empty(rows, dtype=torch.float32, device=logits.device)
    _find_cutoffs[rows,](
        cutoffs, logits, slots, state.temperature, state.top_k, state.top_p,
        logits.stride(0), vocabulary, _BITS[logits.dtype],
        min(triton.next_power_of_2(vocabulary), _BLOCK), num_warps=16, **chained(logits.device),
    )  # fmt: skip
    return cutoffs


@triton.jit
def _find_cutoffs(
    cutoffs: tl.tensor, logits: tl.tensor, slots: tl.tensor,
    temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    STRIDE: tl.constexpr, VOCABULARY: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    temperature = tl.load(temperatures + slot, mask=slot >= 0, other=0.0)
    top_k = tl.load(top_ks + slot, mask=slot >= 0, other=0)
    top_p = tl.load(top_ps + slot, mask=slot >= 0, other=1.0)
    await_inputs(CHAINED)
    row = logits + tl.program_id(0).to(tl.int64) * STRIDE
    cutoff = tl.full((), -float("inf"), tl.float32)
    has_k, has_p = (top_k > 0) & (top_k < VOCABULARY), top_p < 1
    if (temperature > 0) & (has_k | has_p):
        leaders, others_top = _lead(row, VOCABULARY, BLOCK)
        if has_k:
            count = top_k.to(tl.float32)
            cutoff = _search(row, leaders, count, None, 1.0, VOCABULARY, BITS, BLOCK)
            if cutoff <= others_top:
                cutoff = _search(row, None, count, None, 1.0, VOCABULARY, BITS, BLOCK)
        if has_p:
            top = tl.max(leaders)
            bars = cutoff, cutoff, cutoff
            if cutoff <= others_top:
                kept = _weigh(row, None, bars, top, temperature, VOCABULARY, BLOCK)[0]
            else:
                kept = _weigh(row, leaders, bars, top, temperature, VOCABULARY, BLOCK)[0]
            # The best token weighs 1, so no lower target keeps less.
            target = tl.maximum(kept * top_p, 0.5)
            found = _search(row, leaders, target, top, temperature, VOCABULARY, BITS, BLOCK)
            if tl.maximum(cutoff, found) <= others_top:
                found = _search(row, None, target, top, temperature, VOCABULARY, BITS, BLOCK)
            cutoff = tl.maximum(cutoff, found)
    tl.store(cutoffs + tl.program_id(0), cutoff)


@triton.jit
def _lead(row: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The leaders, and the highest of the others; NaN, so never in the way, if all are banned."""
    first = tl.full((BLOCK,), -float("inf"), tl.float32)
    second, third = first, first
    for start in range(0, VOCABULARY, BLOCK):
        x = load_block(row, start, VOCABULARY, BLOCK)
        third = tl.maximum(third, tl.minimum(second, x))
        second = tl.maximum(second, tl.minimum(first, x))
        first = tl.maximum(first, x)
    others_top = tl.max(third)
    others_top = tl.where(others_top > -float("inf"), others_top, float("nan"))
    return tl.reshape(tl.join(first, second), (2 * BLOCK,)), others_top


@triton.jit
def _search(
    row: tl.tensor, leaders: tl.tensor, target: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    VOCABULARY: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest value at or above which the logits weigh `target`, found two bits a pass."""
    rank = tl.zeros((), tl.uint32)
    step = tl.full((), 2**30, tl.uint32)
    for _ in range(BITS // 2):
        bars = _value(rank + step), _value(rank + 2 * step), _value(rank + 3 * step)
        low, middle, high = _weigh(row, leaders, bars, top, temperature, VOCABULARY, BLOCK)
        passed = (low >= target).to(tl.uint32) + (middle >= target).to(tl.uint32)
        rank += step * (passed + (high >= target).to(tl.uint32))
        step = step >> 2
    return tl.where(rank == 0, -float("inf"), _value(rank))


@triton.jit
def _weigh(
    row: tl.tensor, leaders: tl.tensor, bars: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weight at or above three `bars`: of the `leaders`, or with None, of the whole row."""
    if leaders is None:
        lows = tl.zeros((BLOCK,), tl.float32)
        middles, highs = lows, lows
        for start in range(0, VOCABULARY, BLOCK):
            more = _weights(load_block(row, start, VOCABULARY, BLOCK), bars, top, temperature)
            lows, middles, highs = lows + more[0], middles + more[1], highs + more[2]
    else:
        lows, middles, highs = _weights(leaders, bars, top, temperature)
    return tl.sum(lows), tl.sum(middles), tl.sum(highs)


@triton.jit
def _weights(x: tl.tensor, bars: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """A logit weighs 1, or with `top`, its probability relative to that."""
    weight = 1.0
    if top is not None:
        weight = tl.exp((x - top) * (1 / temperature))
    return (
        tl.where(x >= bars[0], weight, 0.0),
        tl.where(x >= bars[1], weight, 0.0),
        tl.where(x >= bars[2], weight, 0.0),
    )


@triton.jit
def load_block(
    row: tl.tensor, start: int, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Only the last block is masked, since a mask at an odd place rules out wide loads."""
    at = start + tl.arange(0, BLOCK)
    if start + BLOCK <= VOCABULARY:
        x = tl.load(row + at)
    else:
        x = tl.load(row + at, mask=at < VOCABULARY, other=-float("inf"))
    return x.to(tl.float32)


@triton.jit
def _value(rank: tl.tensor) -> tl.tensor:
    """The float32 that has this place in the order of all float32 values."""
    flipped = tl.where(
        rank >> 31 == 1, tl.full((), 2**31, tl.uint32), tl.full((), 2**32 - 1, tl.uint32)
    )
    return (rank ^ flipped).to(tl.float32, bitcast=True)
