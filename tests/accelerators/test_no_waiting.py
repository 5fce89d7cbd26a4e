import math

import numpy as np
import pytest
import torch
from torch import nn

from tests.accelerators.stand_in import HostRead
from tests.pytorch.test_tokens import Gpt, padded
from tests.support.training import EVERY_STEP, mlp, one_step, tensor_history
from trainmon import StatsUpdateConfiguration
from trainmon.listener.core import thinning
from trainmon.listener.tensors.measure import fetch
from trainmon.selftest.training import Training


def test_the_stand_in_refuses_every_kind_of_read(accelerator):
    x = torch.ones(1)
    reads = [
        x.item, x.tolist, x.numpy, x.cpu, x.nonzero, x.unique, lambda: bool(x), lambda: x[x > 0],
        lambda: x.to("cpu"), lambda: x.equal(x), lambda: np.from_dlpack(x), lambda: fetch(x)(),
    ]  # fmt: skip
    accelerator.keeps_up = False
    for read in reads:
        with accelerator.no_reads(), pytest.raises(HostRead):
            read()
    accelerator.reads.clear()


@pytest.mark.parametrize("keeps_up", [True, False])
def test_a_default_listener_reads_nothing_in_the_training_thread(
    lab, listen, accelerator, keeps_up, monkeypatch
):
    # On a busy machine, the first audits could use up the budget for the second sample.
    monkeypatch.setattr("trainmon.listener.core.budget.OPENING_SECONDS", 600.0)
    training = Training(lab.device, scaled=True, fused=True)
    accelerator.keeps_up = keeps_up
    with accelerator.no_reads():
        listener = listen(training.model, training.optimizer)
        training.train(listener)
    assert listener.flush(60)
    training.verify(lab, listener.run_id, sampled=[0, 10])
    assert lab.series(listener.run_id, "trainmon/lr")[11] == pytest.approx(0.001)
    watched = training.state()
    (unwatched := Training(lab.device, scaled=True, fused=True)).train()
    assert watched == unwatched.state()


def test_an_unseen_optimizer_is_noticed_without_a_read(server, listen, accelerator):
    model = mlp()
    watched, other = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    with accelerator.no_reads():
        listener = listen(model, watched)
        for _ in range(3):
            loss = one_step(model, other)
            other.zero_grad()
            listener.step(loss)
    assert listener.flush(60)
    assert server.points(listener.run_id, "trainmon/skipped") == [(0, 1)]


def test_a_report_comes_back_in_one_copy_without_the_passes_that_were_dropped(
    server, listen, accelerator
):
    sizes = []
    for passes in (1, 4):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        accelerator.copies.clear()
        with accelerator.no_reads():
            listener = listen(model, optimizer)
            for index in range(passes):
                model(torch.ones(5, 8)).sum().backward()
                if index == passes - 1:
                    optimizer.step()
                listener.step()
        assert list(tensor_history(server, listener, "activations", "fc1")) == [passes - 1]
        sizes.append([size for by, size in accelerator.copies if by in ("send", "measurement")])
    assert len(sizes[0]) == 1
    assert sizes[0] == sizes[1]


def test_clipping_estimates_feature_maps_and_sparse_gradients_read_nothing(
    server, listen, accelerator
):
    model = nn.Sequential(nn.Embedding(3000, 8, sparse=True), nn.Conv1d(4, 2, 3), nn.GELU())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    updates = StatsUpdateConfiguration(reporting_frequency=1, update_memory=0, feature_maps=["1"])
    with accelerator.no_reads():
        listener = listen(model, optimizer, updates=updates)
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(torch.randint(9, (5, 4))).sum()
            loss.backward()
            nn.utils.clip_grad_norm_(model[1].parameters(), 0.01)
            optimizer.step()
            listener.step(loss)
    assert tensor_history(server, listener, "updates", "0.weight")[2]["estimate"]
    assert len(server.points(listener.run_id, "trainmon/grad_norm_before_clipping")) == 3


def test_a_nan_is_reported_without_a_read(listen, accelerator):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.fc2.weight.data[0, 0] = math.nan
    with accelerator.no_reads():
        listener = listen(model, optimizer, updates=EVERY_STEP)
        for _ in range(3):
            listener.step(one_step(model, optimizer))
    assert listener.flush(60)
    assert "non_finite" in [finding.code for finding in listener.findings]


@pytest.mark.parametrize("keeps_up", [True, False])
@pytest.mark.parametrize("given", [False, True])
def test_tokens_are_counted_without_a_read(server, listen, accelerator, keeps_up, given):
    model, batches = Gpt(), [padded([5, 2, length]) for length in (3, 9, 4, 6)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    accelerator.keeps_up = keeps_up
    with accelerator.no_reads():
        listener = listen(model, optimizer)
        for step, batch in zip((5, 6, 7, 7), batches, strict=True):
            accelerator.work(0.5)
            (loss := model(*batch).mean()).backward()
            optimizer.step()
            listener.step(loss, step=step, tokens=batch[1].sum() if given else None)
    assert listener.flush(60)
    assert server.points(listener.run_id, "trainmon/tokens") == [(5, 10), (6, 26), (7, 50)]
    assert server.points(listener.run_id, "trainmon/tokens_with_padding")[1] == (6, 42)
    seconds = server.points(listener.run_id, "trainmon/step_time")[1][1]
    assert server.points(listener.run_id, "trainmon/tokens_per_second")[1] == (6, 16 / seconds)


def test_light_steps_read_nothing_and_still_date_a_nan(server, listen, accelerator, monkeypatch):
    monkeypatch.setattr(thinning, "FIRST_DETAILED", 20)
    monkeypatch.setattr(thinning, "_SHORT_STEP", 10)
    monkeypatch.setattr("trainmon.listener.core.budget.LONG_STEP", 10)
    monkeypatch.setattr("trainmon.selftest.training.OVERFLOW", 45)
    training = Training(torch.device("cpu"), scaled=True, fused=True)
    updates = StatsUpdateConfiguration(budget=1e-5, reporting_frequency=1000)
    with accelerator.no_reads():
        listener = listen(training.model, training.optimizer, updates=updates)
        for _ in range(60):
            training.step(listener)
    assert listener.flush(60)
    assert server.points(listener.run_id, "trainmon/skipped") == [(45, 1)]
    assert len(server.points(listener.run_id, "loss")) == 60
    assert 20 < len(server.points(listener.run_id, "trainmon/grad_norm")) < 50
    assert not server.get(f"runs/{listener.run_id}/incidents")["incidents"]

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with accelerator.no_reads():
        listener = listen(model, optimizer, updates=updates)
        for step in range(60):
            hook = next(model.parameters()).register_hook(lambda g, bad=step == 55: g / (not bad))
            listener.step(one_step(model, optimizer))
            hook.remove()
    listener.close()
    assert 55 not in dict(server.points(listener.run_id, "trainmon/grad_norm"))
    (incident,) = server.get(f"runs/{listener.run_id}/incidents")["incidents"]
    assert (incident["step"], incident["trigger"]) == (55, "gradients")
