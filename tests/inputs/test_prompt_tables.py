"""Ids past the vocabulary, against `peft` and `transformers` with inputs_embeds."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch
import transformers

from headrace import InputTensor, InvalidRequestError, Request
from headrace_protocol.admission.admit import Admission
from headrace_scheduler.core.resources import prompt_tables
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.output.prompt_outputs import log_prob_fields
from tests.support.backends import DEVICE
from tests.support.checkpoints import TOKENIZER_SIZE as VOCABULARY
from tests.support.checkpoints import save_tiny_model
from tests.support.engine import generate, run_to_end
from tests.support.mamba import save_tiny_mamba
from tests.support.oracle import greedy_tokens, reference_model, reference_tokenizer
from tests.support.speculation import drafts_of, finished, loaded, plain_worker
from tests.support.tables import GREEDY, TEXT, embedded_tokens, embeds_of, ids_of, table, tuned


def run(worker, *requests, seen=None, **policy):
    return generate(worker.runner, worker.card, requests, seen, **policy)


def plans_of(worker, *requests, **policy):
    with patch.object(worker.runner, "launch", wraps=worker.runner.launch) as launch:
        tokens = run(worker, *requests, **policy)
    return tokens, [call.args[0] for call in launch.call_args_list]


def table_bytes(plan):
    return sum(len(data) for *_, data in (plan.inputs or {}).get("prompt_tables", {}).values())


def test_a_text_follows_the_table_as_in_peft(tiny_model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    reference = peft.get_peft_model(base, config).eval()
    inputs = reference_tokenizer(tiny_model)("The sea is", return_tensors="pt")
    expected = reference.generate(**inputs, max_new_tokens=12, **GREEDY)[0, -12:].tolist()
    vectors = peft.get_peft_model_state_dict(reference)["prompt_embeddings"]
    request = tuned(vectors, None, 12, prompt="The sea is")

    assert run(plain_worker(tiny_model), request) == [expected]
    assert expected != greedy_tokens(tiny_model, inputs["input_ids"][0].tolist(), 12)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])  # learned positions; a scale
def test_mixed_batches_with_pauses_equal_inputs_embeds(tmp_path, family):
    model, seen = save_tiny_model(tmp_path, family), Counter()
    cases = [
        (table(40), ids_of(*range(40)) + TEXT[:5]),
        (table(3, 1, torch.bfloat16), TEXT[:9] + ids_of(2, 2, 0) + TEXT[:3] + ids_of(1)),
        (table(6, 2, torch.float16), ids_of(5, 4, 3)),
        (table(4, 3), ids_of(3, 1) + TEXT),
    ]
    requests = [tuned(*each, 14, priority=n / 4) for n, each in enumerate(cases)]
    requests.insert(1, Request(input_token_ids=TEXT, max_tokens=14, ignore_eos=True))
    worker = loaded(model, max_batch_size=2, max_num_tokens=24, **DEVICE)

    tokens = run(worker, *requests, seen=seen, prefix_reuse=family == "gpt2")

    assert tokens.pop(1) == greedy_tokens(model, TEXT, 14)
    assert tokens == [embedded_tokens(model, *each, 14) for each in cases]
    assert seen["pauses"]


def test_a_recurrent_model_reads_a_table_in_chunks(tmp_path):
    model = save_tiny_mamba(tmp_path, hidden_size=64)
    vectors, ids = table(20), TEXT[:3] + ids_of(*range(20)) + TEXT[:2]
    worker = loaded(model, kv_cache_tokens=None, device_states=4, max_num_tokens=16)

    assert run(worker, tuned(vectors, ids, 4)) == [embedded_tokens(model, vectors, ids, 4)]


def test_only_the_same_content_shares_kv(tiny_model):
    worker, ids = plain_worker(tiny_model), TEXT + ids_of(0, 1, 2) + TEXT
    tables = [table(3), table(3, seed=1), table(3)]

    sequences = run_to_end(worker.runner, worker.card, [tuned(each, ids) for each in tables])

    assert [each.cached_tokens >= 48 for each in sequences] == [False, False, True]
    assert sequences[1].cached_tokens == 0
    made = [each.tokens[len(ids) :] for each in sequences]
    assert made == [embedded_tokens(tiny_model, each, ids) for each in tables]


def test_a_chunk_brings_only_its_rows_and_no_id_past_the_vocabulary(tiny_model):
    request = tuned(table(100), ids_of(*range(64), *[70] * 16))

    _, plans = plans_of(loaded(tiny_model, max_num_tokens=16), request)

    assert [table_bytes(each) // 256 for each in plans if each.chunks] == [16, 16, 16, 16, 1]
    assert max(token for each in plans for token in each.chunk_tokens) < VOCABULARY


def test_tables_that_would_overfill_a_plan_take_turns(tiny_model):
    ids, worker = ids_of(*range(8)), plain_worker(tiny_model)
    requests = [tuned(table(8, seed), ids) for seed in range(5)]
    expected, plans = plans_of(worker, *requests, arrivals=5)
    assert table_bytes(plans[0]) == 5 * 8 * 256

    with patch.object(prompt_tables, "MAX_OPEN_BYTES", 2 * 8 * 256):
        tokens, plans = plans_of(worker, *requests, arrivals=5)

    assert (tokens, max(map(table_bytes, plans))) == (expected, 2 * 8 * 256)


@pytest.mark.filterwarnings("ignore:Passing .* with `inputs_embeds`")
def test_a_row_is_no_token_to_penalties_and_bans(tiny_model):
    """Token 0 stands in for rows within the worker, and here it is the likeliest by a little."""
    worker, vectors, ids = plain_worker(tiny_model), table(2), ids_of(0, 1, 0)
    output = {"generation_logits": True}
    [probe] = run_to_end(worker.runner, worker.card, [tuned(vectors, ids, 1, output=output)])
    logits = torch.frombuffer(
        bytearray(probe.outputs[0].tensors["generation_logits"]), dtype=torch.float32
    )
    bias = {0: float(logits.max() - logits[0]) + 0.01}
    sampling = {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1}
    request = tuned(vectors, ids, 12, logit_bias=bias, bad_words=[[0, 0]], sampling=sampling)
    options = sampling | {"sequence_bias": {(0,): bias[0]}}

    [tokens] = run(worker, request)

    assert tokens[0] == 0
    assert tokens[1:] == embedded_tokens(tiny_model, vectors, ids, 12, **options)[1:]


def test_a_row_has_no_log_probability_but_the_tokens_around_it_do(tiny_model):
    vectors, ids = table(2), TEXT[:3] + ids_of(1, 0) + TEXT[:14] + ids_of(1) + TEXT[:2]
    with torch.inference_mode():
        logits = reference_model(tiny_model)(inputs_embeds=embeds_of(tiny_model, vectors, ids))[0]
    rows = zip(logits[0].log_softmax(1).tolist(), ids[1:], strict=False)
    expected = [None, *(row[token] if token < VOCABULARY else None for row, token in rows)]
    worker = loaded(tiny_model, max_num_tokens=16)
    request = tuned(vectors, ids, output={"prompt_log_probs": True})

    with patch("tests.support.engine.Sequence", partial(Sequence, context_end=0)):
        [sequence] = run_to_end(worker.runner, worker.card, [request])

    assert log_prob_fields(sequence)["prompt_log_probs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft-model"])
def test_speculation_changes_no_token(tiny_model, method):
    drafter = {"draft_model": tiny_model} if method == "draft-model" else {}
    vectors, ids = table(3), (TEXT[:2] + ids_of(0, 1, 2)) * 3 + TEXT[:2]
    expected = embedded_tokens(tiny_model, vectors, ids, 16)
    ids = ids + expected[:8] + ids  # so that what followed a token before is a row
    worker = loaded(tiny_model, speculation=method, **drafter)

    [sequence] = finished(worker, [tuned(vectors, ids, 16)])

    assert sequence.tokens[len(ids) :] == embedded_tokens(tiny_model, vectors, ids, 16)
    assert drafts_of([sequence])["made"]


@pytest.mark.parametrize(
    ("vectors", "ids", "fields", "message"),
    [
        (table(2), ids_of(2), {}, f"input_token_ids: token id {VOCABULARY + 2} is past"),
        (table(2), TEXT, {}, "prompt_tuning: no id of the prompt names a row"),
        (table(2)[:, :32].clone(), ids_of(0), {}, "32 values, but the model's hidden size is 64"),
        (table(2)[0], ids_of(0), {}, r"embedding_table: it is float32 \[64\], but must be"),
        (table(2).int(), ids_of(0), {}, "embedding_table: it is int32"),
        (table(2) / 0, ids_of(0), {}, "embedding_table: data has a value that is not finite"),
        (table(2) * 1e30, ids_of(0), {}, "but the limit is 16384"),
        (table(600), None, {"prompt": "a"}, "prompt: the prompt has 60"),
        (table(2), ids_of(0), {"stop_token_ids": ids_of(0)}, "stop_token_ids: token id"),
        (table(2), ids_of(0), {"logits_post_processor_name": "a"}, "cannot go with prompt_tuning"),
        (table(2), ids_of(0), {"prompt_tuning": None}, "is outside the vocabulary"),
        (table(2), ids_of(0), {"mrope": {"position_ids": [[0]] * 3}}, "mrope: this model has one"),
    ],
)
def test_refusals(tiny_model, vectors, ids, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        Admission(plain_worker(tiny_model).card).admit(tuned(vectors, ids, **fields))


def test_extra_ids_are_explained():
    tuning = {"embedding_table": InputTensor.of(table(1)), "input_token_extra_ids": [1]}

    with pytest.raises(InvalidRequestError, match="reuse goes by the table's content"):
        Request.from_map({"prompt": "a", "max_tokens": 1, "prompt_tuning": tuning})
