"""How much slower a model of GPT-2's size trains with every default on."""

import gc
import math
import statistics
import time
from dataclasses import asdict, dataclass
from typing import Any
from unittest import mock

import torch

from trainmon.listener.configuration import StatsUpdateConfiguration
from trainmon.listener.core import budget
from trainmon.listener.listener import StatsListener
from trainmon.reports import metrics
from trainmon.selftest.lab import Lab
from trainmon.selftest.models import GPT2, MINIATURE, Gpt
from trainmon.selftest.outcomes import NotApplicable, Unsettled, control, require
from trainmon.selftest.twins import BLOCK, StoppableClock, Twin

TARGET = 1.0
"""In percent."""
BATCH = 8
# GPT-2's weights, gradients, Adam's state and temporaries; and the activations of one sequence.
_FIXED_BYTES, _ROW_BYTES = 3.5 * 2**30, 1.25 * 2**30
_SECONDS = 110.0
# Left for the last turns, and for sending the run.
_CLOSING_SECONDS = 20.0
# A slow device takes shorter turns, so that there are enough of them for a standard error.
_TURN_SECONDS = 2.0


@dataclass(frozen=True)
class Slowdown:
    percent: float
    """The added wall time. Background CPU is not added, because it runs while the device works."""
    standard_error: float
    background_cpu_percent: float
    """The CPU time of the listener's own threads, in percent of the unwatched twin's time."""
    step_ms: float
    steps: int
    sampled_steps: int
    batch: int
    parameters: int
    autocast: str


def slowdown_eager(lab: Lab) -> None:
    _check(lab, compiled=False)


def slowdown_compiled(lab: Lab) -> None:
    _check(lab, compiled=True)


def _check(lab: Lab, *, compiled: bool) -> None:
    sizes: dict[str, Any] = {"pairs": 3, "warm_up": 1} if lab.backend.miniature else {}
    found = measure(lab, compiled=compiled, seconds=_SECONDS, **sizes)
    lab.figures |= {k: round(v, 2) if type(v) is float else v for k, v in asdict(found).items()}
    if lab.backend.miniature:
        raise NotApplicable("The target is for a GPU. These figures are from a miniature model.")
    judge(found)


def judge(found: Slowdown) -> None:
    """A figure within two standard errors of the target decides nothing."""
    said = f"The slowdown is {found.percent:.2f}% ± {found.standard_error:.2f}"
    margin = 2 * found.standard_error
    require(found.percent - margin <= TARGET, f"{said}, and the target is {TARGET:g}%.")
    if not found.sampled_steps:
        raise Unsettled(f"{said}, but no sample fell in the measured steps.")
    if found.percent + margin > TARGET:
        raise Unsettled(f"{said}, which is too close to the target of {TARGET:g}%.")


def fitting_batch(free: int) -> int:
    for batch in (BATCH, BATCH // 2, BATCH // 4, 1):
        if _FIXED_BYTES + batch * _ROW_BYTES <= free:
            return batch
    raise NotApplicable(f"GPT-2 does not fit in the {free / 2**30:.1f} GiB that are free.")


def measure(
    lab: Lab, *, compiled: bool, pairs: int = 256, warm_up: int = 32, seconds: float = math.inf
) -> Slowdown:
    """Twins take ``pairs`` turns each, after ``warm_up`` turns of the watched one.

    Both numbers shrink to fit in ``seconds``, which begin once the model is compiled.
    """
    plain, watched, autocast = _twins(lab, compiled)
    wait, clock = lab.backend.synchronize, StoppableClock()
    turn = max(2, min(BLOCK, round(_TURN_SECONDS / plain.train(2, wait))))
    began = time.time()
    seconds = min(seconds, lab.deadline - began - _CLOSING_SECONDS)
    differences: list[float] = []
    plain_times: list[float] = []
    with (
        mock.patch.object(time, "perf_counter", clock.now),
        lab.watch(watched.model, watched.optimizer, updates=StatsUpdateConfiguration()) as listener,
    ):
        watched.steps, watched.on_step = 0, lambda loss, _: listener.step(loss)
        watched.train(2 * budget.FIRST_STRIDE, wait)
        # A long run has spent its opening allowance. The stride then needs many steps to settle.
        with mock.patch.object(budget, "OPENING_SECONDS", 0.0):
            while watched.steps < warm_up * BLOCK and time.time() < began + seconds / 3:
                watched.train(turn, wait)
            first, background = watched.steps, _background_seconds(listener)
            while len(differences) < pairs and (
                len(differences) < 2 or time.time() < began + seconds
            ):
                took = watched.train(turn, wait)
                with clock.stopped():
                    plain_times.append(plain.train(turn, wait))
                differences.append(took - plain_times[-1])
            listener.flush(_CLOSING_SECONDS)
            background = _background_seconds(listener) - background
    losses = lab.series(listener.run_id, metrics.LOSS)
    require(len(losses) == watched.steps, f"{len(losses)} of {watched.steps} losses are stored.")
    require(all(map(math.isfinite, losses.values())), "The training has diverged.")
    step, steps = statistics.mean(plain_times), watched.steps - first
    return Slowdown(
        percent=100 * statistics.mean(differences) / step,
        standard_error=100 * statistics.stdev(differences) / math.sqrt(len(differences)) / step,
        background_cpu_percent=100 * background / steps / step,
        step_ms=1e3 * step,
        steps=steps,
        sampled_steps=sum(at >= first for at in lab.history(listener.run_id, "updates", "places")),
        batch=len(plain.batches[0][0]),
        parameters=sum(parameter.numel() for parameter in plain.model.parameters()),
        autocast=str(autocast).removeprefix("torch."),
    )


def _twins(lab: Lab, compiled: bool) -> tuple[Twin, Twin, torch.dtype | None]:
    backend = lab.backend
    torch.compiler.reset()
    gc.collect()  # An earlier model may still hold the device's memory.
    torch.manual_seed(0)
    if backend.miniature:
        shape, batch, autocast = MINIATURE, 2, None
    else:
        shape, batch = GPT2, fitting_batch(backend.free_memory())
        autocast = torch.bfloat16 if backend.has_bfloat16() else torch.float16
    with control("this training"):
        model = Gpt(shape, autocast).to(lab.device)
        plain = Twin(model, [model.batch(lab.device, batch) for _ in range(BLOCK)])
        plain.train(1)
        watched = plain.sibling()
        for twin in (plain, watched):
            if compiled:
                wrapper: Any = torch.compile(twin.model, backend=backend.compiler)
                twin.model = wrapper
            twin.train(2, backend.synchronize)
    return plain, watched, autocast


def _background_seconds(listener: StatsListener) -> float:
    """The process's other threads would include the one in which CUDA's backward pass runs."""
    assert listener._session
    return sum(listener._session.services.totals.background_time.copy().values())
