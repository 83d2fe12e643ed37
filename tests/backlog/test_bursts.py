"""A burst is admitted in runs, between which the replica claims."""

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
