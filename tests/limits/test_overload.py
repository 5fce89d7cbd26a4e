"""An overloaded server says so, stays healthy, and loses nothing."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from selectors import EVENT_READ, DefaultSelector

import httpx
import pytest
from fastapi import FastAPI

from tests.support import wait_for
from trainmon.app.http import bodies
from trainmon.app.http.admission import Admission
from trainmon.app.http.bodies import RawBody
from trainmon.app.server import allow_many_connections
from trainmon.reports import limits

pytestmark = pytest.mark.xdist_group("limits")

# The server says "100 Continue" once a route has begun to read, so once it holds a place.
UNFINISHED = f"Content-Length: {limits.BODY_BYTES}\r\nExpect: 100-continue\r\n"


def status_of(sock):
    return int(sock.recv(1000).split()[1])


@contextmanager
def crowd(server, count, request, headers=""):
    """``count`` requests that the server has let in, and that stay open. Gives their sockets."""
    head = f"{request} HTTP/1.1\r\nHost: 127.0.0.1:{server.port}\r\n{headers}\r\n".encode()
    inside = []

    def fill():
        address = "127.0.0.1", server.port
        sockets = [socket.create_connection(address, 60) for _ in range(count - len(inside))]
        for sock in sockets:
            stack.enter_context(sock).sendall(head)
        inside.extend(sock for sock in sockets if status_of(sock) < 300)
        return len(inside) == count

    with ExitStack() as stack:
        wait_for(fill)
        yield inside


def is_refused(reply, cause):
    return (reply.status_code, reply.headers.get("Retry-After")) == (
        503,
        "1",
    ) and cause in reply.text


def test_listeners_lose_data_to_a_server_that_is_full_of_writes(capped_server, listen):
    server = capped_server
    listeners = [listen(url=server.url) for _ in range(3)]
    assert all(listener.flush(60) for listener in listeners)
    allow_many_connections()
    with crowd(server, limits.OPEN_WRITES, "POST /api/v1/reports", UNFINISHED):
        assert is_refused(server.api.post("reports", content="{}"), "2,048 writes")
        for step in range(50):
            for listener in listeners:
                listener.step(step / 2)
        assert not any(listener.flush(0.3) for listener in listeners)
        assert server.get("health")["status"] == "ok"
        assert server.points(listeners[0].run_id, "loss") == []
    for listener in listeners:
        assert listener.flush(60)
        stored = server.points(listener.run_id, "loss", superseded=True)
        assert stored == [(step, step / 2) for step in range(50)]


def test_bodies_in_flight_take_any_amount_of_memory(capped_server):
    with (
        crowd(capped_server, 4, "POST /api/v1/reports", UNFINISHED) as sockets,
        DefaultSelector() as watch,
    ):
        for sock in sockets:
            sock.sendall(bytes(30 << 20))
            watch.register(sock, EVENT_READ)
        assert {status_of(key.fileobj) for key, _ in watch.select(60)} == {503}
        assert capped_server.get("health")["status"] == "ok"
    # All of it is given back, or the largest body would not fit.
    largest = b'{"reports": []}'.ljust(limits.BODY_BYTES)
    wait_for(lambda: capped_server.api.post("reports", content=largest).is_success)


def test_archives_in_flight_take_any_amount_of_disk(capped_server):
    with crowd(capped_server, limits.OPEN_ARCHIVES, "POST /api/v1/archives", UNFINISHED):
        assert is_refused(capped_server.api.post("archives", content=b"PK"), "2 archives")
    wait_for(lambda: capped_server.api.post("archives", content=b"PK").status_code == 422)


def test_open_streams_are_without_number_or_never_given_back(capped_server):
    def opens():
        with capped_server.api.stream("GET", "live") as reply:
            return reply.is_success

    with crowd(capped_server, limits.OPEN_STREAMS, "GET /api/v1/live"):
        assert is_refused(capped_server.api.get("live"), "256 event streams")
        assert capped_server.get("health")["status"] == "ok"
        assert "runs" in capped_server.get("runs")
    wait_for(opens)


def test_a_request_waits_for_ever_for_its_turn_or_its_body(monkeypatch):
    monkeypatch.setattr(limits, "TURN_SECONDS", 0.05)
    monkeypatch.setattr(bodies, "BODY_PAUSE_SECONDS", 0.05)
    app, done = FastAPI(), asyncio.Event()
    app.add_middleware(Admission)

    @app.api_route("/slow", methods=["GET", "POST"])
    async def slow(body: RawBody):
        await done.wait()

    async def stalling():
        yield b"{"
        await asyncio.Event().wait()

    async def main():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        assert (await client.post("/slow", content=stalling())).status_code == 408
        for method in ("GET", "POST"):
            done.clear()
            asked = [asyncio.create_task(client.request(method, "/slow")) for _ in range(40)]
            assert is_refused(await next(asyncio.as_completed(asked)), "no turn came")
            done.set()
            assert {reply.status_code for reply in await asyncio.gather(*asked)} == {200, 503}

    # Once a test has used the browser, this thread has Playwright's event loop.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, main()).result()
