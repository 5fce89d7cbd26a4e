"""Says which run is better: by a metric at an equal step, in speed and in memory."""

import math
import re
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trainmon.app.why.record import Record, shared
from trainmon.diagnosis import names
from trainmon.reports import metrics
from trainmon.reports.explanation import Outcome
from trainmon.storage.errors import NotFoundError

Best = Literal["min", "max"]
SPEED, MEMORY = "speed", "memory"
NOTABLE = 0.1
"""Times and memory vary by this share between runs of one script."""

_LOWER = re.compile(
    r"loss|error|perplexity|(^|[^a-z])(err|cost|time|distance|ppl|r?mse|mae|nll|[wc]er|fid|bp[bcd]"
    r"|kl|ce|bce|xent|memory|latency|seconds|[sw]?mape|wape|r?msle|mase|medae|ece|eer|brier|crps"
    r"|lpips|regret)([^a-z]|$)",
    re.IGNORECASE,
)
_HIGHER = re.compile(
    r"acc|precision|recall|reward|score|throughput|per_sec|(^|[^a-z])(f1|auc|auroc|bleu|rouge\w*|m?ap"
    r"|m?iou|dice|r2|psnr|ssim|ndcg|mrr|return|top_?[15]|mfu|speed)([^a-z]|$)",
    re.IGNORECASE,
)
_TIMED = re.compile(
    r"time|per_s|/s$|second|throughput|speed|latency|mem|mfu|flop|duration|elapsed|(^|_)(ms|fps)$",
    re.IGNORECASE,
)
_PHASES = {
    metrics.DATA_TIME: "waiting for data",
    metrics.FORWARD_TIME: "the forward pass",
    metrics.BACKWARD_TIME: "the backward pass",
    metrics.OPTIMIZER_TIME: "the optimizer",
}
_REST = "the rest of the step"
_READ_POINTS = 5000
# A metric of every batch is noisy, so it is averaged over its last tenth.
_DENSE, _MOST_AVERAGED = 20, 100
_WARM_UP_STEPS = 3
_BLOCKS, _LARGEST_BLOCK, _QUANTILE = 40, 32, 0.1


def best_of(name: str) -> Best | None:
    if _HIGHER.search(name) and "loss" not in name.lower():
        return "max"
    return "min" if _LOWER.search(name) else None


def is_timed(name: str) -> bool:
    """Whether it measures the machine, and so differs between any two runs."""
    return bool(_TIMED.search(name))


def common_metrics(first: Record, second: Record) -> list[str]:
    """The user's metrics that both have. The best one to judge by comes first."""

    def order(name: str) -> tuple[bool, ...]:
        chosen = name in (first.diagnosis.validation_loss, first.loss)
        held_out = names.is_validation_metric(name) or name == first.diagnosis.validation_loss
        is_loss = names.role(name) in ("loss", "validation")
        return is_timed(name), best_of(name) is None, not held_out, not chosen, not is_loss

    both = (name for name in first.metrics if name in second.metrics)
    own = (n for n in both if n != metrics.EPOCH and not n.startswith(metrics.PREFIX))
    return sorted(own, key=order)


def usual_outcomes(first: Record, second: Record) -> list[Outcome]:
    judged = common_metrics(first, second)
    judged = judged[:1] + [name for name in judged[1:2] if best_of(name)]
    found = [*(of_metric(first, second, name) for name in judged)]
    return [each for each in (*found, speed(first, second), memory(first, second)) if each]


def asked_outcome(first: Record, second: Record, asked: str) -> Outcome:
    """``asked`` may begin with ``min:`` or ``max:``. Raises ``NotFoundError``."""
    prefix, _, rest = asked.partition(":")
    directed = prefix in ("min", "max") and asked not in first.metrics
    name = rest if directed else asked
    best: Best | None = ("min" if prefix == "min" else "max") if directed else None
    found = None
    if name == metrics.STEP_TIME:
        found = speed(first, second, per_step=True)
    elif name in first.metrics and name in second.metrics:
        found = of_metric(first, second, name, best)
    elif name in (SPEED, "step_time", "steps_per_second", "examples_per_second"):
        found = speed(first, second, per_step=name.startswith("step"))
    elif name in (MEMORY, "process_memory"):
        found = memory(first, second)
    if found is None:
        lacking = next((each for each in (first, second) if name not in each.metrics), first)
        known = ", ".join(common_metrics(first, second)[:10]) or "none"
        raise NotFoundError(
            f"run {lacking.run.name!r} has no {name!r} to compare; the runs share these metrics: "
            f"{known}"
        )
    return found


def value_at(record: Record, name: str, step: int) -> float | None:
    """As ``of_metric`` takes it. None if the run has no point at ``step``."""
    points = record.points_until(name, step, _READ_POINTS)
    if not len(points.steps) or points.steps[-1] != step:
        return None
    return float(points.values[-_averaged(name, len(points.steps)) :].mean())


def of_metric(first: Record, second: Record, name: str, best: Best | None = None) -> Outcome:
    best, pair = best or best_of(name), (first, second)
    ends = [each.metrics[name].last_step or 0 for each in pair]
    lasts = [math.nan if (last := each.metrics[name].last) is None else last for each in pair]
    step: int | None = min(ends)
    one, other = (each.points_until(name, min(ends), _READ_POINTS) for each in pair)
    steps, ones, others = shared(one, other)
    # An early point that both happen to have, such as the one before training, says little.
    if len(steps) and steps[-1] >= min(ends) / 2:
        step, count = int(steps[-1]), _averaged(name, len(steps))
        values = [float(ones[-count:].mean()), float(others[-count:].mean())]
        where = f"At step {step:,}" + f", over its last {count} points" * (count > 1)
    elif None not in (between := [_interpolated(each, name, min(ends)) for each in pair]):
        values = [value for value in between if value is not None]
        where = f"At step {step:,}, between two points of the longer run"
    else:
        step, values = None, lasts
        where = f"At steps {ends[0]:,} and {ends[1]:,}, as the runs share none"
    worse_by = best and _worse_by(values[0], values[1], best)
    figures = f"`{name}` is {_apart(values[0], values[1])}"
    if worse_by is None:
        text = f"{where}, {figures}. Its name does not say which is better."
    elif worse_by == 0:
        text = f"{where}, `{name}` is {values[0]:.4g} in both."
    else:
        by = f" by {_percent(abs(worse_by))}" if math.isfinite(worse_by) else ""
        text = f"{first.label} is {'worse' if worse_by > 0 else 'better'}{by}. {where}, {figures}."
    for record, end, last in zip(pair, ends, lasts, strict=True):
        if step is not None and end > step:
            text += f" {record.label} goes on to {last:.4g} at step {end:,}."
    return Outcome(
        metric=name,
        step=step,
        values=(values[0], values[1]),
        best=best,
        worse_by=worse_by,
        text=text,
    )


def speed(first: Record, second: Record, *, per_step: bool = False) -> Outcome | None:
    # Over the same steps, since a run's early steps are slower.
    stop = min(first.run.last_step or 0, second.run.last_step or 0)
    one, other = (
        _times(each, stop) or _times(each, each.run.last_step or 0) for each in (first, second)
    )
    if not (one and other):
        return None
    a, b = one[metrics.STEP_TIME], other[metrics.STEP_TIME]
    figures, unit = f"a step takes {_seconds(a)} against {_seconds(b)}", ""
    sizes = first.examples_per_step or 0, second.examples_per_step or 0
    if all(sizes) and abs(sizes[0] / sizes[1] - 1) > NOTABLE and not per_step:
        figures += f", for {sizes[0]:,.0f} examples against {sizes[1]:,.0f}"
        a, b, unit = a / sizes[0], b / sizes[1], " per example"
    worse_by, phase = _worse_by(a, b, "min"), None
    if abs(worse_by) <= NOTABLE:
        text = f"They are about as fast{unit}: {figures}."
    else:
        way = "slower" if worse_by > 0 else "faster"
        text = f"{first.label} is {max(a, b) / max(min(a, b), 1e-12):.3g}× {way}{unit}: {figures}."
        if parts := [name for name in (*_PHASES, _REST) if name in one and name in other]:
            changed = max(parts, key=lambda name: abs(one[name] - other[name]))
            phase, x, y = _PHASES.get(changed, _REST), one[changed], other[changed]
            text += f" The largest change is in {phase}: {_seconds(x)} against {_seconds(y)}."
    return Outcome(
        metric=SPEED,
        step=None,
        values=(a, b),
        best="min",
        worse_by=worse_by,
        phase=phase,
        text=text,
    )


def memory(first: Record, second: Record) -> Outcome | None:
    """The GPUs' peak if both have one, and otherwise the process's."""
    for ending, what in (("/peak_allocated", "GPU memory"), ("process_memory", "memory")):
        a, b = (
            max((m.max or 0 for n, m in each.system.items() if n.endswith(ending)), default=0)
            for each in (first, second)
        )
        if a > 0 and b > 0:
            worse_by = _worse_by(a, b, "min")
            figures = f"{a / 1e6:,.0f} MB against {b / 1e6:,.0f} MB at the peak"
            text = f"They use about as much {what}: {figures}."
            if abs(worse_by) > NOTABLE:
                amount = f"{_percent(abs(worse_by))} {'more' if worse_by > 0 else 'less'}"
                text = f"{first.label} uses {amount} {what}: {figures}."
            return Outcome(
                metric=MEMORY, step=None, values=(a, b), best="min", worse_by=worse_by, text=text
            )
    return None


def _averaged(name: str, points: int) -> int:
    if points < _DENSE or names.is_validation_metric(name):
        return 1
    return min(points // 10, _MOST_AVERAGED)


def _interpolated(record: Record, name: str, step: int) -> float | None:
    before, after = record.points_until(name, step, 4), record.points(name, start=step)
    if not (len(before.steps) and len(after.steps)):
        return None
    steps, values = [before.steps[-1], after.steps[0]], [before.values[-1], after.values[0]]
    return float(values[1] if steps[1] == step else np.interp(step, steps, values))


def _worse_by(one: float, other: float, best: Best) -> float:
    """A value that is not finite is worse than any that is."""
    if not (math.isfinite(one) and math.isfinite(other)):
        return -math.inf if math.isfinite(one) else math.inf if math.isfinite(other) else 0.0
    gap = one - other if best == "min" else other - one
    return gap / abs(other) if other else math.copysign(math.inf, gap) if gap else 0.0


def _times(record: Record, stop: int) -> dict[str, float] | None:
    """The usual seconds of a step, of its phases and of what is left of it."""
    steps, values, _ = record.points_until(metrics.STEP_TIME, stop, _READ_POINTS)
    kept = np.isfinite(values) & (values >= 0)
    kept[: min(_WARM_UP_STEPS, len(kept) - 1)] = False
    if metrics.COMPUTE_TIME in record.metrics:
        # Light steps have no phases.
        timed = np.isin(steps, record.points_until(metrics.COMPUTE_TIME, stop, _READ_POINTS).steps)
        kept &= timed | ~(kept & timed).any()
    steps, rest = steps[kept], values[kept]
    found = {}
    for name in (name for name in _PHASES if name in record.metrics and len(steps)):
        phase, seconds = record.points_until(name, stop, _READ_POINTS), np.zeros(len(steps))
        _, here, there = np.intersect1d(steps, phase.steps, return_indices=True)
        seconds[here] = np.clip(np.nan_to_num(phase.values[there]), 0, rest[here])
        found[name], rest = _usual(seconds), rest - seconds
    if found:
        # trainmon's samples and audits lie outside the phases, so only the quickest steps count.
        found[_REST] = float(np.quantile(rest, _QUANTILE))
        total = sum(found.values())
    elif len(steps):
        total = _usual(rest)
    else:
        # An imported file without times gives all of its points the same one.
        points = record.points_until(record.loss or "", stop, _READ_POINTS)
        each = np.diff(points.times) / np.diff(points.steps)
        total = float(np.median(each)) if len(each) >= _WARM_UP_STEPS else 0.0
    return found | {metrics.STEP_TIME: total} if 0 < total < math.inf else None


def _usual(seconds: NDArray[np.float64]) -> float:
    """A low quantile of the means of blocks of steps. A stall that comes every few steps counts.
    Other processes, which only ever add time, mostly do not."""
    size = min(max(len(seconds) // _BLOCKS, 1), _LARGEST_BLOCK)
    blocks = seconds[len(seconds) % size :].reshape(-1, size)
    return float(np.quantile(blocks.mean(axis=1), _QUANTILE))


def _apart(one: float, other: float) -> str:
    """Both, with enough digits to tell them apart."""
    digits = next((n for n in range(4, 17) if f"{one:.{n}g}" != f"{other:.{n}g}"), 4)
    return f"{one:.{digits}g} against {other:.{digits}g}"


def _percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _seconds(value: float) -> str:
    return f"{value:,.3g} s" if value >= 0.9995 else f"{value * 1000:.3g} ms"
