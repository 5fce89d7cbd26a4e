"""Keeps other sites' scripts out of our pages, and other sites' pages away from our data."""

import re
from contextlib import suppress
from ipaddress import ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainmon.app.access.policy import Policy
from trainmon.app.http.responses import Problem, respond

SAFE_METHODS = ("GET", "HEAD")

_HEADERS = {
    # Plotly sets inline styles, and draws its downloads through data and blob URLs.
    # Audio and video play from blob URLs, in which a browser can seek.
    # There is no frame-ancestors, because notebooks of any origin embed a run's page.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; media-src blob:; "
    "object-src 'none'; base-uri 'self'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class SameSite:
    """Middleware that refuses an unknown ``Host``, and writes that come from another site's page.

    It also sets the headers above, and removes the public prefix if the proxy has not.
    """

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app, self._loopback = app, policy.loopback
        self._public, self._prefix = policy.public, policy.prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if self._prefix and f"{scope['path']}/".startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix) or "/"
        answer = self._refusal(scope["method"], Headers(scope=scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _refusal(self, method: str, headers: Headers) -> Response | None:
        # DNS rebinding: a site can point its name at 127.0.0.1, and would then share our origin.
        if self._loopback and not self._is_our_name(host := headers.get("Host", "")):
            detail = (
                f"this server does not go by the name {host[:200]!r}. "
                "Behind a proxy, give it the proxy's address with --public-url"
            )
            return respond(Problem(detail=detail), 400)
        if method not in SAFE_METHODS and self._is_cross_site(headers):
            return respond(Problem(detail="a page of another site may not change data"), 403)
        return None

    def _is_our_name(self, host: str) -> bool:
        # Any port will do, since an SSH tunnel has its own.
        name = re.sub(r":\d*$", "", host).strip("[]").lower().removesuffix(".")
        if name in ("localhost", "127.0.0.1"):
            return True
        with suppress(ValueError):
            if ip_address(name).is_loopback:
                return True
        return bool(self._public and name == self._public.raw_host.decode())

    def _is_cross_site(self, headers: Headers) -> bool:
        # Browsers send this only to HTTPS and to loopback.
        if site := headers.get("Sec-Fetch-Site"):
            return site not in ("same-origin", "none")
        origin = headers.get("Origin")
        ours = [headers.get("Host"), headers.get("X-Forwarded-Host")]
        if self._public:
            ours.append(self._public.netloc.decode())
        return origin is not None and origin.partition("://")[2] not in ours
