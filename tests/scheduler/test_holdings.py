"""Making responses gives way to planning. The clock moves only as text is made."""

from types import SimpleNamespace

import pytest

from headrace_protocol.replica.plan import Memory
from headrace_protocol.wire import pack, unpack
from headrace_scheduler.leasing import holdings
from headrace_scheduler.leasing.handovers import Handovers
from headrace_scheduler.leasing.lease import Claim, Lease
from headrace_scheduler.output.text import Vocabulary
from headrace_scheduler.reporting.recorder import Recorder
from tests.support.bare_replica import ROOMY, BareReplica, new_sequence, undisturbed


class Host(Vocabulary):
    def __init__(self, monkeypatch, decode_s, ids="abcd"):
        super().__init__(None)
        self.now, self.decode_s = 0, decode_s
        monkeypatch.setattr(holdings, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.replica = BareReplica(ROOMY._replace(slots=len(ids), step_tokens=64))
        core = self.replica.core
        recorder = Recorder("replica", "both", core, Memory(0, 0, 0), per_request=False)
        self.holdings = holdings.Holdings(core, recorder, Handovers(core, [], 0), None)
        body = pack(new_sequence([1, 2], 3).request.model_dump())
        record = {b"format": b"1", b"fence": b"1", b"line": b"", b"body": body}
        for name in ids:
            self.holdings.hold(Lease(Claim(name, 0, 0, 0, 0, False, b"", record), [], self))

    def decode(self, token_ids):
        self.now += self.decode_s
        return ""

    def step(self):
        self.replica.plan()
        self.holdings.note_tokens(
            *self.replica.core.take_result(self.replica.worker.take_result(1))
        )

    def write(self):
        """The token ids of each response, by request."""
        writes = self.holdings.take_writes(512, is_last=False)
        for lease, write in writes:
            self.holdings.note_written(lease, write)
        return {each.id: [unpack(one)["token_ids"] for one in each.responses] for _, each in writes}


@pytest.mark.parametrize(
    ("decode_s", "calls"), [(1e-6, ["abcd"]), (6e-4, ["ab", "cd"]), (1, ["a", "b", "c", "d"])]
)
def test_a_slower_host_writes_a_steps_responses_in_more_calls(monkeypatch, decode_s, calls):
    host = Host(monkeypatch, decode_s)
    host.step()

    assert ["".join(host.write()) for _ in calls] == calls
    assert not host.holdings.has_changes


def test_the_slowest_host_still_answers_an_eighth_in_each_call(monkeypatch):
    host = Host(monkeypatch, decode_s=1, ids="abcdefghijklmnopqrstuvwx")
    host.step()

    assert list(host.write()) == ["a", "b", "c"]


def test_those_that_were_left_go_first_with_all_their_tokens(monkeypatch):
    host = Host(monkeypatch, decode_s=1)
    made = undisturbed(new_sequence([1, 2], 3))[0][2:]

    calls = []
    for _ in made:
        host.step()
        calls.append(host.write())
    while host.holdings.has_changes:
        calls.append(host.write())

    assert calls == [
        {"a": [made[:1]]},
        {"b": [made[:2]]},
        {"c": [made]},
        {"d": [made]},
        {"a": [made[1:]]},
        {"b": [made[2:]]},
    ]
    assert not host.holdings.held
