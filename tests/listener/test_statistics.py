import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.statistics import assert_statistics
from trainmon.listener.stats import statistics
from trainmon.listener.stats.histogram import histogram
from trainmon.listener.stats.statistics import describe, histograms_of, measure, sample_indexes
from trainmon.listener.tensors.reductions import BatchedReducer
from trainmon.reports.stats import TensorStats


@st.composite
def arrays(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype = draw(st.sampled_from([np.float32, np.float32, np.float64, np.float16]))
    scales = {
        np.float16: [1, 1e3],
        np.float32: [1, 1e-8, 1e-30, 1e30],
        np.float64: [1, 1e-200, 1e200],
    }
    size, offset = (
        draw(st.sampled_from([1, 2, 100, 4097, 70_000])),
        draw(st.sampled_from([0, 0, 50])),
    )
    values = ((rng.standard_normal(size) + offset) * draw(st.sampled_from(scales[dtype]))).astype(
        dtype
    )
    for special in draw(
        st.lists(st.sampled_from([0.0, math.nan, math.inf, -math.inf]), max_size=3)
    ):
        values[1:][rng.random(size - 1) < 0.1] = special
    return values


@pytest.fixture(params=["compiled", "numpy"])
def either_way(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(statistics, "COMPILED", False)
    elif not statistics.COMPILED:
        pytest.skip("a C compiler is missing: `apt install gcc`, and install trainmon again")


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("size", [2, 3, 511, 512, 513, 1025, 1_000_003])
def test_no_element_is_missed_whatever_its_place_or_the_memory_layout(size):
    values = np.random.default_rng(size).uniform(0.1, 0.3, size).astype(np.float32)
    unaligned = np.frombuffer(b" " + values.tobytes(), np.float32, offset=1)
    for view in (values, values[::-1], values[::2], values[1:], unaligned, values.astype(">f4")):
        assert_statistics(dict(describe("t", view)), view)
    for place, odd in itertools.product((0, size // 2, -1), (-9, 9, 0, math.nan, -math.inf)):
        changed = values.copy()
        changed[place] = odd
        assert_statistics(dict(describe("t", changed)), changed)


@pytest.mark.usefixtures("either_way")
@given(arrays())
def test_statistics_agree_with_float64(values):
    stats = describe("t", values)
    assert_statistics(dict(stats), values)
    assert TensorStats.model_validate_json(stats.model_dump_json()) == stats
    if not stats.histogram.sampled:
        expected, _ = np.histogram(values[np.isfinite(values)].astype(float), stats.histogram.edges)
        assert stats.histogram.counts == expected.tolist()


@given(arrays(), st.floats(0, 1))
def test_shards_merge_into_the_whole(values, share):
    first, second = np.split(values, [int(share * len(values))])
    assert_statistics(dict((measure(first) + measure(second)).to_stats("t", 8)), values)


@settings(max_examples=60)
@given(arrays())
def test_the_device_path_agrees_too(values):
    stats = BatchedReducer().read([torch.from_numpy(values)])[0]().to_stats("t", 8)
    assert_statistics(dict(stats), values, rel=1e-4)


@pytest.mark.usefixtures("either_way")
def test_a_small_spread_around_one_is_not_lost_to_rounding():
    values = (1 + 1e-5 * np.random.default_rng(0).standard_normal(200_000)).astype(np.float32)
    assert_statistics(dict(describe("t", values)), values)


@pytest.mark.parametrize(
    ("values", "counts", "binned"),
    [([math.nan] * 2, (2, 0), 0), ([1, math.nan, math.inf], (1, 1), 1), ([], (0, 0), 0)],
)
def test_non_finite_and_empty_tensors_are_counted_apart(values, counts, binned):
    with np.errstate(all="raise"):
        stats = describe("t", np.array(values, np.float32))
    assert (stats.nan, stats.inf) == counts
    assert (sum(stats.histogram.counts) if stats.histogram else 0) == binned


@pytest.mark.parametrize(
    "values",
    [
        np.float32([-3e38, 3e38]),
        np.float32([1e-40, 2e-40]),
        np.float64([-1e308, 1e308]),
        np.float64([0, 5e-324]),
    ],
)
def test_extreme_values_give_finite_edges_and_moments(values):
    stats = describe("t", values)
    assert sum(stats.histogram.counts) == 2
    assert np.isfinite([*stats.histogram.edges, stats.std, stats.l2]).all()
    assert TensorStats.model_validate_json(stats.model_dump_json()) == stats


@pytest.mark.parametrize("values", [[0.0] * 8, [0.5], [1e16]])
def test_a_constant_tensor_is_one_visible_bar(values):
    stats = describe("t", np.float32(values))
    low, high = stats.histogram.edges
    assert low < values[0] < high
    assert (stats.histogram.counts, stats.std) == ([len(values)], 0)


def test_an_outlier_does_not_hide_the_bulk():
    values = np.append(np.random.default_rng(0).normal(1e-6, 1e-7, 1000), 1e6)
    stats = describe("t", values, bins=32)
    assert len(stats.histogram.counts) == 32
    assert max(stats.histogram.counts) < 150
    assert stats.max == stats.histogram.edges[-1] == 1e6


def test_the_sample_does_not_fall_in_step_with_rows():
    columns = sample_indexes(4096 * 512) % 512
    assert np.bincount(columns, minlength=512).min() >= 6


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("bins", [1, 7, 32, 512])
@pytest.mark.parametrize(
    ("low", "high"), [(-3, 6), (0, 0.1), (1, 1.0001), (-1e-28, 2e-28), (-1e29, 3e28), (5e3, 5.1e3)]
)
def test_values_beside_an_edge_are_counted_on_their_side_of_it(bins, low, high):
    edges = np.linspace(low, high, bins + 1).astype(np.float32)
    beside = [np.nextafter(edges, np.float32(side)) for side in (-np.inf, np.inf)]
    spread = np.random.default_rng(bins).uniform(low, high, 2000).astype(np.float32)
    finite = np.concatenate([edges, *beside, spread])
    found = describe("t", np.append(finite, np.float32([np.nan, np.inf, -np.inf])), bins).histogram
    assert found.counts == np.histogram(finite.astype(float), found.edges)[0].tolist()


@given(arrays())
def test_rounded_figures_have_the_precision_of_float32_and_the_range_of_float64(values):
    measured = measure(values)
    exact, rounded = (measured.named("t", None, 1e-60 / 3, rounded=on) for on in (False, True))
    if values.dtype == np.float64:
        assert rounded == exact
        return
    for name in ("mean", "std", "mean_magnitude", "l2", "ratio"):
        fraction, exponent = math.frexp(getattr(exact, name))
        assert getattr(rounded, name) == math.ldexp(float(np.float32(fraction)), exponent)
    assert rounded.min == exact.min <= rounded.mean <= rounded.max == exact.max


@settings(max_examples=60)
@given(st.lists(arrays(), min_size=1, max_size=3), st.sampled_from([1, 3, 10, 32]), st.data())
def test_counting_tensors_together_changes_no_histogram(drawn, bins, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    on_edges, heavy = np.arange(-30, 61) / 10, rng.standard_t(2, 3000)
    tensors = data.draw(st.permutations([*drawn, on_edges, heavy])) * 4
    measured = [measure(values) for values in tensors]
    assert histograms_of(measured, bins) == [
        histogram(each.sample, each.min, each.max, bins, sampled=len(each.sample) < each.size)
        for each in measured
    ]
