"""Run a scheduler's plans, epoch after epoch, until told to stop."""

import faulthandler
import logging
import signal
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Protocol

from headrace_protocol.errors import HeadraceError
from headrace_protocol.model_card import ModelCard
from headrace_protocol.replica.plan import (
    Capacity,
    Gap,
    Leaving,
    Memory,
    Plan,
    Ready,
    Reset,
    StepDone,
    StepResult,
)
from headrace_protocol.settings.service import ReplicaSettings
from headrace_worker.errand import Errand
from headrace_worker.scheduler_link import SchedulerLink

_IDLE_MS, _LEVELLING_MS, _ERRAND_MS = 100, 10, 1
_log = logging.getLogger(__name__)


class Steps(Protocol):
    capacity: Capacity
    errands: list[Errand]

    @property
    def is_busy(self) -> bool: ...
    def launch(self, plan: Plan, after_waiting: Callable[[], None]) -> None: ...
    def take_result(self, memory: Memory) -> StepResult | None: ...


class Peers(Protocol):
    """A replica's other ranks. All must launch the same plans, even those of an epoch that ends."""

    def note_launch(self, plan: Plan) -> None: ...
    def note_epoch(self, last_reset: int | None, is_open: bool) -> None: ...
    def next_missed(self) -> Plan | None: ...
    def are_level(self, epoch: int) -> bool: ...


def serve(
    steps: Steps,
    card: ModelCard,
    read_memory: Callable[[], Memory],
    settings: ReplicaSettings,
    rank: int = 0,
    peers: Peers | None = None,
) -> None:
    """After SIGTERM, runs on while the scheduler drains. A hung step ends the process."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    # The alarm needs no Python to run: it prints where the step is stuck, and kills.
    faulthandler.register(signal.SIGALRM, chain=True)
    with closing(SchedulerLink(settings, rank)) as scheduler:
        session = _Session(steps, card, read_memory, scheduler, settings, rank, peers)
        while not stopping.is_set():
            session.turn(may_reset=True)
        if session.epoch is not None:
            scheduler.send(Leaving(session.epoch))
        while session.epoch is not None:
            session.turn(may_reset=False)


class _Session:
    def __init__(
        self,
        steps: Steps,
        card: ModelCard,
        read_memory: Callable[[], Memory],
        scheduler: SchedulerLink,
        settings: ReplicaSettings,
        rank: int,
        peers: Peers | None,
    ) -> None:
        self.epoch: int | None = None
        self._opening: int | None = None  # an epoch that waits for the ranks to draw level
        self._next_step = 0
        self._steps = steps
        self._card = card
        self._read_memory = read_memory
        self._scheduler = scheduler
        self._step_timeout_s = settings.step_timeout_s
        self._grid, self._role = settings.grid, settings.role
        self._samples = rank == settings.grid.sampler
        self._peers = peers
        self._errands = {kind: each for each in steps.errands for kind in each.takes}

    def turn(self, may_reset: bool) -> None:
        self._send_results()
        wait_ms = _IDLE_MS
        if self.epoch is None and self._peers:
            self._draw_level(self._peers)
            wait_ms = _LEVELLING_MS
        for errand in self._steps.errands:
            if errand.is_pending:
                self._send_finished(errand)
                wait_ms = _ERRAND_MS
        # While the GPU works, this spins between the two: no call can wait for both.
        match self._scheduler.receive(0 if self._steps.is_busy else wait_ms):
            case Plan(epoch) as plan if epoch == self.epoch:
                self._launch(plan)
            case Reset() as reset:
                self._close()
                if may_reset:
                    self._reset(reset)
            case None if not self._steps.is_busy and self._scheduler.take_disconnection():
                self._close()
                self._opening = None
                self._set_alarm(False)
            case Plan() | None:
                pass
            case message if message.epoch == self.epoch:
                self._errands[type(message)].take(message)

    def _send_results(self, is_launching: bool = False) -> None:
        while result := self._steps.take_result(self._read_memory()):
            self._scheduler.send(result if self._samples else _without_tokens(result))
            self._set_alarm(is_launching or self._steps.is_busy or self._opening is not None)

    def _send_finished(self, errand: Errand) -> None:
        for message in errand.take_finished():
            if message.epoch == self.epoch:
                self._scheduler.send(message)

    def _launch(self, plan: Plan) -> None:
        if plan.step != self._next_step:
            _log.warning("Plan %d came in place of plan %d.", plan.step, self._next_step)
            self._scheduler.send(Gap(plan.epoch))
            self._close()
            return
        self._next_step += 1
        self._run(plan)

    def _run(self, plan: Plan) -> None:
        if not self._steps.is_busy:
            self._set_alarm(True)
        if self._peers:
            self._peers.note_launch(plan)
        self._steps.launch(plan, lambda: self._send_results(is_launching=True))

    def _close(self) -> None:
        self.epoch = None
        if self._peers:
            self._peers.note_epoch(None, is_open=False)

    def _reset(self, reset: Reset) -> None:
        if reset.grid != self._grid:
            raise HeadraceError(
                f"The scheduler has {reset.grid}, but this worker has {self._grid}; "
                "give both the same."
            )
        if reset.role != self._role:
            raise HeadraceError(
                f"The scheduler has the role {reset.role}, but this worker has {self._role}; "
                "give both the same."
            )
        if not self._peers:
            self._open(reset.epoch)
            return
        if self._opening is None:  # a rank that never gets this far is as good as hung
            self._set_alarm(True)
        self._scheduler.take_disconnection()
        self._opening = reset.epoch
        self._peers.note_epoch(reset.epoch, is_open=False)

    def _draw_level(self, peers: Peers) -> None:
        """A scheduler that dies may have sent its last plan to only some ranks, which now wait in
        a collective for the others. So those run it too, and only then does a new epoch open."""
        while plan := peers.next_missed():
            _log.info("Running plan %d of the last epoch, which only other ranks got.", plan.step)
            self._run(plan)
        if (epoch := self._opening) is not None and peers.are_level(epoch):
            self._opening = None
            self._open(epoch)
            self._set_alarm(False)
            peers.note_epoch(epoch, is_open=True)

    def _open(self, epoch: int) -> None:
        while self._steps.is_busy:
            self._send_results()
        self._scheduler.take_disconnection()
        self.epoch, self._next_step = epoch, 0
        ready = Ready(epoch, self._steps.capacity, self._read_memory(), self._card.model_dump())
        for errand in self._steps.errands:
            ready = errand.open_epoch(ready)
        self._scheduler.send(ready)

    def _set_alarm(self, is_on: bool) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._step_timeout_s if is_on else 0)


def _without_tokens(result: StepResult) -> StepDone:
    return StepDone(result.epoch, result.step, result.busy_ms, result.memory, result.onloaded_step)
