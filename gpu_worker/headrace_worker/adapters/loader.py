"""Do the scheduler's loads on a thread and a stream of their own, so that no step waits for one."""

from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from headrace_protocol.adapter_weights import describe_adapter, unpack_adapter
from headrace_protocol.errors import HeadraceError
from headrace_protocol.peft_folder import read_peft_folder
from headrace_protocol.replica.adapters import (
    HOST_ONLY,
    AdapterCard,
    AdapterLoaded,
    AdapterPiece,
    LoadAdapter,
)
from headrace_protocol.replica.plan import Ready
from headrace_worker.adapters.catalog import fault_of
from headrace_worker.adapters.slots import AdapterSlots, Image
from headrace_worker.errand import Errand

# The host cache is not pinned, since pinning stops launches. And a step's inputs share the copy
# engine, so they should never find much ahead of them.
_STAGING_BYTES = 2 * 2**20


class AdapterLoader(Errand):
    takes = AdapterPiece, LoadAdapter

    def __init__(self, slots: AdapterSlots, card: AdapterCard, folders: dict[str, Path]) -> None:
        self._slots, self._card, self._folders = slots, card, folders
        device = slots.values.device  # a new thread is on GPU 0, and would open a context there
        set_device = torch.get_device_module(device).set_device
        self._thread = ThreadPoolExecutor(1, "adapters", set_device, (device,))
        self._loads: deque[Future[AdapterLoaded]] = deque()
        self._pieces = defaultdict[str, list[bytes]](list)  # by digest
        self._host: dict[str, Image] = {}  # by digest; only the thread touches it
        is_gpu = slots.values.is_cuda
        self._stream = torch.cuda.Stream(device) if is_gpu else None
        self._staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=is_gpu)

    @property
    def is_pending(self) -> bool:
        return bool(self._loads)

    def open_epoch(self, ready: Ready) -> Ready:
        self._pieces.clear()
        self._thread.submit(self._host.clear)
        return ready

    def take(self, message: AdapterPiece | LoadAdapter) -> None:
        if isinstance(message, AdapterPiece):
            self._pieces[message.digest].append(message.data)
            return
        earlier_steps = torch.cuda.current_stream().record_event() if self._stream else None
        pieces = self._pieces.pop(message.digest, [])
        self._loads.append(self._thread.submit(self._load, message, pieces, earlier_steps))

    def take_finished(self) -> list[AdapterLoaded]:
        loaded = []
        while self._loads and self._loads[0].done():
            loaded.append(self._loads.popleft().result())
        return loaded

    @torch.inference_mode()
    def _load(
        self, load: LoadAdapter, pieces: list[bytes], earlier_steps: torch.cuda.Event | None
    ) -> AdapterLoaded:
        epoch, digest, slot, evicted = load
        for each in evicted:
            self._host.pop(each, None)
        try:
            image = self._host[digest] = self._host.get(digest) or self._read(digest, pieces)
        except HeadraceError as error:
            return AdapterLoaded(epoch, digest, slot, fault_of(error))
        if slot != HOST_ONLY:
            if self._stream and earlier_steps:
                self._stream.wait_event(earlier_steps)
            self._copy(self._slots.values[slot], image.values)
            self._copy(self._slots.entries[slot].view(-1), image.entries.view(-1))
        return AdapterLoaded(epoch, digest, slot, "")

    def _read(self, digest: str, pieces: list[bytes]) -> Image:
        if not pieces and digest not in self._folders:
            raise HeadraceError("this replica was not started with it.")
        try:
            adapter = unpack_adapter(pieces) if pieces else read_peft_folder(self._folders[digest])
        except ValueError:
            raise HeadraceError("its stored weights are corrupt.") from None
        if not adapter or describe_adapter(adapter, self._card).digest != digest:
            since = "it was sent" if pieces else "this replica started"
            raise HeadraceError(f"its weights have changed since {since}.")
        return self._slots.image_of(adapter)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        """To the start of `target`."""
        staging = self._staging.view(source.dtype)
        for start in range(0, len(source), len(staging)):
            piece = source[start : start + len(staging)]
            staged, place = staging[: len(piece)].copy_(piece), target[start : start + len(piece)]
            if self._stream:
                with torch.cuda.stream(self._stream):
                    place.copy_(staged, non_blocking=True)
                self._stream.synchronize()
            else:
                place.copy_(staged)
