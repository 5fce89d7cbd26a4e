"""How soon a run's page shows its first chart, in Chromium with an empty cache."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import httpx
from playwright.sync_api import Browser, sync_playwright

from benchmarks import peers
from benchmarks.bench import Bench
from benchmarks.clock import wait_for
from benchmarks.data import load_series, tensor_name, tensor_samples
from benchmarks.figures import Figure, time_ratio
from benchmarks.processes import check_alive, free_port, running
from benchmarks.server import Server
from benchmarks.tools.base import SERIES
from tests.support.chromium import find_chromium
from trainmon.reports.initialization import Layer, ModelInfo, Parameter, StatsInitializationReport

DRAWN = ".chart[data-state=ready] .js-line"
DRAWN_BY_TENSORBOARD = "scalar-card line-chart svg path[d]"


@contextmanager
def chromium() -> Iterator[Browser]:
    """The one on the PATH. It can reach nothing but loopback."""
    flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=flags)


def load_run(server: Server, run: str, points: int, layers: int, samples: int) -> None:
    """A finished run with a loss, and a model with one sampled weight in each layer."""
    load_series(server, run, points, SERIES)
    owners = {name: name.removesuffix(".weight") for name in map(tensor_name, range(layers))}
    children = [Layer(name=layer, class_name="Linear") for layer in owners.values()]
    model = ModelInfo(
        class_name="Stack",
        configuration=Layer(name="", class_name="Stack", children=children),
        parameters=[
            Parameter(name=name, shape=[64, 64], dtype="float32", trainable=True, layer=layer)
            for name, layer in owners.items()
        ],
        param_names=list(owners),
        num_params=4096 * layers,
        num_layers=layers,
    )
    server.post(StatsInitializationReport(run=run, model=model))
    for report in tensor_samples(run, layers, samples, histograms=False):
        server.post(report)


@contextmanager
def _tensorboard(bench: Bench, points: int) -> Iterator[str]:
    """Starts TensorBoard, and yields its URL once it has read the whole series."""
    port, home = free_port(), bench.folder("home")
    url, log = f"http://127.0.0.1:{port}", home / "server.log"
    folder = bench.stored_series("tensorboard", points)
    command = ["tensorboard", f"--logdir={folder}", f"--port={port}", "--host=127.0.0.1"]
    with running([*command, "--load_fast=true"], log, peers.environment(home)) as process:

        def loaded() -> bool:
            check_alive(process, log)
            query = {"run": ".", "tag": SERIES}
            with suppress(httpx.HTTPError):
                reply = httpx.get(
                    f"{url}/data/plugin/scalars/scalars", params=query, trust_env=False
                )
                return bool(reply.raise_for_status().json()[-1][1] >= 0.98 * points)
            return False

        wait_for(loaded, "TensorBoard to read the series")
        yield f"{url}/?forceSVG=true#timeseries"


def _first_chart(browser: Browser, url: str, selector: str) -> float:
    """Seconds from the start of the navigation, by the page's own clock."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.set_default_timeout(120_000)
    page.goto(url, wait_until="commit")
    shown = page.wait_for_function(
        "selector => document.querySelector(selector) && performance.now()", arg=selector
    )
    seconds = shown.json_value() / 1e3
    page.close()
    # Lets the server finish what the closed page had asked for.
    time.sleep(0.3)
    return seconds


def measure(bench: Bench) -> Iterator[Figure]:
    points, layers = bench.size(1_000_000, 3000), bench.size(500, 20)
    with bench.server() as server, chromium() as browser, ExitStack() as stack:
        load_run(server, "tiny", 100, 3, 10)
        load_run(server, "large", points, layers, bench.size(200, 10))
        pages = [(f"{server.url}/runs/{run}", DRAWN) for run in ("tiny", "large")]
        if bench.peers:
            pages.append((stack.enter_context(_tensorboard(bench, points)), DRAWN_BY_TENSORBOARD))
        _first_chart(browser, *pages[0])
        rounds = [[_first_chart(browser, *page) for page in pages] for _ in range(bench.size(3, 1))]
    tiny, large, *others = map(statistics.median, zip(*rounds, strict=True))
    work = f"First chart in the browser, of {points:,} points and {layers} layers"
    yield Figure(work, large, "s", lead=1, peers=dict(zip(["TensorBoard"], others, strict=False)))
    yield time_ratio("The same, against a tiny run", large, tiny, 1.5, "100 points and 3 layers")
