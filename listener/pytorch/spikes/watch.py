"""Decides which steps get a record.

The flight recorder compares each step with a bar that is set here. So this code runs only for the
steps that cross it, and now and then to move it.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from trainmon.diagnosis import spikes
from trainmon.listener.base.deferred import Deferred
from trainmon.listener.base.errors import DeviceError
from trainmon.listener.configuration import SpikeConfiguration
from trainmon.listener.pytorch.nan.passes import Pass
from trainmon.listener.pytorch.nan.recorder import STEPS, Recorder, Row
from trainmon.listener.pytorch.probe import UNTIL_SAMPLED, Context, Probe
from trainmon.listener.pytorch.spikes.reader import LossReader
from trainmon.listener.pytorch.spikes.record import RecordMaker
from trainmon.reports import metrics
from trainmon.reports.spikes import Level

BURST = 30
"""This many spikes in quick succession get a record."""
REFILL_STEPS = 500
"""After that, one in this many steps does, and any that is far larger than all before it."""
_LARGER = 1.5
# The bars are moved after this share of the steps so far, and at least this often.
_STALE_SHARE, _STALE_STEPS = 0.15, 250


@dataclass
class _Signal:
    """The loss, or one optimizer's gradient norm."""

    names: tuple[str, ...]
    """The metrics that hold it. The first one that a step has counts."""
    limits: spikes.Sensitivity
    start: float | None = None
    level: float = math.nan
    bar: float = math.inf
    peak: float = 0.0
    """The largest excess of the spike that is going on."""
    last_spike: Row | None = None
    largest: float = 0.0
    """The largest excess that has been recorded."""

    def read(self, row: Row) -> float | None:
        if not self.names:
            value = row.loss
        else:
            value = next((row.values[name] for name in self.names if name in row.values), None)
        return value if type(value) is float and math.isfinite(value) else None

    def measure(self, rows: Sequence[Row]) -> None:
        known = [(value, self.names in row.spiked) for row in rows if (value := self.read(row))]
        values, marks = [value for value, _ in known], [mark for _, mark in known]
        if self.start is None and len(values) >= spikes.BEFORE:
            self.start = abs(sorted(values[: spikes.BEFORE])[spikes.BEFORE // 2])
        self.level, self.bar = spikes.level_and_bar(values, marks, self.start or 0.0, self.limits)


class SpikeWatch(Probe):
    def __init__(
        self, context: Context, recorder: Recorder, reader: LossReader, settings: SpikeConfiguration
    ) -> None:
        self._context, self._recorder = context, recorder
        self._records = RecordMaker(context, reader, settings)
        self._loss = _Signal((), spikes.LOSS)
        names = metrics.UNCLIPPED_GRADIENT_NORM, metrics.GRADIENT_NORM
        self._norms = {
            key: _Signal(tuple(f"{name}/{key}" if key else name for name in names), spikes.NORM)
            for key in context.optimizers
        }
        self._waiting: deque[tuple[Row, Sequence[Pass]]] = deque()
        """Steps whose norms are still on a device."""
        self._due = 0
        self._credit, self._credited = float(BURST), 0
        self._passed_over = 0
        recorder.on_row, recorder.due = self._arrived, 0

    def rest(self) -> float:
        return UNTIL_SAMPLED

    def close(self) -> None:
        self._recorder.on_row = None
        try:
            self._drain(wait=True)
        except DeviceError:
            self._waiting.clear()

    def _arrived(self, row: Row) -> None:
        self._waiting.append((row, row.passes))
        self._drain(wait=False)

    def _drain(self, *, wait: bool) -> None:
        names = [name for signal in self._norms.values() for name in signal.names]
        while self._waiting:
            row, passes = self._waiting[0]
            values = {name: row.values[name] for name in names if name in row.values}
            late = [value for value in values.values() if isinstance(value, Deferred)]
            if not (wait or all(map(Deferred.ready, late)) or len(self._waiting) > STEPS // 2):
                self._recorder.due = 0
                return
            self._waiting.popleft()
            row.values = {
                name: value() if isinstance(value, Deferred) else value
                for name, value in values.items()
                if wait or not isinstance(value, Deferred) or value.ready()
            }
            self._judge(row, passes)
        self._recorder.due = self._due

    def _judge(self, row: Row, passes: Sequence[Pass]) -> None:
        signals = {signal.names: signal for signal in (self._loss, *self._norms.values())}
        values = {key: signal.read(row) for key, signal in signals.items()}
        crossed = any((values[key] or -math.inf) > each.bar for key, each in signals.items())
        if not crossed and row.number < self._due:
            return
        before = self._steps_before(row)
        news = larger = False
        levels = {}
        for key, signal in signals.items():
            signal.measure(before)
            if (value := values[key]) is None or math.isnan(signal.level):
                continue
            levels[key] = Level(value=value, usual=signal.level, spiked=value > signal.bar)
            if value > signal.bar:
                row.spiked += (key,)
                # A spike that lasts several steps gets another record only if it grows.
                last = next((each for each in reversed(before) if signal.read(each)), None)
                excess, peak = value - signal.level, signal.peak * (last is signal.last_spike)
                news |= excess > _LARGER * peak
                larger |= excess > _LARGER * signal.largest
                signal.peak, signal.last_spike = max(peak, excess), row
                signal.largest = max(signal.largest, excess)
        self._set_bars(row, len(before))
        if news and self._may_record(row, larger):
            norms = {key: levels[s.names] for key, s in self._norms.items() if s.names in levels}
            self._records.submit(row, passes, before, levels.get(()), norms, self._passed_over)
            self._passed_over = 0
            self._context.keep_detail()

    def _steps_before(self, row: Row) -> list[Row]:
        """Those since the loop last went back, because it then has another level."""
        history = self._recorder.history()
        end = history.index(row) if row in history else 0
        start = end
        while start and history[start - 1].step <= history[start].step:
            start -= 1
        return history[start:end]

    def _set_bars(self, row: Row, known: int) -> None:
        recorder = self._recorder
        recorder.loss_bar = self._loss.bar
        recorder.bars = [(name, each.bar) for each in self._norms.values() for name in each.names]
        steps = row.number if known >= STEPS // 2 else known
        self._due = row.number + min(1 + int(_STALE_SHARE * steps), _STALE_STEPS)

    def _may_record(self, row: Row, larger: bool) -> bool:
        self._credit = min(self._credit + (row.number - self._credited) / REFILL_STEPS, BURST)
        self._credited = row.number
        if self._credit < 1 and not larger:
            self._passed_over += 1
            return False
        self._credit = max(self._credit - 1, 0)
        return True
