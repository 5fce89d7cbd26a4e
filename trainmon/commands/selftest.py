"""``trainmon selftest``"""

from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from trainmon.commands.access import CommandError
from trainmon.selftest.plan import CHECKS

_NAMES = [check.name for check in CHECKS]


def selftest(
    device: Annotated[
        str | None, typer.Option(help="Such as cuda:1 or cpu. By default a GPU, if there is one.")
    ] = None,
    output: Annotated[Path, typer.Option(help="The report.")] = Path("trainmon-selftest.json"),
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run only this check, of: {', '.join(_NAMES)}.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, help="The deadline of the whole.")] = 9.5,
) -> None:
    """Check and measure trainmon on this machine's GPU, and write a report that you can send us.

    It uses neither your data directory nor your server. The exit code is 1 if a check fails.
    """
    if unknown := sorted(set(only or ()) - set(_NAMES)):
        raise typer.BadParameter(f"no check {', '.join(unknown)}; there are {', '.join(_NAMES)}")
    if not find_spec("torch"):
        raise CommandError("the self-test needs PyTorch: pip install torch")
    from trainmon.selftest import runner

    checks = [check for check in CHECKS if not only or check.name in only]
    report = runner.blank_report(checks)

    def save() -> None:
        output.write_text(report.model_dump_json(indent=1) + "\n", encoding="utf-8")

    # Saved at once and after each check, so that even a killed self-test leaves its report.
    save()
    print(", ".join(f"{name} {found}" for name, found in report.versions.items() if found))
    with closing(runner.run(checks, device, 60 * minutes)) as results:
        for at, result in enumerate(results):
            report.checks[at] = result
            save()
            print(result.as_text(), flush=True)
    print(f"\n{report.tally()}. The report is in {output}.")
    raise typer.Exit(int(report.has_failure))
