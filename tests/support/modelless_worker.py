"""The real worker's loop around steps that need no model. It starts in under a second.

A token is a byte that follows from the request's seed, its position and the token before, so a
request that is recomputed anywhere gives the same output. It never makes an end id, and of
all controls it heeds only a beam's need of candidates. It has no KV, so a pull only takes its time,
and counts a page as a byte.
"""

import argparse
import os
import signal
import time
from array import array
from collections import deque
from itertools import compress

import numpy as np

from headrace_protocol.model_card import ModelCard
from headrace_protocol.replica.plan import (
    Capacity,
    Memory,
    Prepare,
    Prepared,
    StepResult,
    TokenOutput,
)
from headrace_protocol.replica.transfers import KvSource, Pulled
from headrace_protocol.settings.service import ReplicaSettings
from headrace_protocol.wire import unpack
from headrace_worker.errand import Errand
from headrace_worker.serving import serve
from tests.support import byte_vocabulary

# A prompt with one of these tokens, which it never makes, kills the worker or hangs its step.
KILLS, HANGS = byte_vocabulary.TOKENIZER_SIZE, byte_vocabulary.TOKENIZER_SIZE + 1
PAGE_SIZE = 16


class ModellessSteps(Errand):
    takes = (Prepare,)

    def __init__(self, capacity, step_ms, pull_ms=0, kv_source=None):
        self.kv_source, self.pull_ms, self.pulls = kv_source, pull_ms, []
        self.capacity, self.errands = capacity, [self]
        self.step_ms = step_ms
        self.keys, self.generations, self.last_tokens = np.zeros((3, capacity.slots), np.int64)
        self.num_candidates = np.zeros(capacity.slots, np.int64)
        self.results = deque()
        self.prepared = []

    @property
    def is_busy(self):
        return bool(self.results)

    @property
    def is_pending(self):
        return bool(self.prepared or self.pulls)

    def open_epoch(self, ready):
        return ready._replace(kv_source=self.kv_source)

    def take(self, message):
        self.prepared.append(Prepared(message.epoch, message.ticket, ""))

    def take_finished(self):
        prepared, self.prepared = self.prepared, []
        while self.pulls and self.pulls[0].end_time <= time.time():
            prepared.append(self.pulls.pop(0))
        return prepared

    def launch(self, plan, after_waiting):
        if KILLS in plan.chunk_tokens:
            os.kill(os.getpid(), signal.SIGKILL)
        while HANGS in plan.chunk_tokens:
            time.sleep(1)
        for offer, pages in plan.transfers.pulls if plan.transfers else []:
            times = time.time(), time.time() + self.pull_ms / 1000
            self.pulls.append(Pulled(plan.epoch, offer.ticket, "", len(pages) // 3, *times))
        for start in plan.starts:
            self.keys[start.slot], self.generations[start.slot] = start.random_key, start.generation
            controls = unpack(start.extras.controls) if start.extras else {}
            self.num_candidates[start.slot] = controls.get("candidates", 0)
        slots, starts, lengths, ends = np.frombuffer(plan.chunks, np.int32).reshape(-1, 4).T
        self.last_tokens[slots] = np.frombuffer(plan.chunk_tokens, np.int32)[np.cumsum(lengths) - 1]
        prompts = np.stack([slots, starts + lengths - 1], axis=1)[ends == 1]
        decodes = np.frombuffer(plan.decodes, np.int32).reshape(-1, 2)
        slots, positions = np.concatenate([prompts, decodes]).astype(np.int64).T
        mixed = (self.keys[slots] + positions * 1009 + self.last_tokens[slots]) * 0x2545F4914F6CDD1D
        self.last_tokens[slots] = (mixed ^ mixed >> 29) * 0x5851F42D4C957F2D >> 40 & 255
        columns = slots, self.generations[slots], self.last_tokens[slots]
        words = [array("i", column.astype(np.int32).tobytes()) for column in columns]
        beams = np.flatnonzero(self.num_candidates[slots]).tolist()
        outputs = [self._candidates(sample, slots[sample]) for sample in beams]
        self.results.append((plan.epoch, plan.step, *words, outputs))
        time.sleep(self.step_ms / 1000)

    def take_result(self, memory):
        if not self.results:
            return None
        *fields, outputs = self.results.popleft()
        return StepResult(*fields, self.step_ms, memory, outputs=outputs)

    def _candidates(self, sample, slot):
        best, places = int(self.last_tokens[slot]), range(self.num_candidates[slot])
        log_probs = [-best / 256 - place / 3 for place in places]
        return TokenOutput(sample, None, [(best + place) % 256 for place in places], log_probs, {})


class InstantSteps(ModellessSteps):
    """For timing the rest of the stack: every token is the same, so a step takes no time."""

    def launch(self, plan, after_waiting):
        for start in plan.starts:
            self.generations[start.slot] = start.generation
        slots = array("i", compress(plan.chunks[::4], plan.chunks[3::4])) + plan.decodes[::2]
        generations = array("i", [self.generations[slot] for slot in slots])
        tokens = array("i", [ord("a")] * len(slots))
        self.results.append((plan.epoch, plan.step, slots, generations, tokens, []))


def _answer_probes(settings):
    from headrace_protocol.service.status import Status  # most tests need not pay for these imports
    from headrace_worker.condition import Condition

    status = Status()
    Condition(status, settings, 0).note_loaded(lambda: Memory(0, 0, 0), None)
    status.serve(settings.status_host, settings.status_port)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--step-ms", type=float, default=5)
    parser.add_argument("--instant", action="store_true", help="Make every token the same")
    parser.add_argument("--pull-ms", type=float, default=1)
    parser.add_argument("--context", type=int, default=65_536)
    parser.add_argument("--fingerprint", default="modelless")
    parser.add_argument("--cache-tokens", type=int, help="A context for each slot, if unset")
    args = parser.parse_args()
    pages = -(-(args.cache_tokens or args.slots * (args.context + PAGE_SIZE)) // PAGE_SIZE)
    capacity = Capacity(args.slots, 8192, min(pages, 2**20), PAGE_SIZE, args.context)
    card = ModelCard(
        fingerprint=args.fingerprint,
        vocab_size=HANGS + 1,
        max_seq_len=args.context,
        end_ids=[byte_vocabulary.EOS],
        tokenizer_json=byte_vocabulary.one_token_a_byte().to_str(),
        chat_template=byte_vocabulary.CHAT_TEMPLATE,
        special_tokens={"bos_token": "<s>"},
    )
    settings = ReplicaSettings(model="modelless")
    source = KvSource("none", 0, 1, 0, 1) if settings.role == "context" else None
    kind = InstantSteps if args.instant else ModellessSteps
    steps = kind(capacity, args.step_ms, args.pull_ms, source)
    if settings.status_port:
        _answer_probes(settings)
    serve(steps, card, lambda: Memory(0, 0, 0), settings)


if __name__ == "__main__":
    main()
