"""Made-up runs with every kind of report, and what a server must answer about them.

Both are plain data. Nothing here uses trainmon, so no reader has a say in what is expected.
"""

import base64
import gzip
import json
import math
import statistics
import struct
from collections import defaultdict
from pathlib import Path

DOCUMENTS = json.loads(Path(__file__).with_name("documents.json").read_bytes())
START = 1_700_000_000.0
ODD = ["NaN", "Infinity", "-Infinity", 5e-324, 1.7976931348623157e308, 0.1, -3.0]
KINDS = ("parameters", "gradients", "updates", "activations")


class Story:
    def __init__(self):
        self.streams = defaultdict(list)
        """Reports by the id of their journal."""
        self.answers = []
        """Each has a request, a part of its answer, and the frozen files that must give it."""
        self.unrouted = []
        """Documents that no route returns."""
        self.now = START

    def attempt(self, run, attempt="first", worker=0):
        """A function that adds a report to the attempt's journal, and returns it."""

        def send(type, **fields):
            self.now += 1
            envelope = {"run": run, "attempt": attempt, "worker": worker, "time": self.now}
            report = {"type": type, **envelope, **fields}
            self.streams[f"{run}-{attempt}-{worker}"].append(report)
            return report

        return send

    def expect(self, path, answer, sources=("database", "journals", "archive"), **params):
        self.answers.append({"path": path, "params": params, "answer": answer, "in": sources})

    def log(self, send, name, steps, values):
        """Returns the points as a series."""
        series = {"steps": list(steps), "values": list(values)}
        series["times"] = [self.now + index / 64 for index in range(len(steps))]
        self.now += len(steps) // 64
        send("stats", scalars=[series | {"values": {name: series["values"]}}])
        return series


def tell():
    story = Story()
    parts = _long_run, _resumed_run, _forked_runs, _rich_run, _compared_runs, _layered_run
    for part in (*parts, _live_run):
        part(story)
    return story


def _joined(*parts):
    return {key: [item for part in parts for item in part[key]] for key in parts[0]}


def _rows(columns, rows):
    return {key: [column[row] for row in rows] for key, column in columns.items()}


def _described(values):
    return {
        "mean": statistics.fmean(values),
        "std": statistics.pstdev(values),
        "mean_magnitude": statistics.fmean(map(abs, values)),
        "l2": math.hypot(*values),
        "min": min(values),
        "max": max(values),
        "positive": sum(value > 0 for value in values),
        "negative": sum(value < 0 for value in values),
        "zero": values.count(0),
    }


def _sample(story, send, run, kind, name, steps):
    """Sends a tensor's statistics at each step, and expects them back."""
    rows, histograms = [], []
    for step in steps:
        stats = _described([step / 7, -1.5, 0, len(kind)])
        stats |= {"nan": step % 2, "inf": step % 3, "estimate": step == 10}
        stats["ratio"] = step / 1000 if kind == "updates" else None
        counts = [step, *range(step % 4)]
        edges = [step + index / 3 for index in range(len(counts) + 1)]
        histogram = {"edges": edges, "counts": counts, "sampled": step == 20}
        tensors = [{"name": name, **stats, "histogram": histogram}]
        sent = send("stats", samples=[{"step": step, "kind": kind, "tensors": tensors}])
        rows.append({"steps": step, "times": sent["time"], **stats})
        histograms.append({"steps": step, **histogram})
    for route, found in (("tensors", rows), ("histograms", histograms)):
        columns = {key: [row[key] for row in found] for key in found[0]}
        story.expect(f"runs/{run}/{route}", columns, kind=kind, name=name)
    grid = {"names": [name], "steps": list(steps), "values": [[row["l2"] for row in rows]]}
    story.expect(f"runs/{run}/tensors/grid", grid, kind=kind, statistic="l2")


def _long_run(story):
    """More than a chunk of points, odd values, and a config that changes."""
    send = story.attempt("long")
    named = {"project": "frozen", "name": "Größe 模型", "tags": ["a", "b"], "group": "sweep"}
    send("start", config={"lr": 0.1, "optimizer": {"betas": [0.9, 0.999]}}, **named)
    send("config", config={"lr": 0.01})
    values = [(step % 97) / 8 for step in range(9000)]
    values[1234], values[4321], values[7777] = -50.0, 99.0, "NaN"
    loss = story.log(send, "loss", range(0, 27_000, 3), values)
    odd = story.log(send, "odd/é", [2**40 * index for index in range(len(ODD))], ODD)
    beats = [send("stats", system={"process_cpu": cpu})["time"] for cpu in (12.5, 80.0)]
    send("diagnosis", checked=["diverging"])
    send("end")

    config = {"lr": 0.01, "optimizer": {"betas": [0.9, 0.999]}}
    summary = {"loss": values[-1], "odd/é": ODD[-1]}
    state = {"status": "finished", "health": "healthy", "started": START + 1}
    story.expect("runs/long", named | state | {"config": config, "summary": summary})
    story.expect("runs", {"runs": [{"id": "long"}]}, tag="b", config="lr<0.05", search="GRÖSSE")
    story.expect("runs/long/series", loss, name="loss")
    story.expect("runs/long/series", odd, name="odd/é")
    # These come from the chunks' summaries: both ends, the lowest, the highest and the NaN.
    story.expect("runs/long/series", _rows(loss, (0, 1234, 4321, 7777, -1)), name="loss", points=5)
    brief = {"name": "loss", "count": 9000, "min": -50, "max": 99, "non_finite": 1, "superseded": 0}
    story.expect("runs/long/metrics", {"metrics": [brief, {"name": "odd/é", "non_finite": 3}]})
    story.expect(
        "runs/long/system/series", {"values": [12.5, 80], "times": beats}, name="process_cpu"
    )


def _resumed_run(story):
    first, second = story.attempt("resumed"), story.attempt("resumed", "second")
    first("start", project="frozen")
    old = story.log(first, "loss", range(16), [100.0 + step for step in range(16)])
    first("losses", dropped={"scalars": 3})
    first("end", status="failed", traceback="Traceback\nKeyError: 'x'\n")
    second("start")
    new = story.log(second, "loss", range(10, 13), [1.0, 2.0, 3.0])
    second("end", status="interrupted")

    story.expect("runs/resumed/series", _joined(_rows(old, range(10)), new), name="loss")
    story.expect("runs/resumed/series", _rows(old, range(10, 16)), name="loss", superseded="only")
    story.expect("runs/resumed/resume", {"last_step": 12})
    failed = {"status": "failed", "traceback": "Traceback\nKeyError: 'x'\n"}
    attempts = [{"id": "first", **failed, "dropped": {"scalars": 3}}, {"id": "second"}]
    story.expect(
        "runs/resumed/workers", {"workers": [{"status": "interrupted", "attempts": attempts}]}
    )


def _forked_runs(story):
    """A run that rolls back and is resumed on a slow clock, and a fork of it."""
    first, second = story.attempt("trunk"), story.attempt("trunk", "second")
    first("start", project="frozen", name="one", config={"lr": 1}, found_earlier=False)
    first("loop", step=0)
    kept = story.log(first, "loss", range(4), [4.0, 3.0, 2.0, 1.0])
    first("text", name="note", step=3, text="kept")
    story.now += 1
    story.log(first, "loss", [4, 5], [8.0, 9.0])
    story.log(first, "by_epoch", [1], [0.5])
    first("loop", step=4)
    again = story.log(first, "loss", [4, 5], [0.75, 0.5])
    first("end")
    story.now -= 600
    second("start", name="two", config={"lr": 2}, found_earlier=True, clock_offset=600.0)
    second("loop", step=5)
    last = story.log(second, "loss", [5], [0.25])
    second("end")
    story.now += 600
    last["times"] = [last["times"][0] + 600]
    branch = story.attempt("branch")
    branch("start", project="frozen", fork_from={"run": "trunk", "step": 5, "found": True})
    own = story.log(branch, "loss", [5, 6], [7.0, 6.0])
    branch("end")

    before = _joined(kept, _rows(again, [0]))
    story.expect("runs/trunk/series", _joined(before, last), name="loss")
    story.expect("runs/trunk/series", {"values": [0.5]}, name="by_epoch", superseded="only")
    changes = [{"key": "config.lr", "before": 1, "after": 2}, {"key": "name", "after": "two"}]
    attempts = [
        {"name": "one", "config": {"lr": 1}, "rollbacks": [4]},
        {"first_step": 5, "clock_offset": 600, "changes": changes},
    ]
    story.expect("runs/trunk/workers", {"workers": [{"attempts": attempts}]})
    story.expect("runs/trunk/lineage", {"forks": [{"run": "branch", "step": 5}]})
    story.expect("runs/branch", {"forked_from": {"run": "trunk", "step": 5}})
    story.expect("runs/branch/series", _joined(before, own), name="loss")
    story.expect("runs/branch/media/item", {"text": "kept"}, type="text", name="note")


def _rich_run(story):
    """Tensors and every kind of document."""
    send, run = story.attempt("rich"), "runs/rich"
    send("start", project="other", user="änn")
    story.expect(run, {"owner": "änn"})
    story.expect(f"{run}/initialization", send("initialization", **DOCUMENTS["initialization"]))
    for kind in KINDS:
        _sample(story, send, "rich", kind, "fc1.weight", range(0, 30, 10))
    story.expect(f"{run}/graph", {"graphs": [send("graph", **DOCUMENTS["graph"])]})
    story.expect(f"{run}/incidents", {"incidents": [send("incident", **DOCUMENTS["incident"])]})
    examples = [{"index": 3, "loss": 9.5}, {"index": 0, "loss": 0.25}]
    spike = send("spike", step=20, verdict="data", examples=examples)
    story.expect(f"{run}/spikes", {"spikes": [spike]})
    send("notice", name="activations", message="Not under compile.")
    story.expect(f"{run}/notices", {"notices": [{"message": "Not under compile."}]})
    source = send("source", name="file-1", label="old", position=4096, checksum=77)
    story.expect("sources", {"sources": [source]}, name="file-1")

    story.expect(f"{run}/profile", send("profile", **DOCUMENTS["profile"]))
    trace = gzip.compress(b'{"traceEvents": []}', mtime=0)
    send("trace", name=DOCUMENTS["profile"]["name"], data=base64.b64encode(trace).decode())
    story.expect(f"{run}/profile/trace", {"file": trace.hex()})
    story.expect(f"{run}/memory", {"reports": [send("memory", **DOCUMENTS["memory"])]})

    for type, fields in DOCUMENTS["media"].items():
        item = send(type, name=f"a {type}", step=20, **fields)
        if "data" in item:
            story.expect(
                f"{run}/media/{'image' if type == 'image' else 'file'}",
                {"file": base64.urlsafe_b64decode(item["data"]).hex()},
                type=type,
                name=item["name"],
            )
            item = item | {"data": ""}
        story.expect(f"{run}/media/item", item, type=type, name=item["name"])
    cells = {"columns": ["word", "loss"], "rows": [["Größe", 0.5], [None, {"number": "NaN"}]]}
    table = send("table", name="a table", step=20, **cells)
    story.expect(f"{run}/media/item", table, type="table", name=table["name"])
    story.log(send, "score", [20], [0.5])
    definition = {"x": "epoch", "lower_is_better": True}
    send("metric", name="sc*", **definition)
    story.expect(run, {"definitions": {"score": definition}})
    file = send("file", name="best", step=20, path="/data/best.pt", size=3, sha256="0" * 64)
    story.expect(f"{run}/files", {"files": [file], "total": 1})
    alert = {"step": 20, "text": "The disk is nearly full.", "level": "warning"}
    send("alert", name="Disk", **alert)
    story.expect(f"{run}/alerts", {"alerts": [{"title": "Disk", **alert}], "total": 1})
    line = {"stream": "stdout", "step": 3, "time": story.now, "text": "epoch 1 ✓"}
    lines, bar = [line, line | {"stream": "stderr", "text": "careful"}], [line | {"text": "40%"}]
    send("console", lines=lines)
    send("progress", lines=bar)
    story.expect(f"{run}/log", {"lines": lines, "progress": bar})

    story.unrouted.append(send("observations", **DOCUMENTS["observations"]))
    story.unrouted.append(send("audit", step=20, results={"tiny_batch": {"rows": [2, 3]}}))
    later = {"type": "weather", "run": "rich", "rain": 0.5}
    send("unknown", name="weather", unknown=["type"], report=later)
    story.expect(f"{run}/unknown", {"reports": [{"report": later}]})
    median = {"name": "median", "label": "Median", "values": {"fc1.weight": 0.25}}
    send("stats", samples=[{"step": 20, "kind": "activations", "tensors": [], "extra": [median]}])
    grid = {"steps": [0, 10, 20], "values": [[None, None, 0.25]]}
    story.expect(f"{run}/tensors/grid", grid, kind="activations", statistic="median")
    story.unrouted.append(send("leak", message="A list keeps every loss.", layer="fc1"))
    send("diagnosis", findings=[DOCUMENTS["finding"]], checked=["non_finite"])
    send("fleet", findings=[DOCUMENTS["straggler"]], checked=["straggler"], unchecked={})
    findings = [DOCUMENTS["finding"], DOCUMENTS["straggler"]]
    story.expect(f"{run}/findings", {"health": "error", "findings": findings})
    send("end")


def _compared_runs(story):
    """Two runs that share a file and their packages, and part at the update. One is pinned."""
    shared = {"name": "model.py", "text": "WIDTH = 8  # Größe\n", "edited": False}
    packages = {"torch": {"version": "2.6.0", "imported": ["torch"]}}
    for run, rate in (("pinned", 0.1), ("faster", 0.5)):
        send = story.attempt(run)
        send("start", project="frozen")
        send("initialization")
        script = {"name": "train.py", "text": f"LR = {rate}\n", "edited": False}
        made = {"code": {"entry": "train.py", "files": [script, shared]}, "packages": packages}
        send("provenance", name="imports", **made)
        send("checkpoint", name="last.pt", step=1, action="saved")
        same = {"w": {"projection": 1.5, "norm": 2.0}}
        updates = {"w": {"projection": rate, "norm": rate}}
        batches = [{"size": 2, "whole": 7, "rows": [3, 4], "arguments": {"x": 7}}]
        send("fingerprint", weights=same, batches=batches, gradients=same, updates=updates)
        story.log(send, "loss", [0, 1], [1.0, 1 - rate])
        send("end")
        saved = {"action": "saved", "path": "last.pt", "step": 1}
        story.expect(f"runs/{run}/initialization", made | {"checkpoints": [saved]})
    parting = {"parted_at": 0, "stage": "updates", "layer": "w"}
    story.expect("why", parting, run=["faster", "pinned"])
    story.expect("runs/pinned", {"baseline": True}, ("database", "archive"))


def _layered_run(story):
    """Figures in float32, and bins as a listener chooses them: even ones, with or without tails."""
    send, sent = story.attempt("layered"), defaultdict(list)
    send("start", project="frozen")
    for step in range(0, 1400, 10):
        tensors = []
        for name, lower, upper in (("even", 0, 0), ("low", 1, 0), ("high", 0, 1), ("both", 1, 1)):
            stats = _described([math.sin(step + at) * len(name) for at in range(9)])
            stats = {key: _float32(v) if type(v) is float else v for key, v in stats.items()}
            first, last = stats["min"] / (1 + 2 * lower), stats["max"] / (1 + 2 * upper)
            bins = 7 - lower - upper
            edges = [first + (last - first) * (at / bins) for at in range(bins)] + [last]
            edges = [stats["min"]] * lower + edges + [stats["max"]] * upper
            histogram = {"edges": edges, "counts": [(step * at) % 1013 for at in range(7)]}
            tensors.append({"name": name, **stats, "histogram": histogram})
            sent[name].append((stats, histogram))
        send("stats", samples=[{"step": step, "kind": "parameters", "tensors": tensors}])
    send("end")
    for name, pairs in sent.items():
        for route, rows in zip(("tensors", "histograms"), zip(*pairs, strict=True), strict=True):
            columns = {key: [row[key] for row in rows] for key in rows[0]}
            story.expect(f"runs/layered/{route}", columns, kind="parameters", name=name, points=140)


def _float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def _live_run(story):
    """Two workers that have not ended: tails, unfolded samples, and a tensor in two shards."""
    ranks = [story.attempt("live", worker=worker) for worker in (0, 1)]
    for worker, send in enumerate(ranks):
        send("start", project="frozen")
        tails = [story.log(send, "loss", [step], [worker + step / 3]) for step in range(5)]
        story.expect("runs/live/series", _joined(*tails), name="loss", worker=worker)
    _sample(story, ranks[0], "live", "gradients", "fc1.bias", range(35))
    story.expect("runs/live/workers", {"workers": [{"status": "running", "last_step": 4}] * 2})

    # The frozen database lacks the last report, so the first shard waits in it for the second.
    halves = [3.0, 4.0], [-12.0, 0.0]
    for worker, send in enumerate(ranks):
        shard = {"name": "w", **_described(halves[worker]), "shard": {"index": worker, "count": 2}}
        send("stats", samples=[{"step": 4, "kind": "parameters", "tensors": [shard]}])
    whole = {"steps": [4], "mean": [-1.25], "l2": [13], "min": [-12], "max": [4], "positive": [2]}
    story.expect("runs/live/tensors", whole, ("journals", "archive"), kind="parameters", name="w")
