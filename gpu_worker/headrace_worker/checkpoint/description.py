"""Read all of a checkpoint but its weights."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from headrace_protocol.model_card import ModelCard
from headrace_worker.checkpoint.files import reading
from headrace_worker.checkpoint.pretrained import PretrainedReader
from headrace_worker.checkpoint.quantization import Fp8Scheme, read_scheme
from headrace_worker.models.families import FAMILIES, check_supported


class Description(NamedTuple):
    config: SimpleNamespace  # the attributes of the text model's in `transformers`
    card: ModelCard
    num_real_tokens: int  # ids from here on only pad the embedding, and are never sampled
    scheme: Fp8Scheme | None


def describe(folder: Path, reader: PretrainedReader | None = None) -> Description:
    """`reader` is one that has already begun on this folder."""
    with reading(folder, "config.json"):
        fields = json.loads((folder / "config.json").read_bytes())
        check_supported(fields)
        scheme = read_scheme(fields)
    pretrained = (reader or PretrainedReader(folder)).read()
    whole, config = pretrained.whole, SimpleNamespace(**pretrained.text)
    if config.model_type not in FAMILIES:  # a text model that comes only within a larger one
        vars(config).update({key: whole[key] for key in ("model_type", "tie_word_embeddings")})
    card = ModelCard(
        vocab_size=config.vocab_size,
        max_seq_len=getattr(config, "max_position_embeddings", 0),  # else its family says
        end_ids=_end_ids(folder, whole.get("eos_token_id") or config.eos_token_id),
        tokenizer_json=pretrained.tokenizer_json,
        chat_template=pretrained.chat_template,
        special_tokens=pretrained.special_tokens or {},
        hidden_size=config.hidden_size,
    )
    if pretrained.highest_id is None:
        return Description(config, card, config.vocab_size, scheme)
    return Description(config, card, min(pretrained.highest_id + 1, config.vocab_size), scheme)


def _end_ids(folder: Path, end_ids: int | list[int] | None) -> list[int]:
    if (path := folder / "generation_config.json").exists():
        with reading(folder, path.name):
            end_ids = json.loads(path.read_bytes()).get("eos_token_id", end_ids)
    return [end_ids] if isinstance(end_ids, int) else list(end_ids or [])
