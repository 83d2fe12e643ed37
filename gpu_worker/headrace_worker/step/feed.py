"""What takes part in a step besides the model: inputs in fixed buffers, and what goes with them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace_kernels.interface import Attend
from headrace_kernels.operands import Layout
from headrace_protocol.replica.plan import Plan
from headrace_worker.step.inputs import Shape

Report = Callable[[], Any]  # called once its step is over


class Staged(NamedTuple):
    plan: Plan
    shape: Shape  # with any padding
    slots: NDArray[np.int32]  # that sample
    sampled: Tensor  # on the device: all that later steps must know of what every slot has sampled


class Feed:
    """Its methods stand in the order of their calls.

    Those from `begin` to `end` run within the step, so a graph replays what they launched.
    """

    name: str  # its key in `Plan.inputs` and `StepResult.reports`

    def given(self, plan: Plan) -> Any:
        return plan.inputs.get(self.name) if plan.inputs else None

    def rehearse(self) -> None:
        """Compile and allocate what a step of padding would not."""

    def variants(self, shapes: list[Shape]) -> list[Shape]:
        """More shapes to warm up, so that steps that do not need this feed pay nothing for it."""
        return []

    def shape(self, plan: Plan, needed: Shape) -> Shape:
        """Every plan, before a graph is chosen for it."""
        return needed

    def bars_graphs(self, plan: Plan) -> bool:
        return False

    def before(self, staged: Staged) -> None:
        """Every plan, before its step is timed and its pages are moved."""

    def take(self, plan: Plan) -> None:
        """Every plan, once its slots and pages are in place. It must not wait for the device."""

    def begin(self, shape: Shape) -> None:
        """A step that is run, rehearsed or captured, but not one that is replayed."""

    def place(self, layout: Layout) -> Layout:
        return layout

    def fill(self, embedded: Tensor, layout: Layout) -> Tensor:
        return embedded

    def wrap(self, attends: list[Attend], layout: Layout) -> list[Attend]:
        return attends

    def end(self, sampled: Tensor) -> None:
        """Whenever a step has sampled."""

    def after(self, staged: Staged) -> None:
        """Every plan, once its step is launched."""

    def report(self, plan: Plan) -> Report | None:
        return None
