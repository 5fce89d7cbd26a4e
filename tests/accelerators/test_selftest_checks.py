"""The self-test's checks pass on the stand-in, and fail once a fault is planted in the listener."""

import pkgutil
import time
from dataclasses import replace

import pytest
import torch

from tests.accelerators.stand_in import ABORTED
from trainmon import StatsListener
from trainmon.listener.base.device_gate import gate
from trainmon.listener.core import budget
from trainmon.listener.core.session import Session
from trainmon.listener.pytorch.hooks import device_times
from trainmon.listener.pytorch.observers.audits import _attention
from trainmon.listener.pytorch.profiling import probes
from trainmon.listener.tensors import device, reductions
from trainmon.selftest import twins
from trainmon.selftest.checks import slowdown
from trainmon.selftest.outcomes import Failed, NotApplicable, Unsettled
from trainmon.selftest.plan import CHECKS
from trainmon.selftest.training import Training
from trainmon.selftest.worker import perform

FUNCTIONS = {check.name: check.function for check in CHECKS}


def run(name, lab):
    return perform(name, pkgutil.resolve_name(FUNCTIONS[name]), lab)


def assert_fails(name, lab, complaint):
    result = run(name, lab)
    assert result.outcome == "failed"
    assert complaint in result.reason, result.traceback


def after(monkeypatch, owner, name, change):
    """``change`` gets the function's result and arguments, and returns a new result."""
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: change(real(*a, **k), *a))


@pytest.mark.parametrize(
    "name",
    [
        "statistics", "vital_signs", "no_synchronisation", "identical_weights", "bfloat16",
        "float16", "float16_fused", "loader_workers", "nan", "audit", "out_of_memory",
        "cuda_graphs", "compiled",
    ],
)  # fmt: skip
def test_the_check_passes_on_the_stand_in(name, lab):
    result = run(name, lab)
    assert result.outcome == "passed", result.reason + result.traceback


def test_statistics_that_are_a_little_off_fail(lab, monkeypatch):
    after(monkeypatch, reductions, "_decode", lambda m, *_: replace(m, std=m.std * 1.0001))
    assert_fails("statistics", lab, "`std`")


def test_attention_logits_that_are_off_fail(lab, monkeypatch):
    after(monkeypatch, _attention._Fused, "_logits", lambda logits, *_: logits * 1.02)
    assert_fails("vital_signs", lab, "attention_logit_max")


def test_phases_that_outlast_their_step_fail(lab, accelerator, monkeypatch):
    after(monkeypatch, device, "record_event", lambda event, *_: accelerator.work(0.01) or event)
    assert run("times", lab).outcome == "passed"
    after(monkeypatch, device_times, "_divide", lambda t, *_: t | {"trainmon/forward_time": 9})
    assert_fails("times", lab, "longer than their step")


def test_a_read_in_the_training_thread_fails(lab, monkeypatch):
    after(monkeypatch, StatsListener, "step", lambda _, listener, loss: loss.tolist())
    assert_fails("no_synchronisation", lab, "a wait: tolist")


def test_a_wait_that_torch_does_not_see_fails(lab, monkeypatch):
    after(monkeypatch, StatsListener, "step", lambda *_: device.synchronize(lab.device))
    assert_fails("no_synchronisation", lab, "only after the work")


def test_a_detector_that_sees_no_wait_fails(lab, monkeypatch):
    monkeypatch.setattr(lab.backend, "refusing_waits", torch.enable_grad)
    assert_fails("no_synchronisation", lab, "planted wait")


@pytest.mark.parametrize("name", ["identical_weights", "compiled"])
def test_a_listener_that_draws_a_random_number_fails(name, lab, monkeypatch):
    after(monkeypatch, StatsListener, "step", lambda *_: torch.rand(1))
    assert_fails(name, lab, "has changed")


def test_a_listener_that_causes_a_compilation_fails(lab, monkeypatch):
    def freeze(_, listener, model, *__):
        model.places.requires_grad_(False)

    after(monkeypatch, StatsListener, "__init__", freeze)
    assert_fails("compiled", lab, "recompile")


def test_a_training_that_is_not_repeatable_by_itself_does_not_pass(lab, monkeypatch):
    monkeypatch.setattr(torch, "manual_seed", lambda _: None)
    assert run("identical_weights", lab).outcome == "not applicable"


def test_gradients_that_are_left_scaled_fail(lab, monkeypatch):
    after(monkeypatch, reductions, "_moved", lambda t, *_: t if t.ndim else torch.ones_like(t))
    assert_fails("float16_fused", lab, "gradients")


def test_a_use_of_the_device_in_a_forked_worker_fails(lab, accelerator, monkeypatch):
    after(monkeypatch, Session, "forked", lambda *_: accelerator.use("an event"))
    result = run("loader_workers", lab)
    assert result.outcome == "failed"
    assert "exited unexpectedly" in result.reason or str(ABORTED) in result.reason


def test_a_use_of_the_device_during_a_capture_fails(lab, accelerator, monkeypatch):
    def spoil(what):
        raise RuntimeError(what)

    monkeypatch.setattr(accelerator, "_list", spoil)
    monkeypatch.setattr(gate, "begin_capture", lambda: None)
    monkeypatch.setattr(gate, "end_capture", lambda: None)
    assert_fails("cuda_graphs", lab, "during a capture")


def test_a_nan_at_the_wrong_step_fails(lab, monkeypatch):
    after(monkeypatch, StatsListener, "__init__", lambda _, listener, *__: listener.step(1.0))
    assert_fails("nan", lab, "the finding's is 8")


@pytest.mark.parametrize(("softmax", "complaint"), [(False, "missed"), (True, "healthy twin")])
def test_a_missed_bug_and_a_false_alarm_fail(lab, monkeypatch, softmax, complaint):
    after(monkeypatch, Training, "__init__", lambda _, t, *__: setattr(t.model, "softmax", softmax))
    assert_fails("audit", lab, complaint)


def test_an_unnoticed_lack_of_memory_fails(lab, monkeypatch):
    monkeypatch.setattr(probes, "_out_of_memory", lambda _: None)
    assert_fails("out_of_memory", lab, "no breakdown")


def test_an_error_that_surfaces_after_a_check_is_that_checks(lab, monkeypatch):
    monkeypatch.setattr(lab.backend, "synchronize", lambda: 1 / 0)
    assert_fails("nvml", lab, "ZeroDivisionError")


def test_the_slowdown_is_the_cost_that_was_planted(lab, monkeypatch):
    """The clock is simulated: an update takes 100 ms, and the listener 3 ms."""
    now = [1000.0]

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(twins, "wall_time", lambda: now[0])
    after(monkeypatch, torch.optim.Adam, "zero_grad", lambda *_: spend(0.1))
    after(monkeypatch, StatsListener, "step", lambda *_: spend(0.003))
    before = time.perf_counter, budget.OPENING_SECONDS
    found = slowdown.measure(lab, compiled=False, pairs=2, warm_up=1)
    assert (found.percent, found.step_ms, found.steps) == pytest.approx((3, 100, 20))
    assert found.background_cpu_percent > 0
    assert (time.perf_counter, budget.OPENING_SECONDS) == before
    with pytest.raises(Failed, match=r"3\.00%"):
        slowdown.judge(found)


def test_a_slowdown_passes_only_if_it_is_clearly_under_the_target_and_has_samples():
    good = slowdown.Slowdown(0.5, 0.2, 1, 70, 600, 3, 8, 124_000_000, "bfloat16")
    slowdown.judge(good)
    for change in ({"percent": 0.7}, {"percent": 1.3}, {"sampled_steps": 0}):
        with pytest.raises(Unsettled):
            slowdown.judge(replace(good, **change))


def test_a_small_card_gets_a_small_batch():
    assert [slowdown.fitting_batch(gib << 30) for gib in (80, 11, 7, 5)] == [8, 4, 2, 1]
    with pytest.raises(NotApplicable, match="does not fit"):
        slowdown.fitting_batch(3 << 30)
