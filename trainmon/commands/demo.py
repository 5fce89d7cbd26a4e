"""``trainmon demo``"""

import subprocess
import webbrowser
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from typing import Annotated

import typer

from trainmon.commands.access import CommandError, connect
from trainmon.launch.server import own_server
from trainmon.listener.delivery.transport import local_client
from trainmon.settings import DEFAULT_HOST, DEFAULT_PORT, Settings


def demo(
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"By default {DEFAULT_PORT}, if it is free."),
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the dashboard.")] = True,
    stay: Annotated[bool, typer.Option(help="Keep serving after the training.")] = True,
) -> None:
    """Start a server, and train a small CNN and a small GPT, well and with a few bugs."""
    if not (find_spec("torch") and find_spec("sklearn")):
        raise CommandError(
            "the demo needs PyTorch and scikit-learn: pip install torch scikit-learn"
        )

    def show(page: str) -> None:
        if browser:
            webbrowser.open(page)

    with suppress(KeyboardInterrupt), _server(port) as (url, process):
        with connect(url) as client:
            if client.get("session").status_code == 401:
                raise CommandError(
                    "this data directory's server asks for a token: set TRAINMON_TOKEN to one "
                    "that may write, or TRAINMON_DIR to another folder"
                )
        print(f"trainmon: the dashboard is at {url}", flush=True)
        from trainmon.demo import train

        train(url, on_start=show)
        print(f"trainmon: training is done; the runs are at {url}", flush=True)
        if stay and process:
            print("trainmon: Ctrl-C stops the server.", flush=True)
            process.wait()


@contextmanager
def _server(port: int | None) -> Iterator[tuple[str, subprocess.Popen[str] | None]]:
    """Yields the data directory's server. If none is running, it starts one in a new process."""
    if port is None and (running := local_client(Settings().dir, None)):
        with closing(running):
            yield str(running.base_url).removesuffix("/api/v1/"), None
        return
    if port is None:
        from trainmon.app.server import listen

        port = 0
        with suppress(OSError), listen(DEFAULT_HOST, DEFAULT_PORT):
            port = DEFAULT_PORT
    with own_server(port) as started:
        yield started
