"""Share a step's decode attention evenly among the GPU's processors, by splitting long contexts."""

from math import ceil

import numpy as np
from numpy.typing import NDArray

# row, slot, first position, end position, length, index among the row's parts, their count, unused
PART_FIELDS = 8

# Contexts are cut into about this many parts, counted over all KV heads: one for each processor
# if the contexts are few, else several for each.
_FEW_PROGRAMS, _MANY_PROGRAMS = 128, 768
BLOCK_TOKENS = 128
UNCUT_TOKENS = 512  # up to here, merging a few parts takes longer than it saves
# Of many parts, those in the last tenth of the work shrink with what is left, to a sixteenth of the
# others' length, so that all processors finish together. That makes under 1.4 times as many cuts.
_TAIL, _SHORTEST, _MORE_CUTS = 1 / 10, 1 / 16, 1.4


def most_parts(decodes: int, kv_heads: int) -> int:
    few = decodes * kv_heads <= _FEW_PROGRAMS
    cuts = _wanted_parts(few, kv_heads) * (1 if few else _MORE_CUTS)
    return decodes + ceil(cuts) if decodes else 0


def even_parts(programs: int) -> int:
    """For contexts whose lengths the host does not know, and that take so many programs uncut."""
    return max((_FEW_PROGRAMS if programs <= _FEW_PROGRAMS else _MANY_PROGRAMS) // programs, 1)


def are_few(parts: int, kv_heads: int) -> bool:
    """Of a buffer that was sized by `most_parts`."""
    return parts * kv_heads <= 2 * _FEW_PROGRAMS


def split_decodes(
    parts: NDArray[np.int32],
    first_row: int,
    slots: NDArray[np.int32],
    lengths: NDArray[np.int32],
    kv_heads: int,
) -> None:
    """Fill `parts`, longest first, so that no long one is left to run alone at the end."""
    parts[:] = 0  # a part with no count is skipped
    if not len(slots):
        return
    order = np.argsort(-lengths)
    counts = np.empty_like(order)
    counts[order] = _count_parts(lengths[order], are_few(len(parts), kv_heads), kv_heads)
    sizes = -(-lengths // (counts * BLOCK_TOKENS)) * BLOCK_TOKENS
    order = np.argsort(-np.minimum(sizes, lengths))
    counts = counts[order]
    owner = np.repeat(order, counts)
    count = np.repeat(counts, counts)
    index = np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)
    length, size = lengths[owner], sizes[owner]
    start, end = index * size, np.minimum((index + 1) * size, length)
    fields = first_row + owner, slots[owner], start, end, length, index, count
    parts[: len(owner), : len(fields)] = np.array(fields).T


def _count_parts(lengths: NDArray[np.int32], few: bool, kv_heads: int) -> NDArray[np.int64]:
    """Of lengths that descend."""
    wanted, total = _wanted_parts(few, kv_heads), int(lengths.sum())
    even = -(-total // (wanted * BLOCK_TOKENS)) * BLOCK_TOKENS

    def counts(span: int | NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(lengths <= UNCUT_TOKENS // (1 if few else 2), 1, -(-lengths // span))

    if not few:
        left = lengths[::-1].cumsum()[::-1]
        shares = (left / (total * _TAIL)).clip(_SHORTEST, 1)
        return counts(np.ceil(shares * (even // BLOCK_TOKENS)).astype(np.int64) * BLOCK_TOKENS)
    # Of few parts, one too many would wait for a whole turn. Somewhat longer parts are sooner done.
    longer = (counts(even * quarters // 4) for quarters in range(4, 8))
    return next((each for each in longer if each.sum() <= wanted), counts(even))


def _wanted_parts(few: bool, kv_heads: int) -> int:
    return max((_FEW_PROGRAMS if few else _MANY_PROGRAMS) // kv_heads, 1)
