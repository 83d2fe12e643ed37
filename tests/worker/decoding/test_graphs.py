"""Steps with controls take their logits from a graph, on a GPU or a mock of one."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest

from headrace_protocol.request import Request
from headrace_scheduler.core.scheduler import Scheduler
from headrace_worker.step.graphs import Graphs
from tests.support.backends import DEVICE, HAS_GPU
from tests.support.bare_replica import DEFAULT_POLICY
from tests.support.checkpoints import save_tiny_model
from tests.support.engine import run_to_end
from tests.support.speculation import loaded

SIZES = {"max_batch_size": 4, "max_num_tokens": 16, "max_seq_len": 128}
PREFIX = list(range(20, 35))  # a token short of a page


def request(prompt, max_tokens=1, **sampling):
    asked = {"ignore_eos": True, "output": {"log_probs": True}, "sampling": sampling}
    return Request(input_token_ids=prompt, max_tokens=max_tokens, **asked)


def served(worker, *batches):
    found, core = [], Scheduler(worker.runner.capacity, DEFAULT_POLICY, epoch=0)
    for batch in batches:
        for each in run_to_end(worker.runner, worker.card, batch, arrivals=len(batch), core=core):
            found += each.tokens + [output.log_prob for output in each.outputs]
    return found


def test_graphs_give_the_tokens_and_log_probabilities_of_the_cpu(tmp_path):
    """The last two batches have chunks of one token. In the very last, one reads another's."""
    mock_gpu = pytest.importorskip("tests.support.mock_gpu").mock_gpu
    model = save_tiny_model(tmp_path, num_hidden_layers=1, intermediate_size=16)
    batches = [
        [request(PREFIX, 2, presence_penalty=2.0, temperature=1.0, top_k=20, seed=1)],
        [request([*PREFIX, 40]), Request(input_token_ids=[3], max_tokens=1)],
        [request([*PREFIX, 50]), request([*PREFIX, 50, 60])],
    ]
    expected = served(loaded(model, **SIZES), *batches)
    on_gpu = nullcontext(loaded(model, **SIZES | DEVICE)) if HAS_GPU else mock_gpu(model, **SIZES)

    with (
        on_gpu as worker,
        patch.object(Graphs, "replay", autospec=True, side_effect=Graphs.replay) as replay,
    ):
        found = served(worker, *batches)

    assert found == pytest.approx(expected, abs=1e-4)
    has_chunks = [bool(call.args[1].chunks) for call in replay.call_args_list]
    assert has_chunks == [True, False, False, True]
