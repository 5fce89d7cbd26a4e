"""``trainmon sync``"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from trainmon.commands.access import CommandError, TokenOption, UrlOption, connect
from trainmon.listener.delivery.address import journals_in
from trainmon.listener.delivery.batch_sender import BatchSender
from trainmon.listener.delivery.errors import UnauthorizedError, UndeliveredError
from trainmon.listener.delivery.journal.stream import Stream, find_streams
from trainmon.listener.delivery.transport import post_batch
from trainmon.settings import Settings


def sync(
    directory: Annotated[
        Path | None,
        typer.Argument(
            exists=True,
            file_okay=False,
            help="A folder with journals, at any depth. The default is TRAINMON_DIR.",
        ),
    ] = None,
    url: UrlOption = None,
    token: TokenOption = None,
    patience: Annotated[
        float, typer.Option(min=0, help="Seconds without progress after which to give up.")
    ] = 30.0,
) -> None:
    """Send journals to a server, and return once it has them.

    Without --url or TRAINMON_URL, each journal goes to the server that it was written for.
    """
    settings = Settings()
    directory = directory or journals_in(settings.dir)
    streams, problems = [], []
    for path in find_streams(directory):
        try:
            streams.append(Stream.open(path))
        except FileNotFoundError:
            continue  # Another sender has just finished it.
        except (OSError, ValueError) as error:
            problems.append(f"{path} cannot be read: {error}")
    by_server: dict[str | None, list[Stream]] = {}
    for stream in sorted(streams, key=lambda stream: stream.info.opened):
        by_server.setdefault(url or settings.url or stream.info.url, []).append(stream)
    columns = "Sending", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    postponed = False
    with Progress(*columns, console=Console(stderr=True), disable=not streams) as progress:
        task = progress.add_task("", total=sum(stream.size() for stream in streams))
        for server, own in by_server.items():
            # A temporary server must not ingest the journals first, or the bar would stand still.
            with connect(server, token, ingest=False) as client:
                sender = BatchSender(partial(post_batch, client), server, warn=_warn)
                problems += _send(sender, server, own, patience, partial(progress.advance, task))
            postponed |= sender.downgrade.postponed
    if problems:
        raise CommandError("\n".join([*problems, "What was not sent stays where it is."]))
    runs = len({stream.info.run for stream in streams})
    print(
        f"The server has all {'that it can take ' * postponed}of {runs} run{'s' * (runs > 1)}."
        if streams
        else f"Nothing to send: {directory} holds no journal (a folder with a stream.json)."
    )


def _send(
    sender: BatchSender,
    server: str | None,
    streams: list[Stream],
    patience: float,
    advance: Callable[[int], None],
) -> list[str]:
    """Returns what went wrong."""
    problems: list[str] = []
    for stream in streams:
        left, sent = stream.size(), sender.journal_bytes
        try:
            for _ in sender.deliver_all(stream, patience):
                more, sent = sender.journal_bytes - sent, sender.journal_bytes
                advance(more)
                left -= more
        except UndeliveredError as error:
            # These causes concern one journal, so the others may still get through.
            special = stream.info.refused or (stream.info.remainder_of and error.denied)
            if not (special or isinstance(error, UnauthorizedError)):
                return [*problems, f"{server or 'The server'} did not take the data: {error}"]
            problems.append(f"{stream.path}: {error}")
        advance(left)
        stream.remove_if_delivered()
    if sender.refused:
        problems.append(f"The server refused {sender.refused} of the reports.")
    if sender.downgrade.lost:
        problems.append(f"{sender.downgrade.lost} of the reports lost their newer parts.")
    return problems


def _warn(message: str) -> None:
    print(f"trainmon: {message}", file=sys.stderr, flush=True)
