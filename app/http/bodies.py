"""Request bodies: bounded, maybe compressed, and parsed straight from bytes.

FastAPI's own parsing has no bound, takes no compression, blocks the event loop, and wants a
Content-Type that plain ``curl`` does not send.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

import zstandard
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from pydantic.json_schema import models_json_schema
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from trainmon.app.http.admission import Ticket
from trainmon.reports.base import Model
from trainmon.reports.density import density
from trainmon.reports.descriptions import descriptions
from trainmon.reports.limits import BODY_BYTES, BODY_PAUSE_SECONDS, HELD_BYTES
from trainmon.reports.packing import has_packed, unpack_body

M = TypeVar("M", bound=BaseModel)
_SCHEMAS = "#/components/schemas/"
_MOST_ERRORS = 1000
_documented: list[type[BaseModel]] = []


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"the body is larger than {most >> 20:,} MB")


async def receive(request: Request, most: int) -> AsyncIterator[bytes]:
    """The pieces of a body of at most ``most`` bytes, for as long as they keep coming."""
    if int(request.headers.get("Content-Length", 0)) > most:
        raise _too_large(most)
    pieces, size = request.stream(), 0
    while True:
        try:
            async with asyncio.timeout(BODY_PAUSE_SECONDS):
                piece = await anext(pieces, None)
        except TimeoutError:
            message = f"the body paused for over {BODY_PAUSE_SECONDS} s"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(400, "the body was cut short") from None
        if piece is None:
            return
        if (size := size + len(piece)) > most:
            raise _too_large(most)
        yield piece


async def _read(request: Request) -> bytes:
    encoding = request.headers.get("Content-Encoding", "identity")
    if encoding not in ("identity", "zstd"):
        raise HTTPException(415, "Content-Encoding must be zstd, or absent")
    ticket: Ticket = request.state.ticket
    sent = bytearray()
    async for piece in receive(request, BODY_BYTES):
        ticket.hold(len(piece))
        sent += piece
    await ticket.wait_for_turn()
    body = _decompress(sent) if encoding == "zstd" else bytes(sent)
    if has_packed(body):
        body = await run_in_threadpool(_unpack, body)
    try:
        # Many items take more memory than any size does, so two bodies full of them never meet.
        ticket.hold(max(len(body), int(density(body) * (HELD_BYTES - BODY_BYTES))))
    except ValueError as error:
        raise HTTPException(413, f"the body is too large: {error}") from None
    return body


def _decompress(body: bytearray) -> bytes:
    plain = bytearray()
    try:
        for piece in zstandard.ZstdDecompressor(max_window_size=BODY_BYTES).read_to_iter(body):
            plain += piece
            if len(plain) > BODY_BYTES:
                raise _too_large(BODY_BYTES)
    except zstandard.ZstdError as error:
        raise HTTPException(400, f"the body is not zstd: {error}") from None
    return bytes(plain)


def _unpack(body: bytes) -> bytes:
    plain = bytearray()
    try:
        for piece in unpack_body(body):
            plain += piece
            if len(plain) > BODY_BYTES:
                raise _too_large(BODY_BYTES)
    except ValueError as error:
        raise RequestValidationError(
            [{"loc": ("body",), "msg": str(error), "type": "value_error"}]
        ) from None
    return bytes(plain)


RawBody = Annotated[bytes, Depends(_read)]


def parse(model: type[M], body: bytes) -> M:
    """Parses strictly: an unknown field is an error."""
    return parse_with(model.model_validate_json, body)


def parse_with(parser: Callable[[bytes], M], body: bytes) -> M:
    """Turns the parser's ``ValidationError`` into a 422."""
    try:
        return parser(body)
    except ValidationError as error:
        errors = [{**each, "loc": ("body", *each["loc"])} for each in listed_errors(error)]
    # Raised out here, it does not keep pydantic's errors alive.
    raise RequestValidationError(errors)


def listed_errors(error: ValidationError) -> list[dict[str, Any]]:
    """Lists stop at their first bad item, so only unknown keys can make too many to list."""
    if (count := error.error_count()) > _MOST_ERRORS:
        return [{"loc": (), "msg": f"it has {count:,} unknown keys", "type": "extra_forbidden"}]
    return [dict(each) for each in error.errors(include_input=False, include_url=False)]


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """The ``openapi_extra`` of a route that parses its ``RawBody`` as ``model``."""
    _documented.append(model)
    content = {"application/json": {"schema": {"$ref": _SCHEMAS + model.__name__}}}
    return {"requestBody": {"required": True, "content": content}}


def document_bodies(app: FastAPI) -> None:
    """Adds the models that routes take to the app's OpenAPI document."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is None:
            _describe_parameters(Model)
            _, found = models_json_schema(
                [(model, "validation") for model in _documented], ref_template=_SCHEMAS + "{model}"
            )
            components = generate()["components"]
            components["schemas"] = found["$defs"] | components["schemas"]
        return generate()

    app.openapi = openapi  # type: ignore[method-assign]


def _describe_parameters(model: type[Model]) -> None:
    """FastAPI documents a query's parameters from its model's fields, and not from its schema."""
    for name, text in descriptions(model).items():
        if name in model.model_fields:
            model.model_fields[name].description = text
    for subclass in model.__subclasses__():
        _describe_parameters(subclass)
