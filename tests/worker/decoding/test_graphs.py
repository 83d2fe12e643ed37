"""Steps with controls take their logits from a graph, on a GPU or a mock of one."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest

from headrace_worker.step.graphs import Graphs
from tests.support.backends import DEVICE, HAS_GPU
from tests.support.checkpoints import save_tiny_model
from tests.support.controlled import Job, run
from tests.support.speculation import loaded

SIZES = {"max_batch_size": 4, "max_num_tokens": 8, "max_seq_len": 128}


def test_graphs_give_the_tokens_and_log_probabilities_of_the_cpu(tmp_path):
    """Each prompt's last chunk has one token, as a beam's always does."""
    mock_gpu = pytest.importorskip("tests.support.mock_gpu").mock_gpu
    model = save_tiny_model(tmp_path, num_hidden_layers=1, intermediate_size=16)
    penalized = {"log_probs": True, "presence_penalty": 5.0}
    jobs = [
        Job([5, 6, 7], penalized, count=3, temperature=1.0, top_k=20),
        Job([8, 9, 10], count=3),
        Job([4], penalized, count=4),
    ]
    expected = run(loaded(model, **SIZES).runner, *map(replace, jobs), chunk=2)
    on_gpu = nullcontext(loaded(model, **SIZES | DEVICE)) if HAS_GPU else mock_gpu(model, **SIZES)

    with (
        on_gpu as worker,
        patch.object(Graphs, "replay", autospec=True, side_effect=Graphs.replay) as replay,
    ):
        run(worker.runner, *jobs, chunk=2)

    assert [bool(call.args[1].chunks) for call in replay.call_args_list] == [True] + [False] * 3
    assert [job.made for job in jobs] == [job.made for job in expected]
    ours, theirs = ([each.log_prob for each in some[0].outputs] for some in (jobs, expected))
    assert ours == pytest.approx(theirs, abs=1e-4)
