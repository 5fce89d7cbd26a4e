"""The thread that sends a listener's journal."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from trainmon.listener.base.guard import Guard
from trainmon.listener.base.threads import Wakeup
from trainmon.listener.base.totals import Totals
from trainmon.listener.delivery.batch_sender import BATCH_BYTES, Backoff, BatchSender
from trainmon.listener.delivery.errors import UnauthorizedError, UndeliveredError
from trainmon.listener.delivery.journal.stream import Stream
from trainmon.listener.delivery.journal.writer import Journal
from trainmon.listener.delivery.transport import Transport
from trainmon.reports.batch import Receipt

_PAUSES = 0.3, 5.0
# The budget can lengthen the server's pause by this factor, up to this many seconds. So a run
# whose page is open is still sent within a second.
_STRETCH, _LONGEST_STRETCHED = 3, 3.0
# At exit, a server counts as down after this many failures in a row, or this long with no answer.
_FAILURES, _SILENCE_SECONDS = 3, 2.5
_LAST_CHANCE_SECONDS = 0.2


class Sender:
    """Retries until the listener closes. It also sends the journals of forked children."""

    def __init__(
        self,
        journal: Journal,
        transport: Transport,
        guard: Guard,
        totals: Totals,
        on_receipt: Callable[[Receipt], None],
        pause_after: Callable[[float], float] = lambda cost: 0.0,
    ) -> None:
        """``pause_after`` gives the least wait after a turn that took so much CPU time."""
        self._pause_after = pause_after
        self._journal, self._transport, self._guard = journal, transport, guard
        self._totals, self._on_receipt = totals, on_receipt
        self._batch_sender = BatchSender(
            transport.post, journal.info.url, remainder_limit=journal.limit
        )
        self._signal, self._progress = Wakeup(), threading.Condition()
        # Flushes are numbered. These are the last one requested, and the last one completed.
        self._asked = self._answered = 0
        self._failures = self._tries = self._refused = 0
        self._posted_at: float | None = None
        self._slow_failure = self._stopped = False
        self._pause, self._born = _PAUSES[0], time.monotonic()
        self._children: dict[str, Stream] = {}
        self.has_children = False
        threading.Thread(target=self._run, name="trainmon sender", daemon=True).start()

    def flush(self, timeout: float | None) -> bool:
        """Returns whether the server got the whole journal within ``timeout`` seconds."""
        with self._progress:
            asked = self._ask()
            self._progress.wait_for(lambda: self._answered >= asked or self._stopped, timeout)
            return self._answered >= asked

    def finish(self, deadline: float) -> bool:
        """Flushes and then stops the thread. It waits only briefly for a server that is down."""
        now = time.monotonic()
        unanswered = self._posted_at is not None and now - self._posted_at > _SILENCE_SECONDS
        if unanswered or self._slow_failure:
            deadline = min(deadline, now + _LAST_CHANCE_SECONDS)
        with self._progress:
            asked, tries = self._ask(), self._tries + (self._posted_at is not None)
            self._progress.wait_for(
                lambda: (
                    self._answered >= asked or (self._tries > tries and self._failures >= _FAILURES)
                ),
                deadline - now,
            )
            self._stopped = True
            self._signal.send()
            self._progress.notify_all()
            return self._answered >= asked

    def _ask(self) -> int:
        self._asked += 1
        self._signal.send()
        return self._asked

    def _run(self) -> None:
        backoff = Backoff()
        while not self._stopped:
            asked, pause, began = self._asked, self._pause, time.thread_time()
            with self._guard.background:
                try:
                    self._send_all(thorough=asked > self._answered)
                except UndeliveredError as error:
                    self._failed(error)
                    pause = backoff.next()
                    # The server asked for this wait, so a flush must not shorten it.
                    time.sleep(error.retry_after)
                    pause -= error.retry_after
                else:
                    wanted = self._pause_after(time.thread_time() - began)
                    longest = min(_STRETCH * self._pause, _LONGEST_STRETCHED)
                    backoff, pause = Backoff(), max(min(wanted, longest), self._pause)
                    with self._progress:
                        self._answered = asked
                        self._progress.notify_all()
            self._totals.background_time["sender"] = time.thread_time()
            waited_for = self._asked > self._answered
            self._signal.wait(min(pause, 1.0) if waited_for else pause)
        self._transport.close()

    def _send_all(self, *, thorough: bool) -> None:
        """Sends the records that exist now. Newer ones wait, unless there is a backlog."""
        journal = self._journal
        if self._failures:
            journal.refresh()  # The server may have read the journal from the disk meanwhile.
        count = journal.count
        while journal.next < count and not self._stopped:
            before = self._batch_sender.sent_bytes
            if not self._deliver(journal):
                journal.refresh()
                if journal.next < count:
                    self._guard.lose("reports that vanished from the disk", count - journal.next)
                    journal.begin_again()
                journal.acknowledge(count)
            elif self._batch_sender.sent_bytes - before > BATCH_BYTES // 2 and not thorough:
                count = journal.count
        if self.has_children:
            self._send_children()
        if journal.next < count:
            raise UndeliveredError("the listener has closed")

    def _send_children(self) -> None:
        for path in self._journal.path.parent.glob(f"{self._journal.info.id}.*"):
            if path.name not in self._children:
                with suppress(OSError, ValueError):
                    self._children[path.name] = Stream.open(path)
        for name, stream in list(self._children.items()):
            if not (stream.info.refused or stream.info.remainder_of):
                while not self._stopped and self._deliver(stream):
                    pass
                if stream.remove_if_delivered():
                    del self._children[name]

    def _deliver(self, stream: Stream) -> bool:
        self._posted_at = time.monotonic()
        try:
            receipt = self._batch_sender.deliver(stream)
        except UnauthorizedError:
            if not self._transport.relies_on_directory:
                stream.mark_denied()
            raise
        self._posted_at = None
        if self._batch_sender.refused > self._refused:
            self._refused += 1
            self._guard.lose("reports that the server refused")
        if lost := self._batch_sender.downgrade.lost:
            self._batch_sender.downgrade.lost = 0
            self._guard.lose("parts of reports that the server is too old for", lost)
        if receipt and receipt.left_out:
            self._guard.warn("limit", f"The server does not store everything: {receipt.left_out}.")
        if receipt:
            self._failures, self._slow_failure = 0, False
            # People watch a run that has just started, so its first pauses are short.
            wanted = min(receipt.pause, (time.monotonic() - self._born) / 2)
            self._pause = min(max(wanted, _PAUSES[0]), _PAUSES[1])
            self._on_receipt(receipt)
        return receipt is not None

    def _failed(self, error: UndeliveredError) -> None:
        took, self._posted_at = time.monotonic() - (self._posted_at or time.monotonic()), None
        self._slow_failure = max(took, error.retry_after) > _SILENCE_SECONDS
        with self._progress:
            self._tries += 1
            self._failures += _FAILURES if error.denied or error.absent else 1
            self._progress.notify_all()
        if self._stopped or (self._asked > self._answered and not error.denied):
            return
        if error.denied:
            self._guard.warn("denied", f"The server takes no reports ({error}); they wait on disk.")
        elif self._failures >= _FAILURES and self._journal.info.url:
            self._guard.warn(
                "down", f"The server is not answering ({error}); reports wait on disk."
            )
