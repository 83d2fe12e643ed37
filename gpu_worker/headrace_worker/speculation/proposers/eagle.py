"""Draft with a head of EAGLE or EAGLE-3.

The head's row at position p is made of the target's features there and the token at p + 1, and it
guesses the token at p + 2. Every step stores the KV of its true rows. Drafting runs the last of
them again, as the root of a tree whose KV lies in scratch cells.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from headrace_kernels.operands import Layout
from headrace_protocol.errors import HeadraceError
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.checkpoint.eagle_config import EagleConfig
from headrace_worker.checkpoint.eagle_weights import EagleWeights
from headrace_worker.checkpoint.heads import read_config
from headrace_worker.models.eagle import Eagle1, Eagle3, EagleHead
from headrace_worker.models.rotation import rotation_table
from headrace_worker.speculation.choices import ChoiceTree
from headrace_worker.speculation.draft_cache import DraftCache
from headrace_worker.speculation.growth import DynamicGrowth, FixedGrowth, Growth, Guesses, Level
from headrace_worker.speculation.proposer import Drafts, Needs, Proposer, Seats, Target, halvings
from headrace_worker.speculation.ranking import sampled_first

_FIXED_DRAFTS, _DYNAMIC_DRAFTS, _DEPTH = 7, 15, 5


class _Round(NamedTuple):
    """The trees that are being grown."""

    slots: Tensor
    pasts: Tensor
    cells: Tensor  # [trees, nodes that are run]
    positions: Tensor
    states: list[Tensor]  # those that the roots read, and then those that each level has made


class Eagle(Proposer):
    cache: DraftCache

    def __init__(self, settings: WorkerSettings, target: Target) -> None:
        assert settings.draft_model
        config = read_config(settings.draft_model, EagleConfig)
        self._head, taps, fingerprint = _load_head(settings, config, target)
        ids, self._target = self._head.token_ids, target
        choices = target.vocabulary if ids is None else len(ids)
        self._growths, depth, is_chain = _growths(settings, choices, target.device)
        self.needs = Needs(
            tuple(self._growths), depth, is_chain, reads_features=not taps, taps=taps, follows=True
        )
        nodes = max(len(each.depths) for each in self._growths.values())
        self.cache = DraftCache(
            1, config.kv_heads, config.head_size, target.dtype, nodes, True, fingerprint
        )
        rotation = rotation_table(config.rope, config.head_size, target.max_seq_len)
        self._heads, self._rotation = config.num_attention_heads, rotation.to(target.device)

    def open(self, seats: Seats) -> None:
        super().open(seats)
        self._layer = self.cache.layer(0, self._heads, self._rotation)

    def rehearse(self) -> None:
        from headrace_kernels.gpu.linear import rows_to_compile

        capacity, features = self.seats.capacity, self.seats.features
        for rows in rows_to_compile([self._head.fc, self._head.kv], capacity.step_tokens):
            zeros = self.seats.page_table.new_zeros(rows)
            self.follow(zeros - 1, zeros, features.new_zeros(rows, features.shape[1]))

    def follow(self, slots: Tensor, positions: Tensor, features: Tensor) -> None:
        cells = self.cache.cells(slots, positions[:, None])[:, 0]
        tokens = self.seats.trees.texts[:, 1:][slots, positions]
        embedded = self._embed(tokens, slots, positions)
        self._head.store(embedded, self._head.states(features), self._layer, cells, positions)

    def propose(self, slots: Tensor, count: int) -> Drafts:
        trees, growth = self.seats.trees, self._growths[count]
        pasts = (trees.positions[slots] - 1).clamp_(min=0)
        positions = (pasts[:, None] + growth.depths).clamp_(max=len(self._rotation) - 1)
        states = self._head.states(self.seats.features[slots])
        growing = _Round(slots, pasts, self.cache.scratch(slots), positions, [states])
        drafts = growth(trees.tokens[:, :1][slots], partial(self._expand, growing))
        return Drafts(drafts.tokens) if self.needs.is_chain else drafts

    def _expand(self, growing: _Round, level: Level, width: int, scores: bool) -> Guesses:
        slots, pasts, cells, positions, states = growing
        trees, above = self.cache.level(slots, pasts, cells, positions, level.sees), states[-1]
        if level.parents is not None:
            by_tree = above.unflatten(0, (len(level.parents), -1))
            above = by_tree.take_along_dim(level.parents[:, :, None], dim=1).flatten(0, 1)
        layout, attend = trees.layout, self._target.kernels.tree_attention(trees)
        embedded = self._embed(level.tokens.reshape(-1), layout.slots, layout.positions)
        below, logits = self._head.forward(embedded, above, self._layer, attend)
        states.append(below)
        tokens, log_probs = self._guess(logits, layout, width, scores)
        shape = *level.tokens.shape, width
        return Guesses(tokens.view(shape), None if log_probs is None else log_probs.view(shape))

    def _guess(self, logits: Tensor, layout: Layout, width: int, scores: bool) -> Guesses:
        """First what the target would sample from these logits, and then the likeliest others.

        A guess has the probability of its rank, since the first is likelier than its own says.
        """
        ids, target = self._head.token_ids, self._target
        if ids is None:
            logits = by_id = logits[:, : target.vocabulary]
        else:  # a token's noise goes by its id
            by_id = logits.new_full((len(logits), len(self._head.embedding)), -torch.inf)
            by_id = by_id.index_copy_(1, ids, logits)[:, : target.vocabulary]
        rows = layout.slots, layout.positions + 1, self.seats.sampling
        if width == 1 and not scores:
            return Guesses(target.kernels.sample(by_id, *rows), None)
        values, best = (logits.log_softmax(1, torch.float32) if scores else logits).topk(width)
        tokens = sampled_first(target.kernels, by_id, best if ids is None else ids[best], *rows)
        return Guesses(tokens, values if scores else None)

    def _embed(self, tokens: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        nothing = slots[:0]
        layout = Layout(slots, positions, self.seats.page_table, nothing, nothing, nothing, nothing)
        last_token = self.seats.sampling.last_token
        return self._target.kernels.embed(tokens, last_token, layout, self._head.embedding, None)


def _load_head(
    settings: WorkerSettings, config: EagleConfig, target: Target
) -> tuple[EagleHead, tuple[int, ...], str]:
    """With its taps, and a fingerprint of all that shapes its KV."""
    assert settings.draft_model
    _require_same("vocab_size", config.vocab_size, target.card.vocab_size)
    weights = EagleWeights(
        settings.draft_model, target.device, target.dtype, settings.random_weights
    )
    is_eagle3 = config.says_eagle3 if settings.random_weights else weights.is_eagle3
    if is_eagle3 and (settings.pp > 1 or settings.cp > 1):
        raise HeadraceError(
            "An EAGLE-3 head reads every row in several of the model's layers, so it cannot go "
            "with pp or cp; use tp, or a head of EAGLE."
        )
    hidden, has_embedding = target.config.hidden_size, weights.has("embed_tokens.weight")
    if not is_eagle3 or not (has_embedding or settings.random_weights):
        _require_same("hidden_size", config.hidden_size, hidden)
    if has_embedding or config.hidden_size != hidden:
        embedding = weights("embed_tokens.weight", config.vocab_size, config.hidden_size)
    else:
        embedding = target.parts().embedding
    taps = config.taps(target.config.num_hidden_layers) if is_eagle3 else ()
    common = config, weights, target.kernels, embedding
    head = Eagle3(*common, len(taps) * hidden) if is_eagle3 else Eagle1(*common, target.parts())
    weights.refuse_unread()
    return head, taps, weights.fingerprint(config.model_dump_json())


def _require_same(field: str, heads: int, models: int) -> None:
    if heads != models:
        raise HeadraceError(
            f"The EAGLE head has {field} {heads}, but the model has {models}; "
            "use a draft_model that was trained for this model."
        )


def _growths(
    settings: WorkerSettings, choices: int, device: torch.device
) -> tuple[dict[int, Growth], int, bool]:
    """One for each count of drafts; the greatest depth; and whether all are chains."""
    depth = settings.draft_depth or _DEPTH
    if not (top_k := settings.dynamic_tree_top_k):
        tree = ChoiceTree.of(settings, _FIXED_DRAFTS, depth, choices)
        counts = halvings(len(tree.paths))
        fixed: dict[int, Growth] = {n: FixedGrowth(tree.first(n), device) for n in counts}
        return fixed, tree.depth, tree.depth == len(tree.paths)
    if top_k > choices:
        raise HeadraceError(
            f"dynamic_tree_top_k is {top_k}, but the head chooses among only {choices} tokens."
        )
    most = min(
        settings.max_draft_tokens or _DYNAMIC_DRAFTS, DynamicGrowth.most_drafts(top_k, depth)
    )
    dynamic: dict[int, Growth] = {n: DynamicGrowth(n, top_k, depth, device) for n in halvings(most)}
    return dynamic, min(depth, most), top_k == 1
