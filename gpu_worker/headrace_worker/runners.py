"""Put a runner together: the model, and each stage, collector, feed and drafter around it."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from headrace_protocol.model_card import ModelCard
from headrace_protocol.replica.plan import Capacity
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.building import Built
from headrace_worker.checkpoint.description import Description
from headrace_worker.decoding.collectors import all_collectors
from headrace_worker.decoding.grammars import Grammars
from headrace_worker.decoding.preparing import Preparations
from headrace_worker.decoding.stages import all_stages
from headrace_worker.device import uses_flash_attn
from headrace_worker.feeds import prompt_feeds
from headrace_worker.feeds.debug_tensors import DebugTensors, chosen_names
from headrace_worker.feeds.single_tokens import SingleTokens
from headrace_worker.kv_cache import allocate_cache
from headrace_worker.models.decoder import Decoder
from headrace_worker.post_processors import PostProcessor
from headrace_worker.ranks.following import idle_collectors, idle_stages
from headrace_worker.ranks.relay import Relay
from headrace_worker.ranks.sharded_decoder import ShardedDecoder
from headrace_worker.ranks.world import World
from headrace_worker.speculation.method import load_method, with_drafts
from headrace_worker.speculation.proposer import Target
from headrace_worker.speculation.runner import SpeculativeRunner
from headrace_worker.step.profiling import Profiler
from headrace_worker.step.runner import Runner
from headrace_worker.transfer.exchange import Exchange
from headrace_worker.transfer.feed import TransferErrand, TransferFeed

_log = logging.getLogger(__name__)


class Runners:
    """A GPU has two in turn: one with a cache of a page, to measure memory, and the real one."""

    def __init__(
        self,
        settings: WorkerSettings,
        description: Description,
        built: Built,
        profiler: Profiler,
        post_processors: dict[str, PostProcessor],
        world: World | None,
    ) -> None:
        config, card, self._vocabulary, _ = description
        self._settings, self._card, self._built, self._world = settings, card, built, world
        self._profiler, self._post_processors = profiler, post_processors
        model, self.wanted = built.model, built.wanted
        self.flash = not card.is_recurrent and uses_flash_attn(
            settings.prompt_attention, model.parts
        )
        self._runner_of: Callable[..., Runner] = Runner
        self._draft_cache = None
        if settings.speculation != "off":
            target = Target(
                config, card, self._vocabulary, self.wanted.max_seq_len,
                model.kernels, model.device, model.dtype, parts=built.whole_parts,
            )  # fmt: skip
            method = load_method(settings, target, world)
            self.wanted = with_drafts(self.wanted, method.needs)
            self._runner_of = partial(SpeculativeRunner, method)
            self._draft_cache = method.proposer.cache if method.proposer else None
        self.sidecar = self._draft_cache.sidecar(self.wanted) if self._draft_cache else None
        self._grammars = Grammars(card.tokenizer_json, settings.grammar_timeout_s)
        self._relays = [_relay(world, model, card, self.wanted)] if world else []
        debugged = chosen_names(settings, len(model.parts.windows), world.rank if world else 0)
        self._debug = [DebugTensors(model, debugged, settings)] if settings.debugs else []

    def new(self, capacity: Capacity) -> Runner:
        model, adapters, world = self._built.model, self._built.adapters, self._world
        pages = allocate_cache(model, capacity.pages)
        stages = all_stages(self._grammars, self._post_processors, model.kernels)
        collectors = all_collectors(model.kernels)
        if world and world.rank != world.grid.sampler:
            stages, collectors = idle_stages(stages), idle_collectors(collectors)
        exchange = Exchange(pages, model.kv_share, self._settings)
        adapting = [adapters.feed(model, capacity)] if adapters else []
        feeds = [
            SingleTokens(),
            *model.feeds(capacity),
            *adapting,
            *prompt_feeds(model, self._card, self._built.shard, capacity),
            *self._debug,
            TransferFeed(exchange),
            *self._relays,
        ]
        errands = [Preparations(self._grammars), TransferErrand(exchange)]
        errands += [each.loader for each in adapting]
        runner = self._runner_of(
            model, capacity, pages, self._vocabulary, self.flash, self._profiler,
            stages, collectors, feeds, errands,
        )  # fmt: skip
        if (cache := self._draft_cache) and cache.fingerprint:
            exchange.add_drafter(cache.tensor, cache.fingerprint)
        return runner


def _relay(world: World, model: Decoder, card: ModelCard, wanted: Capacity) -> Relay:
    """Once every rank has read its weights."""
    assert isinstance(model, ShardedDecoder)
    world.require_same({"The model's fingerprint": card.fingerprint})
    world.require_same({"The adapters' digest": card.adapters and card.adapters.digest()})
    relay = Relay(model, wanted, world.stages, world.tokens)
    relay.connect(torch.zeros(wanted.slots, dtype=torch.int32, device=model.device))
    layers, heads, _ = model.kv_share
    held = world.rank, layers[0], layers[-1], heads[0], heads[-1]
    _log.info("Rank %d has layers %d to %d, and KV heads %d to %d.", *held)
    return relay
