"""The forms of the kernels that this machine can run, and how close each must come to float64."""

from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from headrace_kernels import plain
from tests.support import interpreter

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# Settings that move a worker to the GPU, if there is one, and keep its tokens exact.
DEVICE = {"device": "cuda" if HAS_GPU else "cpu", "dtype": "float32"}
UCX_OVER_TCP = "tcp,self,cuda_copy" if HAS_GPU else "tcp,self"  # beside a GPU, NIXL needs the third


class Form(NamedTuple):
    kernels: object
    device: str
    dtype: torch.dtype
    flash: bool = False

    def random(self, *shape, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def ints(self, values):
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def assert_close(self, actual, exact):
        """Row by row, so that one wrong row cannot hide among many right ones."""
        limit = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}[self.dtype]
        error = (actual.double() - exact).norm(dim=-1) / exact.norm(dim=-1)
        assert error.max() < limit


FORMS = {"plain": Form(plain, "cpu", torch.float32)}
FLASH_FORMS = {}
if find_spec("triton"):
    from headrace_kernels import gpu

    FORMS["triton-float32"] = Form(gpu, "cuda" if HAS_GPU else "cpu", torch.float32)
    FORMS["triton-float16"] = FORMS["triton-float32"]._replace(dtype=torch.float16)
    if HAS_GPU:  # the interpreter's bfloat16 products are wrong
        FORMS["triton-bfloat16"] = Form(gpu, "cuda", torch.bfloat16)
    if HAS_GPU and find_spec("flash_attn"):
        FLASH_FORMS["flash-attn"] = Form(gpu, "cuda", torch.bfloat16, flash=True)
    if not HAS_GPU:
        interpreter.mend_fp8_casts()
        interpreter.add_tile_sums()
        interpreter.patch_the_language_once()
        interpreter.skip_unread_overflow_checks()
        interpreter.describe_each_type_once()
        interpreter.reconcile_each_pair_of_types_once()
_FP8_NAMES = ["plain", "triton-bfloat16" if HAS_GPU else "triton-float16"]
FP8_FORMS = {name: form for name, form in FORMS.items() if name in _FP8_NAMES}


def each_form(forms=FORMS):
    return pytest.mark.parametrize("form", forms.values(), ids=forms)
