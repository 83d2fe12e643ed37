"""Tell the worker of the offers and pulls that have begun or ended since the last plan."""

from headrace_protocol.replica.transfers import Transfers
from headrace_scheduler.core.offers import Offers
from headrace_scheduler.core.pulls import Pulls
from headrace_scheduler.core.resource import Resource
from headrace_scheduler.core.step import Step


class TransferNews(Resource):
    def __init__(self, offers: Offers, pulls: Pulls) -> None:
        self._offers, self._pulls = offers, pulls

    def end_plan(self, step: Step) -> None:
        if any(transfers := Transfers(*self._offers.take_news(), self._pulls.take_begun())):
            step.plan, step.has_news = step.plan._replace(transfers=transfers), True
