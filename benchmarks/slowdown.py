"""How much slower a model trains with default settings, and a check of the method."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.comparison import Comparison, Estimate, pooled
from benchmarks.figures import Figure, amount
from benchmarks.jobs.twins import BLOCK
from benchmarks.peers import WITH_HISTOGRAMS, WITH_PHASES
from benchmarks.server import Server


@dataclass(frozen=True)
class Plan:
    model: str
    batch: int
    pairs: int
    warm_up: int = 1
    """In blocks of ten steps."""
    block: int = BLOCK
    every: int = BLOCK
    """Steps between samples, for a monitor that does not choose that itself."""
    quick_pairs: int = 0
    """If not zero, blocks without a sample are timed in this many pairs, on a batch of one."""
    processes: int = 1
    """How many processes run ``pairs`` each, one after another. Not used with ``quick_pairs``."""
    planted: float = 0.0
    """The known cost, in seconds a step, that ``proof`` has to measure."""


def compare(
    bench: Bench, tool: str | Server, folder: Path | None = None, **arguments: Any
) -> Comparison:
    return Comparison(**bench.run("twins:compare", tool, folder, **arguments))


def slowdown(bench: Bench, work: str, at_most: float | None, plan: Plan, peer_pairs: int) -> Figure:
    with bench.server() as server:
        folders = [bench.folder("run") for _ in range(plan.processes)]
        ours, adds = _follow(bench, server, folders, plan)
        query = {"kind": "updates", "name": "0.weight", "start": plan.warm_up * BLOCK}
        samples = sum(len(server.get(f"runs/{f.name}/tensors", **query)["steps"]) for f in folders)
    if not (samples or bench.quick):
        raise AssertionError("no sample fell in the measured steps: raise --scale")
    # These peers look only at weights and gradients, so their cost does not depend on the batch.
    # With a batch of one, the cost rises above the noise in a fraction of the time.
    peers = {
        name: compare(bench, tool, model=plan.model, batch=1, pairs=peer_pairs).adds().seconds
        for name, tool in bench.among(WITH_HISTOGRAMS).items()
    }
    percent = ours.percent
    notes = [
        f"± {percent(adds.error):.1f}",
        f"a step takes {amount(ours.step * 1e3, 'ms')}",
        f"{samples} of {len(ours.plain) * plan.block:,} sampled",
        f"by its own count {percent(ours.own):.1f}% in the training thread, "
        f"and {percent(ours.background):.1f}% in the others",
    ]
    if plan.quick_pairs:
        notes.append(_full_batch(ours))
    # These work in every step, where the cost can depend on the batch. So they get trainmon's plan.
    for name, tool in bench.among(WITH_PHASES).items():
        folders = [bench.folder("run") for _ in range(plan.processes)]
        theirs, (peers[name], error) = _follow(bench, tool, folders, plan)
        alone = f", and {_full_batch(theirs)}" if plan.quick_pairs else ""
        notes.append(f"{name} ± {percent(error):.1f}{alone}")
    return Figure(
        work,
        percent(adds.seconds),
        "%",
        at_most=at_most,
        error=percent(adds.error),
        peers={name: percent(seconds) for name, seconds in peers.items()},
        note="; ".join(notes),
    )


def proof(bench: Bench, work: str, tolerance: float, plan: Plan) -> Figure:
    """By how many percentage points the method misses a known cost."""
    folders = [bench.folder("run") for _ in range(plan.processes)]
    found, adds = _follow(bench, "planted" if plan.planted else "null", folders, plan)
    measured, error = map(found.percent, adds)
    expected = found.percent(plan.planted)
    note = f"± {error:.1f}; measured {measured:.1f}% where there is {expected:.1f}%"
    return Figure(work, measured - expected, "%", at_least=-tolerance, at_most=tolerance, note=note)


def _full_batch(found: Comparison) -> str:
    percent, error = map(found.percent, found.adds())
    return f"from the full batch alone {percent:.1f}% ± {error:.1f}"


def _follow(
    bench: Bench, tool: str | Server, folders: list[Path], plan: Plan
) -> tuple[Comparison, Estimate]:
    arguments = {**asdict(plan), "defaults": True}
    del arguments["quick_pairs"], arguments["processes"]
    runs = [compare(bench, tool, folder, **arguments) for folder in folders]
    if not plan.quick_pairs:
        return pooled(runs)
    [full] = runs
    quick = compare(bench, tool, **arguments | {"batch": 1, "pairs": plan.quick_pairs})
    return full, full.adds_with(quick)
