"""Measures what watching a model costs, against an unwatched twin."""

import importlib.util
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import open_run
from benchmarks.jobs.models import MODELS
from benchmarks.tools.base import Watch

# The self-test's twins are loaded by their path. A peer's process cannot import trainmon.
_spec = importlib.util.spec_from_file_location(
    "twins", Path(__file__).parents[2] / "trainmon" / "selftest" / "twins.py"
)
_twins = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_twins)
BLOCK, StoppableClock, Twin = _twins.BLOCK, _twins.StoppableClock, _twins.Twin


def _other_threads_cpu() -> float:
    return time.process_time() - time.thread_time()


def compare(
    tool: str,
    folder: Path,
    model: str,
    batch: int,
    pairs: int,
    warm_up: int = 1,
    every: int = BLOCK,
    defaults: bool = False,
    block: int = BLOCK,
    planted: float = 0.0,
    compiled: bool = True,
) -> dict[str, Any]:
    """The fields of a ``Comparison``. ``warm_up`` counts blocks of ten steps."""
    torch.manual_seed(0)
    # With one thread, all other threads are the monitor's.
    torch.set_num_threads(1)
    # Adam's averages for dead units decay to denormals, which would gradually slow the steps.
    torch.set_flush_denormal(True)
    clock = StoppableClock()
    time.perf_counter = clock.now

    plain = Twin(*MODELS[model](batch))
    plain.train(2)
    watched = plain.sibling()
    watch = Watch(watched.model, watched.optimizer, every, defaults, planted, compiled)
    run = open_run(tool, folder, watch)
    watched.on_step, watched.around_step = run.step, run.around_step
    watched.train(warm_up * BLOCK - 1)
    # By now the monitor has seen what its samples cost, and the next step sets its stride.
    run.spend_allowance()
    watched.train(1)

    watched_times, plain_times, sampled, counted = [], [], [], []
    background = _other_threads_cpu()
    for _ in range(pairs):
        sampled.append(run.samples(watched.steps))
        before = run.own_seconds()
        watched_times.append(watched.train(block))
        counted.append((run.own_seconds() - before) / block)
        with clock.stopped(), run.absent():
            plain_times.append(plain.train(block))
    run.close()
    background = (_other_threads_cpu() - background) / (pairs * block)
    run.verify()
    return {
        "watched": watched_times,
        "plain": plain_times,
        "sampled": sampled,
        "background": background,
        "own": sum(counted) / pairs,
        "counted": counted,
        "elements": sum(parameter.numel() for parameter in plain.model.parameters()),
    }
