"""Makes a spike's record. The training thread starts the copies, and the analysis thread does the
rest once they have arrived."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
from torch import Tensor

from trainmon.diagnosis import spikes
from trainmon.listener.base.deferred import Deferred, gather
from trainmon.listener.configuration import SpikeConfiguration
from trainmon.listener.pytorch.nan import suspects, values
from trainmon.listener.pytorch.nan.passes import Pass
from trainmon.listener.pytorch.nan.recorder import Row, layer_of
from trainmon.listener.pytorch.nan.tape import is_plain
from trainmon.listener.pytorch.probe import Context
from trainmon.listener.pytorch.spikes import files
from trainmon.listener.pytorch.spikes.contents import Viewer
from trainmon.listener.pytorch.spikes.files import MicroBatch
from trainmon.listener.pytorch.spikes.reader import GRADIENT, LossReader
from trainmon.listener.pytorch.spikes.terms import Losses
from trainmon.listener.tensors.measure import fetch
from trainmon.reports import metrics
from trainmon.reports.base import clean_text
from trainmon.reports.spikes import Example, LayerNorm, Level, SpikeReport

BATCH_BYTES = 64 << 20
"""The most that the copies of batches take, for all records that are being made."""
EXAMPLES, LAYERS, LOSSES = 8, 300, 2048
_USUAL_STEPS = 20
_NO_LOSSES = "The examples' losses could not be read."


@dataclass(eq=False)
class _Copies:
    """A step's micro-batches, on their way to the host."""

    batches: list[Deferred[MicroBatch]] = field(default_factory=list)
    nbytes: int = 0
    not_saved: str | None = None


class RecordMaker:
    def __init__(self, context: Context, reader: LossReader, settings: SpikeConfiguration) -> None:
        self._context, self._reader, self._settings = context, reader, settings
        self._viewer = Viewer(settings, context.channel)
        self._under_way: weakref.WeakSet[_Copies] = weakref.WeakSet()

    def submit(
        self,
        row: Row,
        passes: Sequence[Pass],
        before: Sequence[Row],
        loss: Level | None,
        norms: Mapping[str, Level],
        passed_over: int,
    ) -> None:
        """``norms`` are by optimizer, and ``before`` are the steps before ``row``."""
        context = self._context
        if loss and loss.spiked:  # The loss is that of this iteration's own passes.
            passes = passes[row.carried :] or passes
        copies = self._copy(passes, row.examples)
        report = SpikeReport(
            **context.channel.envelope,
            step=row.step,
            time=row.time,
            loss=loss,
            gradient_norm=max(norms.values(), key=_rise, default=None),
            sharded=bool(context.shards or context.layout),
            passed_over=passed_over,
        )
        # A row has let go of its passes by the time that this runs.
        earlier = [each for each in before if each.has_norms][-_USUAL_STEPS:]

        def build() -> SpikeReport | None:
            batches = [each() for each in copies.batches]
            _describe_layers(report, row, earlier)
            self._describe_examples(report, batches)
            # Data-parallel workers share their gradients, so each of them sees such a spike.
            shared = report.worker and not report.sharded and not (loss and loss.spiked)
            if shared and report.verdict != "data":
                return None
            report.not_saved = copies.not_saved
            if not report.not_saved:
                self._save(report, batches)
            return report

        context.channel.submit(Deferred(build, copies.batches))

    def _copy(self, passes: Sequence[Pass], examples: int | None) -> _Copies:
        groups = _micro_batches(passes)
        found = [next(filter(None, map(self._reader.fetch, g[::-1])), None) for g in groups]
        if any(found):  # The others were a teacher's, or the first half of a pair.
            groups = [group for group, losses in zip(groups, found, strict=True) if losses]
            found = list(filter(None, found))
        inputs = [_inputs(group[0]) for group in groups]
        copies = _Copies(nbytes=sum(t.nbytes for each in inputs for t in each.values()))
        if not any(inputs):
            copies.not_saved = "the model's inputs were not seen, or had been overwritten"
        elif copies.nbytes + sum(each.nbytes for each in self._under_way) > BATCH_BYTES:
            copies.not_saved = f"the copies of batches may take {BATCH_BYTES >> 20} MiB of memory"
            inputs, copies.nbytes = [{} for _ in groups], 0
        self._under_way.add(copies)
        # The oldest micro-batches of a very large step have been let go.
        rows = [next((len(t) for t, _ in g[0].inputs.values() if t.ndim), 0) for g in groups]
        complete = not passes or not passes[0].follows_dropped
        first = 0 if complete else max((examples or 0) - sum(rows), 0)
        for tensors, losses, count in zip(inputs, found, rows, strict=True):
            copies.batches.append(_fetch(tensors, losses or Deferred.of([]), first))
            first += count
        return copies

    def _describe_examples(self, report: SpikeReport, batches: list[MicroBatch]) -> None:
        names = {tuple(each.name for each in batch.terms) for batch in batches}
        if len(names) != 1 or not (terms := names.pop()):
            report.message = _NO_LOSSES
            return
        parts = [batch.by_row() for batch in batches]
        losses, counts = (np.concatenate(each) for each in zip(*parts, strict=True))
        places = [(at, row) for at, (own, _) in enumerate(parts) for row in range(len(own))]
        first = batches[0].first_row
        counted = np.flatnonzero((counts > 0) & np.isfinite(losses))
        if not len(counted):
            report.message = _NO_LOSSES
            return
        if report.loss and report.loss.value > 0 > losses[counted].mean():
            losses = -losses  # A hand-written loss was multiplied by a negative number.
        order = counted[np.argsort(-losses[counted], kind="stable")]
        ranked = (first + order).tolist(), losses[order].tolist()
        is_loss = terms != (GRADIENT,)
        if is_loss:
            judged = spikes.judge(*ranked, counts[order].tolist(), report.loss, len(batches))
            report.loss_function = " + ".join(dict.fromkeys(terms))
            if len(losses) <= LOSSES and not first:
                report.losses = np.where(counts > 0, losses, None).tolist()  # type: ignore[call-overload]
        else:
            judged = spikes.judge_by_spread(*ranked, GRADIENT)
        report.verdict, report.message = judged.verdict, judged.message
        report.rows, report.usual_loss = len(order), judged.usual
        for rank, index in enumerate(order[:EXAMPLES].tolist()):
            (at, row), value = places[index], float(losses[index])
            example = Example(
                index=first + index,
                loss=value if is_loss else None,
                gradient=None if is_loss else value,
                micro_batch=at + first // len(parts[0][0]),
                row=row,
                targets=int(counts[index]),
                outlier=rank < judged.outliers,
            )
            self._viewer.show(example, batches[at])
            report.examples.append(example)

    def _save(self, report: SpikeReport, batches: list[MicroBatch]) -> None:
        try:
            report.file = clean_text(str(files.save(report, batches, self._settings)))
        except (files.NoRoom, OSError, RuntimeError) as error:  # torch reports a full disk so.
            report.not_saved = clean_text(str(error))[:500]


def _rise(level: Level) -> tuple[bool, float]:
    return level.spiked, level.value / level.usual if level.usual else 0.0


def _micro_batches(passes: Sequence[Pass]) -> list[list[Pass]]:
    """A loop may call several parts of a model in turn. The first of them gets the batch."""
    trained = [each for each in passes if each.backpropagated] or passes
    groups: list[list[Pass]] = []
    for each in trained:
        if each.module is trained[0].module:
            groups.append([])
        groups[-1].append(each)
    return groups


def _inputs(kept: Pass) -> dict[str, Tensor]:
    found = suspects.batch(kept).items()
    return {name: each for name, each in found if is_plain(each) and not each.is_quantized}


def _fetch(
    inputs: Mapping[str, Tensor], losses: Deferred[list[Losses]], first_row: int
) -> Deferred[MicroBatch]:
    names, arrays = list(inputs), gather(map(fetch, inputs.values()))
    return Deferred(
        lambda: MicroBatch(dict(zip(names, arrays(), strict=True)), losses(), first_row),
        [arrays, losses],
    )


def _describe_layers(report: SpikeReport, row: Row, earlier: Sequence[Row]) -> None:
    usual = [_layer_norms(each) for each in earlier]
    layers = []
    for name, norm in _layer_norms(row).items():
        if known := [each[name] for each in usual if name in each]:
            layers.append(LayerNorm(name=values.storable(name), norm=norm, usual=median(known)))
    rises = sorted((each.norm / (each.usual or math.inf) for each in layers), reverse=True)
    least = rises[:LAYERS][-1] if rises else 0.0
    risen = [each for each in layers if each.norm / (each.usual or math.inf) >= least]
    report.layers, report.layer_count = risen[:LAYERS], len(layers)


def _layer_norms(row: Row) -> dict[str, float]:
    """Before clipping, which has divided all of an optimizer's gradients by one factor."""
    norms: dict[str, float] = {}
    for key, entry in row.entries.items():
        total, suffix = math.hypot(*entry.norms), f"/{key}" if key else ""
        if entry.skipped or entry.partial or not 0 < total < math.inf:
            continue
        unclipped: Any = row.values.get(metrics.UNCLIPPED_GRADIENT_NORM + suffix)
        clipped: Any = row.values.get(metrics.GRADIENT_NORM + suffix)
        factor = unclipped / clipped if type(unclipped) is type(clipped) is float else 1.0
        for name, norm in zip(entry.names, entry.norms, strict=False):
            layer = layer_of(name)
            norms[layer] = math.hypot(norms.get(layer, 0.0), norm * factor)
    return norms
