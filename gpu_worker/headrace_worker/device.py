"""Choose the device, and all that follows from it."""

import logging
import time
from typing import NamedTuple

import psutil
import torch

from headrace_kernels import plain
from headrace_kernels.interface import Kernels
from headrace_protocol.errors import HeadraceError
from headrace_protocol.replica.plan import Memory
from headrace_protocol.settings.worker import CPU_KV_CACHE_MEMORY_FRACTION, WorkerSettings
from headrace_worker.models.decoder import Parts

_MEMORY_SAMPLE_S = 1.0
_GPU_STEP_TOKENS = 66 * 128  # so a product's tiles fill an H100's 132 processors in whole turns
_log = logging.getLogger(__name__)


class Backend(NamedTuple):
    device: torch.device
    kernels: Kernels
    warms_up: bool  # its kernels are compiled, and its graphs captured, before it serves
    # The defaults of the settings with these names:
    dtype: torch.dtype
    max_batch_size: int
    max_num_tokens: int
    kv_cache_memory_fraction: float


def open_backend(settings: WorkerSettings, local_rank: int = 0) -> Backend:
    """Sets up this process for the device, with each unset setting at that device's default."""
    is_cpu = settings.device == "cpu" or (
        settings.device == "auto" and not settings.device_ids and not torch.cuda.is_available()
    )
    if settings.cpu_threads:
        torch.set_num_threads(settings.cpu_threads)
    if is_cpu:
        cpu = torch.device("cpu")
        defaults = Backend(cpu, plain, False, torch.float32, 64, 512, CPU_KV_CACHE_MEMORY_FRACTION)
    else:
        device = _open_gpu(_gpu_name(settings, local_rank))
        from headrace_kernels import gpu  # needs Triton, which comes only with a GPU's torch

        defaults = Backend(device, gpu, True, torch.bfloat16, 1024, _GPU_STEP_TOKENS, 0.9)
    return defaults._replace(
        dtype=defaults.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype),
        max_batch_size=settings.max_batch_size or defaults.max_batch_size,
        max_num_tokens=settings.max_num_tokens or defaults.max_num_tokens,
        kv_cache_memory_fraction=settings.kv_cache_memory_fraction
        or defaults.kv_cache_memory_fraction,
    )


def _gpu_name(settings: WorkerSettings, local_rank: int) -> str:
    if ids := settings.gpu_ids:
        if local_rank >= len(ids):
            raise HeadraceError(f"LOCAL_RANK is {local_rank}, but device_ids has {len(ids)} GPUs.")
        return f"cuda:{ids[local_rank]}"
    if ":" in settings.device:
        return settings.device
    return f"cuda:{local_rank}" if local_rank else "cuda"


def _open_gpu(name: str) -> torch.device:
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise HeadraceError(f"device is {name}, but torch finds {count} CUDA GPUs.")
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    return device


def uses_flash_attn(choice: str, parts: Parts) -> bool:
    device, dtype = parts.embedding.device, parts.embedding.dtype
    if device.type == "cpu":
        if choice != "auto":
            raise HeadraceError(f"prompt_attention is {choice}, which needs a GPU.")
        return False
    if choice == "triton":
        return False
    from headrace_kernels.gpu.flash import obstacle

    reason = obstacle(device, dtype, parts.head_size, parts.sink_tokens, parts.score_cap)
    if reason and choice == "flash-attn":
        raise HeadraceError(f"prompt_attention is flash-attn, but {reason}.")
    if reason:
        _log.info("Prompts use the Triton kernel rather than flash-attn: %s.", reason)
    return reason is None


def check_all_reduce(settings: WorkerSettings, backend: Backend) -> None:
    if settings.all_reduce == "nccl":
        return
    if backend.device.type == "cpu" or settings.tp == 1 or backend.dtype == torch.float16:
        raise HeadraceError(
            f"all_reduce is {settings.all_reduce}, which needs GPUs, a tp above 1, and dtype "
            "bfloat16 or float32; set it to nccl."
        )


class MemoryGauge:
    """Asking costs more than a small step does, so a reading is kept for a while."""

    def __init__(self, device: torch.device, pinned_bytes: int) -> None:
        self._device = device
        self._reading = Memory(0, 0, pinned_bytes)
        self._stale_at = 0.0

    def read(self) -> Memory:
        if (now := time.monotonic()) >= self._stale_at:
            self._stale_at = now + _MEMORY_SAMPLE_S
            is_gpu = self._device.type == "cuda"
            self._reading = self._reading._replace(
                gpu_bytes=torch.cuda.memory_reserved(self._device) if is_gpu else 0,
                cpu_bytes=psutil.Process().memory_info().rss,
            )
        return self._reading
