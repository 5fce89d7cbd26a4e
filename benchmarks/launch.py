"""What `trainmon run` costs beside a listener in the loop. Run `python -m benchmarks.launch`.

Three twins of an MLP share their memory and take turns: one is unwatched, one has a listener, and
one is watched as by `trainmon run`. The figure is CPU time, also that of trainmon's own threads.
Both watched twins take a sample every 80 steps, so that their budgets cannot choose differently.
The other two twins pass through the idle patches of `trainmon run`, in a few calls a step.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.jobs.models import mlp
from benchmarks.jobs.twins import BLOCK, Twin
from benchmarks.server import serve
from trainmon import StatsListener
from trainmon.launch.plan import Plan
from trainmon.launch.process import Process

PLAIN, LISTENER, RUN = WAYS = ("unwatched", "a listener", "trainmon run")
WARM_UP = 16
"""Turns that are left out."""
STRIDE = 80


class Listened:
    def __init__(self, twin: Twin) -> None:
        self.listener = StatsListener(twin.model, twin.optimizer)

    def step(self, loss: torch.Tensor, step: int) -> None:
        self.listener.step(loss)


def count_calls(work: Callable[[], object]) -> int:
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    work()
    sys.setprofile(None)
    return events.count("call")


def measure(batch: int, rounds: int, folder: str) -> None:
    plain = Twin(*mlp(batch))
    plain.train(2)
    twins = {PLAIN: plain, LISTENER: plain.sibling()}
    listened = Listened(twins[LISTENER])
    twins[LISTENER].on_step = listened.step
    calls = {
        way: min(count_calls(lambda way=way: twins[way].train(1)) for _ in range(40))
        for way in twins
    }
    process = Process(Plan("bench", "run", "run", None, folder, os.getpid()))
    process.start()
    twins[RUN], runs = plain.sibling(), process.runs()
    calls[RUN] = min(count_calls(lambda: twins[RUN].train(1)) for _ in range(40))
    listeners = {LISTENER: listened.listener, RUN: runs.current.listener}

    for listener in listeners.values():
        budget = listener._session.services.budget
        budget.stride, budget._adapts = STRIDE, False

    def background(way: str) -> float:
        totals = way in listeners and listeners[way]._session.services.totals
        return sum(totals.background_time.values()) if totals else 0.0

    def turn(way: str) -> float:
        runs.in_framework, began = way != RUN, time.thread_time()  # It then looks away.
        twins[way].train()
        return (time.thread_time() - began) / BLOCK

    orders = itertools.cycle(itertools.permutations(WAYS))
    for way in WAYS * WARM_UP:
        turn(way)
    before = {way: background(way) for way in WAYS}
    turns = [{way: turn(way) for way in next(orders)} for _ in range(rounds)]
    threads = {way: (background(way) - before[way]) / rounds / BLOCK for way in WAYS}
    step = statistics.mean(each[PLAIN] for each in turns)
    print(f"An unwatched step takes {step * 1e3:.2f} ms of CPU time.")
    for way, base in ((LISTENER, PLAIN), (RUN, PLAIN), (RUN, LISTENER)):
        points = [100 * (each[way] - each[base]) / step for each in turns]
        others = 100 * (threads[way] - threads[base]) / step
        print(
            f"{way} adds {statistics.mean(points) + others:.1f}% "
            f"± {statistics.stdev(points) / rounds**0.5:.1f} to {base}, {others:.1f}% of it in "
            f"other threads, and {calls[way] - calls[base]} Python calls to an ordinary step."
        )
    runs.exiting()
    listened.listener.close()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.launch", description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=500, help="turns of each twin")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder, "server")) as server:
        os.environ.update(TRAINMON_DIR=f"{folder}/data", TRAINMON_URL=server.url)
        measure(options.batch, options.rounds, f"{folder}/notes")


if __name__ == "__main__":
    main()
