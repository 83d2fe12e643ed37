"""Choose tokens by the Gumbel-max rule, with noise that is counted rather than drawn.

A token's noise is a hash of the sequence's key, the position and the token id. So a choice does not
depend on the batch or the replica, and a rounding error in the logits all but never changes it.
"""

import torch
from torch import Tensor

from headrace_kernels.operands import SamplingState


def sample(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SamplingState,
    floors: Tensor | None = None,
) -> Tensor:
    tokens = logits.argmax(dim=1)
    rows = (state.temperature[slots] > 0).nonzero()[:, 0]
    if len(rows):
        of_rows = SamplingState(*(field[slots[rows], None] for field in state))
        scores = _keep_top(logits[rows].float() / of_rows.temperature, of_rows.top_k, of_rows.top_p)
        if floors is not None:
            scores = scores.masked_fill(logits[rows] < floors[rows, None], -torch.inf)
        tokens[rows] = (scores + _noise(of_rows, positions[rows, None], logits.shape[1])).argmax(1)
    state.last_token[slots] = tokens.int()
    return tokens.int()


def find_cutoffs(logits: Tensor, slots: Tensor, state: SamplingState) -> Tensor:
    temperature, top_k, top_p = (field[slots, None] for field in state[:3])
    kept = _keep_top(logits.float() / torch.where(temperature > 0, temperature, 1), top_k, top_p)
    lowest = logits.float().masked_fill(kept == -torch.inf, torch.inf).amin(dim=1)
    return torch.where(temperature[:, 0] > 0, lowest, -torch.inf)


def log_totals(logits: Tensor) -> Tensor:
    best = logits.log_softmax(dim=1, dtype=torch.float32).amax(dim=1, keepdim=True)
    return torch.stack([logits.amax(dim=1, keepdim=True).float(), -best])


def _keep_top(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Top-k, then top-p of what it leaves. A tie with the last token kept is kept too."""
    if not ((top_k > 0) | (top_p < 1)).any():
        return scores
    vocabulary = scores.shape[1]
    counts = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long()
    cutoff = scores.topk(int(counts.max()), dim=1).values.gather(1, counts - 1)
    best = scores.topk(int((scores >= cutoff).sum(dim=1).max()), dim=1).values
    mass = best.masked_fill(best < cutoff, -torch.inf).softmax(dim=1).cumsum(dim=1)
    last = (mass < top_p).sum(dim=1, keepdim=True).clamp(max=best.shape[1] - 1)
    cutoff = torch.where(top_p < 1, torch.maximum(cutoff, best.gather(1, last)), cutoff)
    return scores.masked_fill(scores < cutoff, -torch.inf)


def _noise(state: SamplingState, positions: Tensor, vocabulary: int) -> Tensor:
    first = _mix(state.key_low ^ _mix(positions))
    second = _mix(state.key_high + first)
    bits = _mix(_mix(torch.arange(vocabulary, dtype=torch.int32) ^ first) + second)
    # Floats are densest near 0, so that end gives the large noise that decides rare tokens.
    uniform = ((_shift(bits, 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on int32 that wraps around."""
    x = (x ^ _shift(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shift(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shift(x, 16)


def _shift(x: Tensor, bits: int) -> Tensor:
    """Shift right as if unsigned."""
    return (x >> bits) & ((1 << 32 - bits) - 1)
