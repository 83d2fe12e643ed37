"""The log-probability of each token, and of the likeliest in its place."""

import torch
from torch import Tensor

from headrace_kernels.interface import Kernels
from headrace_protocol.output import LOWEST_LOG_PROB
from headrace_protocol.replica.controls import Controls
from headrace_worker.copies import download, rows_of, upload
from headrace_worker.decoding.collector import (
    Context,
    ContextFields,
    ContextReader,
    Sampled,
    TokenFields,
    TokenReader,
)
from headrace_worker.decoding.ragged import Ints


class OwnLogProbs:
    """The model's, before any stage or temperature."""

    reads_hidden = False

    def __init__(self, kernels: Kernels) -> None:
        self._log_totals = kernels.log_totals

    def prepare(self, controls: Controls) -> int | None:
        return None if controls.normalize_log_probs else _top_count(controls)

    def collect(self, sampled: Sampled, rows: Ints, settings: list[int]) -> TokenReader:
        logits, tokens = rows_of(sampled.logits, rows), rows_of(sampled.tokens, rows)
        totals, vocabulary = self._log_totals(logits), sampled.staged.shape[1]
        return _Ranking(logits, totals, tokens, vocabulary, settings).write_tokens


class NormalizedLogProbs:
    """After the stages, temperature and top-k. A greedy row has neither of the last two."""

    reads_hidden = False

    def prepare(self, controls: Controls) -> int | None:
        return _top_count(controls) if controls.normalize_log_probs else None

    def collect(self, sampled: Sampled, rows: Ints, settings: list[int]) -> TokenReader:
        index = upload(rows, sampled.logits.device)
        columns = sampled.staged, sampled.top_k_cutoffs(), sampled.temperatures, sampled.tokens
        scores, cutoffs, temperatures, tokens = (each.index_select(0, index) for each in columns)
        scores = scores.float()
        scores.masked_fill_(scores < cutoffs[:, None], -torch.inf)
        scores -= scores.amax(dim=1, keepdim=True)  # or a tiny temperature would overflow
        scores /= torch.where(temperatures > 0, temperatures, 1.0)[:, None]
        totals = scores.logsumexp(dim=1, keepdim=True)[None]
        return _Ranking(scores, totals, tokens, scores.shape[1], settings).write_tokens


class PromptLogProbs:
    def __init__(self, kernels: Kernels) -> None:
        self._log_totals = kernels.log_totals

    def prepare(self, controls: Controls) -> int | None:
        return controls.top_log_probs if controls.prompt_log_probs else None

    def collect(self, context: Context, setting: int) -> ContextReader:
        count = len(context.next_tokens)
        if not count:
            return lambda _: None
        logits = context.logits()[:count]
        # The value for a row of an embedding table means nothing, and the scheduler drops it.
        tokens = upload(context.next_tokens.clip(max=logits.shape[1] - 1), logits.device)
        totals, counts = self._log_totals(logits), [setting] * count
        return _Ranking(logits, totals, tokens, context.vocabulary, counts).write_context


class _Ranking:
    """Of each row, one token's log-probability and the best `counts`, on their way to the host."""

    def __init__(
        self, logits: Tensor, log_totals: Tensor, tokens: Tensor, vocabulary: int, counts: list[int]
    ) -> None:
        values = logits.gather(1, tokens.long()[:, None])
        self._counts, self._ids = counts, None
        if most := min(max(counts), vocabulary):
            best, ids = logits[:, :vocabulary].topk(most, dim=1)
            values, self._ids = torch.cat([values, best], dim=1), download(ids)
        for term in log_totals:
            values = values - term
        self._values = download(values.nan_to_num(LOWEST_LOG_PROB).clamp_(min=LOWEST_LOG_PROB))

    def write_tokens(self, outputs: list[TokenFields]) -> None:
        for output, row in zip(outputs, self._rows(), strict=True):
            output.log_prob, output.top_ids, output.top_log_probs = row

    def write_context(self, output: ContextFields) -> None:
        for log_prob, top_ids, top_log_probs in self._rows():
            output.log_probs.append(log_prob)
            output.top_ids.append(top_ids)
            output.top_log_probs.append(top_log_probs)

    def _rows(self) -> list[tuple[float, list[int], list[float]]]:
        ids = [[]] * len(self._counts) if self._ids is None else self._ids.tolist()
        rows = zip(self._values.tolist(), ids, self._counts, strict=True)
        return [(values[0], best[:count], values[1 : 1 + count]) for values, best, count in rows]


def _top_count(controls: Controls) -> int | None:
    """A beam's token is not the one that was sampled, so its candidates are reported instead."""
    return controls.top_log_probs if controls.log_probs and not controls.candidates else None
