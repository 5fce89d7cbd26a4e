"""Figures as tables, and their place in the documentation."""

import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.bars import draw
from benchmarks.figures import Figure, amount

HEADER = ("Work", "trainmon", "Peers", "Target", "Met", "Detail")
_FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)


def _target(figure: Figure) -> str:
    if figure.lead is not None:
        return f"{figure.lead:g}× better than the best"
    bounds = (("at least", figure.at_least), ("at most", figure.at_most))
    return ", ".join(
        f"{words} {amount(bound, figure.unit)}" for words, bound in bounds if bound is not None
    )


def cells(figure: Figure) -> tuple[str, ...]:
    """A row under ``HEADER``."""
    value = amount(figure.value, figure.unit)
    if (advantage := figure.advantage) is not None:
        word = "better" if advantage >= 1 else "worse"
        value += f", {amount(max(advantage, 1 / advantage), '×')} {word}"
    others = ", ".join(f"{name} {amount(other)}" for name, other in figure.ranked_peers())
    undecided = "unsettled" if figure.error and figure.at_most is not None else ""
    verdict = {True: "yes", False: "no", None: undecided}[figure.met]
    return figure.work, value, others, _target(figure), verdict, figure.note


def _markdown(figures: Iterable[Figure]) -> str:
    rows = [HEADER, ("---",) * len(HEADER), *map(cells, figures)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _machine() -> str:
    cpu, described = platform.processor(), Path("/proc/cpuinfo")
    if described.exists() and (found := re.search(r"model name\s*: (.+)", described.read_text())):
        cpu = found[1]
    releases = ", ".join(f"{peers.PEERS[name]} {pin}" for name, pin in peers.VERSIONS.items())
    return (
        f"Measured on {os.cpu_count()} logical cores ({cpu}) with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB and no GPU, under {platform.system()}, "
        f"Python {platform.python_version()}, torch {version('torch')} and "
        f"NumPy {version('numpy')}. The peers are {releases}."
    )


def publish(measured: dict[str, list[Figure]], order: Iterable[str], checkout: Path) -> None:
    """Replaces these benchmarks' figures in the page and its chart, and keeps the others'."""
    record = checkout / "benchmarks" / "results.json"
    known = json.loads(record.read_text(encoding="utf-8")) if record.exists() else {}
    known |= {name: [asdict(figure) for figure in rows] for name, rows in measured.items()}
    known = {name: known[name] for name in order if name in known}
    record.write_text(json.dumps(known, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

    figures = [Figure(**row) for rows in known.values() for row in rows]
    page = checkout / "docs" / "performance.md"
    page.with_suffix(".svg").write_text(draw([f for f in figures if f.peers]), encoding="utf-8")
    chart = "![trainmon beside its peers, with the figures of the table below](performance.svg)"
    section = f"{chart}\n\n{_markdown(figures)}\n{_machine()}\n"
    text = _FIGURES.sub(lambda _: section, page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
