"""The budget's decisions, on a simulated clock with known costs."""

from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError

from trainmon import StatsUpdateConfiguration
from trainmon.listener.base.totals import Totals
from trainmon.listener.core import budget
from trainmon.listener.core.thinning import FIRST_DETAILED


class Simulation:
    """Costs are in seconds. ``background`` is a share of the time."""

    def __init__(self, monkeypatch, share=0.01, light=1e-5, detailed=5e-4, sample=5e-3, other=0.0):
        self.now, self.totals, self.kinds = 0.0, Totals(), []
        self.costs, self.background = (detailed, light, sample), other
        monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: self.now))
        self.budget = budget.Budget(None, share, self.totals)
        self.budget.thinning.is_possible = lambda: True

    def run(self, steps, seconds):
        """Returns the share of this stretch that went to the listener, and its light flags."""
        plan, totals, began, cost = self.budget, self.totals, self.now, self.totals.cost
        for step in np.broadcast_to(seconds, steps).tolist():
            self.kinds.append((plan.light, plan.sampled))
            spent = self.costs[2 if plan.sampled else plan.light]
            plan.charge(spent * plan.sampled)
            totals.listener_time += spent
            self.now += step + spent
            totals.background_time["all"] = self.background * self.now
            plan.advance(step + spent)
        light = np.array([light for light, _ in self.kinds[-steps:]])
        return (totals.cost - cost) / (self.now - began), light


@pytest.mark.parametrize("seed", range(12))
def test_all_costs_together_settle_within_the_budget_and_use_it(monkeypatch, seed):
    random = np.random.default_rng(seed)
    share, step = random.choice([0.005, 0.01, 0.03]), random.uniform(0.002, 0.03)
    floor = random.uniform(0, 0.3) * share
    costs = {"detailed": step * share * random.uniform(2, 10), "sample": random.uniform(0.01, 0.1)}
    simulation = Simulation(monkeypatch, share, light=floor * step, other=floor, **costs)
    simulation.run(60_000, step)
    cost, light = simulation.run(60_000, step)
    assert 0.5 * share < cost < 1.1 * share
    assert 0.5 < light.mean() < 1
    assert not any(light and sampled for light, sampled in simulation.kinds)


def test_what_the_background_threads_spend_makes_samples_rarer(monkeypatch):
    strides = []
    for other in (0.0, 0.008):
        simulation = Simulation(monkeypatch, sample=0.1, other=other)
        simulation.run(5000, 0.5)
        strides.append(simulation.budget.stride)
    # A sample of 0.1 s needs 23 steps of 0.9%, and 200 steps of the 0.1% that are always left.
    assert strides == [40, 320]


@pytest.mark.parametrize("seconds", [0.05, 0.3, [0.03, 0.07] * 2000])
def test_long_steps_keep_every_figure_whatever_that_costs(monkeypatch, seconds):
    cost, light = Simulation(monkeypatch, share=0.001, detailed=0.005).run(4000, seconds)
    assert cost > 0.01
    assert not light.any()


def test_short_steps_keep_every_figure_at_first_and_while_the_budget_allows(monkeypatch):
    _, light = Simulation(monkeypatch, share=0.0001).run(3000, 0.005)
    assert not light[:FIRST_DETAILED].any()
    assert light[FIRST_DETAILED:].mean() > 0.9
    _, light = Simulation(monkeypatch, share=0.2).run(30_000, 0.005)
    assert not light.any()


def test_figures_come_back_at_once_when_steps_grow_long(monkeypatch):
    simulation = Simulation(monkeypatch, share=0.001)
    assert simulation.run(5000, 0.005)[1][-1000:].mean() > 0.9
    assert not simulation.run(50, 0.06)[1][1:].any()
    assert simulation.budget.thinning.gap == 1


def test_detailed_steps_meet_every_phase_of_a_short_cycle(monkeypatch):
    simulation = Simulation(monkeypatch, sample=5.0)
    simulation.run(20_000, 0.005)
    detailed = np.flatnonzero(~simulation.run(20_000, 0.005)[1])
    for period in (2, 3, 4, 5, 8, 16):
        assert np.bincount(detailed % period, minlength=period).min() > len(detailed) / period / 2


def test_periodic_jobs_pause_only_once_the_budget_is_spent(monkeypatch):
    simulation = Simulation(monkeypatch)
    simulation.run(100, 0.005)
    assert simulation.budget.pause_after(0.001) == 0
    simulation.totals.listener_time += 10
    assert simulation.budget.pause_after(0.001) == pytest.approx(2)


@pytest.mark.parametrize("share", [0, -0.1, 5, float("nan")])
def test_a_budget_that_is_no_share_is_refused(share):
    with pytest.raises(ValidationError, match="budget"):
        StatsUpdateConfiguration(budget=share)
