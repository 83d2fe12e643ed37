"""Run a module as a process that is forked from one that has already imported what it needs.

Importing takes most of a service's start, and the tests start hundreds.
"""

import ctypes
import gc
import math
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time
from contextlib import suppress

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "tests.support.collector_off",
        "headrace_cli.main",
        "headrace_cli.services",
        "headrace_gateway.main",
        "headrace_scheduler.main",
        "headrace_worker.main",
        "headrace_worker.lifetime",
        "transformers.models.llama.configuration_llama",
        "transformers.models.auto.tokenization_auto",
    ]
)


# Starting one polls the others, and two threads that poll at once can lose a status.
_POLLING = threading.Lock()


class Forked:
    """Has what `Service` needs of a Popen."""

    def __init__(self, arguments, variables, log, module="headrace_cli"):
        self._process = CONTEXT.Process(target=_run, args=[module, arguments, variables, log])
        with _POLLING:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _POLLING:
            return self._process.exitcode

    def wait(self, timeout=math.inf):
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            assert time.monotonic() < deadline, "the process has not ended"
            time.sleep(0.005)
        return status

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _run(module, arguments, variables, log):
    gc.freeze()
    gc.enable()
    os.environ.clear()
    os.environ.update(variables)
    if path := variables.get("NETWORK_NAMESPACE"):
        assert ctypes.CDLL(None).setns(os.open(path, os.O_RDONLY), 0) == 0
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
