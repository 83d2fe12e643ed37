"""What a worker records of each step, against the same tensors in `transformers`."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from headrace import HeadraceError, Request
from headrace_protocol.replica.plan import decode, encode
from headrace_protocol.settings.worker import WorkerSettings
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.reporting.debug_records import record_of
from headrace_worker.feeds.debug_tensors import chosen_names
from tests.support.backends import DEVICE
from tests.support.encoder_decoders import reference_logits, save_encoder_decoder
from tests.support.oracle import reference_model
from tests.support.speculation import drafts_of, finished, loaded, plain_tokens, plain_worker
from tests.support.tables import TEXT

EVERYTHING = {
    "debug_input_tensors": True,
    "debug_output_tensors": True,
    "debug_tensor_names": "layers.1.input,layers.1.qkv,layers.1.attention",
}
OF_SAMPLES = "hidden_states", "logits"


def request(ids, max_tokens=6, **fields):
    return Request(input_token_ids=ids, max_tokens=max_tokens, ignore_eos=True, **fields)


def recorded(worker, requests, **policy):
    records, take_result = [], Scheduler.take_result

    def note(core, result):
        step, advanced = take_result(core, result)
        if step.num_tokens:
            records.append(record_of("here", step, decode(encode(result))))
        return step, advanced

    with patch.object(Scheduler, "take_result", note):
        return finished(worker, requests, **policy), records


@torch.inference_mode()
def tensors_in_transformers(folder, tokens):
    model, seen = reference_model(folder), {}
    attention = model.model.layers[1].self_attn
    hooks = [
        module.register_forward_hook(lambda _, given, out, n=name: seen.update({n: (*given, out)}))
        for name, module in attention.named_children()
    ]
    out = model(torch.tensor([tokens]), output_hidden_states=True)
    for hook in hooks:
        hook.remove()
    batched = {
        "inputs_embeds": out.hidden_states[0],
        "layers.1.input": out.hidden_states[1],
        "layers.1.qkv": torch.cat([seen[f"{each}_proj"][1] for each in "qkv"], dim=2),
        "layers.1.attention": seen["o_proj"][0],
        "hidden_states": out.hidden_states[-1],
        "logits": out.logits,
    }
    own = {"input_ids": np.array(tokens), "positions": np.arange(len(tokens))}
    return own | {name: each[0].numpy() for name, each in batched.items()}


def test_every_row_of_mixed_steps_with_pauses_equals_transformers(tiny_model):
    banning = {"bad_words": [[5]], "sampling": {"repetition_penalty": 2.0}}
    requests = [
        request(TEXT, priority=0.1),
        request(TEXT[3:8], priority=0.2, **banning),
        request(TEXT[9:], priority=0.3),
        request(TEXT[::-1], priority=0.4),
    ]
    worker = loaded(tiny_model, max_batch_size=2, max_num_tokens=16, **EVERYTHING | DEVICE)

    sequences, records = recorded(worker, requests)

    assert [each.tokens for each in sequences] == plain_tokens(tiny_model, requests)
    assert any(each.num_pauses for each in sequences)
    assert [each.iteration for each in records] == list(range(len(records)))
    expected = {each.id: tensors_in_transformers(tiny_model, each.tokens) for each in sequences}
    for record in records:
        tensors = {name: each.to_numpy() for name, each in record.tensors.items()}
        samples = sum(each.logits_start is not None for each in record.sequences)
        assert (len(tensors), len(tensors.get("logits", ()))) == (8 if samples else 6, samples)
        for rows in record.sequences:
            own, whole = slice(rows.start, rows.start + rows.count), expected[rows.request_id]
            positions = tensors["positions"][own]
            for name in tensors.keys() - OF_SAMPLES:
                np.testing.assert_allclose(tensors[name][own], whole[name][positions], atol=2e-4)
            if rows.logits_start is None:
                continue
            assert rows.output_ids == [whole["input_ids"][positions[-1] + 1]]
            for name in OF_SAMPLES:
                last = whole[name][positions[-1]]
                np.testing.assert_allclose(tensors[name][rows.logits_start], last, atol=2e-4)


def test_the_logits_of_a_prompts_other_positions_are_not_the_steps(tiny_model):
    worker = loaded(tiny_model, max_num_tokens=16, debug_tensor_names="logits")
    asking = request(TEXT, 1, output={"context_logits": True})

    with patch("tests.support.engine.Sequence", partial(Sequence, context_end=0)):
        [sequence], (first, last) = recorded(worker, [asking])

    assert len(sequence.context) == 2
    assert (first.tensors, last.tensors["logits"].shape[0]) == ({}, 1)
    assert last.tensors["logits"].to_numpy().argmax() == sequence.tokens[-1]


def test_an_encoder_decoders_tensors_are_its_decoders(tmp_path):
    model = save_encoder_decoder(tmp_path, "t5")  # its encoder has no layer 1
    worker = loaded(model, debug_tensor_names="layers.1.input,logits")
    asking = Request(encoder_input_token_ids=TEXT, max_tokens=2, ignore_eos=True)

    [sequence], records = recorded(worker, [asking])

    steps = [each.tensors for each in records]
    assert [each["layers.1.input"].shape for each in steps] == [[1, 32]] * 2
    logits = np.concatenate([each["logits"].to_numpy() for each in steps])
    expected = reference_logits(model, asking, sequence.tokens[:-1])
    np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_each_draft_has_a_row(tiny_model):
    requests = [request(TEXT[:4] * 3, 12), request(TEXT[4:7] * 3, 12)]
    worker = loaded(tiny_model, speculation="lookahead", **EVERYTHING)

    sequences, records = recorded(worker, requests)

    assert [each.tokens for each in sequences] == plain_tokens(tiny_model, requests)
    assert drafts_of(sequences)["made"]
    record = next(e for e in records if len(e.sequences) == 2 and e.sequences[1].logits_start > 1)
    ids, positions, logits = (
        record.tensors[name].to_numpy() for name in ("input_ids", "positions", "logits")
    )
    assert len(ids) == len(logits) == sum(each.count for each in record.sequences)
    for rows in record.sequences:
        tokens, at = sequences[int(rows.request_id)].tokens, positions[rows.start]
        assert [ids[rows.start], *rows.output_ids] == tokens[at : at + 1 + len(rows.output_ids)]
        assert logits[rows.logits_start].argmax() == rows.output_ids[0]


def test_what_passes_a_steps_share_is_named_and_left_out(tiny_model):
    bounds = {"debug_tensors_max_mib": 1, "debug_tensors_max_iterations": 128}
    names = "input_ids,layers.0.input,layers.1.input,logits"
    worker = loaded(tiny_model, debug_tensor_names=names, **bounds)

    _, (prompt, decode) = recorded(worker, [request(TEXT, 2)])

    assert list(prompt.tensors) == ["input_ids", "layers.0.input"]
    assert prompt.left_out == ["layers.1.input", "logits"]
    assert sum(len(each.data) for each in prompt.tensors.values()) <= 2**20 // 128
    assert (list(decode.tensors), decode.left_out) == (names.split(","), [])


def test_a_worker_without_it_has_no_feed_for_it_and_an_untouched_model(tiny_model):
    worker = plain_worker(tiny_model)

    assert "debug_tensors" not in [each.name for each in worker.runner.feeds]
    assert not {"embed", "stream", "head"} & vars(worker.model).keys()


def test_an_unknown_name_is_refused_with_those_that_exist(tiny_model):
    with pytest.raises(HeadraceError) as refusal:
        loaded(tiny_model, debug_tensor_names="logits,layers.2.input")

    assert str(refusal.value) == (
        "debug_tensor_names has layers.2.input, but this model's tensors are input_ids, positions, "
        "inputs_embeds, hidden_states, logits, layers.N.input, layers.N.qkv, layers.N.attention, "
        "for N from 0 to 1."
    )


@pytest.mark.parametrize(
    ("grid", "name"),
    [({"tp": 2}, "layers.0.qkv"), ({"pp": 2}, "inputs_embeds"), ({"cp": 2}, "layers.0.input")],
)
def test_a_tensor_that_is_split_among_ranks_is_refused(grid, name):
    settings = WorkerSettings(model="any", debug_tensor_names=name, **grid)

    with pytest.raises(HeadraceError, match=f"has {name}, but with tp .* are input_ids"):
        chosen_names(settings, layers=2, rank=1)


def test_a_bound_on_nothing_is_refused():
    with pytest.raises(ValidationError, match="debug_tensors_max_iterations needs debug_input"):
        WorkerSettings(model="any", debug_tensors_max_iterations=4)
