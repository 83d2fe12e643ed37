"""What each slot attends to of the encoder's output, in fixed buffers on the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace_kernels.interface import Attend
from headrace_kernels.operands import AttentionLayer, Layout
from headrace_kernels.sights import Sights
from headrace_protocol.encoder_decoder import FEED, MAX_MASK_ENTRIES, Encode, Sight
from headrace_protocol.replica.plan import Capacity, Plan
from headrace_worker.copies import download, upload
from headrace_worker.cross.encoder_stage import EncoderStage
from headrace_worker.kv_cache import allocate_cache, zeroed
from headrace_worker.models.decoder import Decoder
from headrace_worker.step.feed import Feed, Report


class Crossing(NamedTuple):
    """Of one step."""

    attend: Callable[[Tensor, int], Tensor]  # takes queries, and the number of their layer
    skips: Tensor | None  # bool [rows, 1], if any row skips cross-attention


class CrossFeed(Feed):
    """The encoder runs before the step and outside its graph, so any graph can follow it."""

    name = FEED
    crossing: Crossing

    def __init__(
        self,
        model: Decoder,
        stage: EncoderStage,
        capacity: Capacity,
        max_length: int,
        score_bias: Tensor | None,
    ) -> None:
        self._model, self._stage, self._score_bias = model, stage, score_bias
        self._most_rows = capacity.step_tokens + max_length
        self._cache = allocate_cache(model, max(capacity.cross_pages, 1))
        # For each slot its pages, then the length and the rows of its mask. The last is padding's.
        shape = torch.Size([capacity.slots + 1, capacity.pages_for(max_length) + 2])
        self._table = zeroed(shape, torch.int32, model.device)
        mask_bytes = -(-min(capacity.max_seq_len * max_length, MAX_MASK_ENTRIES) // 8)
        self._masks = zeroed(torch.Size([capacity.slots, mask_bytes]), torch.uint8, model.device)
        self._skips = np.zeros(capacity.slots, bool)
        self._has_skips = False  # in the step that is being launched
        self._outputs: list[Tensor] = []

    def bars_graphs(self, plan: Plan) -> bool:
        """Skipping is rare, so graphs leave out the launches that it takes."""
        _, sights = self._read(plan)
        if not (sights or self._skips.any()):
            return False
        skips = self._skips.copy()
        skips[[each.slot for each in sights]] = [not each.length for each in sights]
        return bool(skips[plan.chunks[::4] + plan.decodes[::2]].any())

    def take(self, plan: Plan) -> None:
        encodes, sights = self._read(plan)
        self._has_skips = self.bars_graphs(plan)
        if sights:
            self._seat(sights)
        if encodes:
            outputs = self._stage.run(encodes, self._cache).split([e.length for e in encodes])
            pairs = zip(encodes, outputs, strict=True)
            self._outputs = [download(rows.float()) for each, rows in pairs if each.returns_output]

    def wrap(self, attends: list[Attend], layout: Layout) -> list[Attend]:
        parts, slots = self._model.parts, layout.slots
        lengths, mask_rows = self._table[:, -2][slots], self._table[:, -1][slots]
        mask_starts = torch.minimum(layout.positions, mask_rows - 1) * lengths
        sights = Sights(slots, lengths, self._table, self._masks, mask_starts)
        attend = self._model.kernels.row_attention(sights)
        scale = parts.score_scale or parts.head_size**-0.5
        self.crossing = Crossing(
            lambda queries, number: attend(queries, self._cache[number], scale, None),
            (lengths == 0)[:, None] if self._has_skips else None,
        )
        bias = self._score_bias
        return attends if bias is None else [self._biased(layout, scale, bias)]

    def report(self, plan: Plan) -> Report | None:
        outputs, self._outputs = self._outputs, []
        return (lambda: [each.numpy().tobytes() for each in outputs]) if outputs else None

    def rehearse(self) -> None:
        self._stage.rehearse(self._cache, self._most_rows)

    def _read(self, plan: Plan) -> tuple[list[Encode], list[Sight]]:
        encodes, sights = self.given(plan) or ((), ())
        return list(map(Encode._make, encodes)), list(map(Sight._make, sights))

    def _seat(self, sights: list[Sight]) -> None:
        device = self._table.device
        rows = np.zeros((len(sights), self._table.shape[1]), np.int32)
        for row, sight in zip(rows, sights, strict=True):
            row[: len(sight.pages)], row[-2:] = sight.pages, (sight.length, sight.mask_rows)
            self._skips[sight.slot] = not sight.length
            if sight.mask:
                mask = upload(np.frombuffer(sight.mask, np.uint8).copy(), device)
                self._masks[sight.slot, : len(mask)] = mask
        slots = upload(np.array([each.slot for each in sights]), device)
        self._table.index_copy_(0, slots, upload(rows, device))

    def _biased(self, layout: Layout, scale: float, bias: Tensor) -> Attend:
        """The decoder's own attention, with a relative bias."""
        kernels, slots, positions = self._model.kernels, layout.slots, layout.positions
        size, is_padding = self._cache.shape[3], slots < 0
        cells = layout.page_table[slots, positions // size] * size + positions % size
        cells.masked_fill_(is_padding, -1)
        lengths = (positions + 1).masked_fill_(is_padding, 0)
        attend_rows = kernels.row_attention(Sights(slots, lengths, layout.page_table))

        def attend(qkv: Tensor, layer: AttentionLayer) -> Tensor:
            kernels.store_kv(qkv, layer, cells, positions)
            return attend_rows(qkv[:, : qkv.shape[1] // 3], layer.cache, scale, bias)

        return attend
