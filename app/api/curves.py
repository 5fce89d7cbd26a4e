"""Curves for charts, and all their points as CSV."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from trainmon.app.curves.across import read_curves
from trainmon.app.curves.build import owners_of
from trainmon.app.curves.table import write_table
from trainmon.app.curves.views import CurveQuery, Curves, TableQuery
from trainmon.app.http.dependencies import StoreDep
from trainmon.app.http.responses import INERT, respond

router = APIRouter(tags=["dashboard"])


@router.get("/curves", response_model=Curves)
def curves(request: Request, store: StoreDep, query: Annotated[CurveQuery, Query()]) -> Response:
    """Returns series for a chart. Smoothing, x values and trends use all stored points."""
    return respond(
        Curves.model_construct(curves=read_curves(store, request.app.state.tallies, query))
    )


@router.get(
    "/curves.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}}
)
def curves_as_csv(store: StoreDep, query: Annotated[TableQuery, Query()]) -> Response:
    """Returns one row per point. `low` and `high`, if given, limit the range of x. `kind` is
    `point`, `superseded` or, with `combine`, `mean`. `lower` and `upper` are a band's edges."""
    owners_of(store, query)  # It may refuse, which it cannot once the answer has begun.
    headers = INERT | {"Content-Disposition": "attachment"}
    return StreamingResponse(write_table(store, query), media_type="text/csv", headers=headers)
