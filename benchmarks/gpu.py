"""The slowdown of a GPT-2-sized model on a GPU, eager and compiled."""

from collections.abc import Iterator

import torch

from benchmarks.bench import Bench
from benchmarks.figures import Figure, amount
from trainmon.selftest.checks.slowdown import TARGET


def measure(bench: Bench) -> Iterator[Figure]:
    if not (bench.quick or torch.cuda.is_available()):
        raise SystemExit("The benchmark gpu needs a CUDA device. --quick runs it in miniature.")
    sizes = {"device": "cpu", "warm_up": 1} if bench.quick else {"device": "cuda"}
    sizes["pairs"] = bench.size(256, 2)
    for work, compiled in (("Slowdown of GPT-2 on a GPU", False), ("The same, compiled", True)):
        with bench.server() as server:
            ours = bench.run("gpu:compare", server, url=server.url, compiled=compiled, **sizes)
        if not (ours["sampled_steps"] or bench.quick):
            raise AssertionError("no sample fell in the measured steps: raise --scale")
        notes = [
            f"± {ours['standard_error']:.1f}",
            f"{ours['parameters']:,} parameters on {ours['device']}, in batches of {ours['batch']}",
            f"a step takes {amount(ours['step_ms'], 'ms')}",
            f"{ours['sampled_steps']} of {ours['steps']:,} sampled",
            f"the background threads take {ours['background_cpu_percent']:.1f}% of a core",
        ]
        error, note = ours["standard_error"], "; ".join(notes)
        yield Figure(work, ours["percent"], "%", at_most=TARGET, error=error, note=note)
