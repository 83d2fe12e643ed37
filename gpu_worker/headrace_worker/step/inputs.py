"""A step's inputs as sections of one int32 buffer, so that one copy takes them to the device."""

from array import array
from itertools import accumulate
from operator import ge
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace_kernels.decode_parts import PART_FIELDS, most_parts, split_decodes
from headrace_protocol.replica.plan import Plan

Words = TypeVar("Words", Tensor, NDArray[np.int32])
EMPTY_PLAN = Plan(0, 0, [], array("i"), array("i"), array("i"), array("i"))


class Shape(NamedTuple):
    """How much a step holds. A step can run in any larger shape, with padding."""

    rows: int
    chunks: int
    decodes: int
    samples: int
    drafts: int = 0  # each row is the root of a tree with so many more
    variant: str = ""  # the name of a feed that launches more in it
    context: int = 0  # the sum of the chunks' ends, which a graph cannot know

    @classmethod
    def of(cls, plan: Plan) -> "Shape":
        decodes = len(plan.decodes) // 2
        if not plan.chunks:
            return cls.of_decodes(decodes, plan.drafts)
        rows = len(plan.chunk_tokens) + decodes
        samples = sum(plan.chunks[3::4]) + decodes
        context = sum(plan.chunks[1::4]) + len(plan.chunk_tokens)
        return cls(rows, len(plan.chunks) // 4, decodes, samples, context=context)

    @classmethod
    def of_decodes(cls, count: int, drafts: int = 0) -> "Shape":
        return cls(count, 0, count, count, drafts)

    @property
    def all_rows(self) -> int:
        return self.rows * (1 + self.drafts)

    def holds(self, other: "Shape") -> bool:
        is_as_large = all(map(ge, self[:4], other[:4]))
        return is_as_large and (self.drafts, self.variant) == (other.drafts, other.variant)


class Inputs(NamedTuple, Generic[Words]):
    """See `Layout` for the sections that it shares."""

    tokens: Words  # -1 for a decode whose token is already on the device
    slots: Words
    positions: Words
    chunk_rows: Words
    chunk_slots: Words
    chunk_ends: Words
    decode_parts: Words
    sample_rows: Words
    sample_slots: Words
    sample_positions: Words
    rest: Words  # the remainder of the buffer


def _section_sizes(shape: Shape, kv_heads: int) -> list[int]:
    parts = most_parts(shape.decodes, kv_heads)
    rows, chunks, samples = shape.rows, shape.chunks, shape.samples
    return [rows, rows, rows, chunks + 1, chunks, chunks, parts * PART_FIELDS, *[samples] * 3]


def section_starts(sizes: list[int]) -> list[int]:
    """With one more entry, for the end. Each is a multiple of 16 bytes, which Triton relies on."""
    return list(accumulate((-(-size // 4) * 4 for size in sizes), initial=0))


def words_for(shape: Shape, kv_heads: int) -> int:
    return section_starts(_section_sizes(shape, kv_heads))[-1]


def divide(buffer: Words, shape: Shape, kv_heads: int) -> Inputs[Words]:
    sizes = _section_sizes(shape, kv_heads)
    *starts, end = section_starts(sizes)
    sections: list[Any] = [buffer[at : at + size] for at, size in zip(starts, sizes, strict=True)]
    inputs: Inputs[Words] = Inputs(*sections, buffer[end:])  # type: ignore[call-arg]
    return inputs._replace(decode_parts=inputs.decode_parts.reshape(-1, PART_FIELDS))


def fill(inputs: Inputs[NDArray[np.int32]], plan: Plan, kv_heads: int) -> NDArray[np.int32]:
    """Write every section. Returns the slots that will sample, in the order of their tokens.

    In a shape with no chunks, each of the plan's has one token, and is staged as a decode.
    """
    decodes, given = np.frombuffer(plan.decodes, np.int32).reshape(-1, 2), len(plan.chunk_tokens)
    first, end = given if len(inputs.chunk_slots) else 0, given + len(decodes)
    if first < given:
        chunks = np.frombuffer(plan.chunks, np.int32).reshape(-1, 4)
        decodes = np.concatenate([chunks[:, :2], decodes])
    (slots, positions), sampled = decodes.T, np.arange(first, end)
    inputs.chunk_rows[:], inputs.chunk_slots[:], inputs.chunk_ends[:] = first, 0, 0
    if first:
        sampled = np.concatenate([_fill_chunks(inputs, plan), sampled])
    inputs.tokens[:given] = np.frombuffer(plan.chunk_tokens, np.int32)
    inputs.tokens[given:end], inputs.tokens[end:] = -1, 0
    inputs.slots[first:end], inputs.slots[end:] = slots, -1
    inputs.positions[first:end], inputs.positions[end:] = positions, 0
    split_decodes(inputs.decode_parts, first, slots, positions + 1, kv_heads)

    sampling_slots: NDArray[np.int32] = inputs.slots[sampled]
    count = len(sampled)
    inputs.sample_rows[:count], inputs.sample_rows[count:] = sampled, 0
    inputs.sample_slots[:count], inputs.sample_slots[count:] = sampling_slots, -1
    inputs.sample_positions[:count], inputs.sample_positions[count:] = inputs.positions[sampled], 0
    return sampling_slots


def place_decodes(inputs: Inputs[Tensor], positions: Tensor) -> None:
    """On the device: move decodes on from the plan's positions to those of their slots."""
    is_decode = inputs.tokens < 0
    inputs.positions.copy_(torch.where(is_decode, positions[inputs.slots], inputs.positions))
    inputs.sample_positions.copy_(inputs.positions[inputs.sample_rows])
    rows, _, starts, ends, lengths, *_ = inputs.decode_parts.unbind(dim=1)
    true_lengths = torch.where(lengths > 0, inputs.positions[rows] + 1, 0)
    ends.copy_(torch.where((starts < lengths) & (ends == lengths), true_lengths, ends))
    lengths.copy_(true_lengths)


def _fill_chunks(inputs: Inputs[NDArray[np.int32]], plan: Plan) -> NDArray[np.int64]:
    """Returns the rows that end a prompt."""
    slots, starts, lengths, ends_prompt = np.frombuffer(plan.chunks, np.int32).reshape(-1, 4).T
    rows, count = len(plan.chunk_tokens), len(slots)
    end_rows: NDArray[np.int64] = np.cumsum(lengths)
    inputs.slots[:rows] = np.repeat(slots, lengths)
    inputs.positions[:rows] = np.arange(rows) + np.repeat(starts + lengths - end_rows, lengths)
    inputs.chunk_rows[:count] = end_rows - lengths
    inputs.chunk_slots[:count] = slots
    inputs.chunk_ends[:count] = starts + lengths
    last_rows: NDArray[np.int64] = end_rows[ends_prompt == 1] - 1
    return last_rows
