"""The records that both forms of the kernels work on."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from headrace_kernels.adapters import Site

Activation = Literal["gated_silu", "gated_gelu_tanh", "gelu_tanh", "gelu", "relu"]
GATED = ("gated_silu", "gated_gelu_tanh")  # read pairs, (gate, value), and so halve the width
MAX_EXPERTS = 256


class Norm(NamedTuple):
    """A layer norm if it has a bias, else an RMS norm."""

    weight: Tensor  # may be float32, whatever the model's type
    bias: Tensor | None
    eps: float


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]; experts have a dimension before these, and in `scales`
    bias: Tensor | None = None
    activation: Activation | None = None
    scales: Tensor | None = None  # float32 [outputs]: a factor for each row of an FP8 weight
    site: Site | None = None  # where adapters keep what they add to it


class Router(NamedTuple):
    """Sends a row to the experts with its highest scores, whose softmax gives their shares."""

    weight: Tensor  # [experts, hidden]
    top_k: int
    renormalizes: bool  # so that the shares of the chosen add up to 1


class Rows(NamedTuple):
    """What a product multiplies by its weight."""

    values: Tensor  # [rows, inputs]
    scales: Tensor | None = None  # float32 [rows], if the values are FP8


@dataclass
class Residual:
    """The residual stream, [rows, hidden]: `total`, plus a branch that the next norm will add."""

    total: Tensor
    pending: Tensor | None = None  # or [terms, rows, hidden], of which the branch is the sum
    pending_norm: Norm | None = None  # an RMS norm that the branch goes through first


class AttentionLayer(NamedTuple):
    cache: Tensor  # [keys and values, pages, page size, KV heads, head size]; see `page_layout`
    heads: int
    window: int | None  # how many positions a query sees, its own included
    rotation: Tensor | None  # float32 [positions, cos and sin, head size / 2]
    head_norm: Norm | None  # an RMS norm before the rotation; weight [queries and keys, head size]
    sinks: int = 0  # how many of the first positions are seen from beyond the window
    scale: float | None = None  # of scores, in place of 1 / √head size
    cap: float | None = None  # a score becomes cap * tanh(score / cap)


class Layout(NamedTuple):
    """What each row of a step is: prompt chunks first, then decodes, then padding. All int32."""

    slots: Tensor  # [rows]; -1 is padding, which writes nothing and whose output means nothing
    positions: Tensor  # [rows]
    page_table: Tensor  # [all slots, most pages of a sequence]; stale wherever no row looks
    chunk_rows: Tensor  # [chunks + 1]: chunk i is the rows from entry i up to entry i + 1
    chunk_slots: Tensor  # [chunks]
    chunk_ends: Tensor  # [chunks]: the position after each chunk's last
    decode_parts: Tensor  # [parts, PART_FIELDS], from `split_decodes`
    position_ids: Tensor | None = None  # [rows]: for RoPE or learned positions, if not `positions`
    chunk_context: int = 0  # at least the sum of `chunk_ends`, or 0 if the host does not know it

    @property
    def model_positions(self) -> Tensor:
        return self.positions if self.position_ids is None else self.position_ids


class Trees(NamedTuple):
    """Rows that are nodes of trees: as many of each tree, and those its last, tree after tree.

    A cell is a place in the cache: page * page size + offset. All is int32 but `sees`.
    """

    slots: Tensor  # [trees]; -1 is padding, whose cells are all -1 and whose output means nothing
    pasts: Tensor  # [trees]: how many positions in the slot's pages come before every node
    page_table: Tensor
    cells: Tensor  # [trees, nodes]: where each node's KV is, or will be once its row has stored it
    positions: Tensor  # [trees, nodes]
    sees: Tensor  # bool [trees, rows of each, nodes]: a row's ancestors, and itself
    position_ids: Tensor | None = None  # [trees, rows of each], as in `Layout`

    @property
    def layout(self) -> Layout:
        """For `embed`."""
        each, nothing = self.sees.shape[1], self.slots[:0]
        slots = self.slots[:, None].expand(-1, each).contiguous().view(-1)
        positions = self.positions[:, -each:].contiguous().view(-1)
        ids = None if self.position_ids is None else self.position_ids.contiguous().view(-1)
        return Layout(slots, positions, self.page_table, nothing, nothing, nothing, nothing, ids)


class SamplingState(NamedTuple):
    """One entry for each slot."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 is no limit
    top_p: Tensor  # float32
    key_low: Tensor  # int32: the halves of the sequence's random key
    key_high: Tensor
    last_token: Tensor  # int32; written by `sample`, read by `embed`

    @property
    def samples_padding(self) -> bool:
        """Whether padding gives token 0 rather than anything, which one more `last_token` asks."""
        return len(self.last_token) > len(self.temperature)
