"""Runs the app on uvicorn: in this process, in several, or in a thread for a while."""

import gc
import logging
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from tempfile import TemporaryDirectory

import httpx
import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from trainmon.app.access.policy import Policy
from trainmon.app.factory import create_app
from trainmon.app.http.protocol import BoundedProtocol
from trainmon.app.http.supervisor import run_workers
from trainmon.app.jobs.journal_ingest import JournalIngest
from trainmon.app.jobs.scheduler import PeriodicJobs, in_background
from trainmon.listener.delivery.address import Address, Note, journals_in
from trainmon.listener.delivery.transport import api_client
from trainmon.settings import DEFAULT_HOST, Settings
from trainmon.storage.errors import UnavailableError
from trainmon.storage.store import Store

logger = logging.getLogger("trainmon.server")

_OPEN_FILES = 65_536
# More than the parsed batches that can wait at once, so that these alone start no collection.
_OBJECTS_A_COLLECTION = 200_000


def listen(host: str, port: int) -> socket.socket:
    """Opens a listening socket. Port 0 picks a free port. Raises ``OSError``."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sock = socket.create_server((host, port), family=family, backlog=1024)
    # Connections inherit this. Without it, each response waits 40 ms for a TCP acknowledgement.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def allow_many_connections() -> None:
    """Each rank keeps a connection, and the usual soft limit on open files is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def serve(
    settings: Settings,
    store: Store,
    sock: socket.socket,
    policy: Policy,
    *,
    workers: int,
    access_log: bool,
    on_ready: Callable[[str], None],
) -> None:
    """Serves the data directory until the process is interrupted or terminated.

    The periodic jobs and the journal ingest run only in this process, even with several workers.
    """
    _log_plainly()
    allow_many_connections()
    address = Address(url=_url_of(sock), id=secrets.token_hex(8), public_url=policy.public_url)
    port = sock.getsockname()[1]
    names = [f"http://{host}:{port}" for host in ("localhost", socket.gethostname())]
    journals = JournalIngest(store, journals_in(settings.dir), [address.url, *names])
    address_file = Note(settings.dir, address)

    def announce() -> None:
        # This request waits in the socket's backlog until a worker is up.
        with suppress(httpx.TransportError), api_client(address.url, None) as client:
            client.get("alive", timeout=None)
            address_file.publish()
            logger.info("Serving at %s, as process %d.", address.url, os.getpid())
            on_ready(address.url)

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        # Uvicorn raises the signal again after it stops. The default action would skip our cleanup.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(logger.info, "Stopped.")
        stack.enter_context(
            in_background(
                PeriodicJobs(store, settings, address.id), journals.run, address_file.keep
            )
        )
        stack.callback(address_file.withdraw)
        threading.Thread(target=announce, daemon=True).start()
        if workers == 1:
            build = partial(_monitored_app, store, policy, address.id)
            uvicorn.Server(_configure(build, access_log=access_log)).run([sock])
        else:
            from trainmon.app.http.monitoring import SHARED_FOLDER

            os.environ[SHARED_FOLDER] = stack.enter_context(TemporaryDirectory(prefix="trainmon-"))
            build = partial(_worker_app, settings, policy, address.id)
            run_workers(_configure(build, workers, access_log=access_log), sock)


@contextmanager
def serve_briefly(settings: Settings, *, ingest: bool = True) -> Iterator[httpx.Client]:
    """Serves the local data on loopback. Yields a client that needs no token, since this process
    can open the database anyway. With ``ingest``, the answers include the local journals.
    """
    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(settings.database)))
        stack.callback(_finish_deletions, store)
        journals, turn = JournalIngest(store, journals_in(settings.dir), ()), threading.Lock()
        policy = Policy(key=secrets.token_hex(32))
        app = create_app(store, policy, secrets.token_hex(8))

        # A notebook's client outlives many runs, so this happens before each request. It runs in
        # the caller's thread, where no timeout applies and Ctrl-C stops it.
        def ingest_journals(_: httpx.Request) -> None:
            with turn:
                while journals.run(patient=False):
                    pass

        sock = stack.enter_context(listen(DEFAULT_HOST, 0))
        client = api_client(_url_of(sock), policy.key)
        if ingest:
            client.event_hooks["request"].append(ingest_journals)
        server = uvicorn.Server(_configure(lambda: app))
        thread = threading.Thread(target=server.run, args=([sock],), daemon=True)
        thread.start()
        try:
            with client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def _finish_deletions(store: Store) -> None:
    """No periodic job runs here. What is still left after a minute waits for the next server."""
    with suppress(UnavailableError):
        store.purger.finish(60)


def _url_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": DEFAULT_HOST, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _log_plainly() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("trainmon").setLevel(logging.INFO)


def _monitored_app(store: Store, policy: Policy, server_id: str) -> FastAPI:
    # Imported late: a trainer that uses `serve_briefly` may have its own Prometheus set-up.
    from trainmon.app.http.monitoring import monitor

    app = create_app(store, policy, server_id)
    monitor(app)
    # Parsed batches are many small objects with no cycles. By default the collector would take a
    # sixth of a busy server's time, going through them and through all that was imported.
    gc.freeze()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    return app


def _worker_app(settings: Settings, policy: Policy, server_id: str) -> FastAPI:
    def stop_with_parent() -> None:
        # Without this, workers would keep the port for ever after a `kill -9` of the parent.
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    _log_plainly()
    threading.Thread(target=stop_with_parent, daemon=True).start()
    return _monitored_app(Store(settings.database), policy, server_id)


def _configure(
    build: Callable[[], ASGIApp], workers: int = 1, *, access_log: bool = False
) -> uvicorn.Config:
    return uvicorn.Config(
        build,
        factory=True,
        workers=workers,
        # Uvicorn's own set-up closes every log handler of the process, which may be a user's.
        log_config=None,
        log_level="info" if access_log else "warning",
        access_log=access_log,
        lifespan="off",
        http=BoundedProtocol,
        ws="none",
        # Longer than a listener's pauses, so that it keeps its connection.
        timeout_keep_alive=30,
        timeout_graceful_shutdown=2,
    )
