"""The only interface to the database."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy

from trainmon.reports.base import Document, Report
from trainmon.reports.batch import Batch, Receipt
from trainmon.storage.alerts import AlertStore
from trainmon.storage.archive.transfer import TransferStore
from trainmon.storage.database import Database
from trainmon.storage.deletion import Purger
from trainmon.storage.diagnoses import DiagnosisStore
from trainmon.storage.documents import DocumentStore
from trainmon.storage.errors import UnavailableError
from trainmon.storage.history import read_history
from trainmon.storage.ingest import ingest
from trainmon.storage.presence import PresenceStore
from trainmon.storage.recent import RecentCache, RecentStore
from trainmon.storage.runs.runs import RunStore
from trainmon.storage.scope import confine
from trainmon.storage.series.across import AcrossStore
from trainmon.storage.series.reader import SeriesStore
from trainmon.storage.shown import ShownStore
from trainmon.storage.team.notes import NoteStore
from trainmon.storage.team.saved_views import SavedViewStore
from trainmon.storage.team.webhooks import WebhookStore
from trainmon.storage.tensors.reader import TensorStore
from trainmon.storage.tokens import TokenStore
from trainmon.storage.upkeep import Upkeep


class Store:
    """Runs and their data, in SQLite or Postgres.

    All methods, including those of ``runs``, ``series`` and the other parts, block and are
    thread-safe. Other processes may use the same database. Any method may raise
    ``UnavailableError``, and has then changed nothing.
    """

    def __init__(self, url: str) -> None:
        """Opens a SQLite file or a Postgres database, and migrates it to the current schema.

        Raises ``IncompatibleError`` for one that this program cannot use.
        """
        self._recent = RecentCache()
        self._attach(Database(url))

    def within(self, projects: Collection[str]) -> "Store":
        """Returns a view that finds only the runs of ``projects``.

        Writing to another project, or moving a run to one, raises ``ForbiddenError``. Closing this
        store also closes the view.
        """
        view = copy(self)
        view._attach(confine(self._database, projects))
        return view

    def _attach(self, database: Database) -> None:
        self._database = database
        self.runs = RunStore(self._database)
        self.series = SeriesStore(self._database)
        self.across = AcrossStore(self._database)
        self.recent = RecentStore(self._database, self._recent)
        self.tensors = TensorStore(self._database)
        self.documents = DocumentStore(self._database)
        self.shown = ShownStore(self._database)
        self.presence = PresenceStore(self._database)
        self.diagnoses = DiagnosisStore(self._database)
        self.alerts = AlertStore(self._database)
        self.notes = NoteStore(self._database)
        self.saved_views = SavedViewStore(self._database)
        self.webhooks = WebhookStore(self._database)
        self.transfer = TransferStore(self._database)
        self.tokens = TokenStore(self._database)
        self.purger = Purger(self._database)
        self.upkeep = Upkeep(self._database)

    def ingest(self, batch: Batch, project: str = "default", sender: str | None = None) -> Receipt:
        """Stores a batch durably: all of it or none, and no numbered report twice.

        A new run goes into ``project``, unless its start report names another. It belongs to
        ``sender``, or else to the user in its start report.
        """
        return ingest(self._database, self._recent, [batch], project, sender)[0]

    def ingest_together(
        self, batches: Sequence[Batch], sender: str | None = None
    ) -> Sequence[Receipt | Exception]:
        """Does what ``ingest`` does for each batch in turn, but in one transaction if it can.

        A batch that fails has its error in the place of its receipt, and does not affect the rest.
        """
        try:
            return ingest(self._database, self._recent, batches, "default", sender)
        except Exception as error:
            if len(batches) == 1 or isinstance(error, UnavailableError):
                return [error] * len(batches)
        return [self.ingest_together([batch], sender)[0] for batch in batches]

    def history(
        self,
        run: str,
        worker: int = 0,
        documents: Iterable[type[Document]] = (),
        metrics: Callable[[str], bool] = lambda name: True,
        most_points: int = 2**63,
    ) -> Iterator[Report]:
        """Yields a worker's stored data as reports, without what is superseded.

        The initialization report comes first. Then come, in step order, the scalars whose name
        ``metrics`` accepts, whole tensor samples, and the ``documents``. A series with more than
        ``most_points`` points is thinned evenly, but keeps each chunk's extremes.
        """
        return read_history(self, run, worker, documents, metrics, most_points)

    def check(self) -> None:
        """Raises ``UnavailableError`` unless the database answers."""
        self.runs.revisions(())

    def close(self) -> None:
        self._database.close()
