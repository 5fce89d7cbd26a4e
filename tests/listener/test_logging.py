"""The listener as a plain metric logger."""

import argparse
import dataclasses
import pickle
import threading

import numpy as np
import pydantic
import pytest
import torch

import trainmon
from tests.support.reports import new_id
from tests.support.scripts import run_script
from trainmon.listener.core import budget


def steps_of(server, listener, name):
    assert listener.flush(60)
    return [step for step, _ in server.points(listener.run_id, name)]


def test_values_of_any_numeric_type_are_kept_exactly(server, listen):
    listener, shared = listen(), {"int": 3}
    graph = torch.tensor([0.1], requires_grad=True) * 1
    listener.step(graph, {"a": {"b": np.float32(0.1), "c": np.array([2])}, "flag": True}, epoch=1)
    listener.log(shared)
    shared["int"] = 4
    listener.close()
    summary = server.get(f"runs/{listener.run_id}")["summary"]
    tenth = float(np.float32(0.1))
    assert {
        "loss": tenth,
        "a/b": tenth,
        "a/c": 2,
        "flag": 1,
        "epoch": 1,
        "int": 3,
    }.items() <= summary.items()


def test_a_bad_value_costs_only_itself_and_one_warning(server, listen, caplog):
    listener = listen()
    for _ in range(3):
        listener.log(
            {"good": 1, "bytes": b"0.5", "none": None, "matrix": torch.eye(3), "huge": 10**400}
        )
        listener.log({"fine": 1.0, "vast": 10**400})
    listener.log([1, 2])
    listener.close()
    assert server.get(f"runs/{listener.run_id}")["summary"] == {"good": 1, "fine": 1}
    for name in ("bytes", "none", "matrix", "huge", "vast", "metrics"):
        assert sum(f"'{name}'" in message for message in caplog.messages) == 1
    (worker,) = server.get(f"runs/{listener.run_id}/workers")["workers"]
    assert worker["attempts"][0]["dropped"] == {"invalid values": 16}


def test_plain_log_calls_count_their_own_steps(server, listen):
    listener = listen()
    for _ in range(3):
        listener.log({"a": 1})
        listener.log({"b": 1})
    assert steps_of(server, listener, "a") == steps_of(server, listener, "b") == [0, 1, 2]


def test_log_before_and_after_step_each_get_their_own_iteration(server, listen, caplog):
    listener = listen()
    for tokens in (0, 100, 200):
        listener.log({"before": tokens})
        listener.step(1.0, step=tokens)
        listener.log({"after": tokens})
    listener.close()
    for name in ("before", "after"):
        assert server.points(listener.run_id, name) == [(0, 0), (100, 100), (200, 200)]
    assert "twice" not in caplog.text


def test_an_overwrite_warns_once(server, listen, caplog):
    listener = listen()
    listener.step(1.0)
    for value in range(4):
        listener.log({"a": value})
    listener.close()
    assert server.points(listener.run_id, "a") == [(0, 0), (1, 3)]
    assert caplog.text.count("logged twice") == 1


def test_steps_in_any_order_are_no_resume(any_server, listen):
    listener = listen(url=any_server.url)
    for name, step in (("a", 100), ("b", 0), ("a", 50)):
        listener.log({name: step}, step=step)
        assert listener.flush(60)
    assert any_server.points(listener.run_id, "a") == [(50, 50), (100, 100)]
    assert any_server.points(listener.run_id, "b") == [(0, 0)]


@pytest.mark.parametrize("kind", [int, np.int64, torch.tensor])
def test_a_log_at_the_first_step_of_a_rollback_stays(server, listen, kind):
    listener = listen()
    for step in (*range(8), 4, 5):
        listener.log({"a": 1}, step=kind(step))
        listener.step(1.0, step=kind(step))
    assert steps_of(server, listener, "a") == steps_of(server, listener, "loss") == [*range(6)]


def test_steps_are_exact_integers_or_a_warning(any_server, listen, caplog):
    listener = listen(url=any_server.url)
    for step in (np.int64(3), torch.tensor(4), 50.0, 2**31, 2**53 + 1, 2**63, 1.5, 2**63 - 1):
        listener.log({"a": 1}, step=step)
        listener.step(1.0, step=step)
    expected = [3, 4, 50, 2**31, 2**53 + 1, 2**63 - 1]
    assert steps_of(any_server, listener, "a") == steps_of(any_server, listener, "loss") == expected
    assert caplog.text.count("bad step") == 2


def test_names_are_kept_as_typed(any_server, listen, caplog):
    names = ["MAP@k", "mAP50(B)", "a,b", "a//b", "50%?#", "损失", "a", "a/b", " a", "../x"]
    names += [chr(0x20000 + at) * 999 + end for at, end in ((0, "x"), (0, "y"))]
    listener = listen(url=any_server.url, name="é\0")
    listener.log(
        {
            **{name: at for at, name in enumerate(names)},
            "n\0": -1,
            "s\ud800": -2,
            "": 1,
            "x" * 2000: 1,
        }
    )
    listener.close()
    for at, name in enumerate(names):
        assert any_server.points(listener.run_id, name) == [(0, at)]
    listed = [
        metric["name"] for metric in any_server.get(f"runs/{listener.run_id}/metrics")["metrics"]
    ]
    assert sorted(listed) == sorted([*names, "n\\x00", "s\\ud800"])
    assert caplog.text.count("1 to 1,024 characters") == 2


def test_threads_that_log_together_lose_nothing(server, listen):
    listener = listen()

    def log(name):
        for step in range(20_000):
            listener.log({name: step}, step=step)

    threads = [threading.Thread(target=log, args=(name,)) for name in "abc"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert all(steps_of(server, listener, name) == list(range(20_000)) for name in "abc")


@dataclasses.dataclass
class AsDataclass:
    lr: float = 0.1
    sizes: tuple = (1, 2)


class AsPydantic(pydantic.BaseModel):
    lr: float = 0.1
    sizes: tuple = (1, 2)


@pytest.mark.parametrize(
    "config",
    [
        {"lr": np.float64(0.1), "sizes": np.array([1, 2])},
        AsDataclass(),
        AsPydantic(),
        argparse.Namespace(lr=0.1, sizes=[1, 2]),
    ],
)
def test_a_config_may_come_in_any_usual_form(server, listen, config):
    listener = listen(config=config, project="p", name="n", tags=["t"], group="g")
    listener.update_config({"limit": float("inf"), "dtype": torch.float16})
    listener.close()
    run = server.get(f"runs/{listener.run_id}")
    assert run["config"] == {
        "lr": 0.1,
        "sizes": [1, 2],
        "limit": "Infinity",
        "dtype": "torch.float16",
    }
    assert [run[key] for key in ("project", "name", "tags", "group")] == ["p", "n", ["t"], "g"]


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ({"model": "resnet"}, "model"),
        ({"optimizer": torch.optim.SGD}, "optimizer"),
        ({"project": ""}, "project"),
        ({"run_id": "../x"}, "run_id"),
        ({"config": [1]}, "config"),
        ({"url": "localhost:8642"}, "http://"),
        ({"stop_on": ["nan"]}, "non_finite"),
        ({"updates": {"reporting_frequency": 1}}, "updates"),
    ],
)
def test_a_wrong_argument_raises_at_once_and_leaves_nothing(data_dir, arguments, word):
    with pytest.raises((TypeError, ValueError), match=word):
        trainmon.StatsListener(**arguments)
    assert not data_dir.exists()


def test_configurations_are_frozen_and_checked():
    with pytest.raises(ValueError, match="reporting_frequency"):
        trainmon.StatsUpdateConfiguration(reporting_frequency=0)
    for configuration, field in (
        (trainmon.StatsUpdateConfiguration(), "updates"),
        (trainmon.StatsInitializationConfiguration(), "model"),
        (trainmon.ExecutorConfiguration(), "gather_timings"),
    ):
        with pytest.raises(ValueError, match="frozen"):
            setattr(configuration, field, False)


def test_disabled_touches_nothing(monkeypatch, data_dir, capsys):
    monkeypatch.setenv("TRAINMON_DISABLED", "1")
    model, threads = torch.nn.Linear(1, 1), threading.enumerate()
    with trainmon.StatsListener(model) as listener:
        listener.step(1.0)
        listener.log({"a": b"bad"})
        assert listener.flush()
        assert not model._forward_hooks
        assert set(threading.enumerate()) <= set(threads)
    assert (listener.findings, data_dir.exists(), capsys.readouterr().err) == ([], False, "")


def test_a_pickled_listener_records_nothing(server, listen):
    listener = listen()
    pickle.loads(pickle.dumps(listener)).log({"a": 1})
    listener.close()
    assert server.get(f"runs/{listener.run_id}")["summary"] == {}


def test_it_prints_one_line_and_loads_no_server_or_framework(server, data_dir):
    run = new_id()
    done = run_script(
        data_dir,
        """
        with trainmon.StatsListener() as listener:
            listener.log({"a": 1})
        heavy = {"fastapi", "sqlalchemy", "plotly", "torch", "jax", "PIL"}
        print(*heavy & set(sys.modules), end="")
        """,
        TRAINMON_URL=server.url,
        TRAINMON_RUN_ID=run,
    )
    assert (done.stdout, done.stderr) == ("", f"trainmon: {server.url}/runs/{run}\n")


def test_our_own_errors_are_logged_once_and_counted_or_in_strict_mode_raised(
    server, listen, monkeypatch, caplog
):
    monkeypatch.setattr(budget.Budget, "advance", lambda self, seconds: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        listen().step(1.0)
    monkeypatch.setenv("TRAINMON_STRICT", "0")
    listener = listen()
    for _ in range(3):
        listener.step(1.0)
    listener.close()
    assert caplog.text.count("error in trainmon") == 1
    (worker,) = server.get(f"runs/{listener.run_id}/workers")["workers"]
    assert worker["attempts"][0]["dropped"] == {"internal errors": 3}


@pytest.mark.parametrize(("cost", "stride"), [(0.0005, 10), (0.0015, 20), (0.3, 5120)])
def test_the_stride_doubles_until_sampling_fits_its_allowance(monkeypatch, cost, stride):
    now, sampled = 0.0, []
    monkeypatch.setattr(budget, "time", argparse.Namespace(perf_counter=lambda: now))
    plan = budget.Budget(None)
    for iteration in range(100_000):
        if plan.sampled:
            sampled.append(iteration)
            plan.charge(cost)
        now += 0.01 + cost * plan.sampled
        plan.advance()
    assert sampled[:3] == [0, 10, 20]
    assert sampled[-1] - sampled[-2] == stride
    assert all(iteration % 10 == 0 for iteration in sampled)
    assert cost * len(sampled) <= 1 + 0.01 * now
