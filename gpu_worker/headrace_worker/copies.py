"""Move small arrays to and from the device without waiting for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """On the CPU, the result shares the memory of `values`."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def rows_of(tensor: Tensor, rows: NDArray[Any]) -> Tensor:
    """`rows` must rise. If they are all of them, the result is `tensor` itself."""
    return (
        tensor if len(rows) == len(tensor) else tensor.index_select(0, upload(rows, tensor.device))
    )


def download(tensor: Tensor) -> Tensor:
    """Holds the values once the step is over. On the CPU it is `tensor` itself."""
    if not tensor.is_cuda:
        return tensor
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return host.copy_(tensor, non_blocking=True)


class Arriving:
    """A download that the host can wait for without waiting for what is launched after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = download(tensor)
        self._event = torch.cuda.Event() if tensor.is_cuda else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._host
