"""``trainmon prune``"""

import re
import time
from contextlib import closing
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from trainmon.commands.access import CommandError, DatabaseOption, database_for
from trainmon.commands.selection import printable

if TYPE_CHECKING:
    from trainmon.storage.prune import Candidate, Pruner, Selection
    from trainmon.storage.tensors.thinning import Thinning

_SECONDS = {"h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}


def _age(text: str) -> float:
    if match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)([hdw])", text):
        return float(match[1]) * _SECONDS[match[2]]
    raise typer.BadParameter(f"{text!r} is not hours, days or weeks, such as 36h, 90d or 12w")


def prune(
    older_than: Annotated[
        float | None,
        typer.Option(
            parser=_age, metavar="AGE", help="Runs whose last report is this old: 36h, 90d, 12w."
        ),
    ] = None,
    project: Annotated[
        list[str] | None, typer.Option(help="Runs of this project; repeatable.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs, and change nothing.")
    ] = False,
    compact: Annotated[
        bool | None,
        typer.Option(help="Give free space back to the disk. By default, if any data was deleted."),
    ] = None,
    db: DatabaseOption = None,
    tensors_older_than: Annotated[
        float | None,
        typer.Option(
            parser=_age, metavar="AGE", help="Keep the runs; delete tensor statistics of this age."
        ),
    ] = None,
    keep_every: Annotated[
        int | None,
        typer.Option(min=1, metavar="STEPS", help="Of those, keep one sample in this many steps."),
    ] = None,
) -> None:
    """Delete runs for good, by age, project or both. Running ones are spared.

    With --tensors-older-than the runs stay, and only their old tensor statistics are deleted.
    """
    from trainmon.storage.prune import Pruner, Selection
    from trainmon.storage.tensors.thinning import Thinning

    if keep_every is not None and tensors_older_than is None:
        raise CommandError("--keep-every needs --tensors-older-than")
    if older_than is None and tensors_older_than is None and not project:
        raise CommandError(
            "say which runs to delete, with --older-than, --project or both, "
            "or which tensor statistics, with --tensors-older-than"
        )
    before = None if older_than is None else time.time() - older_than
    selection = Selection(before=before, projects=project or ())
    with closing(Pruner(database_for(db))) as pruner:
        size = pruner.size()
        if tensors_older_than is None:
            count = _delete_runs(pruner, selection, dry_run=dry_run)
        else:
            thinning = Thinning(before=time.time() - tensors_older_than, keep_every=keep_every)
            count = _thin_runs(pruner, selection, thinning, dry_run=dry_run)
        if dry_run:
            return
        pruner.purge(shrink=compact is not False)
        if count if compact is None else compact:
            pruner.compact()
            print(f"The database went from {decimal(size)} to {decimal(pruner.size())}.")


def _delete_runs(pruner: "Pruner", selection: "Selection", *, dry_run: bool) -> int:
    verb, count = "Would delete" if dry_run else "Deleted", 0
    for run in pruner.find(selection):
        gone = not run.running and (dry_run or pruner.delete(run.id, selection))
        count += gone
        last = f"last report {datetime.fromtimestamp(run.updated):%Y-%m-%d %H:%M}"
        which = _named(run)
        print(f"{verb} {which}, {last}" if gone else f"Spared {which}, in use", flush=True)
    print(f"{verb} {count} run{'s' * (count != 1)}.", flush=True)
    return count


def _thin_runs(
    pruner: "Pruner", selection: "Selection", thinning: "Thinning", *, dry_run: bool
) -> int:
    verb, count = "Would delete" if dry_run else "Deleted", 0
    for run in pruner.find(selection):
        if not (steps := pruner.count_samples(run.id, thinning)):
            continue
        if not run.running and (dry_run or pruner.thin(run.id, selection, thinning)):
            count += 1
            print(f"{verb} {steps:,} sample{'s' * (steps != 1)} of {_named(run)}", flush=True)
        else:
            print(f"Spared {_named(run)}, in use", flush=True)
    print(f"{verb} tensor statistics of {count} run{'s' * (count != 1)}.", flush=True)
    return count


def _named(run: "Candidate") -> str:
    return printable(f"{run.id} ({run.project}, {run.name})")
