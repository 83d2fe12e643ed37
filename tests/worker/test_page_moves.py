"""Offloads, copies and onloads: alone against plain indexing, and among a model's steps."""

import random

import pytest
import torch

from headrace_kernels.page_layout import laid_out
from headrace_protocol.replica.plan import Capacity
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker import loading
from headrace_worker.step.moves import Mover
from tests.support.backends import FORMS, each_form, needs_gpu
from tests.support.oracle import greedy_tokens
from tests.support.plans import Driver, page_moves

PROMPT = list(range(40, 80))  # two pages and a half
MOVING_FORMS = {name: form for name, form in FORMS.items() if form.dtype == torch.float32}
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def load(model, device, **settings):
    sizes = {"max_batch_size": 4, "max_num_tokens": 48, "kv_cache_tokens": 640}
    with torch.inference_mode():
        return loading.load(
            WorkerSettings(model=model, device=device, dtype="float32", **sizes | settings)
        )


def table(slot, pages):
    return [(slot, index, page) for index, page in enumerate(pages)]


@each_form(MOVING_FORMS)
def test_random_moves_among_writes_end_as_if_done_one_by_one(form, monkeypatch):
    """Nothing waits for the device until the end, so on a GPU a missing wait shows."""
    is_gpu = form.device == "cuda"
    pages, host_pages, heads, steps = (64, 40, 130, 300) if is_gpu else (24, 12, 1, 10)
    shape = (2, 2, pages, 16, heads, 24)
    page_bytes = 4 * 16 * heads * 24 * 4
    monkeypatch.setattr("headrace_worker.host_tier._BLOCK_BYTES", 5 * page_bytes)
    monkeypatch.setattr("headrace_worker.step.moves._MAX_COPY_BYTES", 2 * page_bytes)
    cache, draw = form.random(*shape), random.Random(0)
    mover = Mover(cache, Capacity(1, 256, pages, 16, 256, host_pages), form.kernels)
    mover.rehearse()
    expected, host, arriving = cache.cpu().clone(), {}, {}

    for step in range(steps):
        awaited = step - draw.randint(0, 3)
        arriving = {page: at for page, at in arriving.items() if at > awaited}
        idle = [page for page in range(pages) if page not in arriving]
        offloads = [(draw.choice(idle), draw.randrange(host_pages)) for _ in range(pages // 3)]
        copies = [(draw.choice(idle), to) for to in draw.sample(idle, draw.randint(0, 5))]
        host |= {to: expected[:, :, page].clone() for page, to in offloads}
        expected[:, :, [to for _, to in copies]] = expected[:, :, [page for page, _ in copies]]
        onloads = [(draw.choice(list(host)), to) for to in draw.sample(idle, draw.randint(0, 5))]
        for page, to in onloads:
            expected[:, :, to] = host[page]
        arriving |= {to: step for _, to in onloads if awaited < step}

        mover.move(step, page_moves(offloads, copies, onloads, awaited))
        if is_gpu and step % 20 == 0:
            torch.cuda._sleep(10**8)  # so that the host gets far ahead
        for page in set(idle) - set(arriving):
            cache[:, :, page] += 1
            expected[:, :, page] += 1

    mover.settle()
    assert torch.equal(cache.cpu(), expected)


@each_form(MOVING_FORMS)
def test_fp8_pages_are_copied_offloaded_and_onloaded(form):
    cache = laid_out(form.random(2, 2, 4, 16, 3, 8).to(torch.float8_e4m3fn))
    mover, before = Mover(cache, Capacity(1, 16, 4, 16, 64, 2), form.kernels), cache.float()

    mover.move(0, page_moves([(0, 1)], [(1, 2)], [(1, 3)], 0))

    assert torch.equal(cache.float(), before[:, :, [0, 1, 1, 0]])


@needs_gpu
def test_an_onload_is_reported_only_when_it_is_over():
    form = FORMS["triton-float32"]
    mover = Mover(form.random(1, 2, 4, 16, 1, 16), Capacity(1, 16, 4, 16, 64, 4), form.kernels)
    mover.rehearse()

    torch.cuda._sleep(2 * 10**9)
    mover.move(5, page_moves(onloads=[(0, 1)]))
    before = mover.onloaded_step(6)
    torch.cuda.synchronize()

    assert (before, mover.onloaded_step(6)) == (4, 6)


@each_device
def test_a_prompt_continues_from_pages_that_were_on_the_host(tiny_model, device):
    driver = Driver(load(tiny_model, device, host_cache_tokens=64).runner)
    driver.run(table(0, [0, 1]), [(0, 0, PROMPT[:32])])
    leaving = page_moves(offloads=[(0, 3), (1, 1)])
    driver.run(table(1, [1, 0]), [(1, 0, [7] * 32)], moves=leaving)

    back = driver.run(moves=page_moves(onloads=[(3, 8), (1, 5)], awaited_step=2))
    results = [driver.run(table(2, [8, 5, 2]), [(2, 32, PROMPT[32:])])]
    results += [driver.run(decodes=[(2, position)]) for position in range(40, 47)]

    assert driver.runner.capacity.host_pages == 4
    assert (back.onloaded_step, list(back.tokens)) == (2, [])
    assert [each.tokens[0] for each in results] == greedy_tokens(tiny_model, PROMPT, 8)


@each_device
def test_two_sequences_part_within_a_copied_page(tiny_model, device):
    driver, other = Driver(load(tiny_model, device).runner), [*PROMPT[:36], 1, 2, 3, 4]
    first = driver.run(table(0, [0, 1, 2]), [(0, 0, PROMPT)])

    second = driver.run(
        table(1, [0, 1, 3]), [(1, 36, other[36:])], moves=page_moves(copies=[(2, 3)])
    )
    later = [driver.run(decodes=[(0, at), (1, at)]).tokens for at in range(40, 47)]

    for slot, (start, prompt) in enumerate([(first, PROMPT), (second, other)]):
        tokens = [*start.tokens, *(each[slot] for each in later)]
        assert tokens == greedy_tokens(tiny_model, prompt, 8)


@each_device
def test_a_plan_may_name_more_pages_than_the_step_buffer_holds(tiny_model, device, monkeypatch):
    monkeypatch.setattr("headrace_worker.step.slots._USUAL_NEW_PAGES", 0)
    driver = Driver(load(tiny_model, device, max_batch_size=128, max_num_tokens=128).runner)
    tables = [entry for slot in range(128) for entry in table(slot, range(32))]

    result = driver.run(tables, [(47, 0, PROMPT)])

    assert 2 * len(tables) > len(driver.runner._inputs)
    assert list(result.tokens) == greedy_tokens(tiny_model, PROMPT, 1)
