"""Layers that are fetched from the host in every step."""

import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.overrides import TorchFunctionMode

from headrace_kernels.operands import Linear
from headrace_protocol.errors import HeadraceError
from headrace_protocol.request import Request
from headrace_worker import weight_streaming
from headrace_worker.models.decoder import Layer
from headrace_worker.weight_streaming import StreamingStore
from tests.support import encoder_decoders, mamba
from tests.support.backends import DEVICE, FORMS, HAS_GPU
from tests.support.checkpoints import save_tiny_model
from tests.support.engine import generate, random_requests, whole_logits
from tests.support.experts import assert_greedy, save_mixture
from tests.support.speculation import drafts_of, finished, loaded, tokens_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its layers are of two sizes."""
    return save_mixture(tmp_path_factory.mktemp("m"), num_hidden_layers=5, mlp_only_layers=[0, 3])


@pytest.mark.parametrize("fraction", [0, 0.4])
def test_a_mixed_batch_with_chunked_prompts_and_pauses(uneven, monkeypatch, fraction):
    monkeypatch.setattr(weight_streaming, "_PIECE_BYTES", 2**15)
    sizes = {"max_num_tokens": 24, "kv_cache_tokens": 96, "max_seq_len": 80}
    _, card, runner = loaded(uneven, gpu_weights_fraction=fraction, **sizes | DEVICE)
    prompts, seen = [list(range(n, 2 * n)) for n in (30, 29, 5)], Counter()
    requests = [Request(input_token_ids=each, max_tokens=22, ignore_eos=True) for each in prompts]

    outputs = generate(runner, card, requests, seen, scheduler_policy="max_utilization")

    assert_greedy(uneven, requests, outputs)
    assert seen["pauses"]


@pytest.mark.parametrize(
    ("family", "fields", "settings"),
    [
        ("gpt2", {"n_layer": 3}, {"dtype": "bfloat16"}),  # its weights are stored transposed
        ("gemma3_text", {}, {"quantization": "fp8"}),
    ],
)
def test_logits_are_those_of_weights_that_stay(tmp_path, family, fields, settings):
    folder, tokens = save_tiny_model(tmp_path, family, **fields), list(range(40, 70))

    ours, theirs = (
        whole_logits(folder, tokens, gpu_weights_fraction=f, **settings) for f in (0, 1)
    )

    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_with_a_draft_model(uneven):
    requests = random_requests(2, 250, 20, 12)
    drafting = {"speculation": "draft-model", "draft_model": uneven}

    sequences = finished(loaded(uneven, gpu_weights_fraction=0, **drafting | DEVICE), requests)

    texts = zip(tokens_of(sequences), requests, strict=True)
    assert_greedy(uneven, requests, [text[len(each.input_token_ids) :] for text, each in texts])
    assert drafts_of(sequences)["accepted"]


def test_a_recurrent_model(tmp_path):
    folder = mamba.save_tiny_mamba(tmp_path, num_hidden_layers=3)
    worker = loaded(folder, gpu_weights_fraction=0, kv_cache_tokens=None, **DEVICE)

    mamba.assert_greedy(folder, finished(worker, random_requests(2, 250, 20, 6)))


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder(tmp_path, family):
    folder = encoder_decoders.save_encoder_decoder(tmp_path, family)
    requests = encoder_decoders.mixed_requests(family, 2, 20, 5, 6)

    sequences = finished(loaded(folder, gpu_weights_fraction=0, **DEVICE), requests)

    encoder_decoders.assert_greedy(folder, requests, sequences)


def layer_of(number, width=16):
    qkv, out, up, down = (Linear(torch.full((width, 16), 4.0 * number + n)) for n in range(4))
    return Layer(None, qkv, out, None, up, down)


def storage(layer):
    return layer.qkv.weight.untyped_storage()


@pytest.mark.parametrize(
    ("fraction", "staying"),
    [(0, []), (0.3, [0, 3, 6]), (0.5, [0, 2, 4, 6, 8]), (0.999, list(range(9)))],
)
def test_a_share_stays_and_no_other_layer_outlives_the_next_read(fraction, staying):
    alive, most = weakref.WeakValueDictionary(), []

    def read(number):
        most.append(set(alive))
        layer = layer_of(number)
        alive[number] = storage(layer)
        return layer

    layers = StreamingStore(fraction, CPU).read(read, range(10))

    assert sorted(alive) == staying
    assert all(each <= set(staying) for each in most)
    [buffers] = {storage(layer) for number, layer in layers.items() if number not in staying}
    assert buffers.nbytes() == min(10 - len(staying), 2) * 4 * 16 * 16 * 4


def test_the_share_is_of_bytes_and_not_of_layers():
    widths = [16, 64] * 6
    whole = [layer_of(number, width) for number, width in enumerate(widths)]

    layers = StreamingStore(0.5, CPU).read(whole.__getitem__, range(12))

    kept = sum(width for n, width in enumerate(widths) if layers[n] is whole[n])
    assert 0.5 * sum(widths) - 64 < kept <= 0.5 * sum(widths)


class Stream:
    """Its work waits in a queue, as a GPU's does. An entry is an action, or a mark to wait for."""

    def __init__(self):
        self.work, self.done = [], 0

    def wait_stream(self, other):
        self.work.append((other, len(other.work)))

    def advance(self):
        """Whether it could."""
        if self.done == len(self.work):
            return False
        if callable(entry := self.work[self.done]):
            entry()
        elif entry[0].done < entry[1]:
            return False
        self.done += 1
        return True


class Event:
    def record(self, stream):
        self.mark = stream, len(stream.work)

    def wait(self, stream):
        stream.work.append(self.mark)


class Streams(TorchFunctionMode):
    """Stands for `torch.cuda`. Within it, a copy joins the current stream's queue."""

    def __init__(self):
        super().__init__()
        self.current = self.main = Stream()
        self.side = Stream()
        self.Stream, self.Event, self.current_stream = (
            lambda: self.side,
            Event,
            lambda: self.current,
        )

    @contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.main

    def __torch_function__(self, function, types, given=(), more=None):
        if function is torch.Tensor.copy_:
            return self.current.work.append(lambda: function(*given))
        return function(*given, **(more or {}))


@pytest.mark.parametrize("fraction", [0, 0.5, 0.9])
@pytest.mark.parametrize("order", [("main", "side"), ("side", "main")], ids="-".join)
def test_a_layer_reads_its_own_weights_whichever_stream_runs_ahead(monkeypatch, order, fraction):
    streams, numbers, seen = Streams(), range(3, 10), defaultdict(list)
    monkeypatch.setattr(torch, "get_device_module", lambda device: streams)
    store = StreamingStore(fraction, CPU)
    layers = store.read(layer_of, numbers)

    def use(number):
        seen[number] += torch.cat([p.weight for p in layers[number].products]).unique().tolist()

    with streams:
        for number in [*numbers] * 2:
            store.fetch(number)
            streams.main.work.append(lambda number=number: use(number))
    first, second = (getattr(streams, name) for name in order)
    while first.advance() or second.advance():
        pass

    assert seen == {n: [*range(4 * n, 4 * n + 4)] * 2 for n in numbers}
    waits = [each for each in streams.main.work if not callable(each)]
    assert waits[-1] == (streams.side, len(streams.side.work))  # or a capture could not end


def test_too_little_host_memory_is_an_error(uneven, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))

    with pytest.raises(HeadraceError, match=r"host memory .* raise gpu_weights_fraction"):
        loaded(uneven, gpu_weights_fraction=0.5)


@pytest.mark.skipif("triton-float32" not in FORMS or HAS_GPU, reason="needs Triton's interpreter")
def test_experts_and_copies_replay_from_padded_graphs_on_a_mock_gpu(tmp_path):
    from tests.support.mock_gpu import mock_gpu

    folder = save_mixture(tmp_path, num_hidden_layers=3, mlp_only_layers=[1], num_experts=3)
    requests = [Request(input_token_ids=[5, 6, 7], max_tokens=3, ignore_eos=True)]
    settings = {"max_batch_size": 2, "max_num_tokens": 8, "gpu_weights_fraction": 0}

    with mock_gpu(folder, **settings) as (_, card, runner):
        assert_greedy(folder, requests, generate(runner, card, requests))
