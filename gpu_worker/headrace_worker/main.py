"""Start the worker service: first what can go on beside the import of torch."""

import gc
from contextlib import closing

from headrace_protocol.replica.plan_keys import plan_keys
from headrace_protocol.service.status import Status
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.checkpoint import files
from headrace_worker.checkpoint.pretrained import PretrainedReader


def run(settings: WorkerSettings, status: Status) -> None:
    plan_keys(settings)  # a wrong secret should not wait for the model to load
    with closing(PretrainedReader(files.fetch(settings.model, files.DESCRIPTION))) as reader:
        gc.disable()  # it would find next to nothing, and take a third of the import
        try:
            from headrace_worker import lifetime
        finally:
            gc.freeze()
            gc.enable()
        lifetime.run(settings, status, reader)
