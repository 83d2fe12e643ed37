"""Which requests are admitted with controls, since most skip the search for them."""

import pytest

from headrace_protocol.admission import control_checks
from headrace_protocol.admission.admit import Admission
from headrace_protocol.errors import InvalidRequestError
from headrace_protocol.model_card import ModelCard
from headrace_protocol.request import Request

NO_TEXT = {"tokenizer_json": None, "chat_template": None, "special_tokens": {}}
CARD = ModelCard(fingerprint="any", vocab_size=8, max_seq_len=64, end_ids=[7], **NO_TEXT)
ADMISSION = Admission(CARD)


def admit(**fields):
    return ADMISSION.admit(Request(input_token_ids=[1, 2], max_tokens=4, **fields))


def test_a_plain_request_is_admitted_as_the_whole_search_would_admit_it(monkeypatch):
    sampling = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1, "min_p": None}
    fields = {"id": "a", "reply_to": "b", "tenant": "c", "priority": 1.0, "sampling": sampling}
    fields |= {"streaming": True, "ignore_eos": True, "guided_decoding": None}
    fields["output"] = {"log_probs": False, "top_log_probs": 0, "exclude_input_from_output": False}
    quickly = admit(**fields)

    monkeypatch.setattr(control_checks, "_is_plain", lambda request: False)

    assert admit(**fields) == quickly


def test_an_empty_list_still_counts_as_asking():
    with pytest.raises(InvalidRequestError, match="position_ids: there are 0"):
        admit(position_ids=[])
    with pytest.raises(InvalidRequestError, match="embedding_bias: it has 0 values"):
        admit(embedding_bias=[])
