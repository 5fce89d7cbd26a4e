"""The tensor measurements of one sampled iteration."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from trainmon.listener.base.deferred import Deferred
from trainmon.listener.configuration import StatsUpdateConfiguration
from trainmon.listener.stats.extra import compute_extra
from trainmon.listener.stats.statistics import Measurement, histograms_of
from trainmon.listener.stats.vital_signs import Reading
from trainmon.reports.base import Kind
from trainmon.reports.shards import grid_width, on_grid
from trainmon.reports.statistics import EXTRA
from trainmon.reports.stats import ExtraStatistic, Histogram, Shard, TensorSample, TensorStats


@dataclass
class Sample:
    """One iteration's tensors, measured but not yet put into a report."""

    readings: dict[Kind, dict[str, Deferred[Measurement]]] = field(default_factory=dict)
    void: Deferred[bool] | None = None
    """Whether the optimizer's step turned out to be skipped."""
    shards: Mapping[str, Shard | bool] = field(default_factory=dict)
    """This worker's shard of each parameter, or False if another worker reports the parameter."""
    vital_signs: list[tuple[Kind, Deferred[ExtraStatistic]]] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.readings.values())) + len(self.vital_signs)

    def __or__(self, other: "Sample") -> "Sample":
        kinds = self.readings | other.readings
        both = {k: self.readings.get(k, {}) | other.readings.get(k, {}) for k in kinds}
        return replace(self, readings=both)

    def add_vital_signs(self, signs: Iterable[Reading], updates: StatsUpdateConfiguration) -> None:
        """Leaves out what ``updates`` does not select, and names that the user has taken."""
        taken = {each.name for each in updates.statistics}
        self.vital_signs += [
            (each.sign.kind, Deferred(partial(each.to_extra, updates.selects), [each.values]))
            for each in signs
            if getattr(updates, each.sign.kind) and updates.include and each.sign.name not in taken
        ]

    def inputs(self) -> list[Deferred[object]]:
        """Every deferred value that ``to_samples`` reads."""
        found: list[Deferred[object]] = [self.void] if self.void else []
        found += [reading for _, reading in self.vital_signs]
        return found + [each for named in self.readings.values() for each in named.values()]

    def to_samples(
        self, step: int, updates: StatsUpdateConfiguration, warn: Callable[[str, str], None]
    ) -> list[TensorSample]:
        """Builds the report's samples. It waits for the device unless all ``inputs`` are ready."""
        if self.void and self.void():
            return []
        measured = {
            kind: {name: read() for name, read in readings.items()}
            for kind, readings in self.readings.items()
        }
        reported = {
            kind: {name: each for name, each in named.items() if self.shards.get(name, True)}
            for kind, named in measured.items()
            if named and getattr(updates, kind)
        }
        bins = updates.histogram_bins if updates.histograms else 0
        whole = [
            each
            for kind, named in reported.items()
            for name, each in named.items()
            if not self._shard_of(kind, name)
        ]
        histograms = iter(histograms_of(whole, bins))
        samples = []
        for kind, named in reported.items():
            parameters = measured.get("parameters", {}) if kind == "updates" else {}
            tensors: list[TensorStats] = []
            for name, each in named.items():
                norm = parameters[name].l2 if name in parameters else 0.0
                ratio = each.l2 / norm if norm else None
                if shard := self._shard_of(kind, name):
                    stats = each.named(name, _on_grid(each, bins), ratio)
                    stats.shard = shard.model_copy(update={"parameter_l2": norm})
                else:
                    stats = each.named(name, next(histograms), ratio, rounded=True)
                tensors.append(stats)
            extra = compute_extra((*EXTRA, *updates.statistics), kind, named, warn)
            samples.append(TensorSample(step=step, kind=kind, tensors=tensors, extra=extra))
        for kind, reading in self.vital_signs:
            if not any(each.kind == kind for each in samples):  # As in a compiled model.
                samples.append(TensorSample(step=step, kind=kind, tensors=[]))
            _add_extra(next(each for each in samples if each.kind == kind), reading())
        return samples

    def _shard_of(self, kind: Kind, name: str) -> Shard | None:
        shard = None if kind == "activations" else self.shards.get(name)
        return shard if isinstance(shard, Shard) else None


def _add_extra(sample: TensorSample, new: ExtraStatistic) -> None:
    """Each of several optimizers has a reading of the same statistic."""
    if known := next((each for each in sample.extra if each.name == new.name), None):
        known.values.update(new.values)
    else:
        sample.extra.append(new)


def _on_grid(found: Measurement, bins: int) -> Histogram | None:
    if not (bins and found.finite):
        return None
    width = grid_width(found.min, found.max, bins)
    counts = Counter({math.floor(end / width): 0 for end in (found.min, found.max)})
    values = found.sample[np.isfinite(found.sample)].astype(np.float64)
    counts.update(np.floor(values / width).astype(np.int64).tolist())
    return on_grid(counts, width, sampled=len(found.sample) < found.size)
