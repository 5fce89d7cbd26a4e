"""The command, and what keeps one check from taking the others with it."""

import getpass
import json
import platform
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.scripts import run_command, run_script
from trainmon.listener.system.redaction import learn_secrets
from trainmon.selftest.plan import CHECKS
from trainmon.selftest.privacy import anonymous
from trainmon.selftest.report import Result

ON_A_GPU_ONLY = {
    "no_synchronisation", "nvml", "cuda_graphs", "compiled_graphs",
    "slowdown_eager", "slowdown_compiled",
}  # fmt: skip
FAULTS = """
import os, pathlib, signal, subprocess, sys, time

def fine(lab):
    assert "poisoned" not in os.environ

def poison(lab):
    os.environ["poisoned"] = "1"
    raise RuntimeError(f"{pathlib.Path.home()}/data and {os.environ['MY_API_KEY']}")

def crash(lab):
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)

def hang(lab):
    print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"]).pid)
    time.sleep(200)
"""


def results(folder):
    report = json.loads((folder / "trainmon-selftest.json").read_text())
    return {check["name"]: check for check in report["checks"]}


def test_all_checks_run_on_the_cpu_away_from_the_users_data_and_server(data_dir, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as users:
        url = f"http://127.0.0.1:{users.getsockname()[1]}"
        settings = {"TRAINMON_URL": url, "TRAINMON_DB": tmp_path / "db", "TRAINMON_DISABLED": 1}
        done = run_command(
            data_dir, "selftest", "--device=cpu", cwd=tmp_path, timeout=290, **settings
        )
        users.setblocking(False)
        with pytest.raises(BlockingIOError):
            users.accept()
    [file] = tmp_path.iterdir()
    assert done.returncode == 0, done.stdout + done.stderr + file.read_text()
    found = results(tmp_path)
    assert {name: check["outcome"] for name, check in found.items()} == {
        name: "not applicable" if name in ON_A_GPU_ONLY else "passed"
        for name in ("machine", *(check.name for check in CHECKS))
    }
    assert all(found[name]["reason"] and not found[name]["traceback"] for name in ON_A_GPU_ONLY)
    assert found["slowdown_compiled"]["figures"]["standard_error"] > 0
    assert found["machine"]["figures"]["device"] == "cpu"
    assert json.loads(file.read_text())["versions"]["torch"]
    assert file.stat().st_size < 20_000
    assert "13 passed, 6 not applicable" in done.stdout


def test_a_check_that_fails_crashes_or_hangs_leaves_the_others_their_results(data_dir, tmp_path):
    (tmp_path / "faults.py").write_text(FAULTS)
    script = """
        from trainmon.selftest import plan
        # A hang follows a check that has passed, so that no start-up falls in its two seconds.
        checks = [("hang", 2), ("crash", 90), ("poison", 90), ("fine", 90)]
        plan.CHECKS = [plan.Check(name, f"faults:{name}", seconds) for name, seconds in checks]
        from trainmon.cli import main
        main()
    """
    secret = "k3Jx9qLm27Vb8ZtR"
    done = run_script(
        data_dir, script, "selftest", cwd=tmp_path, PYTHONPATH=tmp_path, MY_API_KEY=secret
    )
    assert done.returncode == 1, done.stderr
    _, hang, crash, poison, fine = results(tmp_path).values()
    assert [each["outcome"] for each in (hang, crash, poison, fine)] == ["failed"] * 3 + ["passed"]
    assert "had not ended" in hang["reason"] and "in hang" in hang["output"]
    assert not psutil.pid_exists(int(hang["output"].split()[0]))
    assert "signal 9" in crash["reason"] and "last words" in crash["output"]
    assert "in poison" in poison["traceback"] and "<home>/data" in poison["reason"]
    assert secret not in done.stdout + json.dumps(poison)


def test_checks_that_the_deadline_leaves_out_are_no_success(data_dir, tmp_path):
    done = run_command(data_dir, "selftest", "--minutes=0", "--only=nan", cwd=tmp_path)
    assert done.returncode == 1
    assert {name: each["outcome"] for name, each in results(tmp_path).items()} == {
        "machine": "not run",
        "nan": "not run",
    }


def test_a_device_that_is_not_there_fails_once(data_dir, tmp_path):
    done = run_command(data_dir, "selftest", "--device=cuda:99", cwd=tmp_path)
    assert done.returncode == 1
    first, *others = results(tmp_path).values()
    assert first["outcome"] == "failed" and "CUDA" in first["reason"].upper()
    assert {each["outcome"] for each in others} == {"not run"}


@pytest.mark.parametrize("option", ["--only=nothing", "--output=no/such/folder.json"])
def test_a_wrong_option_is_refused_before_any_check(data_dir, tmp_path, option):
    done = run_command(data_dir, "selftest", option, cwd=tmp_path)
    assert done.returncode and not done.stdout
    assert option.partition("=")[2] in done.stderr and "Traceback" not in done.stderr


def test_a_result_names_no_user_host_home_or_secret(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    monkeypatch.setattr(platform, "node", lambda: "node7.lab.example")
    monkeypatch.setattr(Path, "home", lambda: Path("/nfs/people/a.smith"))
    learn_secrets("Zq81mmTk40xxPw")
    text = "/nfs/people/a.smith/x.py /var/torchinductor_alice/k NODE7:12 node7.lab.example malice"
    long = f"{'x ' * 1498}Zq81mmTk40xxPw{' x' * 9000} {pytest.__file__}"
    found = anonymous(Result(name="n", outcome="failed", reason=text, traceback=text, output=long))
    expected = "<home>/x.py /var/torchinductor_<user>/k <host>:12 <host> malice"
    assert found.reason == found.traceback == expected
    assert "Zq8" not in found.output and len(found.output) < 7000
    assert found.output.endswith("<python>/pytest/__init__.py")
