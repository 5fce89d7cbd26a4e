"""The listener beside ``torch.compile`` and CUDA graphs."""

import time
from functools import partial

import torch
from torch import nn

from trainmon.reports import metrics
from trainmon.selftest.lab import STEPS, Lab
from trainmon.selftest.models import Gpt
from trainmon.selftest.outcomes import NotApplicable, control, require
from trainmon.selftest.training import Training, deterministic, require_unchanged

# Longer than the writer thread sleeps, so that it wakes up during each capture.
_CAPTURE_SECONDS = 0.05


def compiled(lab: Lab) -> None:
    """A compiled training is unchanged, is recorded, and is not compiled again."""
    lab.figures["compiler"] = lab.backend.compiler
    make = partial(Training, lab.device, Gpt, compiler={"backend": lab.backend.compiler})
    with control("torch.compile"), deterministic():
        make().train()
    with torch.compiler.set_stance("fail_on_recompile"):
        require_unchanged(lab, make)


def compiled_graphs(lab: Lab) -> None:
    """The same with ``mode="reduce-overhead"``, whose graphs overwrite their earlier outputs."""
    make = partial(Training, lab.device, compiler={"mode": "reduce-overhead"})
    with lab.backend.counting_replays() as replays:
        with control("torch.compile"), deterministic():
            make().train()
        if not replays:
            raise NotApplicable("Even with no listener, the compiler replays no graph here.")
        require_unchanged(lab, make)
        with deterministic():
            before = len(replays)
            make().train_watched(lab)
    lab.figures["replays"] = watched = len(replays) - before
    # A forward and a backward graph in each step, once new weights have been warmed up.
    require(watched >= STEPS, "The listener keeps graphs from being replayed.")


def cuda_graphs(lab: Lab) -> None:
    """Graphs are captured while the listener's values are still on their way to the host."""
    model = nn.Linear(512, 512).to(lab.device)
    x, y = (torch.zeros(512, 512, device=lab.device) for _ in range(2))

    @torch.no_grad()
    def forward() -> None:
        y.copy_(model(x))
        time.sleep(_CAPTURE_SECONDS)

    forward()  # cuBLAS cannot start during a capture.
    lab.backend.capture(forward)()
    losses = []
    with lab.watch(model, None) as listener:
        for _ in range(STEPS):
            losses.append(model(x).sum().detach())
            listener.step(losses[-1])
            replay = lab.backend.capture(forward)
            x.normal_()
            replay()
            with torch.no_grad():
                require(torch.allclose(y, model(x), atol=1e-2), "A replay gives a wrong result.")
    stored = list(lab.series(listener.run_id, metrics.LOSS).values())
    require(stored == [loss.item() for loss in losses], "The stored losses are not the real ones.")
