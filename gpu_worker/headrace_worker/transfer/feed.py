"""Tie an exchange to the steps, whose pages it reads and fills, and to the scheduler."""

from headrace_kernels.interface import Attend
from headrace_kernels.operands import Layout
from headrace_protocol.replica.plan import Plan, Ready
from headrace_protocol.replica.transfers import Pulled
from headrace_worker.errand import Errand
from headrace_worker.step.feed import Feed, Staged
from headrace_worker.transfer.exchange import Exchange


class TransferFeed(Feed):
    """It must be the last to wrap attention, so that its marks follow all of a layer's writes."""

    name = "transfers"

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def before(self, staged: Staged) -> None:
        if staged.plan.step == 0:
            self._exchange.settle()
        if staged.plan.transfers:
            self._exchange.withdraw(staged.plan.transfers)

    def take(self, plan: Plan) -> None:
        if plan.transfers:
            self._exchange.begin_step(plan.epoch, plan.transfers)

    def wrap(self, attends: list[Attend], layout: Layout) -> list[Attend]:
        return self._exchange.watching(attends)

    def after(self, staged: Staged) -> None:
        self._exchange.end_step()


class TransferErrand(Errand):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def open(self, rank: int) -> None:
        self._exchange.open(rank)

    def open_epoch(self, ready: Ready) -> Ready:
        return ready._replace(kv_source=self._exchange.source)

    @property
    def is_pending(self) -> bool:
        return self._exchange.is_pulling

    def take_finished(self) -> list[Pulled]:
        return self._exchange.take_pulled()
