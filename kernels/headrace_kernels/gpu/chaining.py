"""Programmatic dependent launch: a kernel starts while the one before it is still finishing.

Until a chained kernel calls `await_inputs`, it may read only what no kernel of the step writes
(weights, the layout, the page table), and may write nothing.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # which runs no GPU instruction


@cache
def tuned_for(device: torch.device) -> bool:
    """Whether tiles may count on Hopper's copy engine and its 227 KiB of shared memory."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device)[0] == 9  # cpu: in tests


@cache
def chained(device: torch.device) -> dict[str, bool]:
    """The launch arguments of a kernel that takes `CHAINED`."""
    if device.type == "cuda" and tuned_for(device):
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 2
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()
