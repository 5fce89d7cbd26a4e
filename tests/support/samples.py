"""Tensor samples for the tests of codecs: those of a listener, and odd ones."""

import numpy as np
from hypothesis import strategies as st

from tests.support.reports import extra
from trainmon.listener.stats.statistics import describe
from trainmon.reports.limits import MAX_STEP
from trainmon.reports.stats import Histogram, Shard, TensorSample

_COUNTS = st.integers(0, 300) | st.integers(0, MAX_STEP)
_EDGES = st.floats(allow_nan=False, allow_infinity=False).map(lambda edge: edge + 0.0)


@st.composite
def _tensors(draw, name):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    values = random.standard_normal(draw(st.sampled_from([0, 1, 300, 5000])))
    for at, outlier in enumerate(draw(st.sets(st.sampled_from([-1e4, 1e4, np.nan, np.inf])))):
        values[at : at + 1] = outlier
    dtype, scale = draw(st.sampled_from([("f4", 1), ("f4", 1e-35), ("f8", 1e300)]))
    tensor = describe(
        name, (values * scale).astype(dtype), draw(st.sampled_from([0, 1, 4, 32, 300]))
    )
    tensor.ratio, tensor.estimate = draw(st.none() | st.floats()), draw(st.booleans())
    if draw(st.booleans()):
        return tensor
    for field in draw(st.sets(st.sampled_from(["mean", "std", "l2", "min", "max"]))):
        setattr(tensor, field, draw(st.floats()))
    for field in draw(st.sets(st.sampled_from(["positive", "negative", "zero", "nan", "inf"]))):
        setattr(tensor, field, draw(_COUNTS))
    if counts := draw(st.lists(_COUNTS, max_size=4)):
        edges = sorted(draw(_EDGES) for _ in range(len(counts) + 1))
        tensor.histogram = Histogram(edges=edges, counts=counts, sampled=draw(st.booleans()))
    tensor.shard = draw(st.sampled_from([None, Shard(index=1, count=2, parameter_l2=np.inf)]))
    return tensor


@st.composite
def odd_samples(draw):
    tensors = [draw(_tensors(f'"ÿ{at}')) for at in range(draw(st.integers(0, 6)))]
    statistics = [extra("x", head=draw(st.floats()))] * draw(st.booleans())
    return TensorSample(step=draw(_COUNTS), kind="updates", tensors=tensors, extra=statistics)
