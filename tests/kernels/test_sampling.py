"""Sampling against `transformers`' filters and the distribution that it should follow."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from headrace_kernels import plain
from headrace_kernels.operands import SamplingState
from tests.support.backends import FORMS, HAS_GPU, each_form

TUNED = {name: form for name, form in FORMS.items() if name != "plain"}
SETTINGS = [(1.0, 0, 1.0), (0.6, 5, 1.0), (1.3, 0, 0.8), (0.8, 12, 0.7)]


def state_for(settings, keys, device="cpu"):
    temperature, top_k, top_p = torch.tensor(settings, device=device).T.contiguous()
    key_low, key_high = torch.as_tensor(keys, device=device).int().T.contiguous()
    last_token = torch.full_like(key_low, -7)
    return SamplingState(temperature, top_k.int(), top_p, key_low, key_high, last_token)


def wanted_distribution(logits, temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    scores = TopKLogitsWarper(top_k or len(logits))(None, scores)
    return TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]


@pytest.mark.parametrize("varied", ["position", "key"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_tokens_follow_the_filtered_distribution(setting, varied):
    draws, logits = 40_000, torch.randn(30)
    counter = torch.arange(draws, dtype=torch.int32)
    keys = torch.stack([counter, counter * 0], 1) if varied == "key" else [[5, 6]] * draws
    positions = counter if varied == "position" else counter * 0

    tokens = plain.sample(
        logits.expand(draws, -1), counter, positions, state_for([setting] * draws, keys)
    )

    expected = wanted_distribution(logits, *setting) * draws
    counts, kept = tokens.bincount(minlength=30), expected > 0
    assert counts[~kept].sum() == 0
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    degrees = int(kept.sum()) - 1
    assert chi_square < degrees + 5 * (2 * degrees) ** 0.5


@each_form(TUNED)
def test_the_gpu_form_chooses_the_same_tokens_as_the_plain_form(form):
    vocabulary, repeats = (151_669, 40) if HAS_GPU else (2500, 2)
    settings = [(0.0, 0, 1.0), (1.0, 10**6, 1.0), (5.0, 300, 0.9), *SETTINGS] * repeats
    rows = len(settings)
    keys = torch.randint(-(2**31), 2**31, (rows, 2))
    offsets = form.random(rows, 1, scale=8)  # so that cutoffs fall on both sides of zero
    logits = (form.random(rows, vocabulary + 11, scale=2) + offsets)[:, :vocabulary]
    slots, positions = torch.randperm(rows).int(), torch.randint(10_000, (rows,)).int()
    state = state_for(settings, keys, form.device)

    tokens = form.kernels.sample(logits, form.ints(slots), form.ints(positions), state)

    expected = plain.sample(logits.cpu(), slots, positions, state_for(settings, keys))
    assert tokens.tolist() == expected.tolist() == state.last_token[slots].tolist()


@each_form(TUNED)
def test_cutoffs_keep_what_transformers_keeps(form):
    from headrace_kernels.gpu.cutoff import find_cutoffs

    settings = [*SETTINGS, (1.0, 200, 1.0), (2.0, 0, 0.97)]
    logits = form.random(len(settings), 300, scale=2)
    state = state_for(settings, [[0, 0]] * len(settings), form.device)

    cutoffs = find_cutoffs(logits, form.ints(range(len(settings))), state)

    for row, cutoff, setting in zip(logits.float(), cutoffs, settings, strict=True):
        lowest_kept = row[wanted_distribution(row, *setting) > 0].min()
        assert torch.equal(row >= cutoff, row >= lowest_kept)


@each_form(TUNED)
@pytest.mark.parametrize("crowded", [False, True])
def test_cutoffs_are_right_whether_or_not_the_leaders_settle_them(form, crowded, monkeypatch):
    """If crowded, the best five logits are in one column, which has only two leaders."""
    monkeypatch.setattr("headrace_kernels.gpu.cutoff._BLOCK", block := 8192 if HAS_GPU else 64)
    settings = [(1.0, 4, 1.0), (1.0, 0, 0.7), (1.0, 7, 0.75), (1.0, 7, 0.3), (9.0, 3 * block, 0.9)]
    logits = form.random(len(settings), 5 * block + 9)
    logits[:, 3 + torch.arange(5) * (block + (not crowded))] = (
        16 - form.ints(range(5)).to(logits) / 4
    )
    state = state_for(settings, [[0, 0]] * len(settings), form.device)

    cutoffs = form.kernels.find_cutoffs(logits, form.ints(range(len(settings))), state)

    on_cpu = state_for(settings, [[0, 0]] * len(settings))
    expected = plain.find_cutoffs(logits.cpu(), torch.arange(len(settings)), on_cpu)
    kept, wanted = ((logits.cpu() >= each.cpu()[:, None]).sum(1) for each in (cutoffs, expected))
    assert kept[:4].tolist() == wanted[:4].tolist() == [4, 3, 4, 1]
    assert abs(kept[4] - wanted[4]) <= 1  # of thousands, whose sum is rounded


@each_form()
def test_log_totals_turn_logits_into_log_probabilities(form):
    logits = form.random(3, 20_011, scale=30)[:, :20_000]
    logits[1, 5:] = logits[2, :19_000] = -torch.inf

    tops, rests = form.kernels.log_totals(logits)

    exact = logits.double().log_softmax(1).float()
    torch.testing.assert_close(logits - tops - rests, exact, atol=1e-6, rtol=1e-6)


@each_form()
@pytest.mark.parametrize(
    "setting", [(0.0, 0, 1.0), (1e-4, 0, 1.0), (1.0, 0, 1e-4), (1.0, 0, 0.0), (9.0, 1, 1.0)]
)
def test_extreme_settings_choose_the_best_token(form, setting):
    logits = form.random(2, 2500, scale=3)
    logits[0, 2499] = logits[1, 17] = 20
    state = state_for([setting] * 2, [[1, 2]] * 2, form.device)

    tokens = form.kernels.sample(logits, form.ints([0, 1]), form.ints([3, 4]), state)

    assert tokens.tolist() == [2499, 17]


@each_form(TUNED)
def test_padding_rows_and_nan_logits_leave_valid_tokens(form):
    logits = form.random(2, 2500) * torch.nan
    state = state_for([(1.0, 3, 0.5)] * 2, [[1, 2]] * 2, form.device)

    form.kernels.sample(logits, form.ints([-1, 0]), form.ints([0, 0]), state)

    assert 0 <= state.last_token[0] < 2500
    assert state.last_token[1] == -7
