"""From settings to a runner that is ready for its first plan."""

import logging
from typing import NamedTuple

import torch

from headrace_protocol.model_card import ModelCard
from headrace_protocol.replica.grid import local_rank
from headrace_protocol.replica.plan import Capacity
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.building import build
from headrace_worker.checkpoint import files
from headrace_worker.checkpoint.description import describe
from headrace_worker.checkpoint.pretrained import PretrainedReader
from headrace_worker.cross.memory import fit_both_caches
from headrace_worker.device import check_all_reduce, open_backend
from headrace_worker.embedding.loading import load_encoder
from headrace_worker.embedding.runner import EmbeddingRunner
from headrace_worker.kv_cache import cached_tokens, fit_cache
from headrace_worker.models.decoder import Decoder
from headrace_worker.models.families import ENCODERS
from headrace_worker.models.text_encoder import TextEncoder
from headrace_worker.post_processors import load_post_processors
from headrace_worker.ranks.world import World
from headrace_worker.runners import Runners
from headrace_worker.setup_report import report_setup
from headrace_worker.state_cache import fit_states
from headrace_worker.step.profiling import Profiler
from headrace_worker.step.runner import Runner
from headrace_worker.warm_up import take_working_memory, warm_up

_log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    model: Decoder | TextEncoder
    card: ModelCard
    runner: Runner | EmbeddingRunner


def load(
    settings: WorkerSettings, world: World | None = None, reader: PretrainedReader | None = None
) -> Loaded:
    """With a `world` of several ranks, this rank's part. All of them must call it."""
    backend = open_backend(settings, local_rank() if world else 0)
    check_all_reduce(settings, backend)
    profiler = Profiler(settings.profile_steps, settings.profile_dir, backend.device)
    post_processors = load_post_processors(settings.post_processors)
    folder = reader.folder if reader else files.fetch(settings.model, files.DESCRIPTION)
    description = describe(folder, reader)
    if description.config.model_type in ENCODERS:
        return Loaded(*load_encoder(settings, backend, profiler, folder, description))
    card = description.card
    card.post_processors = list(post_processors)
    card.speculation = settings.speculation
    card.lookahead = list(settings.lookahead_sizes) if settings.speculation == "lookahead" else []
    built = build(settings, backend, folder, description, world)
    model = built.model
    runners = Runners(settings, description, built, profiler, post_processors, world)
    if backend.warms_up:
        torch.cuda.empty_cache()
        probe = runners.new(runners.wanted)  # its buffers stay in use while the cache is sized
        take_working_memory(probe)
    capacity = _fit(settings, model, card, runners, backend.kv_cache_memory_fraction)
    capacity = world.least_capacity(capacity) if world else capacity
    runner = runners.new(capacity)
    for errand in runner.errands:
        errand.open(world.rank if world else 0)
    if backend.warms_up:
        warm_up(runner, model, settings.cuda_graphs, world)
    room = (
        f"{capacity.pages:,} states"
        if capacity.holds_states
        else f"{cached_tokens(capacity):,} tokens"
    )
    report_setup(settings, model.device, built.precision, runners.flash, f"{room} in each replica")
    _log.info(
        "Loaded %s on %s in %s, with room for %s and a context of %d.",
        *(settings.model, model.device, built.precision, room, capacity.max_seq_len),
    )
    return Loaded(model, card.model_copy(update={"max_seq_len": capacity.max_seq_len}), runner)


def _fit(
    settings: WorkerSettings, model: Decoder, card: ModelCard, runners: Runners, fraction: float
) -> Capacity:
    wanted = runners.wanted
    host_pages = wanted.pages_for(settings.host_cache_tokens) * len(wanted.windows)
    wanted = wanted._replace(host_pages=host_pages)
    if card.is_recurrent:
        return fit_states(model, wanted, settings, fraction)
    if card.encoder_decoder:
        return fit_both_caches(model, wanted, settings, fraction, card.encoder_decoder)
    return fit_cache(model, wanted, settings.kv_cache_tokens, fraction, runners.sidecar)
