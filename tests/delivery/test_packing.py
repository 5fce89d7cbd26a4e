"""Samples are packed in the journal and on the way, and arrive as they were."""

import json
import random
from functools import partial

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.journals import journals, sync, write_journal
from tests.support.reports import Writer
from tests.support.samples import odd_samples
from trainmon import StatsListener, StatsUpdateConfiguration
from trainmon.listener.delivery.batch_sender import BatchSender
from trainmon.listener.delivery.journal.stream import Stream
from trainmon.listener.delivery.transport import post_batch
from trainmon.reports import limits
from trainmon.reports.packing import fenced, has_packed, is_packed, pack, unpack
from trainmon.reports.stats import StatsReport


@settings(max_examples=60, derandomize=True)
@given(st.lists(odd_samples(), max_size=3))
def test_a_packed_report_unpacks_to_its_own_json(samples):
    report = StatsReport(run="r", samples=samples, system={"odd": np.nan})
    packed = pack(report)
    assert is_packed(packed) and b"\xff" not in packed
    assert unpack(packed) == report.model_dump_json().encode()


def test_a_report_that_is_too_large_to_pack_stays_json():
    report = Writer().sample(0, **{f"{at:1000}": 1.0 for at in range(40)})
    assert pack(report) == report.model_dump_json().encode()


def repacked(content):
    frame = zstandard.compress(content)
    return b"\1" + frame.replace(b"\xfe", b"\xfe\0").replace(b"\xff", b"\xfe\1")


def test_damage_is_a_value_error_or_gives_json():
    draw, packed = random.Random(0), pack(Writer().sample(0, a=1.0, weight=2.0))
    content = zstandard.decompress(
        packed[1:].replace(b"\xfe\1", b"\xff").replace(b"\xfe\0", b"\xfe")
    )
    damaged = [packed[:at] for at in range(1, len(packed))] + [repacked(bytes(1 << 20))]
    for payload in damaged:
        with pytest.raises(ValueError, match="a packed sample is damaged"):
            unpack(payload)
    for at in range(len(content)):
        for changed in (content[:at], content[:at] + draw.randbytes(1) + content[at + 1 :]):
            try:
                text = unpack(repacked(changed))
            except ValueError as error:
                assert "a packed sample is damaged" in str(error)
            else:
                assert isinstance(json.loads(text), dict)


def test_a_listeners_samples_travel_packed_once_the_server_has_offered_it(data_dir, server):
    weights = np.random.default_rng(0).standard_normal((3, 500)).astype(np.float32)
    updates = StatsUpdateConfiguration(reporting_frequency=1)
    with StatsListener(updates=updates) as listener:
        for each in weights:
            listener.step(1.0, parameters={"w": each})
    (path,) = journals(data_dir)
    bodies = []

    def post(body):
        bodies.append(body)
        return post_batch(server.api, body)

    list(BatchSender(post, batch_bytes=1).deliver_all(Stream.open(path), 5))
    assert sum(map(has_packed, bodies)) == 3 and not has_packed(bodies[0])
    query = {"kind": "parameters", "name": "w"}
    found = server.get(f"runs/{listener.run_id}/tensors", **query)
    assert found["max"] == weights.max(axis=1).tolist()
    assert found["std"] == pytest.approx(weights.astype(float).std(axis=1), rel=1e-6)
    assert found["std"] == np.float32(found["std"]).tolist()
    found = server.get(f"runs/{listener.run_id}/histograms", **query)
    for values, edges, counts in zip(weights, found["edges"], found["counts"], strict=True):
        assert counts == np.histogram(values.astype(float), edges)[0].tolist()


def test_a_damaged_sample_is_set_aside_and_the_others_arrive(data_dir, server, caplog):
    writer = Writer()
    payloads = [pack(writer.sample(step, w=1.0)) for step in range(3)]
    payloads[1] = payloads[1][:-5]
    journal = write_journal(data_dir, [writer.start().model_dump(mode="json")], payloads)
    sender = BatchSender(partial(post_batch, server.api), batch_bytes=1)
    list(sender.deliver_all(Stream.open(journal.path), 5))
    found = server.get(f"runs/{writer.run}/tensors", kind="parameters", name="w")
    assert (found["steps"], sender.refused) == ([0, 2], 1)
    assert "a packed sample is damaged" in sync(data_dir, server.url).output + caplog.text


def test_packing_does_not_get_round_the_limit_on_a_body(server):
    report = Writer().sample(0, **{f"{at:1000}": 1.0 for at in range(12)})
    copies = limits.BODY_BYTES // len(report.model_dump_json()) + 1
    body = b'{"reports":[%b]}' % b",".join([fenced(pack(report))] * copies)
    assert has_packed(body) and len(body) < limits.BODY_BYTES // 2
    assert server.api.post("reports", content=body).status_code == 413
    reply = server.api.post("reports", content=body[:100])
    assert (reply.status_code, "damaged" in reply.text) == (422, True)
