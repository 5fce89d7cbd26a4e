"""Checks each step's gradients and loss, and investigates those that stop being finite."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainmon.listener.base.device_gate import gate
from trainmon.listener.base.errors import PanicError
from trainmon.listener.core.iteration import Iteration
from trainmon.listener.pytorch.containers import differentiable
from trainmon.listener.pytorch.nan import incident, reproduction, suspects, values, wording
from trainmon.listener.pytorch.nan.incident import Verdict
from trainmon.listener.pytorch.nan.loss import LossSearch
from trainmon.listener.pytorch.nan.passes import CPU, Pass, Passes
from trainmon.listener.pytorch.nan.recorder import Entry, Recorder, Row
from trainmon.listener.pytorch.nan.replay import Replay
from trainmon.listener.pytorch.nan.ruin import Ruin
from trainmon.listener.pytorch.nan.taping import LossRecorder
from trainmon.listener.pytorch.probe import Context, Forward, Probe, Update
from trainmon.listener.tensors.measure import on_host
from trainmon.reports.incidents import IncidentReport, Origin, Value

MAX_INCIDENTS = 10
"""A loop may catch panics, or roll back, for ever. Later panics are raised, but not stored."""
LOSS_INCIDENTS = 5
"""A bad loss alone gets no incident after this many, which leaves room for bad gradients."""
POSTPONED_BYTES = 256 << 20
"""The largest weights that are copied for a replay at the end of the training."""

_SLIPPED = "this was a light step, and its bad gradients were found only in the weights"


@dataclass
class _Postponed:
    """A replay that waits until the training is over, and the incident that it will replace."""

    replay: Replay
    compose: Callable[[Verdict], IncidentReport]
    report: IncidentReport | None = None


class NanWatch(Probe):
    def __init__(self, context: Context, tapes: LossRecorder, iteration: Iteration) -> None:
        self._context, self._tapes = context, tapes
        executor = context.executor
        switches: dict[Value, bool] = {
            "nan": executor.panic_on_nan,
            "inf": executor.panic_on_infinity,
        }
        self._panics = {value for value, on in switches.items() if on}
        self._saves = executor.reproduction_dir is not None
        self._waits = context.hunts_nans or executor.execution_mode == "strict"
        self._requested = bool(self._panics) or executor.replay == "on"
        """The user has asked for the op at once, even if a replay cannot be isolated."""
        self._postponed: _Postponed | None = None
        self._passes = self.passes = Passes()
        self._recorder = self.recorder = Recorder(self._waits, iteration)
        self._device: torch.device | None = None
        self._follow_model()
        self.model_draws = False
        """Whether a sampled pass has drawn random numbers on the host."""
        self._incidents = 0
        self._ruined: Ruin | None = None
        """Non-finite gradients have reached the weights, so later ones tell nothing."""

    def forward_started(self, forward: Forward) -> None:
        if self._context.sampling:
            self._follow_model()
        if self._ruined and self._ruined.is_undone():
            self._recover()
        if not self._ruined:
            self._passes.begin(forward, self._device)

    @property
    def can_wait(self) -> bool:
        """Whether it needs to hear of the next step only if that goes wrong."""
        busy = self._ruined or self._passes.kept or self._passes.copies_inputs
        return self._device is CPU and not busy and self._recorder.is_idle

    def adopt(self, forward: Forward, rng: Tensor | None, version: int, followed: bool) -> None:
        """Like ``forward_started``, but later. The generator's state and the version of the only
        input are those of then. Unless ``model_draws``, any state will do.

        Unless it is ``followed``, nothing will be heard of its output and its backward pass.
        """
        self._passes.begin(forward, CPU)
        kept = self._passes.kept[-1]
        kept.backdate(rng, version)
        kept.output_unseen = kept.backpropagated = not followed

    def forward_ended(self, forward: Forward, output: Any) -> None:
        if self._device is None or (kept := self._passes.by_forward.get(id(forward))) is None:
            return
        if self._context.sampling and not self.model_draws:
            self.model_draws = kept.has_drawn()
        if type(output) is Tensor:
            kept.keep_output(output, only=True)
        elif outputs := differentiable(output):
            kept.keep_output(outputs[0], only=False)

    def backward_started(self, forward: Forward, index: int, gradient: Tensor) -> None:
        self._passes.add_gradient(forward, index, gradient)

    def before_update(self, update: Update) -> None:
        if update.key in self._recorder.row.entries:
            self._end_row()  # A loop may update many times in an iteration.
        if bad := self._recorder.add_update(update):
            self._bad_gradients(update, bad)
        elif self._ruined and not self._recorder.row.copies:
            self._look_for_recovery(self._recorder.row)
        self._passes.note_update()

    def iteration_ended(self, loss: object) -> None:
        # With no update, a GradScaler or the loop has skipped the step, or is still accumulating.
        applied = self._passes.updated or not self._context.optimizers
        try:
            step, passes = self._context.channel.step, self._passes.kept
            for row in self._recorder.end_row(step, loss, passes):
                self._judge(row, applied)
        finally:
            if applied:
                self._passes.clear()
            else:
                self._passes.carry_over()

    def close(self) -> None:
        if self._recorder.row.entries:
            self._end_row()
        for row in self._recorder.arrivals(wait=True):
            self._judge(row, applied=False)
        self._passes.clear()
        postponed, self._postponed = self._postponed, None
        if postponed and (old := postponed.report):
            new = postponed.compose(postponed.replay.run())
            if old.origin.op and not new.origin.op:
                new = old.model_copy(update={"not_replayed": new.not_replayed})
            kept = {
                name: getattr(old, name) for name in ("name", "step", "history", "reproduction")
            }
            self._context.channel.submit(new.model_copy(update=kept))

    def _follow_model(self) -> None:
        """The model may be moved at any time."""
        self._device, context = self._replay_device(), self._context
        replays = context.executor.replay != "off" and not context.layout
        self._tapes.enabled = replays and self._device is not None

    def _look_for_recovery(self, row: Row) -> None:
        if self._ruined and self._ruined.is_disproved_by(row.entries):
            self._recover()

    def _recover(self) -> None:
        """The weights are good again, so the next bad gradients have a cause of their own."""
        if self._panics or self._incidents < MAX_INCIDENTS:
            self._ruined = None

    def _replay_device(self) -> torch.device | None:
        """The weights' device, if bad gradients would be seen in time for a replay."""
        if (self._context.executor.replay == "off" or self._context.layout) and not self._saves:
            return None
        weight = next(iter(self._context.parameters.values()), None)
        if weight is None:
            return CPU
        if not (self._waits or on_host(weight)):
            return None
        return CPU if weight.is_cpu else weight.device

    def _end_row(self) -> None:
        """Ends a row in the middle of an iteration, where no loss is known."""
        for row in self._recorder.end_row(self._context.channel.step, None, self._passes.kept):
            self._judge(row, applied=False)

    def _judge(self, row: Row, applied: bool) -> None:
        if row.report:
            self._store(row.report)
        if row.copied:
            self._look_for_recovery(row)
        if row.report or self._ruined:
            return
        loss = row.loss or 0.0
        if row.copied and (bad := [item for item in row.entries.items() if item[1].is_bad()]):
            key, entry = bad[0]
            self._ruined = Ruin(key)
            self._passes.clear()
            why = "the gradients were checked without waiting for the device"
            self._store_unhurried(row, Verdict(refusal=why, replay_would_help=True), entry)
        elif not math.isfinite(loss):
            verdict = Verdict(refusal="no optimizer step was about to apply non-finite gradients")
            skipped = any(each.skipped for each in row.entries.values())
            if applied and not skipped and values.level(loss).word in self._panics:
                if row.entries:  # Its finite gradients have left the weights fit for a replay.
                    verdict = self._investigate(row.passes, None, loss)
                else:
                    self._search_loss(verdict, row.passes, loss)
                report = self._compose(verdict, row.passes, None, loss)
                report.panicked = True
                self._store(report)
            elif self._incidents < LOSS_INCIDENTS and self._is_new(row):
                if not row.copied:
                    self._search_loss(verdict, row.passes, loss)
                self._store_unhurried(row, verdict, None)

    def _is_new(self, row: Row) -> bool:
        """Whether a bad loss comes after a good one, or after the loop has gone back."""
        *_, before, _ = row, row, *self._recorder.history()
        good = before.loss is not None and math.isfinite(before.loss)
        return not self._incidents or good or before.step > row.step

    def _bad_gradients(self, update: Update, entry: Entry) -> None:
        if self._ruined and not self._panics:
            return
        seen = _values_seen(update, entry)
        if self._ruined and not seen & self._panics:
            return
        if not self._ruined and self._blame_light_step(update):
            return
        passes = self._passes.behind_gradients()
        try:
            verdict = self._investigate(passes, entry, 0.0)
            report = self._compose(verdict, passes, entry, 0.0)
        except Exception as error:
            # An error of ours must neither cost the user the stop, nor bring a replay every step.
            if seen & self._panics:
                raise PanicError("The gradients are not finite.") from error
            self._ruined = Ruin(update.key)
            raise
        report.panicked = bool({*seen, report.origin.value} & self._panics)
        if not self._ruined and self._incidents < MAX_INCIDENTS:
            report.reproduction = self._save(passes, report.origin, verdict)
        self._passes.clear()
        self._tapes.release()
        self._recorder.row.report = report
        if report.panicked:
            self._end_row()
        # A sharded parameter may not be read between steps.
        sharded = self._context.layout or self._context.shards
        self._ruined = Ruin(update.key) if sharded else Ruin.by(update, entry)

    def _blame_light_step(self, update: Update) -> bool:
        """Stores an incident for the step before, if that has applied a bad gradient which its
        witnesses did not show. Returns whether it has."""
        last = next(reversed(self._recorder.history()), None)
        if last is None or not last.entries or last.has_norms or self._context.shards:
            return False
        if not (hit := suspects.ruined_by_gradients(update)):
            return False
        verdict = Verdict(refusal=_SLIPPED, replay_would_help=True)
        self._store(self._compose(verdict, [], Entry([*hit], [*hit.values()], [], None), 0.0))
        self._passes.clear()
        self._ruined = Ruin(update.key)
        return True

    def _investigate(self, passes: Sequence[Pass], entry: Entry | None, loss: float) -> Verdict:
        self._tapes.stop()
        if self._ruined:
            verdict = Verdict(refusal="an earlier step had already ruined the weights")
        elif layout := self._context.layout:
            verdict = Verdict(refusal=f"the model may run a collective (`{layout.library}`)")
        elif self._context.executor.replay == "off":
            verdict = Verdict(refusal="it is switched off", replay_would_help=True)
        else:
            verdict = self._replay(passes, entry, loss)
        if verdict.reproduced and verdict.origin is None and self._passes.incomplete:
            verdict.reproduced = None  # The culprit may be among the passes that were let go.
        if verdict.origin is None and not self._context.layout:
            verdict.origin = suspects.first_tainted_weight(self._context.models)
        if verdict.origin is None or verdict.origin.source == "loss":
            self._search_loss(verdict, passes, loss)
        return verdict

    def _search_loss(self, verdict: Verdict, passes: Sequence[Pass], loss: float) -> None:
        if self._tapes.enabled and not self._ruined:
            verdict.fault = LossSearch(passes, verdict.outputs, loss).run(self._tapes.tapes())
            if verdict.origin and not self._tapes.every_step:
                verdict.replay_would_help = True

    def _replay(self, passes: Sequence[Pass], entry: Entry | None, loss: float) -> Verdict:
        context = self._context
        prepare = partial(Replay, passes, context.modules, bad_loss=entry is None)
        verdict = prepare(trusting=self._requested).run()
        if not verdict.unsafe:
            return verdict
        verdict.replay_would_help = True
        size = sum(each.numel() * each.itemsize for each in context.parameters.values())
        if self._postponed is None and size <= POSTPONED_BYTES:
            compose = partial(self._compose, passes=list(passes), entry=entry, loss=loss)
            self._postponed = _Postponed(prepare(trusting=True, own_weights=True), compose)
            verdict.refusal = f"{verdict.refusal}, so it waits until the training is over"
        return verdict

    def _save(self, passes: Sequence[Pass], origin: Origin, verdict: Verdict) -> str | None:
        directory = self._context.executor.reproduction_dir
        if directory is None:
            return None
        try:
            return str(reproduction.save(self._context, passes, origin, verdict.fault, directory))
        except Exception as error:  # A full disk, or an input that cannot be pickled.
            self._context.channel.notice("reproduction", f"No reproduction was saved: {error}")
            return None

    def _compose(
        self, verdict: Verdict, passes: Sequence[Pass], entry: Entry | None, loss: float
    ) -> IncidentReport:
        return incident.compose(self._context.channel.envelope, verdict, passes, entry, loss)

    def _store(self, report: IncidentReport) -> None:
        """Also raises the panic that ``report`` tells of."""
        self._incidents += 1
        self._context.keep_detail()
        date = partial(incident.dated, report, self._recorder.history())
        if self._postponed and self._postponed.report is None:
            report.name = "postponed"
            self._postponed.report = date()
        if self._incidents <= MAX_INCIDENTS:
            self._context.channel.submit(date)
        if report.panicked:
            report = date()
            raise PanicError(wording.account(report), report.origin, report)

    def _store_unhurried(self, row: Row, verdict: Verdict, entry: Entry | None) -> None:
        """Stores an incident without making the training thread wait for a device."""
        compose = partial(self._compose, verdict, row.passes, entry, row.loss or 0.0)
        if self._waits or all(map(on_host, self._context.parameters.values())):
            self._store(compose())
        else:
            self._incidents += 1
            history = self._recorder.history()
            self._context.channel.submit(lambda: incident.dated(gate.use_later(compose), history))


def _values_seen(update: Update, entry: Entry) -> set[Value]:
    seen = {values.level(norm).word for norm in entry.norms if not math.isfinite(norm)}
    # A NaN hides an infinity in a norm.
    hit = (p.grad for p, norm in zip(update.parameters, entry.norms, strict=True) if norm != norm)
    if any(grad is not None and values.has_infinity(grad) for grad in hit):
        seen.add("inf")
    return seen
