"""The ``trainmon`` program."""

import gc
import io
import logging
import sys

import httpx
import typer
from pydantic import ValidationError

from trainmon.commands.access import CommandError
from trainmon.commands.backup import backup
from trainmon.commands.check import check
from trainmon.commands.demo import demo
from trainmon.commands.export import export
from trainmon.commands.import_ import import_
from trainmon.commands.mcp import mcp
from trainmon.commands.prune import prune
from trainmon.commands.report import report
from trainmon.commands.run import run
from trainmon.commands.runs import runs
from trainmon.commands.script import ScriptCommand
from trainmon.commands.selftest import selftest
from trainmon.commands.serve import serve
from trainmon.commands.sync import sync
from trainmon.commands.token import token
from trainmon.commands.webhook import webhook
from trainmon.commands.why import baseline, why
from trainmon.settings import explain
from trainmon.storage.errors import IncompatibleError, UnavailableError

program = typer.Typer(
    help="A training monitor that watches every layer and says what is wrong, and where.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
program.command(cls=ScriptCommand)(check)
program.command(cls=ScriptCommand)(run)
for command in (serve, demo, sync, import_, export, runs, report, backup, prune, selftest):
    program.command(command.__name__.rstrip("_"))(command)
for comparing in (why, baseline, mcp):
    program.command()(comparing)
program.add_typer(token, name="token")
program.add_typer(webhook, name="webhook")


def main() -> None:
    # At the default threshold, garbage collection takes a fifth of a server's start-up time.
    gc.set_threshold(10_000)
    logging.basicConfig(format="trainmon: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        program(prog_name="trainmon")
    except ValidationError as error:
        sys.exit(f"trainmon: {explain(error)}")
    except httpx.TransportError as error:
        sys.exit(f"trainmon: {error.request.url.netloc.decode()} cannot be reached: {error}")
    except (CommandError, IncompatibleError, UnavailableError, OSError) as error:
        sys.exit(f"trainmon: {error}")
