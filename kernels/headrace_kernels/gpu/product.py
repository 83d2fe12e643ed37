"""What the choice of a product's kernel and tile depends on."""

from typing import NamedTuple

from headrace_kernels.gpu.chaining import processors
from headrace_kernels.operands import GATED, Linear

ROW_STEP = 64
FEWER_ROWS = 1, 16, 32


def row_class(rows: int) -> int:
    return next((each for each in FEWER_ROWS if rows <= each), -(-rows // ROW_STEP) * ROW_STEP)


class Product(NamedTuple):
    rows: int  # rounded up by `row_class`, so that there are few choices to compile
    outputs: int
    inputs: int
    item_bytes: int
    is_gated: bool
    adds: bool  # whether the result goes into the residual stream
    processors: int

    @classmethod
    def of(cls, rows: int, linear: Linear, adds: bool) -> "Product":
        weight = linear.weight
        outputs, inputs = weight.shape
        return cls(
            row_class(rows), outputs, inputs, weight.element_size(),
            linear.activation in GATED, adds, processors(weight.device),
        )  # fmt: skip

    @property
    def is_fp8(self) -> bool:
        return self.item_bytes == 1

    @property
    def row_bytes(self) -> int:
        return self.inputs * self.item_bytes

    @property
    def suits_copy_engine(self) -> bool:
        """Wider elements overflow the shared memory, and the engine needs 16-byte rows."""
        return self.item_bytes <= 2 and self.row_bytes % 16 == 0 and self.outputs % 16 == 0
