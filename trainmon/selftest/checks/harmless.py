"""The listener does not hold the training up, change it or break it."""

import gc
import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from trainmon.selftest.lab import STEPS, Lab
from trainmon.selftest.models import Gpt
from trainmon.selftest.outcomes import Failed, NotApplicable, control, require
from trainmon.selftest.training import Training, require_unchanged

_EPOCHS = 3


def no_synchronisation(lab: Lab) -> None:
    """No step makes a call that torch knows to wait, and a step ends while the device is busy."""
    one = torch.ones(1, device=lab.device)
    with suppress(RuntimeError), lab.backend.refusing_waits():
        one.item()
        raise Failed("A planted wait has not been detected.")
    for make in (
        partial(Training, lab.device, scaled=True, fused=True),
        partial(Training, lab.device, partial(Gpt, mixed=True), fused=True),
    ):
        with control("a training that never waits"):
            plain = make()
            with lab.backend.refusing_waits():
                plain.train()
            require(_runs_ahead(lab, plain.step), "A step waits for a busy device.")
        training = make()
        with lab.watch(training.model, training.optimizer) as listener:
            with lab.backend.refusing_waits():
                training.train(listener)
            ahead = _runs_ahead(lab, partial(training.step, listener))
            require(ahead, "A step has ended only after the work that was queued earlier.")
        training.verify(lab, listener.run_id)


def _runs_ahead(lab: Lab, step: Callable[[], None]) -> bool:
    """This notices what torch's detector misses: a wait for an event, or one inside the driver."""
    is_done = lab.backend.occupy()
    step()
    ahead = not is_done()
    lab.backend.synchronize()
    return ahead


def identical_weights(lab: Lab) -> None:
    """Weights, buffers and random state end bit for bit as they do with no listener."""
    require_unchanged(lab, partial(Training, lab.device))
    require_unchanged(lab, partial(Training, lab.device, Gpt))


def loader_workers(lab: Lab) -> None:
    """Workers are forked in each epoch, and collect the garbage that they have inherited."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise NotApplicable("This system cannot fork.")
    loader = DataLoader(
        TensorDataset(torch.arange(STEPS // _EPOCHS)),
        num_workers=2,
        multiprocessing_context="fork",
        worker_init_fn=_collect_garbage,
        pin_memory=lab.device.type == "cuda",
    )
    gc.collect()  # The earlier checks' garbage is not the listener's.
    training = Training(lab.device)
    with lab.watch(training.model, training.optimizer) as listener:
        for _ in range(_EPOCHS):
            for _ in loader:
                training.step(listener)
    training.verify(lab, listener.run_id)


def _collect_garbage(worker: int) -> None:
    gc.collect()
