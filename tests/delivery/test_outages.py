import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import zstandard

import trainmon
from tests.support import wait_for
from tests.support.proxy import faulty_proxy
from tests.support.reports import new_id
from tests.support.scripts import run_command, run_script
from tests.support.training import EVERY_STEP, mlp, one_step
from trainmon.listener.delivery import queue
from trainmon.listener.delivery.journal import writer


def once(count):
    return [(step, step) for step in range(count)]


def stored(server, run):
    return server.points(run, "loss", superseded=True)


def dropped(server, run):
    return server.get(f"runs/{run}/workers")["workers"][0]["attempts"][0]["dropped"]


def journals(data_dir):
    return list(data_dir.glob("journals/*"))


def test_an_outage_at_the_start_or_in_the_middle_loses_nothing(start_server, data_dir):
    with trainmon.StatsListener() as listener:
        for step in range(30):
            if step == 5:
                assert not listener.flush(0.2)
                server = start_server()
            elif step == 10:
                assert listener.flush(60)
                server.stop(kill=True)
            elif step == 20:
                assert not listener.flush(0.2)
                server.port = 0  # It comes back at another address.
                server.start()
            listener.step(step)
        assert listener.flush(60)
    assert stored(server, listener.run_id) == once(30)
    wait_for(lambda: not journals(data_dir))


def test_a_later_server_picks_up_its_own_journals_and_no_others(
    start_server, server, capsys, data_dir
):
    with faulty_proxy(server.url, lambda _: "drop") as elsewhere:
        listeners = [trainmon.StatsListener(url=url) for url in (elsewhere, None)]
        for listener in listeners:
            listener.step(0)
            listener.close()
        assert capsys.readouterr().err.count("`trainmon sync` sends them") == 2
        own = start_server()
        wait_for(lambda: len(journals(data_dir)) == 1)
    assert [(run["id"], run["status"]) for run in own.get("runs")["runs"]] == [
        (listener.run_id, "finished")
    ]


def test_a_colleagues_server_at_our_old_address_gets_nothing(server, data_dir):
    data_dir.mkdir()
    (data_dir / "server.json").write_text(json.dumps({"url": server.url, "id": "gone"}))
    with trainmon.StatsListener() as listener:
        assert not listener.flush(1)
    assert not server.find(f"runs/{listener.run_id}")


def test_copies_synced_at_once_and_again_take_effect_once(any_server, data_dir, tmp_path):
    with trainmon.StatsListener() as listener:
        for step in range(3000):
            listener.step(step)
    (segment,) = data_dir.glob("journals/*/*.log")
    segment.write_bytes(segment.read_bytes()[:-5])
    copy = shutil.copytree(data_dir, tmp_path / "copy")
    with ThreadPoolExecutor() as pool:
        syncs = pool.map(
            lambda source: run_command(tmp_path / "other", "sync", source, "--url", any_server.url),
            [data_dir, data_dir, copy],
        )
    assert [done.returncode for done in syncs] == [0, 0, 0]
    assert stored(any_server, listener.run_id) == once(3000)
    assert journals(data_dir) == journals(copy) == []


def test_sync_that_reaches_no_server_fails_and_without_a_url_fills_the_local_store(
    server, data_dir
):
    with trainmon.StatsListener() as listener:
        listener.step(0)
    with faulty_proxy(server.url, lambda _: 502) as url:
        failed = run_command(data_dir, "sync", "--url", url, "--patience", 0)
    assert (failed.returncode, "502" in failed.stderr, len(journals(data_dir))) == (1, True, 1)
    assert run_command(data_dir, "sync").returncode == 0
    assert journals(data_dir) == []
    assert listener.run_id.encode() in (data_dir / "trainmon.db").read_bytes()


def test_a_proxys_size_limit_splits_batches(server, listen):
    sizes, open_ = [], threading.Event()

    def limit(body):
        sizes.append(len(body))
        return "drop" if not open_.is_set() else 413 if len(body) > 64_000 else None

    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(150)))
    optimizer, values = (
        torch.optim.Adam(model.parameters()),
        np.random.default_rng(0).random(20_000).tolist(),
    )
    with faulty_proxy(server.url, limit) as url:
        listener = listen(model, optimizer, url=url)
        listener.step(one_step(model, optimizer))
        for step, value in enumerate(values):
            listener.log({"a": value}, step=step)
        listener.flush(0.5)
        open_.set()
        assert listener.flush(120)
        listener.close()
    assert max(sizes) > 64_000
    assert server.points(listener.run_id, "a", superseded=True) == list(enumerate(values))
    assert len(server.get(f"runs/{listener.run_id}/tensors/names")["parameters"]) == 300


def test_a_refused_record_is_set_aside_blocks_nothing_and_can_be_sent_later(
    server, listen, data_dir
):
    with faulty_proxy(
        server.url, lambda body: 422 if b"poison" in zstandard.decompress(body) else None
    ) as url:
        listener = listen(url=url)
        listener.step(0)
        listener.update_config({"poison": 1})
        listener.step(1)
        assert listener.flush(60)
        listener.close()
    assert stored(server, listener.run_id) == once(2)
    assert server.get(f"runs/{listener.run_id}")["config"] == {}
    assert dropped(server, listener.run_id) == {"reports that the server refused": 1}
    assert run_command(data_dir, "sync", "--url", server.url).returncode == 0
    assert server.get(f"runs/{listener.run_id}")["config"] == {"poison": 1}


def test_retry_after_is_honoured_and_lost_replies_double_nothing(server, listen):
    fates, times = iter([(429, {"Retry-After": "2"}), "mute", "twice", 500, 200]), []

    def fault(_):
        times.append(time.monotonic())
        return next(fates, None)

    with faulty_proxy(server.url, fault) as url:
        listener = listen(url=url)
        listener.step(0)
        assert listener.flush(60)
        listener.close()
    assert times[1] - times[0] >= 2
    assert stored(server, listener.run_id) == once(1)


def test_a_server_that_never_answers_does_not_hold_up_the_exit(server, data_dir):
    run = new_id()
    with faulty_proxy(server.url, lambda _: "hang") as url:
        code = "listener = trainmon.StatsListener(); listener.step(0); sys.exit(3)"
        # Well below a request's own timeout, which an exit without a deadline would wait for.
        done = run_script(data_dir, code, TRAINMON_URL=url, TRAINMON_RUN_ID=run, timeout=28)
    assert done.returncode == 3
    assert "`trainmon sync` sends them" in done.stderr
    assert run_command(data_dir, "sync", "--url", server.url).returncode == 0
    assert stored(server, run) == once(1)


def test_an_unusable_disk_and_an_ascii_terminal_cost_one_warning_and_no_data(server, tmp_path):
    (tmp_path / "file").touch()
    run = new_id()
    code = """
        with trainmon.StatsListener(name="\\xe9") as listener:
            for step in range(100):
                listener.step(step, {"\\xe9": None})
            assert listener.flush(60)
        """
    done = run_script(
        tmp_path / "file" / "é",
        code,
        TRAINMON_URL=server.url,
        TRAINMON_RUN_ID=run,
        PYTHONIOENCODING="ascii",
    )
    assert (done.returncode, done.stderr.count("cannot be written")) == (0, 1), done.stderr
    assert stored(server, run) == once(100)
    assert server.get(f"runs/{run}")["name"] == "é"


def test_a_full_disk_drops_only_what_memory_cannot_hold_and_counts_it(server, data_dir):
    run = new_id()
    code = """
        import resource
        from trainmon.listener.delivery.journal import writer
        writer.HELD_BYTES = 100_000
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        with trainmon.StatsListener() as listener:
            for step in range(20_000):
                listener.log({"loss": step})
            listener.flush(1)
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        """
    done = run_script(data_dir, code, TRAINMON_RUN_ID=run)
    assert (done.returncode, done.stderr.count("cannot be written")) == (0, 1), done.stderr
    assert run_command(data_dir, "sync", "--url", server.url).returncode == 0
    kept = stored(server, run)
    assert len(set(kept)) == len(kept) == 20_000 - dropped(server, run)["scalars"] > 0
    assert server.get(f"runs/{run}")["status"] == "finished"


def test_a_stalled_disk_does_not_stall_the_loop(server, listen, monkeypatch):
    monkeypatch.setattr(queue, "_ROW_LIMITS", (300, 3000))
    listener, moving, write = listen(), threading.Event(), writer.Journal._write
    monkeypatch.setattr(writer.Journal, "_write", lambda *args: (moving.wait(), write(*args)))
    try:
        for step in range(5000):
            listener.log({"loss": step})
    finally:
        moving.set()
    assert listener.flush(60)
    assert stored(server, listener.run_id) == once(
        5000 - dropped(server, listener.run_id)["scalars"]
    )


def test_past_its_size_the_journal_thins_tensors_and_keeps_scalars(server, data_dir, monkeypatch):
    monkeypatch.setenv("TRAINMON_JOURNAL_LIMIT", "100000")
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainmon.StatsListener(model, optimizer, updates=EVERY_STEP) as listener:
        for step in range(150):
            one_step(model, optimizer)
            listener.step(step)
    assert sum(file.stat().st_size for file in data_dir.rglob("*.log")) < 225_000
    assert run_command(data_dir, "sync", "--url", server.url).returncode == 0
    assert stored(server, listener.run_id) == once(150)
    sampled = server.get(f"runs/{listener.run_id}/tensors", kind="updates", name="fc1.bias")[
        "steps"
    ]
    assert sampled[:10] == list(range(10))
    assert dropped(server, listener.run_id)["tensor statistics"] == 16 * (150 - len(sampled)) > 0


def test_random_kills_and_faults_lose_and_double_nothing(database, tmp_path):
    # How much a kill may cost is a matter of time, and is for the long run on a quiet machine.
    done = run_script(
        tmp_path,
        "from tests.delivery.faults import main; main()",
        "--rounds",
        4,
        "--db",
        database,
        "--window",
        60,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 rounds" in done.stdout


def test_a_journal_that_is_deleted_under_the_listener_is_made_again(server, listen, data_dir):
    listener = listen()
    assert listener.flush(60)
    shutil.rmtree(data_dir)
    for step in range(2):
        listener.step(step)
        assert listener.flush(60)
    listener.close()
    assert stored(server, listener.run_id)[-1] == (1, 1)
    assert server.get(f"runs/{listener.run_id}")["status"] == "finished"
