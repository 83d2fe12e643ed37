"""Read another rank's KV tensor straight into this one's, with NIXL."""

import asyncio
import ipaddress
import os
import secrets
import time
from collections import Counter
from importlib.util import find_spec
from math import prod
from typing import Any

from headrace_protocol.errors import HeadraceError
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.transfer.pages import Block, Geometry, joined
from headrace_worker.transfer.source_link import TransferError

_POLL_S = 0.0005
_IDLE_WAIT_US = 100_000  # of NIXL's own thread, which traffic wakes sooner


def uses_nixl(settings: WorkerSettings, is_gpu: bool) -> bool:
    is_installed = find_spec("nixl_cu13") is not None
    if settings.kv_transport == "nixl" and not is_installed:
        raise HeadraceError("kv_transport is nixl, which needs `pip install 'headrace[nixl]'`.")
    if ipaddress.ip_address(settings.kv_host).is_loopback:  # or UCX listens on every interface
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    if is_gpu:
        # Or, without NVLink, UCX reads a neighbour's GPU memory over TCP.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # Or it keeps a dead neighbour's cache mapped, and so allocated, even once it is forgotten.
        os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    is_wanted = settings.kv_transport == "nixl" or (settings.kv_transport == "auto" and is_gpu)
    return is_wanted and is_installed


class Agent:
    def __init__(self, own: Geometry) -> None:
        self.nixl = _sleeping_agent()
        self.nixl.register_memory([(own.address, prod(own.shape), max(own.gpu, 0), "")], _kind(own))
        self.metadata: bytes = self.nixl.get_agent_metadata()
        self.names: dict[bytes, str] = {}  # of other agents, by their metadata
        self.reads: Counter[bytes] = Counter()  # under way, likewise


class NixlReader:
    """NIXL cannot stop a read: even a released one may write later. Only its agent's end does."""

    def __init__(self, own: Geometry, silence_s: float) -> None:
        self._own = own
        self._silence_s = silence_s
        self._agent: Agent | None = None

    def open(self) -> Agent:
        self._agent = self._agent or Agent(self._own)
        return self._agent

    async def read(self, metadata: bytes, source: Geometry, theirs: Block, ours: Block) -> None:
        agent = self.open()
        agent.reads[metadata] += 1
        failure = await self._try(agent, metadata, source, theirs, ours)
        agent.reads[metadata] -= 1
        if failure:
            self._agent = None if self._agent is agent else self._agent
            while agent.reads.total():  # noqa: ASYNC110  # reads from other sources may finish
                await asyncio.sleep(_POLL_S)
            agent.nixl = None
            raise TransferError(failure)

    async def forget(self, metadata: bytes) -> None:
        """A source on this machine keeps its GPU memory, even when it is dead, until then."""
        while self._agent and self._agent.reads[metadata]:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        if self._agent and metadata in self._agent.names:
            self._agent.nixl.remove_remote_agent(self._agent.names.pop(metadata))
            del self._agent.reads[metadata]

    async def _try(
        self, agent: Agent, metadata: bytes, source: Geometry, theirs: Block, ours: Block
    ) -> str:
        """Returns what went wrong, rather than an exception whose frames keep the agent alive."""
        nixl, by_page = agent.nixl, source.is_whole(theirs) and self._own.is_whole(ours)
        targets, origins = joined(self._own.runs(ours, by_page), source.runs(theirs, by_page))
        local = nixl.get_xfer_descs(targets, _kind(self._own))
        remote = nixl.get_xfer_descs(origins, _kind(source))
        until = time.monotonic() + self._silence_s
        try:
            if metadata not in agent.names:
                agent.names[metadata] = nixl.add_remote_agent(metadata)
            handle = nixl.initialize_xfer("READ", local, remote, agent.names[metadata])
            state = nixl.transfer(handle)
            while state == "PROC" and time.monotonic() < until:
                await asyncio.sleep(_POLL_S)
                state = nixl.check_xfer_state(handle)
            handle.release()
        except Exception as error:  # NIXL's exceptions have no common class
            return f"NIXL failed with {error}"
        return "" if state == "DONE" else f"NIXL did not finish a read in {self._silence_s:g} s"


def _sleeping_agent() -> Any:
    """NIXL's usual agent has a thread that spins on a core, and only its bindings can stop that."""
    import nixl_cu13._bindings as bindings
    from nixl_cu13 import nixl_agent, nixl_agent_config

    name, config = secrets.token_hex(8), bindings.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _IDLE_WAIT_US
    config.syncMode = bindings.NIXL_THREAD_SYNC_STRICT
    agent = nixl_agent(name, nixl_agent_config(backends=[]))
    agent.agent = bindings.nixlAgent(name, config)
    agent.create_backend("UCX")
    return agent


def _kind(geometry: Geometry) -> str:
    return "DRAM" if geometry.gpu < 0 else "VRAM"
