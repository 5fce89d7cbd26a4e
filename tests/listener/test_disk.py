"""Samples become rarer as a run grows old, unless their frequency is fixed."""

from itertools import pairwise

import numpy as np
import pytest

from trainmon import StatsListener, StatsUpdateConfiguration
from trainmon.listener.core import budget, disk


def test_the_stride_doubles_each_time_the_samples_have_filled_their_share():
    size = disk.BYTES_A_STRIDE // 100
    sampled = [at for at in range(31_001) if at % disk.least_stride(at, size) == 0]
    gaps = [after - before for before, after in pairwise(sampled)]
    assert gaps == sorted(gaps)
    for stride in (10, 20, 40, 80, 160):
        assert gaps.count(stride) == pytest.approx(100, abs=1)
    assert disk.least_stride(10**9, 0) == 10


@pytest.mark.parametrize(("frequency", "last_gap"), [(None, 40), (10, 10)])
def test_a_listener_follows_the_rule_unless_its_frequency_is_fixed(
    monkeypatch, frequency, last_gap
):
    # Four samples of one tensor with 32 bins fill it.
    monkeypatch.setattr(disk, "BYTES_A_STRIDE", 400)
    monkeypatch.setattr(budget, "OPENING_SECONDS", 1000.0)
    updates, sampled = StatsUpdateConfiguration(reporting_frequency=frequency), []
    with StatsListener(updates=updates) as listener:
        for step in range(250):
            sampled += [step] * listener.sampling
            listener.step(1.0, parameters={"w": np.arange(100.0)})
            if step == 0:
                listener.flush(0.5)
    assert sampled[:4] == [0, 10, 20, 30]
    assert sampled[-1] - sampled[-2] == last_gap
