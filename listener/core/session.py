"""A listener's lifetime: it builds the parts, and ends the run with the training or process."""

import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from trainmon.listener.base.channel import Envelope
from trainmon.listener.base.device_gate import gate, keep_forever
from trainmon.listener.base.errors import FindingError
from trainmon.listener.base.guard import Guard
from trainmon.listener.base.threads import start_thread
from trainmon.listener.base.totals import Totals
from trainmon.listener.core import overseer, shutdown
from trainmon.listener.core.adapter import Adapter, NoProfile, Services
from trainmon.listener.core.annotations import Annotations
from trainmon.listener.core.array_inputs import ArrayInputs, Trees
from trainmon.listener.core.background import Background
from trainmon.listener.core.budget import Budget
from trainmon.listener.core.description import Description
from trainmon.listener.core.earlier_totals import EarlierTotals
from trainmon.listener.core.files import FileRecorder
from trainmon.listener.core.iteration import Iteration
from trainmon.listener.core.loop import LoopTracker
from trainmon.listener.core.options import Options
from trainmon.listener.core.provenance import ProvenanceRecorder
from trainmon.listener.core.reporter import Reporter
from trainmon.listener.core.resume import find_start
from trainmon.listener.core.step_counter import StepCounter
from trainmon.listener.core.step_recorder import StepRecorder
from trainmon.listener.core.tokens import TokenRecorder
from trainmon.listener.delivery.queue import ReportQueue
from trainmon.listener.delivery.transport import Transport
from trainmon.listener.media.console import Console
from trainmon.listener.system.machine import describe_hardware, describe_software
from trainmon.listener.system.redaction import scrub_text
from trainmon.reports.batch import Receipt
from trainmon.reports.findings import Finding
from trainmon.reports.initialization import Hardware, Software, StatsInitializationReport
from trainmon.reports.lifecycle import EndReport, StartReport
from trainmon.reports.profiles import PROFILE_REFUSAL
from trainmon.settings import Settings

_DIAGNOSIS_SECONDS = 2.0
_CUT_SHORT = "Training was cut short, by an exception that the program caught or by an exit."


class Session:
    """Only a ``Stop`` leaves its methods, or in strict mode an error of ours."""

    def __init__(
        self,
        start: StartReport,
        settings: Settings,
        options: Options,
        make_adapter: Callable[[Services], Adapter],
        *,
        may_resume: bool,
        rewinds: bool,
    ) -> None:
        """If ``make_adapter`` raises, nothing has been started or written.

        Without ``rewinds``, steps that go back supersede only the values at the same steps.
        """
        self._options = options
        self._log_waits = bool(options.stop_on)
        self._step_waits = self._log_waits or options.executor.execution_mode != "sequential"
        self._overseer = overseer.current if overseer.current.follows_steps else None
        self._guard = guard = Guard(strict=settings.strict)
        self._stale_error = getattr(sys, "last_value", None)
        self._closing = threading.Lock()
        self._stopped_for: set[str] = set()
        self._profile_steps: int | None = None
        self.console: Console | None = None
        self._in_child = self._delivered = self._abandoned = False
        self.closed = False
        self.awaits_end = False
        """A framework will say when training ends. If it never does, training has crashed."""
        self.before_end: list[Callable[[BaseException | None], None]] = []
        """Called, the last one first, with what ends the session. They may still record."""
        self._machine: tuple[Software | None, Hardware | None] | None = None

        envelope: Envelope = {"run": start.run, "worker": start.worker, "attempt": start.attempt}
        queue, totals, iteration = ReportQueue(guard), Totals(), Iteration()
        totals.total_steps = options.total_steps
        self.counter = counter = StepCounter(partial(_warn_of_overwrite, guard))
        self._reporter = reporter = Reporter(
            envelope, queue, guard, iteration, counter, lambda: self.findings
        )
        budget = Budget(options.updates.reporting_frequency, options.updates.budget, totals)
        self.services = Services(reporter, guard, budget, totals, iteration, Description(reporter))
        self._iteration, adapter = iteration, make_adapter(self.services)
        self._arrays = ArrayInputs(self.services, options, alone=type(adapter) is Adapter)
        loop = LoopTracker(envelope, guard)
        self._recorder = StepRecorder(
            adapter,
            self.services,
            reporter,
            counter,
            loop,
            options.updates,
            watches_loss=self._log_waits,
        )

        self.annotations = Annotations(reporter, guard, self._recorder.step_for)
        self.files = FileRecorder(reporter, guard, self._recorder.step_for)

        self._close_replaced_sessions()
        token = settings.token.get_secret_value() if settings.token else None
        transport = Transport(settings.url, token, settings.dir)
        found = find_start(start, settings.dir, transport, may_resume=may_resume, rewinds=rewinds)
        self.start = found.report
        counter.start_at(found.step)
        earlier = EarlierTotals(settings.dir, found, transport.last_point)
        self._background = Background(
            found,
            settings,
            options,
            queue,
            transport,
            loop,
            guard,
            totals,
            budget,
            on_receipt=self._on_receipt,
            on_tick=self._on_tick,
        )
        self._provenance = ProvenanceRecorder(self.services, counter, options.initialization)
        shutdown.register(self)
        if not start.beside:
            with guard:
                self._describe(adapter)
            with guard:
                self._provenance.start(send_code=settings.send_code)
        with guard:
            self.console = Console(reporter) if options.updates.console else None
            self._recorder.start(TokenRecorder(earlier, options.updates, guard))

    @property
    def adapter(self) -> Adapter:
        return self._recorder.adapter

    @property
    def findings(self) -> list[Finding]:
        return self._background.analysis.findings

    def step(
        self,
        loss: Any,
        metrics: Any,
        step: Any,
        epoch: Any,
        examples: Any,
        trees: Trees | None,
        tokens: Any,
    ) -> None:
        try:
            bare = metrics is step is epoch is examples is trees is tokens is self._overseer is None
            if bare and self._iteration.pass_on and self._recorder.pass_on(loss):
                return
            if not (self.closed or self._guard.background_error) or self._accepts():
                arrays = self._arrays.measure(trees) if trees else None
                self._recorder.step(loss, metrics, step, epoch, examples, arrays, tokens)
                if self._profile_steps:
                    steps, self._profile_steps = self._profile_steps, None
                    self.profile(steps)
                if self._step_waits:
                    self._catch_up()
                if self._overseer:
                    self._overseer.stepped(self._reporter.envelope["run"], self.adapter)
        except Exception as error:
            if not self._guard.absorbs(error):
                raise

    def log(self, metrics: Any, step: Any, walltime: Any) -> None:
        try:
            if not (self.closed or self._guard.background_error) or self._accepts():
                self._recorder.log(metrics, step, walltime)
                if self._log_waits:
                    self._catch_up()
                if self._overseer:
                    self._overseer.logged(metrics)
        except Exception as error:
            if not self._guard.absorbs(error):
                raise

    def watch(self, make_adapter: Callable[[Services], Adapter], prefix: str) -> bool:
        """Watches a model from now on, unless another session does. ``unwatch`` ends that."""
        adapter = make_adapter(self.services)
        others = (each for each in shutdown.open_sessions() if isinstance(each, Session))
        if self._in_child or any(adapter.watches_same(each.adapter) for each in others):
            return False
        self._describe(adapter)
        self._provenance.begin_training()
        self._recorder.watch(adapter, prefix)
        return True

    def unwatch(self, error: BaseException | None) -> None:
        try:
            with self._guard:
                if error is not None and shutdown.outcome(error)["status"] == "failed":
                    self._recorder.adapter.fail(error)
        finally:
            with self._guard:
                self._recorder.close()

    def record(self, call: Callable[..., None], *arguments: Any) -> None:
        """Calls a method of ``annotations`` or ``files``, unless the session is closed."""
        with self._guard:
            if self._accepts():
                call(*arguments)

    def log_checkpoint(self, path: str, *, loaded: bool) -> None:
        self._provenance.add_checkpoint("loaded" if loaded else "saved", path)

    def profile(self, steps: int) -> None:
        with self._guard:
            try:
                self._recorder.adapter.profile(steps)
            except NoProfile as refusal:
                self._refuse_profile(str(refusal))
            except Exception as error:
                self._refuse_profile(scrub_text(f"{type(error).__name__}: {error}"))
                raise

    def flush(self, timeout: float | None) -> bool:
        if self.closed or self._in_child:
            return self._delivered
        with self._guard:
            self._recorder.release()
            self._flush_console()
            began = time.monotonic()
            hashed = self.files.wait(timeout)
            left = None if timeout is None else max(timeout - (time.monotonic() - began), 0)
            delivered = self._background.flush(left) and hashed
            self._guard.check()
            return delivered
        return False

    def close(self, error: BaseException | None = None, deadline: float | None = None) -> None:
        deadline = deadline or time.monotonic() + shutdown.CLOSE_SECONDS
        self.deliver(deadline, self.end(error, deadline))

    def end(self, error: BaseException | None, deadline: float) -> bool | None:
        """Completes the journal. Returns whether that worked, or None if it was done before."""
        if self._in_child or not self._closing.acquire(blocking=False):
            return None
        # A device gets half of the time left, so that the end is recorded even if it hangs.
        device_deadline = (time.monotonic() + deadline) / 2
        while self.before_end:
            with self._guard.background, gate.hurried(device_deadline):
                self.before_end.pop()(error)
        self.closed = True
        if error is None and self.awaits_end:
            error = self._fresh_error() or RuntimeError(_CUT_SHORT)
        report = EndReport(**self._reporter.envelope, **shutdown.outcome(error))
        with gate.hurried(device_deadline):
            self._stop_watching(error)
            with self._guard:
                self.files.close(device_deadline)
            return self._background.end(report, deadline, device_deadline)

    def deliver(self, deadline: float, complete: bool | None) -> None:
        """Sends the rest of the journal. ``complete`` is what ``end`` returned."""
        if complete is not None:
            with self._guard:
                self._delivered = self._background.deliver(deadline, complete=complete)
            self._guard.check()

    def abandon(self) -> None:
        """Notes that the listener was garbage collected.

        That can happen in any thread, even while an exception propagates, so the run is not ended
        here. It ends at exit, when another listener opens, or in a notebook within a moment.
        """
        self._abandoned = True

    def uncaught_error(self) -> BaseException | None:
        """The exception that is ending the program, if there is one."""
        return None if shutdown.is_interactive() else self._fresh_error()

    def forked(self, *, in_child: bool) -> None:
        if not in_child:
            self._background.sender.has_children = True
            return
        self._in_child = True
        # What these hold on a device is the parent's, and must not be destroyed here.
        keep_forever((self, self._recorder.adapter, self.services.iteration.values))
        with self._guard:
            self._reporter.after_fork(self._background.child_sink())
            self._recorder.after_fork()
            self.files.after_fork()

    def _stop_watching(self, error: BaseException | None) -> None:
        try:
            self.unwatch(error)
        finally:
            with self._guard:
                self._provenance.close()
            with self._guard:
                if self.console:
                    self.console.close()
            shutdown.unregister(self)

    def _fresh_error(self) -> BaseException | None:
        """The last uncaught exception, unless it is older than this session."""
        error = getattr(sys, "last_value", None)
        return None if error is self._stale_error else error

    def _accepts(self) -> bool:
        self._guard.check()
        if self.closed:
            self._guard.warn("closed", "The listener is closed, so nothing more is recorded.")
        return not self.closed

    def _close_replaced_sessions(self) -> None:
        """A notebook cell that is run again makes a listener that takes the old one's place."""
        run, adapter = self._reporter.envelope["run"], self._recorder.adapter
        for other in shutdown.open_sessions():
            if not isinstance(other, Session):
                continue
            same_run = shutdown.is_interactive() and other._reporter.envelope["run"] == run
            if same_run or other._abandoned or adapter.watches_same(other._recorder.adapter):
                other.close()

    def _describe(self, adapter: Adapter) -> None:
        wanted = self._options.initialization
        software, hardware = self._machine = self._machine or (
            describe_software() if wanted.software else None,
            describe_hardware() if wanted.hardware else None,
        )
        report = StatsInitializationReport(
            **self._reporter.envelope,
            software=software and adapter.describe_software(software),
            hardware=hardware and adapter.describe_hardware(hardware),
            model=adapter.describe_model() if wanted.model else None,
            executor=self._options.executor,
        )
        self.services.description.send(report)

    def _catch_up(self) -> None:
        """Waits for the diagnosis where the user asked for that, and applies ``stop_on``."""
        eventful, self._reporter.eventful = self._reporter.eventful, False
        if self._in_child:
            return
        if eventful or self._options.executor.execution_mode == "strict":
            self._background.diagnose(_DIAGNOSIS_SECONDS)
        for finding in self._background.analysis.fresh:
            wanted = finding.code in self._options.stop_on and finding.severity != "info"
            if wanted and finding.id not in self._stopped_for:
                self._stopped_for.add(finding.id)
                raise FindingError(finding)

    def _on_receipt(self, receipt: Receipt) -> None:
        if receipt.deleted:
            self._guard.warn("deleted", "This run was deleted; training goes on, unrecorded.")
        if receipt.profile_steps and self._options.executor.allow_remote_profile:
            self._profile_steps = receipt.profile_steps
        elif receipt.profile_steps:
            self._refuse_profile("it needs `ExecutorConfiguration(allow_remote_profile=True)`")

    def _refuse_profile(self, reason: str) -> None:
        """A page may be waiting for the profile, and reads this notice."""
        message = f"The trainer has refused a profile: {reason[:1000].rstrip('.')}."
        self._reporter.notice(PROFILE_REFUSAL, message)

    def _on_tick(self) -> None:
        self._flush_console()
        crashed = self.awaits_end and not self.closed and self._fresh_error()
        if (self._abandoned or crashed) and shutdown.is_interactive():
            self._abandoned = False
            start_thread("closer", self.close)

    def _flush_console(self) -> None:
        if self.console:
            self.console.flush()


def _warn_of_overwrite(guard: Guard, name: str) -> None:
    guard.warn(
        "overwrite",
        f"{name!r} was logged twice in one step, and the later value supersedes the earlier. "
        "Pass step= to keep both.",
    )
