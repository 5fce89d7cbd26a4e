"""Reports that are too expensive to build in the training thread.

The analysis thread calls these builders. A report carries the time at which its builder was made.
"""

import time
from collections.abc import Callable

from trainmon.listener.base.channel import Envelope, Work
from trainmon.listener.base.deferred import Deferred
from trainmon.listener.base.guard import Guard, refuse
from trainmon.listener.base.rows import clean_name
from trainmon.listener.configuration import StatsUpdateConfiguration
from trainmon.listener.core.budget import Budget
from trainmon.listener.core.disk import stored_bytes
from trainmon.listener.media.values import Media
from trainmon.listener.stats.sample import Sample
from trainmon.reports.base import Report
from trainmon.reports.stats import StatsReport


def media_builder(
    envelope: Envelope,
    step: int,
    name: str,
    value: Media,
    guard: Guard,
    is_late: Callable[[], bool] = lambda: False,
) -> Work:
    """A value that cannot be encoded is left out with a warning. So is a video or a list that
    ``is_late``, because it must not keep the run's end from being recorded."""
    now = time.time()

    def check() -> None:
        if is_late():
            raise ValueError("the listener closed before it was encoded; `flush()` waits for that")

    def build() -> Report | None:
        try:
            return value._to_report(envelope, clean_name(name), step, now, check)
        except ValueError as error:
            refuse(guard, name, str(error))
            return None

    return Deferred(build, value._copies) if value._copies else build


def sample_builder(
    envelope: Envelope,
    step: int,
    sample: Sample,
    updates: StatsUpdateConfiguration,
    budget: Budget,
    guard: Guard,
) -> Work:
    """The time that it takes is charged to ``budget``."""
    now = time.time()

    def build() -> Report | None:
        began = time.thread_time()
        samples = sample.to_samples(step, updates, guard.warn)
        budget.sample_bytes = stored_bytes(samples) or budget.sample_bytes
        # Journaling, sending and diagnosing the report cost about as much again.
        budget.charge_background(2 * (time.thread_time() - began))
        return StatsReport(**envelope, time=now, samples=samples) if samples else None

    return Deferred(build, sample.inputs())
