"""Ordinary, sampled and audited iterations, and what an ordinary one may cost."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from trainmon import StatsUpdateConfiguration
from trainmon.listener.core.budget import FIRST_AUDITS, Budget
from trainmon.listener.tensors import measure


def calls_in(function):
    """Counts the Python functions that this thread enters."""
    calls = Counter()

    def count(frame, event, _):
        if event == "call":
            calls[frame.f_code.co_filename, frame.f_code.co_qualname] += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def calls_in_an_ordinary(step):
    """The least of four steps. A garbage collection, or work that a clock has made due, can fall
    into any one of them."""
    return min((calls_in(step) for _ in range(4)), key=Counter.total)


def make_step(layers, listen=None, *, clips=False):
    blocks = [part for _ in range(layers) for part in (nn.Linear(8, 8), nn.ReLU())]
    model = nn.Sequential(*blocks, nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=clips)
    rarely = StatsUpdateConfiguration(reporting_frequency=1000)
    listener = listen and listen(model, optimizer, updates=rarely)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.randn(12, 8)), torch.randint(3, (12,)))
        scaler.scale(loss).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        if listener:
            listener.step(loss)

    for _ in range(135):
        step()
    return step


@pytest.mark.parametrize(("layers", "clips"), [(3, False), (12, False), (12, True)])
def test_an_ordinary_step_adds_under_65_python_calls(listen, layers, clips):
    if measure._norms is None:
        pytest.skip("Installed without a C compiler")
    added = calls_in_an_ordinary(make_step(layers, listen, clips=clips))
    added -= calls_in(make_step(layers, clips=clips))
    listing = "\n".join(f"{n} {name}" for name, n in added.items())
    in_torch = sum(n for (file, _), n in added.items() if file.startswith(torch.__path__[0]))
    assert 10 < added.total() - in_torch < 65, listing
    assert in_torch < 10, listing


def kinds(budget, iterations):
    for _ in range(iterations):
        yield budget.sampled, budget.audited
        budget.advance()


def test_audits_come_first_and_then_ever_more_rarely_on_samples():
    sampled, audited = map(np.flatnonzero, zip(*kinds(Budget(10), 3000), strict=True))
    assert sampled.tolist() == list(range(0, 3000, 10))
    assert audited[:3].tolist() == [0, 1, 2]
    assert set(audited[3:]) < set(sampled)
    assert np.diff(audited[3:]).tolist() == [80, 160, 320, 640, 640, 640]


def test_samples_thin_out_and_go_on_however_much_the_first_one_cost():
    budget = Budget(None)
    budget.charge(100)
    sampled = []
    for step, (sample, _) in enumerate(kinds(budget, 400)):
        if sample:
            budget.charge(100)
            sampled.append(step)
    assert sampled == [0, 10, 20, 40, 80, 160, 320]


@pytest.mark.parametrize(("cost", "expected"), [(0, True), (0.5, False)])
def test_a_spent_budget_has_no_room_for_looks_between_audits(cost, expected):
    budget = Budget(None)
    for sampled, _ in kinds(budget, 100):
        budget.charge(cost * sampled)
    assert (budget.look_gap == 0) == expected


def test_time_that_audits_spend_makes_both_samples_and_audits_rarer():
    def counts(cost):
        budget, found = Budget(None), np.zeros(2, int)
        for sampled, audited in kinds(budget, 3000):
            budget.charge(cost if sampled or audited else 0)
            found += sampled, audited
        return found - (1, FIRST_AUDITS)  # These come whatever they cost.

    assert (counts(0.5) < counts(0) / 2 + 1).all()


@pytest.mark.parametrize("compiled", [True, False])
def test_gradient_norms_agree_with_float64_in_any_layout_and_scale(compiled, monkeypatch):
    if not compiled:
        monkeypatch.setattr(measure, "_norms", None)
    random = np.random.default_rng(0)
    for _ in range(150):
        shape = random.integers(1, 24, size=random.integers(0, 4)).tolist()
        tensor = torch.randn(shape) * 10.0 ** int(random.integers(-30, 30))
        tensor = tensor.permute(random.permutation(len(shape)).tolist())
        views = [tensor, tensor[None].expand(2, *tensor.shape), tensor.flatten()[1:]]
        for view in [*views, tensor.flatten()[::2], tensor.double(), tensor.bfloat16()]:
            expected = np.linalg.norm(view.double().numpy().ravel())
            assert measure.gradient_norms([view]) == pytest.approx([expected], rel=1e-5, abs=0)
    odd = [torch.tensor([1.0] * 70 + [value]) for value in (np.nan, np.inf, -np.inf)]
    odd += [torch.zeros(5000), torch.empty(0)]
    np.testing.assert_array_equal(measure.gradient_norms(odd), [np.nan, np.inf, np.inf, 0, 0])


def test_while_the_budget_is_spent_looks_are_a_second_apart(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    budget = Budget(None)
    budget.charge(100)
    for _ in range(3000):
        now[0] += 1 / 64
        budget.charge(budget.sampled * 1e-9)
        budget.advance()
    assert budget.look_gap in (64, 65)
