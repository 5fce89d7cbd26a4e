"""``python -m benchmarks [NAME...]``"""

import sys
import tempfile
import time
import traceback
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks import peers as peer_environment
from benchmarks.bench import CHECKOUT, Bench
from benchmarks.figures import Figure
from benchmarks.results import HEADER, cells, publish

WHOLE_RUN = (
    "scalars", "tensors", "mlp", "transformer", "ingest", "charts",
    "live", "workers", "layers", "disk", "lists", "memory", "profiling", "browser", "importing",
)  # fmt: skip
NAMES = (*WHOLE_RUN, "diagnosis", "live_page", "gpu")


def show(name: str, figures: list[Figure], seconds: float) -> None:
    table = Table(*HEADER, title=f"{name}, in {seconds:.0f} s", title_justify="left")
    for figure in figures:
        table.add_row(*map(Text, cells(figure)), style="red" if figure.met is False else None)
    Console(width=None if sys.stdout.isatty() else 220).print(table)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of: {', '.join(NAMES)}.")] = None,
    peers: Annotated[bool, typer.Option(help="Measure the other trackers too.")] = True,
    quick: Annotated[bool, typer.Option("--quick", help="Only show that it all runs.")] = False,
    scale: Annotated[float, typer.Option(min=0.01, help="Multiplies sizes and repeats.")] = 1.0,
    write: Annotated[
        bool, typer.Option("--write", help="Put the named benchmarks' figures in the docs.")
    ] = False,
) -> None:
    """Measures trainmon against its targets, and exits with 1 if it misses one.

    Without names, it runs all but the last three, and rewrites the figures in docs/performance.md.
    """
    if unknown := set(names or ()) - set(NAMES):
        raise typer.BadParameter(f"no benchmark {', '.join(unknown)}; there are {', '.join(NAMES)}")
    complete = peers and not quick
    if write and not complete:
        raise typer.BadParameter("--write needs the peers and the full sizes")
    if peers:
        peer_environment.install(version("torch").partition("+")[0])
    missed = broken = False
    for name in names or WHOLE_RUN:
        start = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="trainmon-benchmark-") as scratch:
            bench = Bench(Path(scratch), peers, quick, scale)
            try:
                figures = list(import_module(f"benchmarks.{name}").measure(bench))
            except Exception:
                # Continue, so that one broken benchmark does not waste the others' time.
                traceback.print_exc()
                broken = True
                continue
        show(name, figures, time.monotonic() - start)
        missed |= any(figure.met is False for figure in figures)
        if write or (complete and not names):
            publish({name: figures}, NAMES, CHECKOUT)
    raise typer.Exit(int(broken or (missed and not quick)))


if __name__ == "__main__":
    typer.run(main)
