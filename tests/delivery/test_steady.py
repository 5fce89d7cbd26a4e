"""Steady rows are journaled by compiled code, and come out as any others do."""

import json
import math
import random
import signal
import struct
import threading
import time
from collections import deque
from functools import partial

import pytest

import trainmon
from tests.support import wait_for
from tests.support.reports import new_id
from tests.support.scripts import run_command, run_script
from trainmon.listener.delivery import _steady
from trainmon.listener.delivery.journal import records
from trainmon.listener.delivery.report_writer import ReportWriter
from trainmon.reports.stats import StatsReport

ENVELOPE = {"run": "r", "worker": 3, "attempt": "a"}
UNTIL_A_FLOW = """
listener, step = trainmon.StatsListener(), 0
queue = listener._session._background._queue

def log():
    global step
    listener.log({"loss": float(step)})
    step += 1

while not queue.flow:
    log()
    time.sleep(0.002)
"""


def journaled(folder, names, entries):
    """The records that a flow writes, and how many of the entries it has taken."""
    queue, pieces = deque(), ReportWriter(None, ENVELOPE, None).pieces(names)
    flow = _steady.Flow(queue, names, pieces, 0, 1e9)
    flow.number = 7
    for entry in entries:
        queue.append(entry)
        flow.follow()
    flow.end()
    with (folder / "segment").open("wb") as file:
        taken, size, failed = flow.journal(file.fileno(), None, 0, 0)
    data = (folder / "segment").read_bytes()
    assert (size, failed) == (len(data), False)
    return [record for record, _ in records.scan(data)], taken


@pytest.mark.parametrize("seed", range(20))
def test_a_record_gives_back_every_bit(tmp_path, seed):
    rng = random.Random(seed)

    def number():
        (any_bits,) = struct.unpack("d", rng.randbytes(8))
        usual = [rng.random(), 0.0, 3.0, -7, 2**60 + 1, 5e-324, -1.7976931348623157e308]
        return rng.choice([*usual, any_bits] if math.isfinite(any_bits) else usual)

    names = tuple(rng.sample(["loss", 'a "b"\\', "损失", "x/y\n", "%s"], rng.randint(1, 5)))
    steps = sorted(rng.sample(range(1, 2**53), rng.randint(1, 300)))
    entries = [(step, rng.uniform(0, 1e6), {name: number() for name in names}) for step in steps]
    (record,), taken = journaled(tmp_path, names, entries)
    report = StatsReport.model_validate_json(record.payload)
    (table,) = report.scalars
    assert (record.number, taken, table.steps) == (7, len(entries), steps)
    assert json.loads(record.payload).items() >= ENVELOPE.items()
    assert table.times == [1e9 + clock for _, clock, _ in entries]
    assert report.time == table.times[-1]
    assert table.values == {name: [float(row[name]) for *_, row in entries] for name in names}


@pytest.mark.parametrize(
    "odd",
    [
        *((3, 0.0, {"a": 1.0, "b": value}) for value in (math.nan, -math.inf, -0.0, 10**400, "1")),
        *((3, 0.0, row) for row in ({"b": 1, "a": 1}, {"a": 1}, {"a": 1, 2: 1}, {"a": 1, "c": 1})),
        *((step, 0.0, {"a": 1, "b": 1}) for step in (2, 1, 2**70)),
        object(),
    ],
)
def test_a_flow_takes_nothing_from_the_first_odd_entry_on(tmp_path, odd):
    first, second, last = ((step, 0.0, {"a": 1, "b": 2.0}) for step in (1, 2, 4))
    (record,), taken = journaled(tmp_path, ("a", "b"), [first, second, odd, last])
    assert (taken, json.loads(record.payload)["scalars"][0]["steps"]) == (2, [1, 2])


def test_a_flow_takes_no_more_than_it_has_room_for(tmp_path):
    longest = -1.2345678901234567e-300
    entries = [(2**62 + step, 0.1, {"a": longest}) for step in range(5000)]
    (record,), taken = journaled(tmp_path, ("a",), entries)
    assert 1000 < taken < 5000
    assert json.loads(record.payload)["scalars"][0]["values"] == {"a": [longest] * taken}


def test_every_row_is_stored_once_whatever_ends_the_flows(server, listen):
    listener, rng, flows = listen(), random.Random(0), set()
    queue, losses, others = listener._session._background._queue, [], []
    while len(flows) < 12 or len(losses) < 600:
        step, event = len(losses), rng.random()
        losses.append((step, math.inf if event < 0.005 else rng.random()))
        listener.log({"loss": losses[-1][1]}, step=step)
        if 0.1 < event < 0.11:
            others.append((step, event))
            thread = threading.Thread(target=partial(listener.log, {"other": event}, step=step))
            thread.start()
            thread.join()
        elif 0.2 < event < 0.205:
            listener.log({"text": trainmon.Text("hello")}, step=step)
        elif 0.3 < event < 0.305:
            assert listener.flush(60)
        flows.update(filter(None, [queue.flow]))
        time.sleep(0.002)
    assert listener.flush(60)
    stored = server.points(listener.run_id, "loss", superseded=True)
    assert [(step, float(value)) for step, value in stored] == losses
    assert server.points(listener.run_id, "other", superseded=True) == others


def test_a_flow_is_sent_and_diagnosed_without_a_flush(server, listen):
    listener, step = listen(), 0

    def train_until(condition):
        nonlocal step
        while not condition():
            listener.log({"loss": 1 + 0.01 * (step % 2) + 1.05 ** max(step - rises_at, 0)})
            step += 1
            time.sleep(0.005)

    rises_at = math.inf
    train_until(lambda: step > 200 and listener._session._background._queue.flow)
    rises_at = step
    train_until(lambda: step > rises_at + 200)
    wait_for(lambda: "diverging" in [finding.code for finding in listener.findings])
    wait_for(lambda: server.get(f"runs/{listener.run_id}")["last_step"] == step - 1)


def test_rows_and_the_marker_survive_a_kill_while_native_code_holds_the_gil(server, data_dir):
    run = new_id()
    code = UNTIL_A_FLOW + (
        "import ctypes\n"
        "libc = ctypes.PyDLL(None)  # Its calls keep the interpreter lock.\n"
        "sys.setswitchinterval(100)\n"
        "time.sleep(0.02)\n"
        "while queue.incoming or not (queue.flow and queue.flow.number and queue.flow.follow()):\n"
        "    log()\n"
        "    time.sleep(0.002)\n"
        "for _ in range(5):\n"
        "    log()\n"
        "count = str(step).encode()\n"
        "libc.write(1, count, len(count))\n"
        "libc.sleep(2)\n"
        "libc.kill(os.getpid(), 9)\n"
    )
    done = run_script(data_dir, code, TRAINMON_RUN_ID=run)
    assert done.returncode == -signal.SIGKILL, done.stderr
    count = int(done.stdout)
    with trainmon.StatsListener(run_id=run) as resumed:
        resumed.log({"loss": count})
    assert run_command(data_dir, "sync", "--url", server.url).returncode == 0
    assert server.points(run, "loss", superseded=True) == [(at, at) for at in range(count + 1)]


def test_a_disk_that_fills_in_the_middle_of_a_flows_record_loses_nothing(server, data_dir):
    run = new_id()
    code = UNTIL_A_FLOW + (
        "import resource\n"
        "segment = listener._session._background._journal._file.name\n"
        "limit = os.path.getsize(segment) + 50\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))\n"
        "for _ in range(100):\n"
        "    log()\n"
        "    time.sleep(0.002)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)\n"
        "print(step)\n"
    )
    done = run_script(data_dir, code, TRAINMON_RUN_ID=run)
    assert done.returncode == 0, done.stderr
    assert run_command(data_dir, "sync", "--url", server.url).returncode == 0
    expected = [(at, at) for at in range(int(done.stdout))]
    assert server.points(run, "loss", superseded=True) == expected
