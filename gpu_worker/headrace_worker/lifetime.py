"""Load a model and serve it. A failed step ends the process: a GPU cannot be trusted after one."""

import gc
import signal

import torch

from headrace_protocol.errors import HeadraceError
from headrace_protocol.service.status import Status
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.checkpoint.files import first_line
from headrace_worker.checkpoint.pretrained import PretrainedReader
from headrace_worker.condition import Condition
from headrace_worker.device import MemoryGauge
from headrace_worker.loading import load
from headrace_worker.ranks.world import World
from headrace_worker.serving import serve

_EXIT_S = 10  # what a failing rank gets, lest it wait for ever to close a collective


@torch.inference_mode()
def run(settings: WorkerSettings, status: Status, reader: PretrainedReader) -> None:
    world = World(settings)
    try:
        _load_and_serve(settings, world, Condition(status, settings, world.rank), reader)
    except BaseException as error:
        if world.roll_call:
            if isinstance(error, RuntimeError):
                world.roll_call.give_way()
            signal.alarm(_EXIT_S)
            world.roll_call.abandon()
        raise
    if world.roll_call:
        world.roll_call.leave()


def _load_and_serve(
    settings: WorkerSettings, world: World, condition: Condition, reader: PretrainedReader
) -> None:
    try:
        model, card, runner = load(settings, world if world.grid.ranks > 1 else None, reader)
    except torch.OutOfMemoryError as error:
        reason = first_line(error).partition(" Including")[0]
        raise HeadraceError(f"The model does not fit on the GPU ({reason}).") from None
    gc.freeze()  # or a full collection would walk all of torch between two steps
    if world.roll_call:
        world.roll_call.note_serving()
    gauge = MemoryGauge(model.device, runner.pinned_bytes)
    condition.note_loaded(gauge.read, world.roll_call.all_have_loaded if world.roll_call else None)
    serve(runner, card, gauge.read, settings, world.rank, world.roll_call)
