"""Real listeners that resume, roll back and fork, and trainings that must not share a run."""

import asyncio
import json
import math
import time
from collections import Counter

import pytest
import torch

import trainmon
from tests.support.reports import new_id
from tests.support.scripts import run_command, run_script
from trainmon.client import Client
from trainmon.listener.system import launchers


def attempts(server, run):
    return server.get(f"runs/{run}/workers")["workers"][0]["attempts"]


def steps_of(server, run, name):
    return [step for step, _ in server.points(run, name)]


def evaluate(listener, step, explicit):
    """Every 100 steps: a metric and a text at the loop's step, and a metric by the epoch."""
    if step and step % 100 == 0:
        values = {"val_loss": step, "sample": trainmon.Text(str(step))}
        listener.log(values, step=step if explicit else None)
        listener.log({"by_epoch": step}, step=step // 100)


def train(listener, steps, bad_from=math.inf, only_log=False):
    for step in steps:
        loss = math.nan if step >= bad_from else 1 / (step + 1)
        if only_log:
            listener.log({"loss": loss}, step=step)
        else:
            listener.step(loss, step=step)
        evaluate(listener, step, explicit=only_log)


@pytest.mark.parametrize("only_log", [False, True])
@pytest.mark.parametrize("how", ["resume", "rollback"])
def test_going_back_supersedes_all_that_was_logged_after_that_step(
    server, listen, caplog, how, only_log
):
    listener = listen()
    run = listener.run_id
    train(listener, range(521), bad_from=260, only_log=only_log)
    assert listener.flush(60)
    assert "non_finite" in {each["code"] for each in server.get(f"runs/{run}/findings")["findings"]}
    if how == "resume":
        listener.close()
        listener = listen(run_id=run)
        listener.log({"before_the_loop": 1})
    train(listener, range(230, 250), only_log=only_log)
    listener.close()
    assert steps_of(server, run, "loss") == list(range(250))
    assert server.points(run, "val_loss") == [(100, 100), (200, 200)]
    assert server.points(run, "by_epoch") == [(1, 100), (2, 200)]
    assert server.get(f"runs/{run}/media/steps", type="text", name="sample")["steps"] == [100, 200]
    about = server.get(f"runs/{run}")
    assert (about["summary"]["val_loss"], about["last_step"]) == (200, 249)
    assert about["health"] != "error"
    assert "non_finite" not in json.dumps(server.get(f"runs/{run}/findings")["findings"])
    assert "is now superseded" in caplog.text
    if how == "resume":
        assert [attempt["first_step"] for attempt in attempts(server, run)] == [0, 230]
        assert steps_of(server, run, "before_the_loop") == [230]
    else:
        assert attempts(server, run)[0]["rollbacks"] == [230]
    with listen(run_id=run) as last:
        last.step(1.0)
    assert steps_of(server, run, "loss")[-2:] == [249, 250]


def test_a_rollback_supersedes_the_samples_and_the_incident_of_a_real_model(server, listen):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    updates = trainmon.StatsUpdateConfiguration(reporting_frequency=1)
    listener = listen(model, optimizer, updates=updates)
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    for step, scale in [*((step, 1) for step in range(8)), (8, math.nan), (5, 1)]:
        if scale == 1:
            model.load_state_dict(saved)
        optimizer.zero_grad()
        listener.log({"explicit": step}, step=step)
        loss = model(torch.ones(4, 2) * scale).square().mean()
        listener.log({"guessed": step})
        loss.backward()
        optimizer.step()
        listener.step(loss, step=step)
    listener.close()
    run = f"runs/{listener.run_id}"
    assert server.get(f"{run}/tensors", kind="parameters", name="weight")["steps"] == [*range(6)]
    for name in ("explicit", "guessed"):
        assert server.points(listener.run_id, name) == [(step, step) for step in range(6)]
    assert server.get(f"{run}/incidents")["incidents"] == []
    assert [
        each["step"] for each in server.get(f"{run}/incidents", superseded=True)["incidents"]
    ] == [8]


def test_a_log_at_step_0_before_the_loop_does_not_rewind_the_run(server, listen):
    with listen() as first:
        train(first, range(521))
    with listen(run_id=first.run_id) as second:
        second.log({"val_loss": -1}, step=0)
        assert second.flush(60)
        train(second, range(230, 240))
    assert steps_of(server, first.run_id, "val_loss") == [0, 100, 200]
    assert attempts(server, first.run_id)[1]["first_step"] == 230


@pytest.mark.parametrize("call", ["step", "log"])
def test_steps_that_start_again_each_epoch_get_a_warning(server, listen, caplog, call):
    with listen() as listener:
        for epoch in range(3):
            for batch in range(10):
                if call == "step":
                    listener.step(epoch, step=batch)
                else:
                    listener.log({"loss": epoch}, step=batch)
            listener.log({"accuracy": epoch}, step=epoch)
    assert caplog.text.count("keeps rising") == 1
    assert "started again" in server.get(f"runs/{listener.run_id}/notices")["notices"][0]["message"]
    assert steps_of(server, listener.run_id, "accuracy") == [0, 1, 2]


def test_a_value_that_is_logged_late_is_no_rollback(server, listen):
    with listen() as listener:
        for step in [*range(10), 3, 10, 11]:
            listener.log({"loss": step}, step=step)
    assert steps_of(server, listener.run_id, "loss") == list(range(12))


@pytest.mark.parametrize("knows_by", ["server", "marker", "nothing"])
def test_a_resume_on_a_clock_that_is_behind_still_follows(server, tmp_path, monkeypatch, knows_by):
    run, clock = new_id(), time.time
    url = server.url if knows_by == "server" else None
    folders = [tmp_path / "one", tmp_path / ("one" if knows_by == "marker" else "two")]
    monkeypatch.setenv("TRAINMON_DIR", str(folders[0]))
    with pytest.raises(KeyError), trainmon.StatsListener(run_id=run, url=url) as listener:
        train(listener, range(20))
        raise KeyError
    monkeypatch.setenv("TRAINMON_DIR", str(folders[1]))
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: clock() - 600)
        with trainmon.StatsListener(run_id=run, url=url) as listener:
            for step in range(10, 13):
                listener.step(7, step=step)
    for folder in () if url else sorted(set(folders)):
        assert run_command(folder, "sync", "--url", server.url).returncode == 0
    about = server.get(f"runs/{run}")
    assert (about["status"], about["last_step"]) == ("finished", 12)
    assert server.points(run, "loss")[9:] == [(9, 0.1), (10, 7), (11, 7), (12, 7)]


def test_a_fork_goes_on_from_its_step_offline_and_can_be_resumed(any_server, listen, data_dir):
    with trainmon.StatsListener() as parent:
        train(parent, range(300))
    options = {"fork_from": f"{parent.run_id}@200", "run_id": new_id(), "url": any_server.url}
    for value in (5, 6):
        with listen(**options) as fork:
            fork.step(value)
    assert any_server.points(fork.run_id, "loss") == [(200, 5), (201, 6)]
    assert run_command(data_dir, "sync", "--url", any_server.url).returncode == 0
    about = any_server.get(f"runs/{fork.run_id}")
    assert about["forked_from"] == {"run": parent.run_id, "step": 200}
    assert any_server.get(f"runs/{parent.run_id}")["forked_from"] is None
    assert steps_of(any_server, parent.run_id, "loss") == list(range(300))
    for _ in ("with its parent", "without it"):
        assert Client(any_server.url).run(fork.run_id).series("loss").steps.tolist() == [
            *range(202)
        ]
        curves = any_server.get("curves", run=fork.run_id, series="metric:val_loss")["curves"]
        assert curves[0]["steps"] == [100]
        table = any_server.api.get(
            f"runs/{fork.run_id}/export", params={"name": "loss", "format": "csv"}
        )
        assert len(table.text.splitlines()) == 1 + 202
        any_server.api.delete(f"runs/{parent.run_id}")


@pytest.mark.parametrize(
    "bad", ["run", "run@", "@5", "run@-1", "run@1.5", "a b@1", "r@" + "9" * 19, 5, ""]
)
def test_a_malformed_fork_is_refused_at_once(bad):
    with pytest.raises(ValueError, match="fork_from must be"):
        trainmon.StatsListener(fork_from=bad)


def test_a_run_cannot_be_its_own_fork(server, listen, monkeypatch):
    run = f"{new_id()}@home"
    with pytest.raises(ValueError, match="fork of itself"):
        trainmon.StatsListener(run_id=run, fork_from=f"{run}@1")
    monkeypatch.setenv("TRAINMON_RUN_ID", run)
    with listen(fork_from=f"{run}@1") as fork:
        assert fork.run_id != run
    assert server.get(f"runs/{fork.run_id}")["forked_from"] == {"run": run, "step": 1}


def test_folds_under_one_run_id_are_separate_runs_that_a_requeue_resumes(server, data_dir):
    run = new_id()
    script = """
        for fold in sys.argv[1:]:
            with trainmon.StatsListener(name=fold) as listener:
                listener.step(1)
            print(listener.run_id)
        """
    env = {"TRAINMON_URL": server.url, "TRAINMON_RUN_ID": run}
    first = run_script(data_dir, script, "a", "b", "c", "c", **env)
    ids = first.stdout.split()
    assert (ids[0], len(set(ids))) == (run, 4)
    assert first.stderr.count("TRAINMON_RUN_ID names the first training") == 3
    assert run_script(data_dir, script, "b", "c", **env).stdout.split() == ids[1:3]
    assert [steps_of(server, id, "loss") for id in ids] == [[0], [0, 1], [0, 1], [0]]


@pytest.fixture
def start_process(monkeypatch):
    """Returns the run and rank that a new process would get with these variables."""

    def start(**env):
        with monkeypatch.context() as patch:
            patch.setattr(launchers, "_listeners", Counter())
            for name, value in env.items():
                patch.setenv(name, str(value))
            with trainmon.StatsListener() as listener:
                return listener.run_id, launchers.rank()

    return start


def test_scripts_in_one_slurm_shell_are_separate_runs_that_a_requeue_resumes(start_process):
    shell = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}
    first, second = (start_process(**shell, SLURM_STEP_NODELIST="a") for _ in range(2))
    requeued = shell | {"SLURM_RESTART_COUNT": 1, "SLURM_STEP_NODELIST": "b"}
    assert first != second
    assert [start_process(**requeued), start_process(**requeued)] == [first, second]


@pytest.mark.parametrize("prefix", ["OMPI_COMM_WORLD", "PMI", "MV2_COMM_WORLD"])
def test_ranks_under_mpirun_share_a_run_and_the_next_launch_has_its_own(start_process, prefix):
    def launch():
        # Inside a Slurm job, each machine's ranks see the Slurm task that started their daemon.
        slurm = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, f"{prefix}_SIZE": 2}
        steps = [{}, {"SLURM_STEP_ID": 3}]
        return [
            start_process(**slurm, **steps[rank], **{f"{prefix}_RANK": rank}) for rank in (0, 1)
        ]

    first, second = launch(), launch()
    assert first == [(first[0][0], 0), (first[0][0], 1)]
    assert second[0][0] == second[1][0] != first[0][0]


def test_a_pruned_trial_or_cancelled_task_is_no_failure(server, listen):
    import optuna

    for error in (optuna.TrialPruned, asyncio.CancelledError):
        with pytest.raises(error), listen() as listener:
            raise error
        assert server.get(f"runs/{listener.run_id}")["status"] == "interrupted"


def test_a_run_with_a_listener_only_on_rank_1_opens_on_that_worker(server, listen, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with listen(run_id=new_id()) as listener:
        listener.step(3, {"note": trainmon.Text("x")})
    id = listener.run_id
    assert server.points(id, "loss") == [(0, 3)]
    assert server.points(id, "loss", worker=0) == []
    assert server.get(f"runs/{id}/overview")["worker"] == 1
    assert server.get("curves", run=id, series="metric:loss")["curves"][0]["worker"] == 1
    assert "loss" in server.get("compare", run=id)["metrics"]
    run = Client(server.url).run(id)
    assert (run.summary["loss"], run.media_names("text")) == (3, ["note"])
    assert run.history("loss")["value"].tolist() == [3]
    assert run.initialization().worker == 1


def test_a_loop_that_logs_faster_than_times_are_stored_goes_back_cleanly(server, listen):
    listener, row = listen(), {"loss": 1.0}
    for first in range(0, 2000, 50):
        for step in range(first, first + 100):
            listener.log(row, step=step + 10)
    assert listener.flush(60)
    assert steps_of(server, listener.run_id, "loss") == list(range(10, 2060))
    stored = server.points(listener.run_id, "loss", superseded=True)
    assert len(stored) == 40 * 100
