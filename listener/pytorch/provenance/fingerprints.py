"""Takes a fingerprint of each stage of a few steps, so that the server can see where runs part.

The steps depend on neither the budget nor the clock, so any two runs share them.
"""

import math
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainmon.listener.base.deferred import Deferred, gather
from trainmon.listener.core.budget import FIRST_AUDITS
from trainmon.listener.pytorch.containers import first_floating
from trainmon.listener.pytorch.hooks.events import Events
from trainmon.listener.pytorch.observers.audits._fingerprints import Batch, Fingerprinter, inputs_of
from trainmon.listener.pytorch.observers.calls import Call
from trainmon.listener.pytorch.private.core import is_ordinary, without_function_modes
from trainmon.listener.pytorch.probe import Context, Forward, Probe, Update
from trainmon.listener.pytorch.provenance import sketches
from trainmon.listener.tensors.measure import fetch, fetch_norms
from trainmon.reports import limits
from trainmon.reports.base import clean_text
from trainmon.reports.provenance import FingerprintReport, LossFunction, Rows

_FIRST_STEPS = 4
_MOST_PASSES = _MOST_LOSSES = 4
# A step that only accumulates gradients is followed until the update, for this many iterations.
_PATIENCE = 64
_LOSS_SETTINGS = ("reduction", "label_smoothing", "ignore_index", "beta", "delta", "margin")


def next_mark(step: int) -> int:
    """The first of 4, 6, 8, 12, 16, 24, 32 and so on that is above ``step``."""
    power = max(1 << step.bit_length() >> 1, _FIRST_STEPS)
    return next(mark for mark in (power, power * 3 // 2, power * 2) if mark > step)


@dataclass
class _Step:
    """What has been taken in the current iteration. It holds none of the user's tensors."""

    parts: dict[str, Deferred[Any]] = field(default_factory=dict)
    """By the report's field."""
    weights: sketches.Taken | None = None
    gradients: list[Deferred[dict[str, Any]]] = field(default_factory=list)
    batches: list[Deferred[Rows]] = field(default_factory=list)
    losses: list[Deferred[LossFunction]] = field(default_factory=list)
    passes: int = 0
    trains: bool = False
    stepped: set[str] = field(default_factory=set)


class Fingerprints(Probe):
    """Looks at an attempt's first iterations, and at the first step from each ``next_mark`` on."""

    needs_norms = True

    def __init__(self, context: Context, events: Events) -> None:
        self._context, self._charge = context, events.charge
        self._fingerprinter = Fingerprinter()
        self._step = _Step()
        self._due = 0
        """The iteration of the next fingerprint."""
        self._follow_until = 0
        """Before this iteration, it waits for the update that the last fingerprint lacked."""
        self._last = 0, 0
        """The iteration and the step of the last fingerprint."""
        context.on_loss = self._loss_computed

    def rest(self) -> float:
        now = self._context.iteration
        return 0 if now < self._follow_until else max(self._due - now, 0)

    def forward_started(self, forward: Forward) -> None:
        if self._context.iteration < self._due:
            return
        step, trains = self._step, forward.module.training
        if trains and not step.trains:
            # The passes so far were a validation's, with gradients on.
            step.trains, step.passes, step.batches, step.losses = True, 0, [], []
        if step.trains and not trains:
            return
        step.passes += 1
        with self._working():
            if step.passes == 1:
                self._take_weights()
                self._take_set_up()
            if step.passes <= _MOST_PASSES and (rows := self._rows(inputs_of(forward))):
                step.batches.append(rows)

    def forward_ended(self, forward: Forward, output: Any) -> None:
        step = self._step
        if step.passes == 1 and step.trains == forward.module.training:
            with self._working():
                if (tensor := first_floating(output)) is not None:
                    taken = sketches.take({"output": tensor})
                    step.parts["output"] = taken.elements.then(
                        lambda _: sketches.sketches(taken).get("output")
                    )

    def backward_ended(self) -> None:
        context = self._context
        if not context.optimizers and context.iteration >= self._due:
            with self._working():
                self._step.gradients = [self._gradients(None)]

    def before_update(self, update: Update) -> None:
        now, step = self._context.iteration, self._step
        if (now >= self._due or now < self._follow_until) and update.key not in step.stepped:
            with self._working():
                if not step.stepped and self._lacks_weights():
                    self._take_weights()
                step.gradients.append(self._gradients(update))
            step.stepped.add(update.key)

    def iteration_ended(self, loss: object) -> None:
        context, step = self._context, self._step
        is_due = context.iteration >= self._due
        if not (is_due or step.stepped):
            return
        self._step = _Step()
        if is_due:
            self._plan(context.channel.step)
        waits = context.optimizers and step.passes and not step.stepped
        self._follow_until = context.iteration + _PATIENCE if waits else 0
        with self._working():
            self._send(step)

    def close(self) -> None:
        self._context.on_loss, self._step = None, _Step()

    def _plan(self, step: int) -> None:
        now, (before, earlier) = self._context.iteration, self._last
        self._last = now, step
        if now + 1 < _FIRST_STEPS:
            self._due = now + 1
        elif step > earlier:
            # The user's steps may count tokens or examples.
            ahead = -((step - next_mark(step)) * (now - before) // (step - earlier))
            self._due = now + max(ahead, 1)
        else:
            self._due = next_mark(now)

    @contextmanager
    def _working(self) -> Iterator[None]:
        began = time.perf_counter()
        with without_function_modes(), torch.no_grad():
            yield
        # In a sampled or audited iteration, every event is charged already.
        if not (self._context.sampling or self._context.auditing):
            self._charge(time.perf_counter() - began)

    def _parameters(self) -> dict[str, Tensor]:
        """Those at both ends of a model that has too many. DeepSpeed's and FSDP1's are not read."""
        named = [] if self._context.layout else list(self._context.parameters.items())
        half = limits.FINGERPRINT_TENSORS // 2
        return dict(named if len(named) <= 2 * half else named[:half] + named[-half:])

    def _lacks_weights(self) -> bool:
        """Lazy parameters get their values in the first pass."""
        weights = self._step.weights
        if weights is None or self._context.iteration:
            return weights is None
        return len(weights.sizes) < len(self._parameters())

    def _take_weights(self) -> None:
        parameters = self._parameters()
        taken = self._step.weights = sketches.take(parameters)
        norms = sketches.whole_norms(parameters, taken)
        self._step.parts["weights"] = Deferred(
            lambda: sketches.sketches(taken, norms()), [taken.elements, norms]
        )

    def _take_set_up(self) -> None:
        parts = self._step.parts
        parts["random"] = fetch(torch.get_rng_state()).then(
            lambda state: zlib.crc32(state.tobytes())
        )
        kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        dtypes = [str(torch.get_autocast_dtype(kind)).removeprefix("torch.") for kind in kinds]
        parts["autocast"] = Deferred.of(dtypes[0] if dtypes else None)

    def _gradients(self, update: Update | None) -> Deferred[dict[str, Any]]:
        held = None if update is None else set(update.names)
        taken = sketches.take(
            {
                name: parameter.grad
                for name, parameter in self._parameters().items()
                if parameter.grad is not None and (held is None or name in held)
            }
        )
        if update is None or update.norms is None:
            return taken.elements.then(lambda _: sketches.sketches(taken))
        names, norms = update.names, fetch_norms(update.norms)
        return Deferred(
            lambda: sketches.sketches(taken, dict(zip(names, norms(), strict=True))),
            [taken.elements, norms],
        )

    def _rows(self, tensors: dict[str, Tensor]) -> Deferred[Rows] | None:
        pending = self._fingerprinter.read(tensors, moments=True)
        return pending.fetch().then(_as_rows) if pending else None

    def _loss_computed(self, call: Call) -> None:
        """Only the first iterations are audited in every run."""
        losses = self._step.losses
        if call.validating or self._context.iteration >= FIRST_AUDITS:
            return
        if len(losses) < _MOST_LOSSES:
            settings = {name: call.argument(name) for name in _LOSS_SETTINGS}
            settings = {k: v for k, v in settings.items() if isinstance(v, int | float | str)}
            settings["weighted"] = any(
                call.argument(name) is not None for name in ("weight", "pos_weight")
            )
            name, line, target = call.name, call.line and clean_text(call.line), call.args[1]
            is_data = is_ordinary(target) and target.grad_fn is None and target.ndim
            rows: Deferred[Rows | None] | None = self._rows({"target": target}) if is_data else None
            losses.append(
                (rows or Deferred.of(None)).then(
                    lambda got: LossFunction(name=name, line=line, settings=settings, targets=got)
                )
            )

    def _send(self, step: _Step) -> None:
        if not (step.passes or step.stepped):
            return
        parts, channel = step.parts, self._context.channel
        parts |= {"batches": gather(step.batches), "loss_functions": gather(step.losses)}
        parts["gradients"] = gather(step.gradients).then(_merged)
        if (before := step.weights) and (step.stepped or not self._context.optimizers):
            after = sketches.take({n: p for n, p in self._parameters().items() if p.requires_grad})
            parts["updates"] = Deferred(
                lambda: sketches.differences(after, before), [after.elements, before.elements]
            )
        known: dict[str, Any] = {"step": channel.step, "passes": step.passes, "time": time.time()}

        def build() -> FingerprintReport:
            measured = {name: part() for name, part in parts.items()}
            return FingerprintReport(**channel.envelope, **known, **measured)

        channel.submit(Deferred(build, parts.values()))


def _as_rows(batch: Batch) -> Rows:
    moments = batch.moments
    return Rows(
        size=batch.size,
        whole=batch.fingerprint(),
        rows=[
            (row ^ row >> 32) % 2**32
            for row in batch.combined()[: limits.FINGERPRINT_ROWS].tolist()
        ],
        arguments={
            clean_text(name)[: limits.NAME_LENGTH] or "input": batch.fingerprint([name])
            for name in batch.rows
        },
        mean=moments.mean if moments else None,
        std=math.sqrt(moments.variance) if moments else None,
    )


def _merged(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: sketch for part in reversed(parts) for name, sketch in part.items()}
