"""What a scheduler and its worker's ranks say to each other over ZeroMQ.

The scheduler opens an epoch with `Reset`, and every rank answers `Ready`. Then every rank gets each
`Plan`, numbered from 0, and answers it in order: the rank that samples with a `StepResult`, and the
others with `StepDone`. A plan is a delta: the worker keeps slots' state.
Steps run in order, and within one every row's KV is stored before any row attends.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

import msgpack

from headrace_protocol.errors import HeadraceError
from headrace_protocol.replica.adapters import AdapterLoaded, AdapterPiece, LoadAdapter
from headrace_protocol.replica.grid import Grid
from headrace_protocol.replica.transfers import KvSource, Pulled, Transfers
from headrace_protocol.wire import FORMAT_VERSION, check_format

Int32s: TypeAlias = "array[int]"

MAX_MESSAGE_BYTES = 256 * 2**20
# Of tensors in one result: this much for its samples, and this much for its chunks.
MAX_RESULT_BYTES = 64 * 2**20
MAX_PLANS_IN_FLIGHT = 4  # and one more for each stage after the first
SINGLE_TOKENS = "single_tokens"  # in `Plan.inputs`, if its chunks may run as decodes
MAX_CHUNKS_PER_PLAN = 128
MAX_TREE_ROWS = 1024  # in a step with drafts; by then a row costs a GPU as much as any other


def rank_identity(rank: int) -> bytes:
    return b"rank-%d" % rank


class Capacity(NamedTuple):
    """The sizes of a worker's fixed buffers, which no plan may exceed."""

    slots: int
    step_tokens: int
    pages: int
    page_size: int
    max_seq_len: int
    host_pages: int = 0
    # A page holds the KV of one group of layers, and a sequence has a page table for each group.
    # This is each group's attention window in tokens, the widest first; 0 is the whole context.
    windows: tuple[int, ...] = (0,)
    sink_tokens: int = 0  # the first positions, which stay in sight of every window
    stages: int = 1  # of the pipeline
    draft_counts: tuple[int, ...] = ()  # the `drafts` that a plan may ask for besides 0, rising
    draft_depth: int = 0  # the most that a step can accept for one sequence
    adapter_slots: int = 0  # on the device; each holds any one adapter
    adapter_host_bytes: int = 0
    holds_states: bool = False  # a page is a recurrent model's state, and as long as the context
    cross_pages: int = 0  # of an encoder-decoder's second cache
    reads_whole_prompts: bool = False  # as an encoder must; it stores nothing in its pages

    @property
    def plans_in_flight(self) -> int:
        return MAX_PLANS_IN_FLIGHT + self.stages - 1

    @property
    def draft_reach(self) -> int:
        """How far past the position that a plan gives for a decode its rows may lie."""
        return (self.plans_in_flight - 1) * self.draft_depth + max(self.draft_counts, default=0)

    def most_trees(self, drafts: int) -> int:
        """How many sequences a step with this many drafts may have."""
        return min(min(self.step_tokens, MAX_TREE_ROWS) // (1 + drafts), self.slots)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def most_pages(self, window: int, chunk: int) -> int:
        """The most that a table with this window holds, for a step of `chunk` tokens."""
        if not window:
            return self.pages_for(self.max_seq_len)
        span = window + chunk + self.draft_depth + self.draft_reach
        return self.pages_for(self.sink_tokens) + self.pages_for(span) + 1

    def pages_to_run(self, tokens: int, chunk: int | None = None) -> int:
        """The most that a sequence of this length holds at once, in all its tables."""
        pages, total = self.pages_for(tokens), 0
        for window in self.windows:
            total += min(pages, self.most_pages(window, chunk or self.step_tokens))
        return total


class Memory(NamedTuple):
    gpu_bytes: int
    cpu_bytes: int
    pinned_bytes: int


class Extras(NamedTuple):
    """For a sequence that has controls."""

    controls: bytes  # packed Controls; the same object for every sequence of a request
    request_id: str
    tokens: Int32s  # all that are known, of which chunks bring only those that are not cached
    prompt_length: int
    context_from: int  # the first position whose ContextOutput is wanted; prompt_length for none


class Drafting(NamedTuple):
    """For every sequence of a worker that speculates."""

    tokens: Int32s  # all that are known
    prompt_length: int
    last_position: int  # of its last possible token; rows that would lie further go there too
    draft_tokens: list[int]  # the request's own
    lookahead: list[int]


class SlotStart(NamedTuple):
    """Gives a slot to a new sequence."""

    slot: int
    generation: int  # tells this occupant's tokens from the last one's
    temperature: float
    top_k: int
    top_p: float
    random_key: int  # signed 64 bits; with a position, it decides the random numbers
    extras: Extras | None = None
    drafting: Drafting | None = None


class Reset(NamedTuple):
    epoch: int
    grid: Grid = Grid()  # the ranks that the scheduler waits for
    role: str = "both"


class Ready(NamedTuple):
    epoch: int
    capacity: Capacity
    memory: Memory
    card: dict[str, Any]  # a ModelCard
    kv_source: KvSource | None = None  # of a context replica


class PageMoves(NamedTuple):
    """Done in this order, after every earlier step and before this one's forward pass.

    Transfers to and from the host run beside the steps, in order among themselves. An offloaded
    page may be overwritten at once. A page that is being onloaded is touched by nothing until a
    result has reported it, or by a plan that awaits it.
    """

    offloads: Int32s  # pairs: page, host page
    copies: Int32s  # pairs: from page, to page; all are read before any is written
    onloads: Int32s  # pairs: host page, page
    awaited_step: int  # wait for the onloads of plans up to this one, which may be itself; or -1


class Plan(NamedTuple):
    epoch: int
    step: int
    starts: list[SlotStart]
    new_pages: Int32s  # triples: group * slots + slot, index in that page table, page
    chunks: Int32s  # quadruples: slot, first position, length, 1 if it ends the prompt
    chunk_tokens: Int32s  # the chunks' tokens, one chunk after another
    decodes: Int32s  # pairs: slot, position; the token is the one the slot last sampled
    moves: PageMoves | None = None
    transfers: Transfers | None = None
    # Each sequence that samples gets this many for its next step, and a plan with no chunks checks
    # as many of those that it has. Only the worker knows how many were accepted in the plans in
    # flight, so `decodes` has the least that a position can be.
    drafts: int = 0
    inputs: dict[str, Any] | None = None  # from the scheduler's resources, to the worker's feeds


class TokenOutput(NamedTuple):
    """What goes with one sampled token."""

    sample: int  # its index in the result's `tokens`
    log_prob: float | None
    top_ids: list[int]  # the best first
    top_log_probs: list[float]
    tensors: dict[str, bytes]  # one float32 row of each generation tensor
    error: str = ""  # a stage failed, so the request ends, and the token means nothing


class ContextOutput(NamedTuple):
    """For the prompt's positions from `start`, as far as one chunk went. Each has one row."""

    slot: int
    generation: int
    start: int
    length: int
    # Of the token that follows each position, so the prompt's last position has none:
    log_probs: list[float]
    top_ids: list[list[int]]
    top_log_probs: list[list[float]]
    tensors: dict[str, bytes]
    embedding: bytes = b""  # of the whole prompt, in float32


class StepResult(NamedTuple):
    """One token for each chunk that ended its prompt, then one or more for each decode."""

    epoch: int
    step: int
    slots: Int32s
    generations: Int32s
    tokens: Int32s
    busy_ms: float
    memory: Memory
    onloaded_step: int = -1  # the onloads of every plan up to this one are over
    outputs: Sequence[TokenOutput] = ()
    context: Sequence[ContextOutput] = ()
    # For each decode that had any: its slot and generation, and the drafts checked and accepted.
    drafts: Sequence[Sequence[int]] = ()
    reports: dict[str, Any] | None = None  # from the worker's feeds, by their names


class StepDone(NamedTuple):
    """From a rank that does not sample. A step has a result once every rank is done with it."""

    epoch: int
    step: int
    busy_ms: float
    memory: Memory
    onloaded_step: int


class Prepare(NamedTuple):
    """Compile a grammar beside the steps, for a sequence that will start once it is `Prepared`."""

    epoch: int
    ticket: int
    controls: bytes


class Prepared(NamedTuple):
    epoch: int
    ticket: int
    error: str  # empty if there is none


class Gap(NamedTuple):
    """The worker got a plan out of order, and runs no more until the next `Reset`."""

    epoch: int


class Leaving(NamedTuple):
    """The worker was told to stop. It runs plans until the epoch ends, and then exits."""

    epoch: int


Message: TypeAlias = (
    Reset | Ready | Plan | StepResult | StepDone | Prepare | Prepared | Pulled | Gap | Leaving
    | AdapterPiece | LoadAdapter | AdapterLoaded
)  # fmt: skip

_KINDS = {kind.__name__: kind for kind in get_args(Message)}
_INT32S = 1
_WHAT = "A message between scheduler and worker"


def encode(message: Message) -> bytes:
    packed: bytes = msgpack.packb(
        (FORMAT_VERSION, type(message).__name__, message),
        default=lambda values: msgpack.ExtType(_INT32S, values.tobytes()),
    )
    return packed


def decode(packed: bytes) -> Message:
    """Checks the message's shape. Its values are trusted, as the peer that sent it is."""
    try:
        return _decode(packed)
    except (ValueError, TypeError, KeyError):
        raise HeadraceError(f"{_WHAT} is malformed; run the same release in both.") from None


def _decode(packed: bytes) -> Message:
    version, kind, fields = msgpack.unpackb(packed, ext_hook=lambda _, data: array("i", data))
    check_format(version, _WHAT)
    message: Message = _KINDS[kind](*fields)
    match message:
        case Plan():
            starts = [
                SlotStart._make(
                    [*start, extras and Extras(*extras), drafting and Drafting(*drafting)]
                )
                for *start, extras, drafting in message.starts
            ]
            moves = message.moves and PageMoves(*message.moves)
            transfers = message.transfers and Transfers.from_fields(list(message.transfers))
            return message._replace(starts=starts, moves=moves, transfers=transfers)
        case StepResult():
            return message._replace(
                memory=Memory(*message.memory),
                outputs=tuple(map(TokenOutput._make, message.outputs)),
                drafts=tuple(map(tuple, message.drafts)),
                context=tuple(map(ContextOutput._make, message.context)),
            )
        case StepDone():
            return message._replace(memory=Memory(*message.memory))
        case Reset():
            return message._replace(grid=Grid(*message.grid))
        case Ready():
            sizes = Capacity(*message.capacity)
            return message._replace(
                capacity=sizes._replace(
                    windows=tuple(sizes.windows), draft_counts=tuple(sizes.draft_counts)
                ),
                memory=Memory(*message.memory),
                kv_source=message.kv_source and KvSource(*message.kv_source),
            )
    return message
