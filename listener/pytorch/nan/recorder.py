"""The flight recorder: the last steps' gradient norms, loss and learning rates."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor

from trainmon.listener.base.deferred import Deferred
from trainmon.listener.core.iteration import Iteration
from trainmon.listener.pytorch.description import learning_rate_metric
from trainmon.listener.pytorch.nan.passes import Pass
from trainmon.listener.pytorch.probe import Update
from trainmon.listener.tensors.measure import fetch, local, on_host
from trainmon.reports.incidents import FlightRecord, IncidentReport

STEPS = 100
MAX_LAYERS = 2000
"""Keeps the report of a huge model within a record's size."""


class Entry:
    """One optimizer's step. Until its row is ready, a field may be a copy on its way."""

    __slots__ = ("names", "norms", "partial", "rates", "skipped")
    names: list[str]
    norms: Any
    rates: list[Any]
    skipped: Any
    partial: bool
    """The norms are only those of the witnesses."""

    def __init__(self, names: list[str], norms: Any, rates: list[Any], skipped: Any) -> None:
        self.names, self.norms, self.rates, self.skipped = names, norms, rates, skipped
        self.partial = False

    def is_bad(self) -> bool:
        return not math.isfinite(sum(self.norms)) and not self.skipped

    def layers_hit(self) -> list[str]:
        """The last layer first, as the backward pass goes."""
        named = zip(self.names, self.norms, strict=False)
        hit = [layer_of(name) for name, norm in named if not math.isfinite(norm)]
        return list(dict.fromkeys(reversed(hit)))


class Row:
    """One iteration."""

    step = 0
    loss: Any = None
    copies: tuple[Deferred[object], ...] = ()
    copied = False
    """It could not be read at once."""
    passes: Sequence[Pass] = ()
    """Held only until the row has been judged."""
    report: IncidentReport | None = None
    """What was found before its update, waiting for its step and loss."""
    values: Mapping[str, Any] = MappingProxyType({})
    """The listener's own scalars, such as the gradient norm before clipping."""
    spiked: tuple[object, ...] = ()
    """What was far above its level in this step."""
    # These are set only in a row that has to be judged.
    number = carried = 0
    """How many iterations came before it, and how many of ``passes`` belong to those."""
    examples: int | None = None
    time = 0.0

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    @property
    def has_norms(self) -> bool:
        return any(entry.norms and not entry.partial for entry in self.entries.values())


_SoundRow = tuple[int, Any, str, list[Any]]
"""The step, the loss, and the key and the rates of the optimizer. It becomes a row when read."""


class Recorder:
    """Values on a device are copied without a wait, so a row may be ready some steps late."""

    def __init__(self, wait: bool, iteration: Iteration) -> None:
        self.row = Row()
        self.on_row: Callable[[Row], None] | None = None
        """Gets each row that has been judged, while it still has its passes."""
        self.loss_bar = math.inf
        self.bars: list[tuple[str, float]] = []
        """A row is also judged if its loss, or one of these values, is above its bar."""
        self.due = math.inf
        """So is every row from this number on."""
        self._number_of_rows = 0
        self._wait, self._iteration = wait, iteration
        self._under_way: deque[Row] = deque()
        self._history: deque[Row | _SoundRow] = deque(maxlen=STEPS)

    def add_update(self, update: Update) -> Entry | None:
        """Returns its entry if that can be read at once, and is bad."""
        norms: Any
        names, norms = update.witnesses or (update.names, update.norms)
        if type(norms) is not list:
            norms = () if norms is None else self._read(norms)
        rates = []
        for group in update.optimizer.param_groups:
            rate = group.get("lr")
            rates.append(rate if type(rate) is float else self._number(rate))
        skipped = None if update.found_inf is None else self._number(update.found_inf)
        entry = self.row.entries[update.key] = Entry(names, norms, rates, skipped)
        entry.partial = update.witnesses is not None
        if callable(norms) or callable(skipped) or math.isfinite(sum(norms)):
            return None
        return None if skipped else entry

    def add_sound_row(self, step: Any, loss: object, key: str, rates: list[Any]) -> bool:
        """Adds a whole step without norms. Returns False instead if it has to be judged."""
        sound = loss is None or (type(loss) is float and -math.inf < loss < self.loss_bar)
        if not sound or self._number_of_rows >= self.due:
            return False
        self._number_of_rows += 1
        self._history.append((step, loss, key, rates))
        return True

    @property
    def is_idle(self) -> bool:
        return not (self._under_way or self.row.entries)

    def end_row(self, step: int, loss: object, passes: Sequence[Pass]) -> Iterable[Row]:
        """Returns the rows that have to be judged now: none, in a sound step on the host."""
        row = self.row
        if type(loss) is Tensor and loss.is_floating_point() and not loss.ndim and on_host(loss):
            loss = loss.item()
        row.step, row.loss = step, loss if type(loss) is float else self._number(loss)
        self.row = Row()
        row.values = values = self._iteration.values
        self._number_of_rows += 1
        late = row.copies or row.report or self._under_way or self._number_of_rows > self.due
        for name, bar in self.bars:
            late = late or type(value := values.get(name, 0.0)) is not float or value > bar
        if late or not -math.inf < (row.loss or 0.0) < self.loss_bar:
            row.passes, row.carried = tuple(passes), sum(each.carried for each in passes)
            row.number, row.examples = self._number_of_rows - 1, self._iteration.examples
            row.values, row.time = dict(values), time.time()
            self._under_way.append(row)
            return self.arrivals()
        self._history.append(row)
        return ()

    def arrivals(self, wait: bool = False) -> Iterator[Row]:
        """The ended rows that can now be read, in order. Each joins the history."""
        while self._under_way:
            row = self._under_way[0]
            if row.copies:
                if not (wait or all(copy.ready() for copy in row.copies)):
                    return
                row.copies, row.copied, row.loss = (), True, _arrived(row.loss)
                for entry in row.entries.values():
                    entry.norms, entry.skipped = _arrived(entry.norms), _arrived(entry.skipped)
                    entry.rates = [_arrived(rate) for rate in entry.rates]
            self._history.append(self._under_way.popleft())
            try:
                yield row
                if self.on_row:
                    self.on_row(row)
            finally:
                row.passes, row.report = (), None

    def history(self) -> list[Row]:
        rows = [each if isinstance(each, Row) else _expanded(*each) for each in self._history]
        self._history = deque(rows, maxlen=STEPS)
        return rows

    def _number(self, value: Any) -> Any:
        try:
            if not isinstance(value, Tensor):
                return None if value is None else float(value)
            if type(value) is Tensor and on_host(value):
                return float(value.item())
            return None if value.is_complex() else self._read(local(value).reshape(()))
        except (TypeError, ValueError, OverflowError, RuntimeError):
            return None  # The listener has its own warning for a loss that is no real number.

    def _read(self, tensor: Tensor) -> Any:
        if on_host(tensor):
            return tensor.tolist()
        copy = fetch(tensor)
        if self._wait:
            return copy().tolist()
        self.row.copies += (copy,)
        return copy


def tabulate(rows: list[Row], first_hit: list[str]) -> FlightRecord:
    """Where there are too many layers, those in ``first_hit`` are sure to be among the kept."""
    rates: dict[str, list[float | None]] = {}
    norms: dict[str, list[float | None]] = {}
    for index, row in enumerate(rows):
        for key, entry in row.entries.items():
            for group, rate in enumerate(entry.rates):
                name = learning_rate_metric(key, group, len(entry.rates))
                rates.setdefault(name, [None] * len(rows))[index] = rate
            if entry.skipped or (entry.partial and not entry.is_bad()):
                continue
            for name, norm in zip(entry.names, entry.norms, strict=False):
                layer = layer_of(name)
                column = norms.get(layer) or norms.setdefault(layer, [None] * len(rows))
                # Unlike ``hypot``, this lets a NaN win over an infinity.
                column[index] = math.sqrt(norm * norm + (so_far := column[index] or 0) * so_far)
    kept = set(list(dict.fromkeys([*first_hit, *norms]))[:MAX_LAYERS])
    return FlightRecord(
        steps=[row.step for row in rows],
        loss=[row.loss for row in rows],
        learning_rates=rates,
        gradient_norms={layer: column for layer, column in norms.items() if layer in kept},
    )


def _expanded(step: int, loss: Any, key: str, rates: list[Any]) -> Row:
    row = Row()
    row.step, row.loss, row.entries[key] = step, loss, Entry([], (), rates, None)
    return row


def _arrived(value: Any) -> Any:
    return value().tolist() if callable(value) else value


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]
