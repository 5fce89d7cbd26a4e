"""Builds the ASGI app."""

import warnings
from importlib.metadata import version

from fastapi import FastAPI

from trainmon.app.access.gate import Credentials, Gate
from trainmon.app.access.policy import Policy
from trainmon.app.access.site import SameSite
from trainmon.app.api import (
    annotations,
    compare,
    curves,
    evidence,
    findings,
    folds,
    graph,
    health,
    history,
    incidents,
    live,
    log,
    media,
    overview,
    profiles,
    recent,
    reports,
    runs,
    series,
    session,
    spikes,
    standing,
    team,
    tensors,
    transfer,
    why,
    workers,
)
from trainmon.app.curves.tallies import Tallies
from trainmon.app.http.admission import Admission
from trainmon.app.http.bodies import document_bodies
from trainmon.app.http.intake import Intake
from trainmon.app.http.pacing import Pacer
from trainmon.app.http.responses import PROBLEMS, handle_errors
from trainmon.app.pages import assets, routes
from trainmon.app.pages.rendering import sign_in_page
from trainmon.storage.store import Store

_RESOURCES = (
    health,
    session,
    reports,
    runs,
    folds,
    annotations,
    team,
    series,
    tensors,
    findings,
    history,
    workers,
    incidents,
    spikes,
    profiles,
    media,
    log,
    graph,
    curves,
    compare,
    recent,
    standing,
    evidence,
    why,
    overview,
    live,
    transfer,
)


def create_app(store: Store, policy: Policy, server_id: str) -> FastAPI:
    """The REST API and the pages, over ``store``."""
    # FastAPI suppresses this warning while it builds a route, but not in a thread-safe way.
    # It is matched by its text, because only pydantic 2.12 and newer have its class.
    warnings.filterwarnings(
        "ignore", r"The '\w+' attribute with value .* was provided to the `Field"
    )
    app = FastAPI(
        title="trainmon",
        version=version("trainmon"),
        # The interactive docs load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        # These redirects are absolute, so they would lose a proxy's path prefix.
        redirect_slashes=False,
    )
    app.state.store, app.state.pacer, app.state.id = store, Pacer(store.upkeep), server_id
    app.state.intake, app.state.tallies = Intake(), Tallies()
    app.state.credentials = Credentials(store.tokens, policy)
    for resource in _RESOURCES:
        app.include_router(resource.router, prefix="/api/v1", responses=PROBLEMS)
    app.include_router(routes.router, include_in_schema=False)
    app.mount("/static", assets.static_files)
    # The middleware that is added last sees a request first.
    app.add_middleware(Admission)
    app.add_middleware(Gate, credentials=app.state.credentials, sign_in_page=sign_in_page)
    app.add_middleware(SameSite, policy=policy)
    handle_errors(app)
    document_bodies(app)
    return app
