"""The Gumbel-max rule of `plain.sampling`, with the same noise, over blocks of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import libdevice

from headrace_kernels.gpu.chaining import INTERPRETED, await_inputs, chained
from headrace_kernels.gpu.cutoff import find_cutoffs, load_block
from headrace_kernels.operands import SamplingState

_BLOCK = 2048


def sample(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SamplingState,
    floors: Tensor | None = None,
) -> Tensor:
    rows, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, _BLOCK)
    # Zeroing is also an unchained launch, so whatever has just made `slots` is complete after it.
    new = torch.zeros if state.samples_padding else torch.empty
    tokens = new(rows, dtype=torch.int32, device=logits.device)
    cutoffs = find_cutoffs(logits, slots, state)
    if floors is not None:
        cutoffs = torch.maximum(cutoffs, floors)
    scores = cutoffs.new_empty(rows, blocks)
    winners = torch.empty_like(scores, dtype=torch.int32)
    _best_of_block[blocks, rows](
        scores, winners, logits, cutoffs, slots, positions,
        state.temperature, state.key_low, state.key_high,
        logits.stride(0), vocabulary, _BLOCK, **chained(logits.device),
    )  # fmt: skip
    _best_of_row[rows,](
        tokens, state.last_token, scores, winners, slots,
        vocabulary, blocks, triton.next_power_of_2(blocks), num_warps=1, **chained(logits.device),
    )  # fmt: skip
    return tokens


@triton.jit
def _best_of_block(
    scores: tl.tensor, winners: tl.tensor, logits: tl.tensor, cutoffs: tl.tensor,
    slots: tl.tensor, positions: tl.tensor,
    temperatures: tl.tensor, keys_low: tl.tensor, keys_high: tl.tensor,
    STRIDE: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    block, row = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row)
    temperature = tl.load(temperatures + slot, mask=slot >= 0, other=0.0)
    await_inputs(CHAINED)
    if slot < 0:
        return
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    x = load_block(logits + row.to(tl.int64) * STRIDE, block * BLOCK, VOCABULARY, BLOCK)
    if temperature > 0:
        position = tl.load(positions + row).to(tl.uint32)
        first = _mix(tl.load(keys_low + slot).to(tl.uint32) ^ _mix(position))
        second = _mix(tl.load(keys_high + slot).to(tl.uint32) + first)
        noise = _gumbel(_mix(_mix(tokens.to(tl.uint32) ^ first) + second))
        x = tl.where(x < tl.load(cutoffs + row), -float("inf"), x * (1 / temperature) + noise)
    score, index = tl.max(x, axis=0, return_indices=True)
    tl.store(scores + row * tl.num_programs(0) + block, score)
    tl.store(winners + row * tl.num_programs(0) + block, block * BLOCK + index)


@triton.jit
def _best_of_row(
    tokens: tl.tensor, last_token: tl.tensor, scores: tl.tensor, winners: tl.tensor,
    slots: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    await_inputs(CHAINED)
    if slot < 0:
        return
    blocks = tl.arange(0, BLOCK)
    best = tl.load(scores + row * BLOCKS + blocks, mask=blocks < BLOCKS, other=-float("inf"))
    # Even logits that are all NaN must give a token that the next step can look up.
    block = tl.minimum(tl.argmax(best, axis=0), BLOCKS - 1)
    token = tl.minimum(tl.load(winners + row * BLOCKS + block), VOCABULARY - 1)
    tl.store(tokens + row, token)
    tl.store(last_token + slot, token)


@triton.jit
def _gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))  # of -log(1 - u), for small u
    return -_log(tl.where(uniform < 0.01, series, -_log(1 - uniform)))


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """One instruction, which is within 2**-21 of the truth, where `tl.log` takes twenty."""
    return tl.log(x) if INTERPRETED else libdevice.fast_logf(x)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
