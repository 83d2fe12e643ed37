"""Keep each slot's adapter on the device, and give a step's rows theirs."""

import numpy as np
import torch
import torch.nn.functional as F

from headrace_kernels.operands import Layout
from headrace_protocol.replica.adapters import ADAPTERS
from headrace_protocol.replica.plan import Plan
from headrace_worker.adapters.adapted_kernels import AdaptedKernels
from headrace_worker.adapters.loader import AdapterLoader
from headrace_worker.copies import upload
from headrace_worker.ranks.shard import Shard
from headrace_worker.step.feed import Feed
from headrace_worker.step.inputs import Shape


class AdapterFeed(Feed):
    name = ADAPTERS

    def __init__(
        self,
        kernels: AdaptedKernels,
        loader: AdapterLoader,
        shard: Shard,
        slots: int,
        device: torch.device,
    ) -> None:
        self.loader = loader
        self._kernels, self._ways, self._share = kernels, shard.grid.cp, shard.seat.cp
        self._on_host = np.full(slots + 1, -1, np.int32)  # the last is that of padding, slot -1
        self._on_device = torch.tensor(self._on_host, device=device)
        self._is_stale = self._is_adapted = False

    def variants(self, shapes: list[Shape]) -> list[Shape]:
        return [each._replace(variant=self.name) for each in shapes]

    def shape(self, plan: Plan, needed: Shape) -> Shape:
        if plan.starts:
            before = self._on_host.copy()
            self._on_host[[start.slot for start in plan.starts]] = -1
            slots, adapter_slots = np.array(self.given(plan) or [], np.int32).reshape(-1, 2).T
            self._on_host[slots] = adapter_slots
            self._is_stale = not np.array_equal(before, self._on_host)
        running = np.frombuffer(plan.chunks[::4] + plan.decodes[::2], np.int32)
        return needed._replace(variant=self.name) if (self._on_host[running] >= 0).any() else needed

    def take(self, plan: Plan) -> None:
        if self._is_stale:
            self._on_device.copy_(upload(self._on_host, self._on_device.device))
            self._is_stale = False

    def begin(self, shape: Shape) -> None:
        self._is_adapted = shape.variant == self.name

    def place(self, layout: Layout) -> Layout:
        slots = layout.slots
        if self._is_adapted and self._ways > 1:  # under cp, this rank has only a share of the rows
            padded = F.pad(slots, (0, -len(slots) % self._ways), value=-1)
            slots = padded.view(self._ways, -1)[self._share]
        self._kernels.use(self._on_device[slots] if self._is_adapted else None)
        return layout
