"""The HTTP routes. All are async: a plain one needs a thread, which the kernel refuses at its limit on processes."""

import asyncio
from typing import Annotated, Any

from fastapi import FastAPI, Header, HTTPException, Path, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from reward_server.compat import compat_routes
from reward_server.gate import Gate
from reward_server.progress import TICK_SECONDS, reply_with_progress
from reward_server.protocol import ScoreReply, ScoreRequest, VerifierList
from reward_server.service import Service


class Refusal(BaseModel):
    detail: str


_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": description}
    for status, description in {
        400: "The body is not JSON",
        401: "The token is missing or wrong",
        404: "The verifier is not served here",
        408: "The request was not sent whole in time",
        413: "The body or the list of items is over its limit",
        422: "The body does not fit the schema",
        429: "The queue is full: try again after `Retry-After` seconds",
        503: "The service is stopping, or cannot work now",
    }.items()
}


def create_app(service: Service, token: str) -> FastAPI:
    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(title="reward-server", version="1", responses=_REFUSALS, docs_url=None, redoc_url=None)
    app.add_middleware(Gate, token=token)
    names = [spec.name for spec in service.specs]

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> Response:
        """Names the first fault and does not echo the input, which may be huge or not encodable."""
        fault = error.errors()[0]
        detail = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".encode(errors="replace").decode()
        return JSONResponse({"detail": detail}, 413 if fault["type"] == "too_long" else 422)

    @app.post("/v1/verifiers/{name}/score", response_model=ScoreReply)
    async def score(
        name: Annotated[str, Path(examples=names)], request: ScoreRequest, prefer: Annotated[str, Header()] = ""
    ) -> ScoreReply | Response:
        if prefer != "progress":
            return ScoreReply(results=await service.score(name, request.items))
        scoring = asyncio.create_task(service.score(name, request.items))
        try:
            await asyncio.wait([scoring], timeout=TICK_SECONDS)  # a refusal comes at once, and keeps its status
        except asyncio.CancelledError:
            scoring.cancel()
            raise
        if scoring.done():
            return ScoreReply(results=scoring.result())
        return reply_with_progress(scoring, lambda: service.finished(name))

    @app.get("/v1/verifiers")
    async def verifiers() -> VerifierList:
        return VerifierList(verifiers=names)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if faults := await service.faults():
            raise HTTPException(503, "; ".join(f"{name}: {reason}" for name, reason in faults.items()))
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_LATEST)

    app.include_router(compat_routes(service))
    return app
