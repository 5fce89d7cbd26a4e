import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from benchmarks import bars, peers
from benchmarks.__main__ import NAMES
from benchmarks.bench import CHECKOUT, Bench
from benchmarks.comparison import Comparison, pooled
from benchmarks.figures import Figure
from benchmarks.jobs.models import mlp
from benchmarks.jobs.twins import StoppableClock, Twin
from benchmarks.results import publish
from benchmarks.server import Server
from tests.support.processes import TORCH
from tests.support.scripts import run_script
from trainmon.selftest.twins import wall_time


@pytest.mark.parametrize("name", NAMES)
def test_no_benchmark_has_lost_an_import(name):
    assert callable(import_module(f"benchmarks.{name}").measure)


def test_the_command_measures_and_a_quick_run_leaves_the_docs_alone():
    page = CHECKOUT / "docs" / "performance.md"
    before = page.read_bytes()
    command = [sys.executable, "-m", "benchmarks", "layers", "--quick", "--no-peers"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "One tensor's history" in done.stdout
    assert page.read_bytes() == before


def test_the_twin_job_still_drives_the_listener(server, tmp_path):
    bench = Bench(tmp_path)
    folder = bench.folder("twins")
    shared = Server(server.url, server.dir, server.api, server.process)
    result = bench.run(
        "twins:compare", shared, folder, model="mlp", batch=1, pairs=2, defaults=True
    )
    assert result["elements"] == 785 * 512 + 513 * 512 + 513 * 10
    # One block to warm up and two that count; none of the unwatched twin's.
    assert [step for step, _ in server.points(folder.name, "loss")] == list(range(30))


def test_the_gpu_job_still_drives_the_self_tests_measurement(server, tmp_path):
    shared = Server(server.url, server.dir, server.api, server.process)
    sizes = {"device": "cpu", "compiled": False, "pairs": 2, "warm_up": 1}
    result = Bench(tmp_path).run("gpu:compare", shared, url=server.url, **sizes)
    assert result["device"] == "cpu"
    assert result["steps"] >= 4


def test_a_tool_that_patches_torch_is_absent_while_the_unwatched_twin_trains(data_dir):
    script = """
        from contextlib import contextmanager
        from torch.optim.optimizer import register_optimizer_step_post_hook as everywhere
        from benchmarks.jobs import twins
        from benchmarks.tools import null

        class Run(null.Run):
            def open(self, folder):
                self.hook = everywhere(lambda *_: print("update", end=" "))

            @contextmanager
            def around_step(self):
                print("(", end=" ")
                yield
                print(")", end=" ")

            @contextmanager
            def absent(self):
                self.hook.remove()
                yield
                self.open(None)

            def verify(self):
                print("verified")

        twins.open_run = lambda tool, folder, watch: Run(folder, watch)
        twins.compare("", None, "mlp", batch=1, pairs=2)
    """
    done = run_script(data_dir, script, cwd=CHECKOUT, preloaded=TORCH)
    assert done.stdout == "( update ) " * 30 + "verified\n", done.stderr


def test_a_peers_job_loads_nothing_of_trainmon():
    code = "import sys, benchmarks.jobs.twins; assert 'trainmon' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, check=True)


def test_every_peer_is_pinned_has_a_tool_and_fits_in_the_chart():
    assert peers.PEERS.keys() == peers.VERSIONS.keys() == {*peers.WITH_SCALARS, *peers.WITH_PHASES}
    for name in peers.PEERS:
        assert (CHECKOUT / "benchmarks" / "tools" / f"{name.replace('-', '_')}.py").exists()
    slowed = dict.fromkeys((*peers.WITH_HISTOGRAMS, *peers.WITH_PHASES), 2.0)
    chart = ElementTree.fromstring(bars.draw([Figure("Slowdown", 1, "%", peers=slowed)]))
    boxes = chart.findall(".//{*}g/{*}rect")
    assert len(boxes) == 1 + len(slowed)
    assert max(int(box.get("y")) + int(box.get("height")) for box in boxes) <= bars.HEIGHT


def test_the_quick_run_stands_in_only_for_blocks_without_a_sample():
    sampled = [True, False, False, False]
    full = Comparison([140, 109, 90, 104], [100] * 4, sampled, background=2, own=0, elements=1)
    quick = Comparison([99, 13, 13, 13], [10] * 4, sampled, background=50, own=0, elements=1)
    assert full.adds().seconds == (40 + 9 - 10 + 4) / 4 + 2
    assert full.adds_with(quick).seconds == (40 + 3 + 3 + 3) / 4 + 2
    counting = replace(full, counted=[30, 5, 5, 5]), replace(quick, counted=[9, 1, 1, 1])
    assert Comparison.adds_with(*counting).seconds == (40 + 7 + 7 + 7) / 4 + 2
    assert full.adds_with(quick).error == pytest.approx(np.std([9, -10, 4], ddof=1) / 4)


def test_processes_that_are_steady_but_disagree_give_an_error():
    runs = [
        Comparison([100 + extra] * 3, [100] * 3, [False] * 3, background, own=0, elements=1)
        for extra, background in ((1, 1), (8, 2), (3, 3))
    ]
    whole, adds = pooled(runs)
    assert [run.adds().error for run in runs] == [0, 0, 0]
    assert whole.percent(adds.seconds) == 6
    assert adds.error == pytest.approx(np.std([2, 10, 6], ddof=1) / np.sqrt(3))


def test_twins_share_weights_and_optimizer_state_but_not_hooks():
    first = Twin(*mlp(1))
    first.train(1)
    second = first.sibling()
    calls, before = [], first.model[0].weight.clone()
    first.model.register_forward_hook(lambda *_: calls.append("forward"))
    first.model[0].weight.register_hook(lambda _: calls.append("backward"))
    second.train(2)
    assert calls == []
    assert not torch.equal(first.model[0].weight, before)
    assert first.optimizer.state[first.model[0].weight]["step"] == 3


def test_the_listeners_clock_leaves_out_the_other_twins_turn():
    clock = StoppableClock()
    with clock.stopped():
        stopped_at = clock.now()
        sum(range(100_000))
        assert clock.now() == stopped_at
        resuming = wall_time()
    assert 0 <= clock.now() - stopped_at <= wall_time() - resuming


@pytest.mark.parametrize(
    ("figure", "met"),
    [
        (Figure("", 10, "µs", lead=5, peers={"a": 50, "b": 900}), True),
        (Figure("", 11, "µs", lead=5, peers={"a": 50, "b": 900}), False),
        (Figure("", 300, "points/s", lead=3, peers={"a": 100, "b": 1}), True),
        (Figure("", 299, "points/s", lead=3, peers={"a": 100, "b": 1}), False),
        (Figure("", 1, "µs", lead=5), None),
        (Figure("", -3, "%", at_least=-2, at_most=2), False),
        (Figure("", 8, "bytes", at_most=8), True),
    ],
)
def test_a_figure_is_judged_against_the_best_peer_in_the_right_direction(figure, met):
    assert figure.met is met


def test_writing_one_benchmark_keeps_the_others_and_the_method(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "docs").mkdir()
    page = tmp_path / "docs" / "performance.md"
    shutil.copy(CHECKOUT / "docs" / "performance.md", page)
    method = page.read_text().partition("<!-- end of figures -->")[2]
    loss = Figure("Second", 30, "ms", lead=3, peers={"W&B": 15})
    for measured in (
        {"b": [loss]},
        {"a": [Figure("Old", 1, "s")]},
        {"a": [Figure("First", 2, "s")]},
    ):
        publish(measured, ["a", "b"], tmp_path)
    text = page.read_text()
    assert "| First | 2 s |  |  |  |  |\n| Second | 30 ms, 2× worse | W&B 15 | 3× better" in text
    assert "| Old |" not in text
    assert method and text.endswith(method)
    assert "W&B" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()
