"""Bound the device memory that controls take, so that the KV cache can leave room for it."""

from headrace_protocol.replica.plan import Capacity

_PIECE_VALUES = 40 * 2**20  # 272 rows of Qwen's vocabulary
_PIECE_COPIES = 6  # as float32, alive at once
_ROW_STEP = 16  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


def piece_rows(capacity: Capacity, vocab_size: int, longest: int = 0) -> int:
    """How many rows' logits are worked on at a time, if no sequence is longer than `longest`."""
    fitting = _PIECE_VALUES // _row_values(vocab_size, longest) // _ROW_STEP
    return min(max(fitting, 1) * _ROW_STEP, _most_rows(capacity))


def working_bytes(capacity: Capacity, vocab_size: int) -> int:
    """Every slot's tokens, and the copies of one piece. None is allocated before it is needed."""
    row = _row_values(vocab_size, capacity.max_seq_len)
    piece = min(max(_PIECE_VALUES, _ROW_STEP * row), _most_rows(capacity) * row)
    return 4 * (capacity.slots * capacity.max_seq_len + _PIECE_COPIES * piece)


def _most_rows(capacity: Capacity) -> int:
    return -(-capacity.slots // _ROW_STEP) * _ROW_STEP


def _row_values(vocab_size: int, longest: int) -> int:
    """Stages that read a sequence's tokens index with them, in 64 bits."""
    return max(vocab_size, 2 * longest)
