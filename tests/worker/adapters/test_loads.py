"""What a worker says of its adapters at start, and how it moves them through its caches."""

import shutil
import threading
from unittest.mock import patch

import pytest
import torch
from pydantic import ValidationError

from headrace_cli.flags import Parser, read_fields
from headrace_protocol.adapter_weights import describe_adapter, pack_adapter
from headrace_protocol.errors import HeadraceError
from headrace_protocol.peft_folder import WEIGHTS, read_peft_folder
from headrace_protocol.replica.adapters import HOST_ONLY, AdapterPiece, LoadAdapter
from headrace_protocol.settings.adapters import AdapterSettings
from headrace_worker.adapters import loader
from tests.support.peft_adapters import finish_loads, loader_of
from tests.support.plans import Driver
from tests.support.speculation import loaded


@pytest.fixture
def copied(adapters, tmp_path):
    return shutil.copytree(adapters, tmp_path / "adapters")


def load(worker, name, slot, evicted=()):
    """Returns the error."""
    digest, *others = (worker.card.adapters.named[each].digest for each in (name, *evicted))
    [done] = finish_loads(worker, LoadAdapter(0, digest, slot, others))
    return done.error


def test_the_flag_may_be_repeated(tiny_model, adapters):
    parser = Parser()
    parser.add_fields("", AdapterSettings)
    flags = ["--lora", f"a={adapters}/whole", "--lora", f"b={adapters}/sparse"]

    worker = loaded(tiny_model, lora=read_fields(AdapterSettings, parser.parse(flags)).lora)

    card = worker.card.adapters
    assert {name: each.rank for name, each in card.named.items()} == {"a": 4, "b": 8}
    assert (card.max_rank, card.accepts_sent, worker.runner.capacity.adapter_slots) == (8, False, 2)


def test_a_bad_adapter_in_the_folder_spoils_no_other(tiny_model, copied):
    (copied / "whole" / WEIGHTS).write_bytes(b"")

    card = loaded(tiny_model, lora_dir=copied, max_lora_rank=8).card.adapters

    assert list(card.named) == ["sparse"]
    assert "corrupt" in card.unreadable["whole"]
    assert "max_lora_rank is 8" in card.unreadable["patterned"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora": "a={}/absent"}, "The adapter a, in .*absent, cannot be served"),
        ({"lora": "a={}/whole", "max_lora_rank": "2"}, "has rank 4"),
        ({"lora": "whole={}/sparse", "lora_dir": "{}"}, "are named whole"),
        ({"lora_dir": "{}/absent"}, "lora_dir .* cannot be read"),
        ({"lora_dir": "{}/whole"}, "is itself an adapter"),
        ({"lora": "{}/whole"}, "lora"),
        ({"lora_device_slots": "2"}, "lora_device_slots needs lora"),
        ({"accept_lora": "true", "dtype": "float16"}, "accept_lora cannot go with dtype float16"),
    ],
)
def test_what_cannot_be_served_stops_the_start(tiny_model, adapters, settings, message):
    with pytest.raises((HeadraceError, ValidationError), match=message):
        loaded(tiny_model, **{name: each.format(adapters) for name, each in settings.items()})


def test_the_host_cache_keeps_an_adapter_until_it_is_evicted(tiny_model, copied):
    worker = loaded(tiny_model, lora_dir=copied)
    assert not load(worker, "whole", HOST_ONLY)
    shutil.copytree(copied / "sparse", copied / "whole", dirs_exist_ok=True)

    assert not load(worker, "whole", 0)
    assert not load(worker, "sparse", 0, evicted=["whole"])
    assert "changed since this replica started" in load(worker, "whole", 0)


def test_pieces_fill_a_slot_as_the_folder_does(tiny_model, adapters):
    named = loaded(tiny_model, lora=f"a={adapters}/patterned")
    sent = loaded(tiny_model, accept_lora=True, max_lora_rank=18, lora_device_slots=1)
    adapter = read_peft_folder(adapters / "patterned")
    digest, packed = describe_adapter(adapter, sent.card.adapters).digest, pack_adapter(adapter)
    first, rest = AdapterPiece(0, digest, packed[:999]), AdapterPiece(0, digest, packed[999:])
    command = LoadAdapter(0, digest, 0, [])

    load(named, "a", 0)
    errors = [
        finish_loads(sent, *pieces, command)[0].error
        for pieces in ([], [first], [rest], [first, rest])
    ]

    assert [bool(each) for each in errors] == [True, True, True, False]
    ours, theirs = (each.model.layers[0].qkv.site for each in (sent, named))
    assert ours.values.any()
    assert torch.equal(ours.values, theirs.values) and torch.equal(ours.entries, theirs.entries)


def test_steps_run_while_a_load_is_stuck(tiny_model, adapters):
    worker, may_read = loaded(tiny_model, lora_dir=adapters), threading.Event()
    loads = loader_of(worker)

    def read_slowly(folder):
        may_read.wait(60)
        return read_peft_folder(folder)

    with patch.object(loader, "read_peft_folder", read_slowly):
        loads.take(LoadAdapter(0, worker.card.adapters.named["whole"].digest, 0, []))
        assert Driver(worker.runner).run([(0, 0, 0)], [(0, 0, [5, 6])]).tokens
        assert not loads.take_finished()
        may_read.set()
        assert [each.error for each in finish_loads(worker)] == [""]
