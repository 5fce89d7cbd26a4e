"""The process that runs the checks: ``python -m trainmon.selftest.worker DEVICE``.

It reads one request a line, and writes each result to the file that the request names.
"""

import faulthandler
import json
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from trainmon.launch.server import own_server
from trainmon.listener.core import overseer
from trainmon.listener.delivery.journal.stream import replace_file
from trainmon.selftest.backends import choose_backend
from trainmon.selftest.lab import Lab
from trainmon.selftest.outcomes import NotApplicable, Unsettled
from trainmon.selftest.report import Result


def perform(name: str, check: Callable[[Lab], None], lab: Lab) -> Result:
    result = Result(name=name, outcome="passed")
    try:
        try:
            check(lab)
        except (NotApplicable, Unsettled) as verdict:
            result.outcome, result.reason = verdict.outcome, str(verdict)
            result.traceback = traceback.format_exc() if verdict.__cause__ else ""
        # A kernel's error surfaces at the next wait, and belongs to this check.
        lab.backend.synchronize()
    except Exception as error:
        result = _failure(name, error)
    result.figures = lab.figures
    return result


def _failure(name: str, error: Exception) -> Result:
    reason, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
    return Result(name=name, outcome="failed", reason=reason, traceback=trace)


def main(device: str) -> None:
    faulthandler.enable()
    overseer.current.quiet = True  # The runs' addresses and verdicts would bury the warnings.
    with own_server(0) as (url, _):
        for request in sys.stdin:
            name, function, deadline, answer = json.loads(request)
            faulthandler.dump_traceback_later(max(deadline - time.time(), 0.01))
            try:
                lab = Lab(choose_backend(device), url, deadline)
                result = perform(name, pkgutil.resolve_name(function), lab)
            except Exception as error:
                result = _failure(name, error)
            faulthandler.cancel_dump_traceback_later()
            replace_file(Path(answer), result.model_dump_json())


if __name__ == "__main__":
    main(sys.argv[1])
