"""Runs the checks in a worker process, so that a crash or a hang costs only one of them."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from trainmon.launch.supervisor import ending_children
from trainmon.selftest.plan import MACHINE, Check
from trainmon.selftest.privacy import anonymous
from trainmon.selftest.report import Report, Result

_PACKAGES = ("trainmon", "torch", "numpy", "triton", "nvidia-ml-py")
# A worker that hangs prints its stacks at the deadline, and is killed this much later.
_GRACE_SECONDS = 1.0


def blank_report(checks: Sequence[Check]) -> Report:
    """The report of a self-test that was stopped before its first check."""
    versions: dict[str, str | None] = dict.fromkeys(_PACKAGES)
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    versions |= {"python": platform.python_version(), "system": platform.platform()}
    reason = "The self-test was stopped before this check had ended."
    results = [Result(name=c.name, outcome="not run", reason=reason) for c in (MACHINE, *checks)]
    return Report(date=date.today().isoformat(), versions=versions, checks=results)


def run(
    checks: Sequence[Check], device: str | None, seconds: float
) -> Generator[Result, None, None]:
    """Yields the result of ``MACHINE`` and of each check, all within about ``seconds``."""
    deadline, worker, obstacle = time.time() + seconds, None, ""
    with ExitStack() as stack:
        for check in (MACHINE, *checks):
            began = time.time()
            if obstacle or began >= deadline:
                reason = obstacle or "The self-test's time was up."
                yield Result(name=check.name, outcome="not run", reason=reason)
                continue
            worker = worker or _Worker(device, stack)
            result = worker.run(check, min(began + check.seconds, deadline))
            # After a CUDA error, every later call in that process may fail too.
            if result.is_failure or result.traceback:
                stack.close()
                worker = None
            if result.is_failure and check is MACHINE:
                obstacle = "The device or the server could not be started."
            result.seconds = round(time.time() - began, 1)
            yield anonymous(result)


class _Worker:
    def __init__(self, device: str | None, stack: ExitStack) -> None:
        """Closing ``stack`` kills the process and its children, and deletes their files."""
        scratch = tempfile.TemporaryDirectory(prefix="trainmon-", ignore_cleanup_errors=True)
        self._folder = Path(stack.enter_context(scratch))
        stack.enter_context(ending_children())
        log = self._folder / "output"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "trainmon.selftest.worker", device or ""],
                cwd=self._folder,
                env=_environment(self._folder),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        assert self._process.stdin
        self._requests = stack.enter_context(self._process.stdin)
        self._output = stack.enter_context(log.open(encoding="utf-8", errors="replace"))

    def run(self, check: Check, deadline: float) -> Result:
        answer, allowed = self._folder / f"{check.name}.json", deadline - time.time()
        request = json.dumps([check.name, check.function, deadline, str(answer)])
        with suppress(OSError):  # It has died, which is reported below.
            self._requests.write(f"{request}\n".encode())
        while not answer.exists() and self._process.poll() is None:
            if time.time() > deadline + _GRACE_SECONDS:
                break
            time.sleep(0.02)
        if answer.exists():
            result = Result.model_validate_json(answer.read_bytes())
        else:
            reason = f"It had not ended after {allowed:.0f} s."
            if (code := self._process.poll()) is not None:
                how = f"signal {-code}" if code < 0 else f"exit code {code}"
                reason = f"Its process ended with {how}."
            result = Result(name=check.name, outcome="failed", reason=reason)
        result.output = self._output.read()
        return result


def _environment(folder: Path) -> dict[str, str]:
    """It has none of the user's settings, and so neither their data directory nor their server."""
    kept = {k: v for k, v in os.environ.items() if not k.upper().startswith("TRAINMON_")}
    return {
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # Older versions of torch need it for determinism.
        **kept,
        "TRAINMON_DIR": str(folder / "data"),
        "TRAINMON_STRICT": "1",
        "TRAINMON_SEND_CODE": "0",
    }
