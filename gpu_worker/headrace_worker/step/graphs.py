"""CUDA graphs of whole steps. All are captured at start, so their number is fixed."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
from torch import Tensor

from headrace_protocol.replica.plan import Capacity
from headrace_worker.step.inputs import Shape

_MAX_DECODE_ROWS = 1024
_MAX_MIXED_ROWS, _MAX_FULL_ROWS = 4096, 16_384
_LEAST_CHUNKS, _ROWS_PER_CHUNK = 8, 128
_MAX_MIXED_SAMPLES = 256
# Below about this many multiply-adds in a layer, the GPU is done before the host has launched it.
_LAUNCH_BOUND_WORK = 2e11


def graph_shapes(capacity: Capacity, layer_weights: int, full_steps: bool = False) -> list[Shape]:
    """Decode steps, then steps with chunks; each kind in order of size.

    With `full_steps`, a small model's longest steps have graphs too.
    """
    decoding = [Shape.of_decodes(n) for n in _sizes(1, min(capacity.slots, _MAX_DECODE_ROWS))]
    for drafts in capacity.draft_counts:
        decoding += [Shape.of_decodes(n, drafts) for n in _sizes(1, capacity.most_trees(drafts))]
    most = _MAX_FULL_ROWS if full_steps else _MAX_MIXED_ROWS
    most = min(capacity.step_tokens, most, int(_LAUNCH_BOUND_WORK / layer_weights) + 1)
    samples = min(capacity.slots, _MAX_MIXED_SAMPLES)
    mixed = []
    for rows in _sizes(16, most):
        chunks = max(rows // _ROWS_PER_CHUNK, _LEAST_CHUNKS)
        mixed.append(Shape(rows, chunks, min(rows, samples), min(rows, samples)))
    return decoding + mixed


def _sizes(size: int, most: int) -> Iterator[int]:
    """Doubling up to 16, then in steps that grow with the size, so padding stays a small share."""
    while size < most:
        yield size
        size += size if size < 16 else max(16, 2 ** size.bit_length() // 16)
    yield most


class Graphs:
    def __init__(self, shapes: list[Shape], step: Callable[[Shape], list[Tensor]]) -> None:
        """`step` must read its inputs from fixed buffers, and be ready to run each shape."""
        self._shapes = shapes
        self._captured: dict[Shape, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        pool = torch.cuda.graph_pool_handle() if shapes else None
        for shape in sorted(shapes, key=lambda each: -each.all_rows):  # later ones reuse memory
            graph = torch.cuda.CUDAGraph()
            # NCCL has a thread that asks after its events, which must not spoil a capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            outputs = step(shape)
            graph.capture_end()
            self._captured[shape] = graph, list(map(_unowned, outputs))
            del outputs

    def smallest_holding(self, needed: Shape) -> Shape | None:
        return next(
            (each for each in self._shapes if each.rows >= needed.rows and each.holds(needed)), None
        )

    def replay(self, shape: Shape) -> list[Tensor]:
        """What `step` returned. The next replay of any shape may overwrite it."""
        graph, outputs = self._captured[shape]
        graph.replay()
        return outputs


def _unowned(tensor: Tensor) -> Tensor:
    """The same memory, which stays in the graphs' pool. Owned, all their logits take gigabytes."""
    if not tensor.numel():
        return tensor
    storage = tensor.untyped_storage()
    described = {"shape": (storage.nbytes(),), "typestr": "|u1", "version": 2}
    described["data"] = storage.data_ptr(), False
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described))
    assert memory.data_ptr() == storage.data_ptr()
    return memory.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )
