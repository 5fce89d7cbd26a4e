"""Blocks with different statistics and layouts must mix in one run."""

import json
import math
import random
import struct

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from sqlalchemy import select, update

from tests.support.reports import Writer, extra, tensor
from tests.support.samples import odd_samples
from trainmon.listener.stats.statistics import describe
from trainmon.reports import limits
from trainmon.reports.lifecycle import NoticeReport
from trainmon.reports.stats import Shard, TensorSample
from trainmon.storage import schema
from trainmon.storage.database import Database
from trainmon.storage.errors import LimitError, NewerFormatError, NotFoundError
from trainmon.storage.tensors import layout
from trainmon.storage.tensors.blocks import Block
from trainmon.storage.views import StatisticQuery, TensorQuery

NAMES = ("a", "bb", "ccc", "attention")
STATISTICS = ("entropy", "kurtosis", "x" * limits.STATISTIC_NAME_LENGTH)
# Step, time and attempt are the last three fields.
RELEASED_RECORD = struct.Struct("<6d5q?d?h?i3q")


def released_block(raw):
    """Packs records as the first release did, with none of today's code."""
    planes = b"".join(raw[at :: RELEASED_RECORD.size] for at in range(RELEASED_RECORD.size))
    return zstandard.compress(planes, 1)


def test_a_block_without_a_header_is_read_in_the_released_layout():
    row = (*np.arange(6.0), *range(10, 15), True, 0.25, True, 3, False, 7, 100, 200, 1)
    records = layout.decode_records(released_block(RELEASED_RECORD.pack(*row) * 2))
    assert records.tolist() == [row, row]
    assert (records["l2"][0], records["zero"][0], records["step"][0]) == (3, 12, 100)
    assert layout.decode_records(b"\2\0" + released_block(records.tobytes())).tolist() == [row, row]


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.lists(st.lists(st.sampled_from(STATISTICS), unique=True), min_size=1, max_size=4),
    st.sampled_from([0, 1, 5, 1024]),
)
def test_any_bits_survive_encoding_and_joining(seed, layouts, count):
    generator, pieces = np.random.default_rng(seed), []
    for names in layouts:
        dtype = layout.record_type(tuple(names))
        pieces.append(np.frombuffer(generator.bytes(count * dtype.itemsize), dtype).copy())
        for field in (field for field in dtype.names if dtype[field].kind == "b"):
            pieces[-1][field] = generator.random(count) < 0.5
    decoded = [layout.decode_records(layout.encode_records(piece)) for piece in pieces]
    blob = layout.encode_records(layout.join_records(decoded))
    joined = layout.decode_records(blob)
    assert set(layout.extra_names(joined)) == {name for names in layouts for name in names}
    for field in joined.dtype.names:
        absent = bytes(count * joined.dtype[field].itemsize)
        expected = b"".join(
            p[field].tobytes() if field in p.dtype.names else absent for p in pieces
        )
        assert joined[field].tobytes() == expected
        assert layout.decode_records(blob, [field, "unknown"]).tobytes() == expected


@settings(max_examples=60, derandomize=True)
@given(odd_samples())
def test_any_tensors_and_histograms_come_back_bit_for_bit(sample):
    names = {name: at for at, name in enumerate(sample.names())}
    stored = Block.of(sample, names, time=5, attempt=6).encode()
    block = Block.decode(**stored)
    histograms = [each.histogram for each in sample.tensors if each.histogram]
    edges = [edge for each in histograms for edge in each.edges]
    assert block.edges.tobytes() == struct.pack(f"<{len(edges)}d", *edges)
    assert block.counts.tolist() == [count for each in histograms for count in each.counts]
    for name in ("mean", "std", "l2", "min", "max", "positive", "negative", "zero", "nan"):
        found = block.records[name][: len(sample.tensors)].tolist()
        assert repr(found) == repr([getattr(each, name) for each in sample.tensors])


@pytest.mark.parametrize("column", ["stats", "histograms"])
def test_damage_inside_a_frame_is_a_value_error_or_harmless(column):
    draw = random.Random(0)
    tensors = [describe(f"t{n}", np.random.default_rng(n).standard_t(n, 99)) for n in (1, 9, 20)]
    sample = TensorSample(step=0, kind="updates", tensors=tensors)
    stored = Block.of(sample, {each.name: at for at, each in enumerate(tensors)}).encode()
    head, frame = stored[column].split(zstandard.FRAME_HEADER, 1)
    content, refused = zstandard.decompress(zstandard.FRAME_HEADER + frame), 0
    for at in range(len(content)):
        for changed in (content[:at], content[:at] + draw.randbytes(1) + content[at + 1 :]):
            try:
                Block.decode(**stored | {column: head + zstandard.compress(changed)})
            except ValueError:
                refused += 1
            else:
                assert len(changed) == len(content)
    assert refused > len(content)


@pytest.mark.parametrize("header", [b"", b"\2", b"\1\0", b"\2\1\xff", b"\2\2\1a\1a", b"\2\1\1\xff"])
def test_a_damaged_header_is_an_error(header):
    with pytest.raises(ValueError, match="damaged"):
        layout.decode_records(header + released_block(b"") if len(header) > 1 else header)


def test_a_sample_without_extra_statistics_has_the_released_json():
    sample = TensorSample(step=0, kind="updates", tensors=[tensor("a", 1)])
    assert set(json.loads(sample.model_dump_json())) == {"step", "kind", "tensors"}
    for name in ("mean", "spread", "Upper", "a.b", "x" * 41):
        with pytest.raises(ValidationError):
            extra(name)


def edit_blocks(url, change, where=True):
    database = Database(url)
    with database.write() as connection:
        table = schema.samples
        for key, blob in connection.execute(select(table.c.key, table.c.stats).where(where)).all():
            connection.execute(update(table).where(table.c.key == key).values(stats=change(blob)))
    database.close()


def check(store, run, expected):
    """``expected`` holds values by statistic, tensor and step."""
    for name in NAMES:
        history = store.tensors.history(run, TensorQuery(kind="activations", name=name))
        found = {key: dict(zip(s.steps, s.values, strict=True)) for key, s in history.extra.items()}
        found["mean"] = dict(zip(history.steps, history.mean, strict=True))
        assert found == {key: expected[key][name] for key in expected}
        edges = store.tensors.histograms(run, TensorQuery(kind="activations", name=name)).edges
        assert [each[0] for each in edges] == history.mean
    for key, values in expected.items():
        grid = store.tensors.grid(run, StatisticQuery(kind="activations", statistic=key))
        assert grid.values == [[values[n].get(step) for step in grid.steps] for n in grid.names]
    shares = store.tensors.grid(run, StatisticQuery(kind="activations", statistic="zero"))
    assert set(shares.names) == set(NAMES) - {"attention"}  # It has only extra statistics.
    again = {key: {name: {} for name in NAMES} for key in expected}
    for sample in store.tensors.samples(run, 0, "activations"):
        columns = {each.name: each.values for each in sample.extra}
        for key, values in (columns | {"mean": {t.name: t.mean for t in sample.tensors}}).items():
            for name, value in values.items():
                again[key][name][sample.step] = value
    assert again == expected


def test_statistics_that_come_and_go_are_folded_read_and_archived(store, post, database):
    draw, writer = random.Random(0), Writer()
    expected = {key: {name: {} for name in NAMES} for key in ("mean", *STATISTICS)}
    post(writer.start())
    for step in range(50):
        means = {name: draw.random() for name in NAMES[:3] if draw.random() < 0.8}
        columns = {
            key: {name: draw.choice([0.0, draw.random()]) for name in draw.sample(NAMES, 2)}
            for key in draw.sample(STATISTICS, draw.randrange(4) if step >= 5 else 0)
        }
        statistics = [extra(key, **values) for key, values in columns.items()]
        # A statistic may come in a later report than the tensors of its step.
        post(writer.sample(step, "activations", statistics[1:], **means))
        post(writer.sample(step, "activations", statistics[:1]))
        for key, values in (columns | {"mean": means}).items():
            for name, value in values.items():
                expected[key][name][step] = value
        if step == 4:
            edit_blocks(
                database, lambda blob: released_block(layout.decode_records(blob).tobytes())
            )
    check(store, writer.run, expected)
    listed = store.tensors.statistics(writer.run)
    lines = list(store.transfer.dump(writer.run))
    store.runs.delete(writer.run)
    store.transfer.restore(lines)
    post(writer.end())
    while store.upkeep.fold():
        pass
    check(store, writer.run, expected)
    assert store.tensors.statistics(writer.run) == listed
    assert {each.name for each in listed.activations if each.tensors} == set(STATISTICS)
    with pytest.raises(NotFoundError, match="no statistic 'entropy', only std, mean"):
        store.tensors.grid(writer.run, StatisticQuery(kind="gradients", statistic="entropy"))


def test_a_resume_supersedes_extra_statistics_that_it_no_longer_reports(store, post):
    first = Writer()
    second = Writer(first.run, now=2000)
    post(first.start(), *(first.sample(at, extra=[extra("x", a=at)], a=0) for at in range(4)))
    post(second.start(), second.sample(2, a=1))
    query = TensorQuery(kind="parameters", name="a")
    assert store.tensors.history(first.run, query).extra["x"].steps == [0, 1]
    query.superseded = True
    assert store.tensors.history(first.run, query).extra["x"].values == [0, 1, 2, 3]


def test_a_newer_layout_is_a_clear_error_and_does_not_stop_ingest(start_server, data_dir):
    server, writer = start_server(), Writer()
    server.post(writer.sample(0, a=1))
    edit_blocks(f"sqlite:///{data_dir}/trainmon.db", lambda blob: b"\4" + blob[1:])
    server.post(*(writer.sample(step, a=1) for step in range(1, 40)))
    reply = server.api.get(f"runs/{writer.run}/tensors?kind=parameters&name=a")
    assert reply.status_code == 501
    assert "in layout 4" in reply.json()["detail"]
    query = {"kind": "parameters", "statistic": "mean", "start": 1}
    assert server.get(f"runs/{writer.run}/tensors/grid", **query)["values"] == [[1] * 39]
    with pytest.raises(NewerFormatError, match="upgrade trainmon"):
        Block.decode(b"\4\0")


def test_statistics_past_the_limit_are_left_out_with_a_notice(store, post):
    writer = Writer()
    many = [extra(f"s{index}", a=index) for index in range(limits.STATISTICS + 1)]
    with pytest.raises(LimitError, match="32 extra statistics"):
        post(writer.sample(0, extra=many, a=1))
    assert "'s32'" in post(writer.sample(0, extra=many, a=1), stream="s").left_out
    assert post(writer.sample(1, extra=many[:1], a=2)).left_out is None
    history = store.tensors.history(writer.run, TensorQuery(kind="parameters", name="a"))
    assert (history.mean, list(history.extra)) == ([1, 2], [each.name for each in many[:-1]])
    assert "extra statistics" in store.documents.latest(writer.run, NoticeReport).message


def test_shards_merge_by_the_declared_rule_or_leave_a_gap(store, post):
    run, rules = Writer().run, ("sum", "mean", "min", "max", "l2", "newer", None)
    # The last shard is empty, and so has no values.
    for worker, (value, finite) in enumerate([(3, 1), (4, 3), (None, 0)]):
        values = {} if value is None else {"w": value}
        statistics = [extra(f"by_{rule}".lower(), rule, **values) for rule in rules]
        statistics += [extra("partial", "sum", **(values if worker else {}))]
        statistics += [extra("whole", attention=worker)]
        report = Writer(run, worker=worker).sample(0, extra=statistics, w=1)
        [shard] = report.samples[0].tensors
        shard.shard, shard.positive, shard.zero = Shard(index=worker, count=3), finite, 0
        post(report)
    found = store.tensors.history(run, TensorQuery(kind="parameters", name="w")).extra
    expected = {"sum": 7, "mean": 3.75, "min": 3, "max": 4, "l2": math.hypot(3, 4)}
    assert {name: series.values for name, series in found.items()} == {
        f"by_{rule}": [value] for rule, value in expected.items()
    }
    own = store.tensors.history(run, TensorQuery(kind="parameters", name="attention", worker=1))
    assert own.extra["whole"].values == [1]
