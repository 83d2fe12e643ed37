"""The best tokens with which a beam can go on."""

import math

from headrace_protocol.output import LOWEST_LOG_PROB
from headrace_protocol.replica.controls import Controls
from headrace_worker.copies import download, rows_of
from headrace_worker.decoding.collector import Sampled, TokenFields, TokenReader
from headrace_worker.decoding.ragged import Ints


class Candidates:
    reads_hidden = False

    def prepare(self, controls: Controls) -> int | None:
        return controls.candidates or None

    def collect(self, sampled: Sampled, rows: Ints, settings: list[int]) -> TokenReader:
        assert sampled.scores is not None  # a beam's row always goes through the stages
        scores = rows_of(sampled.scores, sampled.score_rows[rows])
        most = min(max(settings), scores.shape[1])
        best, ids = map(download, scores.topk(most, dim=1))

        def read(outputs: list[TokenFields]) -> None:
            possible = (best > -math.inf).sum(dim=1).tolist()
            values = best.clamp(min=LOWEST_LOG_PROB).tolist()
            counts = map(min, settings, possible)
            for output, count, tokens, scores in zip(
                outputs, counts, ids.tolist(), values, strict=True
            ):
                output.top_ids, output.top_log_probs = tokens[:count], scores[:count]

        return read
