"""A Redis, replicas and gateways as separate processes, for a test to kill, stop and restart."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import redis

from tests.support.doc_examples import ROOT
from tests.support.forked import Forked
from tests.support.processes import HEADRACE, HTTP, Stack, free_port, stop_process, wait_until

MODELLESS_WORKER = [sys.executable, "-m", "tests.support.modelless_worker"]


def _of_python(variables):
    """Those that only a new interpreter heeds."""
    return {name: value for name, value in variables.items() if name.startswith("PYTHON")}


_AS_IMPORTED = _of_python(os.environ)


class Service:
    """A process that can be started again. Its output goes to `log`."""

    forks = False  # the tests set this; a benchmark would count torch's memory

    def __init__(self, command, log, **settings):
        self.command = [str(word) for word in command]
        self.log = log
        self.settings = settings
        self.start()

    def start(self):
        """A setting in capitals is a variable as it is."""
        variables = os.environ | {
            key if key.isupper() else f"HEADRACE_{key.upper()}": str(value)
            for key, value in self.settings.items()
        }
        self.log.touch()
        is_python = self.command[:2] == [sys.executable, "-m"]
        if self.forks and is_python and _of_python(variables) == _AS_IMPORTED:
            self.process = Forked(self.command[3:], variables, self.log, self.command[2])
            return
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=variables, stdout=log, stderr=log, cwd=ROOT
            )

    @property
    def is_alive(self):
        return self.process.poll() is None

    def signal(self, number):
        if number != signal.SIGSTOP:
            self.process.send_signal(number)
        elif self.is_alive:
            stop_process(self.process.pid)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def output(self):
        return self.log.read_text(errors="replace")


class Replica(NamedTuple):
    scheduler: Service
    worker: Service

    @property
    def name(self):
        """Of its latest epoch."""
        return self.scheduler.output().rpartition("Replica ")[2].partition(" serves")[0]

    def worker_switches(self):
        """Grows by one to three with each step of a modelless worker, and by ten an idle second."""
        return psutil.Process(self.worker.process.pid).num_ctx_switches().voluntary

    def wait_until_serving(self):
        wait_until(lambda: " serves " in self.scheduler.output())
        return self


class Gateway(NamedTuple):
    service: Service
    url: str

    def answers(self, route="/healthz"):
        with suppress(httpx.TransportError):
            return HTTP.get(self.url + route, timeout=5).is_success


class Fleet:
    """Serves one queue. Its Redis keeps an append-only file, as the private one does."""

    def __init__(self, *redis_options, name="fleet", prints_logs=True):
        self.name = name
        self.services = []
        self.prints_logs = prints_logs
        self._folder = tempfile.TemporaryDirectory(prefix="fleet-")
        self.folder = Path(self._folder.name)
        port = free_port()
        self.redis_url = f"redis://127.0.0.1:{port}"
        self.client = redis.Redis.from_url(self.redis_url, protocol=2)
        where = ["--bind", "127.0.0.1", "--port", port, "--dir", self.folder]
        storage = ["--save", "", "--appendonly", "yes", "--appendfsync", "no"]
        self.redis = self.add_service("redis", ["redis-server", *where, *storage, *redis_options])
        self.wait_for_redis()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._kill_rewrites()
        for service in self.services:
            service.kill()
            if self.prints_logs:
                print(f"--- {service.log.stem}\n{service.output()[-3000:]}", end="")
        self.client.close()
        self._folder.cleanup()

    def _kill_rewrites(self):
        """A child that rewrites Redis's file would outlive it, and write in the folder."""
        self.redis.signal(signal.SIGSTOP)  # so it forks no other
        if self.redis.is_alive:
            for child in psutil.Process(self.redis.process.pid).children():
                child.kill()

    def add_service(self, role, command, /, **settings):
        log = self.folder / f"{role}-{len(self.services)}.log"
        self.services.append(Service(command, log, **settings))
        return self.services[-1]

    def add_replica(self, *worker_flags, model=None, worker_address=None, **settings):
        """With a real worker if there is a `model`. `settings` go to both of its services."""
        settings = {
            "plan_address": f"ipc://{self.folder}/plans-{len(self.services)}",
            "plan_secret": secrets.token_hex(16) if "plan_address" in settings else "",
            "redis_url": self.redis_url,
        } | settings
        scheduler = self.add_service("scheduler", [*HEADRACE, "scheduler", self.name], **settings)
        command = [*HEADRACE, "worker", model] if model else MODELLESS_WORKER
        settings["plan_address"] = worker_address or settings["plan_address"]
        return Replica(scheduler, self.add_service("worker", [*command, *worker_flags], **settings))

    def add_gateway(self, **settings):
        port, command = free_port(), [*HEADRACE, "gateway", self.name]
        settings = {"port": port, "redis_url": self.redis_url} | settings
        service = self.add_service("gateway", command, **settings)
        return Gateway(service, f"http://127.0.0.1:{port}")

    def wait_for_redis(self):
        def answers():
            with suppress(redis.RedisError):
                return self.client.ping()

        wait_until(answers)

    def owner(self, request_id):
        """The name of the replica that holds a request, or None."""
        name = self.client.hget(f"headrace:{{{self.name}}}:request:{request_id}", "owner")
        return name and name.decode()


@contextmanager
def forked_stack(model, **settings):
    """The services that `headrace serve` would start on the CPU, at a tenth of its cost."""
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/redis.sock"
        with Fleet("--unixsocket", socket, name="tiny") as fleet:
            settings |= {"device": "cpu", "cpu_threads": 1, "redis_url": f"unix://{socket}"}
            fleet.add_replica(model=model, **settings)
            gateway = fleet.add_gateway(**settings)

            def is_ready():
                assert all(each.is_alive for each in fleet.services), "a service has exited"
                return gateway.answers("/readyz")

            wait_until(is_ready, timeout=400, interval=0.1)
            stack = Stack(model, fleet.name, gateway.url, settings["redis_url"])
            stack.wait_until_idle()  # by when the replica is in the stats
            yield stack
