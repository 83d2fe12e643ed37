"""A burst is admitted in runs, between which the replica claims."""

import json

from tests.support.scenes import output, seeded, undisturbed


def test_every_entry_of_a_mixed_burst_is_answered_as_it_would_be_alone(fleet, queue):
    """Ids that are read on the loop, texts and more ids that go to a thread, and a bad entry."""
    prompts = [{"input_token_ids": [n] * 3000} for n in range(40)]
    prompts[3] = {"input_token_ids": [3] * 40_000}
    prompts[7] = {"input_token_ids": None, "prompt": "a" * 5000}
    requests = [seeded(4, **each) for each in prompts]
    ids = [queue.submit(**each) for each in requests[:20]]
    bad = queue.submit(**seeded(4, input_token_ids=[10**6] * 3000))
    ids += [queue.submit(**each) for each in requests[20:]]

    fleet.add_replica("--step-ms", 1)

    outputs = [output(queue, each) for each in ids]
    assert outputs == [undisturbed(queue, each) for each in requests]
    assert queue.finished_log(bad)[-1]["error"]["code"] == "invalid_request"


def test_only_what_its_reader_cannot_start_is_announced_to_the_fleet(fleet, queue):
    fleet.add_replica("--slots", 1).wait_until_serving()
    output(queue, queue.submit(**seeded(1)))  # by when the replica has settled
    with fleet.client.pubsub(ignore_subscribe_messages=True) as announcements:
        announcements.subscribe("headrace:{fleet}:backlog-grew")
        announcements.get_message(timeout=5)
        output(queue, queue.submit(**seeded(1, priority=0.125)))

        with fleet.client.pipeline() as together:
            for priority in 0.75, 0.25:
                fields = seeded(60_000, priority=priority)
                together.xadd("headrace:{fleet}:requests", {"json": json.dumps(fields)})
            first, _ = together.execute()
        assert announcements.get_message(timeout=30)["data"] == b"0.75"
        assert fleet.owner(first.decode())
