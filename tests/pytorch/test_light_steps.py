"""Short steps under a spent budget: what they keep, and what they still catch."""

import math
import time

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.listener.test_iterations import calls_in
from trainmon import ExecutorConfiguration, StatsUpdateConfiguration
from trainmon.listener.core import thinning

OPENING = 60


class Net(nn.Module):
    """Its wide layer is no witness."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(8, 300), nn.Linear(300, 300), nn.Linear(300, 4)
        self.dropout, self.fault = nn.Dropout(dropout), None

    def forward(self, x):
        hidden = self.dropout(self.first(x).tanh())
        if self.fault == "forward":
            hidden = hidden.log()
        elif self.fault == "backward":
            hidden = hidden + (hidden * 0).sqrt()
        return self.last(self.wide(hidden).tanh())


class Loop:
    """A classifier's training. Its variants stay bit-identical only if the listener is passive."""

    def __init__(self, listen=None, variant="plain", kind=torch.optim.Adam, **options):
        torch.manual_seed(0)
        self.variant, self.steps, self.fault = variant, 0, None
        self.model = Net(dropout=0.2 * (variant == "dropout"))
        self.optimizer = kind(self.model.parameters(), lr=1e-3, fused=variant == "fused" or None)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.scaler = torch.amp.GradScaler("cpu", enabled=variant in ("scaled", "fused"))
        self.teacher = torch.randn(8, 4)
        self.truth = {"loss": {}, "trainmon/lr": {}, "trainmon/grad_norm": {}}
        self.examples = 0
        updates = StatsUpdateConfiguration(budget=1e-5, reporting_frequency=1000)
        self.listener = listen and listen(self.model, self.optimizer, updates=updates, **options)

    def loss(self):
        x = torch.randn(32 - self.steps % 3, 8)
        targets = self.targets = (x @ self.teacher).argmax(1)
        self.examples += len(x)
        self.size = torch.full([len(x), 4], float(self.fault != "loss"))
        if self.fault == "input":
            x[3, 2] = math.nan
        self.model.fault = self.fault
        with torch.autocast("cpu", enabled=self.variant == "autocast"):
            logits = self.model(x=x) if self.variant == "keyword" else self.model(x)
        if self.fault == "example":
            logits = logits * torch.where(torch.arange(len(x)) == 7, -40.0, 1.0)[:, None]
        loss = functional.cross_entropy(logits, targets)
        if self.variant == "root":
            loss = loss + (logits.square() * self.size).sqrt().mean() / 100
        return loss

    def backward(self):
        loss = self.loss()
        overflows = self.scaler.is_enabled() and self.steps % 37 == 36
        self.scaler.scale(loss * (math.inf if overflows else 1)).backward()
        return loss

    def step(self):
        loss = self.backward()
        if self.variant == "twice":
            self.backward()
        if self.variant == "clipped":
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)
        if self.fault == "edit":
            self.model.wide.weight.grad[5, 9] = math.nan
        gradients = torch.cat([each.grad.flatten() for each in self.model.parameters()])
        self.truth["trainmon/grad_norm"][self.steps] = gradients.double().norm().item()
        self.truth["loss"][self.steps] = loss.item()
        self.truth["trainmon/lr"][self.steps] = self.optimizer.param_groups[0]["lr"]
        if self.variant == "closure":
            self.optimizer.step(lambda: loss)
        elif self.variant != "accumulated" or self.steps % 4 == 3:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.variant != "accumulated" or self.steps % 4 == 3:
            self.optimizer.zero_grad()
            self.schedule.step()
        if self.listener:
            if self.steps % 50 == 9:
                self.listener.log({"inside": self.steps})
            self.listener.step(loss)
        if self.variant == "validated" and self.steps % 25 == 0:
            with torch.no_grad():
                self.model.eval()(torch.ones(5, 8))
            self.model.train()
        self.steps += 1

    def train(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def until_shortcut(self):
        """Stops before an iteration that is light, as is the one before it."""
        self.train(OPENING + 100)
        adapter, open_for = self.listener._session.adapter, 0
        while open_for < 2:
            self.step()
            open_for = open_for + 1 if adapter._shortcut.is_open else 0
            assert self.steps < 1000
        return self.steps

    def read(self, server, path):
        assert self.listener.flush(60)
        return server.get(f"runs/{self.listener.run_id}/{path}")

    def points(self, server, name):
        assert self.listener.flush(60)
        return dict(server.points(self.listener.run_id, name))


@pytest.fixture(autouse=True)
def short_opening(monkeypatch):
    monkeypatch.setattr(thinning, "FIRST_DETAILED", OPENING)
    # On a busy machine any step may be long.
    monkeypatch.setattr(thinning, "_SHORT_STEP", 10)
    monkeypatch.setattr("trainmon.listener.core.budget.LONG_STEP", 10)


@pytest.fixture(params=[7, 23], ids=["mild", "severe"])
def gap(request, monkeypatch):
    monkeypatch.setattr(thinning, "_GAPS", (request.param,))
    return request.param


class Nested(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


VARIANTS = "plain dropout keyword twice clipped closure accumulated scaled fused autocast validated"


@pytest.mark.parametrize("variant", [*VARIANTS.split(), "nested"])
def test_light_steps_change_nothing_and_keep_all_but_norms_and_phases(server, listen, gap, variant):
    kind = Nested if variant == "nested" else torch.optim.Adam
    unwatched, state = Loop(None, variant, kind).train(400), torch.get_rng_state()
    loop = Loop(listen, variant, kind).train(400)
    assert all(map(torch.equal, loop.model.parameters(), unwatched.model.parameters()))
    assert torch.equal(state, torch.get_rng_state())
    loop.listener.close()
    assert not loop.model._forward_hooks
    assert loop.points(server, "loss") == loop.truth["loss"]
    rates = loop.points(server, "trainmon/lr")
    applied = [step for step in range(400) if step % 37 < 36 or variant != "scaled"]
    assert all(rates[step] == loop.truth["trainmon/lr"][step] for step in applied)
    assert len(loop.points(server, "trainmon/step_time")) == 400
    assert loop.points(server, "inside") == {step: step for step in range(9, 400, 50)}
    timed = [step for step in loop.points(server, "trainmon/forward_time") if step >= 100]
    assert 300 // gap - 1 <= len(timed) < 300 // gap + 50
    norms = loop.points(server, "trainmon/grad_norm")
    assert 0 < sum(step >= 100 for step in norms) <= len(timed) + 10
    if loop.scaler.is_enabled():
        assert [*loop.points(server, "trainmon/skipped")] == [*range(36, 400, 37)]
    else:
        truth = loop.truth["trainmon/grad_norm"]
        assert norms == pytest.approx({step: truth[step] for step in norms}, rel=1e-5)
    system = {each["name"]: each["last"] for each in loop.read(server, "system")["metrics"]}
    assert (system["examples"], system["listener_detail_gap"]) == (loop.examples, gap)
    assert system["listener_budget_percent"] == pytest.approx(0.001)
    assert "light steps" in [each["topic"] for each in loop.read(server, "notices")["notices"]]
    assert "non_finite" not in [finding.code for finding in loop.listener.findings]


@pytest.mark.parametrize(
    ("variant", "fault", "source", "op"),
    [
        ("plain", "input", "input", None),
        ("plain", "forward", "op", "aten::log"),
        ("dropout", "backward", "op", "aten::sqrt"),
        ("root", "loss", "loss", "aten::sqrt"),
    ],
)
def test_a_nan_in_a_light_step_is_traced_before_the_update(
    server, listen, gap, variant, fault, source, op
):
    loop = Loop(listen, variant)
    step, loop.fault = loop.until_shortcut(), fault
    loop.step()
    loop.fault = None
    (incident,) = loop.train(3).read(server, "incidents")["incidents"]
    origin = incident["origin"]
    assert (incident["step"], origin["source"], origin["op"]) == (step, source, op)
    assert incident["reproduced"] is not False
    assert incident["history"]["loss"][:-1] == [
        loop.truth["loss"][step - 99 + n] for n in range(99)
    ]
    assert (loop.listener.findings[0].code, loop.listener.findings[0].step) == ("non_finite", step)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_nan_that_no_witness_shows_is_dated_by_the_weights(server, listen, gap, kind):
    loop = Loop(listen, kind=kind)
    step, loop.fault = loop.until_shortcut(), "edit"
    loop.step()
    loop.fault = None
    (incident,) = loop.train(3).read(server, "incidents")["incidents"]
    assert (incident["step"], incident["layer"]) == (step, "wide")
    assert (loop.listener.findings[0].code, loop.listener.findings[0].step) == ("non_finite", step)


def test_weights_that_the_loop_has_ruined_are_not_blamed_on_a_light_step(server, listen, gap):
    loop = Loop(listen)
    step = loop.until_shortcut()
    loop.model.wide.weight.data[5, 9] = math.nan
    (incident,) = loop.train(3).read(server, "incidents")["incidents"]
    assert (incident["step"], incident["origin"]["source"]) == (step, "weights")


def test_a_spike_in_a_light_step_keeps_its_batch_and_brings_the_detail_back(server, listen, gap):
    loop = Loop(listen)
    step, loop.fault = loop.until_shortcut(), "example"
    loop.step()
    loop.fault = None
    (spike,) = [s for s in loop.train(25).read(server, "spikes")["spikes"] if s["step"] == step]
    [batch] = torch.load(spike["file"])["micro_batches"]
    assert len(batch["inputs"]["x"]) == 32 - step % 3
    assert [each["index"] for each in spike["examples"][:1]] == ([7] if gap == 7 else [])
    assert set(range(step + 1, step + 21)) < set(loop.points(server, "trainmon/grad_norm"))


@pytest.mark.parametrize(
    "options",
    [
        {"executor": ExecutorConfiguration(profiling_mode="nan_panic")},
        {"executor": ExecutorConfiguration(replay="on")},
        {"stop_on": ["exploding_gradients"]},
    ],
)
def test_no_step_is_light_where_the_user_has_asked_for_a_close_watch(server, listen, options):
    loop = Loop(listen, **options).train(200)
    assert len(loop.points(server, "trainmon/grad_norm")) == 200


def test_a_loader_that_turns_slow_is_found_among_light_steps(listen, monkeypatch):
    monkeypatch.setattr(thinning, "_GAPS", (3,))
    loop = Loop(listen).train(OPENING + 20)
    for _ in range(1500):
        time.sleep(0.02)
        if "input_bound" in [finding.code for finding in loop.train(1).listener.findings]:
            return
    pytest.fail("the wait for data was not found")


def test_a_light_step_of_a_plain_loop_adds_under_25_python_calls(listen, gap):
    loop, unwatched = Loop(listen), Loop().train(1)
    loop.until_shortcut()
    added = min(((calls_in(loop.step) - calls_in(unwatched.step)).total()) for _ in range(3))
    assert 10 < added < 25 + 5 * (gap == 7)


def test_tokens_are_counted_in_light_steps(server, listen, gap):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    optimizer, total = torch.optim.SGD(model.parameters(), 0.1), 0
    listener = listen(model, optimizer, updates=StatsUpdateConfiguration(budget=1e-5))
    for step in range(300):
        tokens = torch.randint(50, (4, 10 + step % 5))
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        listener.step(loss)
        total += tokens.numel()
    assert listener.flush(60)
    assert server.points(listener.run_id, "trainmon/tokens")[-1] == (299, total)
    assert len(server.points(listener.run_id, "trainmon/grad_norm")) < 200
