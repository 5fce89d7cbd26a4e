from collections.abc import Sequence
from io import FileIO

class Flow:
    number: int
    """That of the next record."""
    def __new__(
        cls,
        queue: Sequence[object],
        names: tuple[str, ...],
        pieces: tuple[bytes, ...],
        step: int,
        epoch: float,
        /,
    ) -> Flow:
        """It takes rows with these ``names``, at steps that rise from ``step``. ``pieces`` are the
        JSON around the report's time and its columns. ``epoch`` is added to the rows' clocks."""

    def follow(self) -> bool:
        """Copies the new entries of the queue, and returns whether the flow goes on. One that does
        not fit ends it at its next tick."""

    def end(self) -> None:
        """Ends the flow at once."""

    def journal(
        self, file: int, marker: FileIO | None, pause: float, tick: float, /
    ) -> tuple[int, int, bool]:
        """Writes the new rows after ``pause``, and then every ``tick``, until it ends or they
        stop. Returns the rows and bytes that it has written, and whether the disk has failed."""
