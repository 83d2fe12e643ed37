"""What a model asks of the kernels. The packages `plain` and `gpu` each provide all of it."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from headrace_kernels.adapters import Site, Tiles
from headrace_kernels.operands import (
    Activation,
    AttentionLayer,
    Layout,
    Linear,
    Norm,
    Residual,
    Router,
    SamplingState,
    Trees,
)
from headrace_kernels.recurrence import Convolution, Runs, Scan
from headrace_kernels.sights import AttendRows, Sights

# Takes the fused query, key and value projection, [rows, (heads + 2 KV heads) * head size], and
# may overwrite it. Rotates, writes the keys and values to their pages, and attends causally.
Attend = Callable[[Tensor, AttentionLayer], Tensor]


class Kernels(Protocol):
    def prepare(self, linear: Linear) -> Linear:
        """Lay out a weight for `norm_linear` and `add_linear`, once, at load."""

    def embed(
        self,
        tokens: Tensor,
        last_token: Tensor,
        layout: Layout,
        table: Tensor,
        learned: Tensor | None,
        scale: float | None = None,
    ) -> Tensor:
        """`scale` * rows of `table` + `learned` positions. Token -1 is the slot's `last_token`."""

    def norm_linear(self, residual: Residual, norm: Norm, linear: Linear) -> Tensor:
        """`linear` of the normed stream."""

    def normed(self, residual: Residual, norm: Norm) -> Tensor:
        """The normed stream, which is left with nothing pending."""

    def add_linear(
        self, residual: Residual, x: Tensor, linear: Linear, norm: Norm | None = None
    ) -> None:
        """Add `linear` of `x`, through an RMS `norm`, to a stream that has nothing pending."""

    def branch(self, x: Tensor, linear: Linear) -> Tensor:
        """The first half of `add_linear`, for ranks that must add up their products in between."""

    def add_branch(self, residual: Residual, branch: Tensor, norm: Norm | None = None) -> None:
        """Its second half."""

    def multiply(self, x: Tensor, linear: Linear) -> Tensor:
        """The second half of `norm_linear`, for rows that are already normed."""

    def shrink(self, x: Tensor, site: Site, tiles: Tiles) -> Tensor:
        """Each row times its adapter's A, in a form that only `expand` reads."""

    def expand(
        self, y: Tensor, low: Tensor, site: Site, tiles: Tiles, activation: Activation | None = None
    ) -> Tensor:
        """`y` plus each row of `low` times its adapter's B. With no `activation`, in place."""

    def mix_experts(
        self, x: Tensor, slots: Tensor, router: Router, up: Linear, down: Linear
    ) -> Tensor:
        """For `add_branch`, [top k, rows, hidden]. A row of slot -1 goes to no expert."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replace `x`, [rows, width], with cap * tanh(x / cap)."""

    def attention(self, layout: Layout, flash: bool) -> Attend:
        """Do once for a step what all its layers share. With `flash`, prompts use flash-attn."""

    def tree_attention(self, trees: Trees) -> Attend:
        """The same for rows that attend to their slot's past, and to the nodes that they see."""

    def attend_within(
        self, qkv: Tensor, bounds: Tensor, heads: int, scale: float | None, bias: Tensor | None
    ) -> Tensor:
        """Both ways and with no cache, within the rows between each two `bounds`, in int32.

        `bias`, float32 [heads, 2 * reach + 1], is added to a score by how far the key is ahead of
        the query, from -reach to reach. Keys further off have that of the nearest end.
        """

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, runs: Runs) -> Tensor:
        """The SiLU of a causal convolution of `x`, [rows, channels]. It only reads `states`."""

    def scan(
        self,
        x: Tensor,  # from `convolve`
        steps: Tensor,  # [rows, channels]
        write_read: Tensor,  # [rows, 2 * state size]
        projected: Tensor,  # [rows, 2 * channels]: what was convolved, and the gates
        layer: Scan,
        states: Tensor,
        runs: Runs,
    ) -> Tensor:
        """A selective scan of each run, which leaves its state, the convolution's too, after it."""

    def row_attention(self, sights: Sights) -> AttendRows:
        """Do once for a step what all its layers share, for attention to KV that is stored."""

    def multiply_each(self, x: Tensor, linears: Linear, bounds: Tensor, choices: Tensor) -> Tensor:
        """The rows between each two `bounds`, by their choice in `linears`' first dimension."""

    def store_kv(self, qkv: Tensor, layer: AttentionLayer, cells: Tensor, angles: Tensor) -> None:
        """Rotate by the positions `angles`, and store, with no attention. Cell -1 is skipped."""

    def move_cells(self, cache: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Copy KV in every layer of `cache`, [layers, *the shape of one], between cells.

        They are [rows, moves]. Within a row, no move reads what an earlier one wrote, and rows
        have no cell in common. A move whose source is its target is skipped, even if it is -1.
        """

    def find_repeats(self, texts: Tensor, slots: Tensor, lasts: Tensor, longest: int) -> Tensor:
        """Where each slot's row of `texts` had, before, the tokens that end at position `lasts`.

        That is the end of the longest match, counting up to `longest` tokens, and the latest of
        those; or -1 if even the last token is new. All is int32, and slot -1 gives -1.
        """

    def sample(
        self,
        logits: Tensor,
        slots: Tensor,
        positions: Tensor,
        state: SamplingState,
        floors: Tensor | None = None,
    ) -> Tensor:
        """A token for each row, as int32, which also becomes its slot's `last_token`.

        What top-k and top-p keep is cut further, to the logits at or above the row's floor.
        """

    def find_cutoffs(self, logits: Tensor, slots: Tensor, state: SamplingState) -> Tensor:
        """For each row, a float32 that only the logits that top-k and top-p leave out are below."""

    def log_totals(self, logits: Tensor) -> Tensor:
        """Float32 [2, rows, 1]: taken in turn from a row's logits, they leave log-probabilities.

        The first is its highest logit. Their sum would round away the last bits of the second.
        """

    def gather_pages(self, out: Tensor, pool: Tensor, pages: Tensor) -> None:
        """From `pool`, [planes, all pages, words], to `out`, [pages, planes, words]. All int32."""

    def scatter_pages(self, pool: Tensor, pages: Tensor, source: Tensor) -> None:
        """The reverse of `gather_pages`."""
