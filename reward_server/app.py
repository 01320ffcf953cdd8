"""The HTTP routes: the service's own, and those that imitate the reward servers of other trainers.

All routes are async. A plain one needs a thread, which the kernel refuses once the limit on processes is reached.
"""

import asyncio
import bisect
import itertools
import re
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Self

from fastapi import APIRouter, FastAPI, Header, HTTPException, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field, model_validator
from starlette.responses import StreamingResponse

from reward_server.connections import RequestGuard
from reward_server.protocol import (
    END_THINKING,
    MAX_ITEMS,
    THINKING,
    Item,
    Prompt,
    Result,
    ScoreReply,
    ScoreRequest,
    VerifierList,
)
from reward_server.service import Service
from reward_server.verifiers.code.run_code import RunItem, RunOutcome, RunReply, RunRequest

PROGRESS_SECONDS = 0.2  # how often a waiting client can be shown that the queue has advanced

# For the other trainers' routes, whose clients send decoded text with the model's special tokens in it.
_SPECIAL_TOKEN = (
    r"<[|｜]?[\w▁-]+[|｜]>|</s>|<(?:\w+:)?(?:eos|pad)>|<end_of_turn>|<SPECIAL_\d+>|\[\|\w+\|\]|\[EOS\]|\[e~\["
)
_END_TOKENS = re.compile(rf"(?:\s*(?:{_SPECIAL_TOKEN}))+\s*$")
_TEMPLATED = re.compile(rf"{_SPECIAL_TOKEN}|\[/INST\]")
_ENDS_IN_A_TAG = re.compile(r"<[^<>\s]+>\s*$")  # a stop string such as </answer>, or an end token of another family
_ENDS_MID_SENTENCE = re.compile(r"(?:\w,| (?:the|an|of|and|or|but|which|because|we|than|into|=|\+)) ?$")
_MIN_OVERLAP = 4
# These clients send a model's own marks around its reasoning: gpt-oss's, Gemma 4's, Magistral's and Seed's.
_THINKING_STARTS = re.compile(r"<\|channel\|>analysis<\|message\|>|<\|channel>thought\n?|\[THINK\]|<seed:think>")
_THINKING_ENDS = re.compile(
    r"(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>|<channel\|>|\[/THINK\]|</seed:think>"
)

EndToken = Annotated[
    bool | None,
    Query(description="Whether the client keeps the end token, so that a response without one was cut off"),
]


class Refusal(BaseModel):
    """The body of an error reply."""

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
    """Build the FastAPI app for `service`. If `token` is not empty, every route but /health requires it."""
    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(title="reward-server", version="1", responses=_REFUSALS, docs_url=None, redoc_url=None)
    app.add_middleware(RequestGuard, token=token)
    names = [spec.name for spec in service.specs]

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> Response:
        """Reply with the first validation error, without echoing the input, which may be huge or not encodable."""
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
            await asyncio.wait([scoring], timeout=PROGRESS_SECONDS)  # a refusal comes at once, and keeps its status
        except asyncio.CancelledError:
            scoring.cancel()
            raise
        if scoring.done():
            return ScoreReply(results=scoring.result())
        return _reply_with_progress(scoring, lambda: service.finished(name))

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

    app.include_router(_compatibility_routes(service))
    return app


def _reply_with_progress(scoring: asyncio.Task[list[Result]], finished: Callable[[], int]) -> StreamingResponse:
    """Stream a space whenever the verifier's queue advances, and the JSON reply once `scoring` is done.

    JSON may start with spaces, so they let a client tell a busy service from a stuck one. `finished` returns how many
    items the verifier has scored for all clients.
    """

    async def chunks() -> AsyncIterator[str]:
        try:
            while not scoring.done():
                before = finished()
                await asyncio.wait([scoring], timeout=PROGRESS_SECONDS)
                if finished() > before:
                    yield " "
            yield ScoreReply(results=scoring.result()).model_dump_json()
        finally:
            scoring.cancel()

    # The header keeps nginx from holding the spaces back.
    return StreamingResponse(chunks(), media_type="application/json", headers={"X-Accel-Buffering": "no"})


class OpenRLHFRequest(BaseModel):
    """The body that OpenRLHF sends to a remote reward model."""

    query: list[str] = Field(max_length=MAX_ITEMS, description="Each prompt with its response")
    prompts: list[str] | None = None
    labels: list[Any] | None = None

    @model_validator(mode="after")
    def _lists_are_parallel(self) -> Self:
        if any(other is not None and len(other) != len(self.query) for other in (self.prompts, self.labels)):
            raise ValueError("query, prompts and labels must have one length")
        return self


class OpenRLHFReply(BaseModel):
    rewards: list[float]
    scores: list[float]
    extra_logs: dict[str, list[float]]


class SlimeRequest(BaseModel):
    """The body that slime sends to a remote reward model."""

    prompt: Prompt | None = None
    response: str
    label: Any = None
    truncated: bool | None = Field(default=None, description="If null, it is inferred from the response's end")


def _compatibility_routes(service: Service) -> APIRouter:
    """Return the routes that speak the protocols of OpenRLHF, slime and SandboxFusion (which verl uses).

    These protocols have no null reward, so a failed item becomes an HTTP error status.
    """
    router = APIRouter(responses={503: {"description": "The service failed on an item"}})
    served = Path(examples=[spec.name for spec in service.specs])
    sent_end_tokens: set[str] = set()  # verifiers whose slime client has been seen to keep end tokens

    @router.post("/compat/{name}/get_reward")
    async def openrlhf(
        name: Annotated[str, served], request: OpenRLHFRequest, end_token: EndToken = None
    ) -> OpenRLHFReply:
        rows = zip(
            request.query,
            request.prompts or itertools.repeat(""),
            request.labels or itertools.repeat(None),
            strict=False,
        )
        # A query is decoded in one piece, so a client that keeps any special token keeps the end token too.
        keeps_tokens = any(map(_TEMPLATED.search, request.query))
        items = [
            _build_item(prompt, response_in(query, prompt), label, _is_cut_off(query, end_token, keeps_tokens))
            for query, prompt, label in rows
        ]
        results = await service.score(name, items)
        rewards = list(map(_require_reward, results))
        timeouts = [float(result.status == "timeout") for result in results]
        scores = [min(max(reward, 0.0), 1.0) for reward in rewards]
        return OpenRLHFReply(rewards=rewards, scores=scores, extra_logs={"timeout": timeouts})

    @router.post("/compat/{name}/reward")
    async def slime(name: Annotated[str, served], request: SlimeRequest, end_token: EndToken = None) -> float:
        # slime has an option to drop special tokens from responses, and its prompts look the same either way.
        is_templated = isinstance(request.prompt, str) and bool(_TEMPLATED.search(request.prompt))
        truncated = request.truncated
        if truncated is None:
            truncated = _is_cut_off(request.response, end_token, is_templated and name in sent_end_tokens)
        item = _build_item(request.prompt, _without_end_token(request.response), request.label, truncated)
        [result] = await service.score(name, [item])
        if is_templated and _END_TOKENS.search(request.response[-200:]):
            sent_end_tokens.add(name)
        return _require_reward(result)

    if runner := next((spec.name for spec in service.specs if spec.source == "code"), None):

        @router.post("/run_code")
        async def sandbox_fusion(request: RunRequest) -> RunReply:
            try:
                [result] = await service.score(runner, [RunItem(response=request.code, request=request)])
            except HTTPException as full:  # verl retries a 504 and nothing else
                raise HTTPException(504, full.detail, full.headers) from full
            if isinstance(result, RunOutcome):
                return result.reply
            return RunReply(status="SandboxError", message=result.detail)

    return router


def _build_item(prompt: Prompt | None, response: str, reference: Any, truncated: bool) -> Item:
    """Build an Item, replacing the model's own reasoning markers in the prompt and response by `<think>` tags."""
    if isinstance(prompt, str):
        prompt = _THINKING_STARTS.sub(THINKING, prompt)
    response = _THINKING_ENDS.sub(END_THINKING, _THINKING_STARTS.sub(THINKING, response))
    return Item(prompt=prompt, response=response, reference=reference, truncated=truncated)


def _is_cut_off(text: str, end_token: bool | None, keeps_tokens: bool) -> bool:
    """Guess from its ending whether a response was truncated, which OpenRLHF and slime do not say.

    A response that ends with an end token is whole. For any other, return `end_token`, the query parameter that says
    whether the client keeps end tokens. If that is None, the response is truncated if it ends in no tag, and either
    ends in mid-sentence or the client seems to keep special tokens (`keeps_tokens`).
    """
    ending = text[-200:]
    if _END_TOKENS.search(ending):
        return False
    if end_token is not None:
        return end_token
    return not _ENDS_IN_A_TAG.search(ending) and (keeps_tokens or bool(_ENDS_MID_SENTENCE.search(ending)))


def _require_reward(result: Result) -> float:
    """Return the result's total. If it has none, raise HTTPException 422 for an invalid reference, or else 503."""
    if (total := result.total) is None:
        raise HTTPException(422 if result.status == "invalid_reference" else 503, f"{result.status}: {result.detail}")
    return total


def response_in(query: str, prompt: str) -> str:
    """Return the response, without its end token, from OpenRLHF's `query`: prompt and response decoded as one text.

    The prompt in `query` may have been truncated on the left, or had its whitespace changed by decoding.
    """
    if query.startswith(prompt):
        return _without_end_token(query[len(prompt) :])
    wanted = "".join(prompt.split())
    head = "".join(query.split())[: len(wanted) + 64]  # room for a start token
    # The fewest characters that must be dropped from the prompt's start for the rest to appear in the query.
    lost = bisect.bisect_left(range(len(wanted)), True, key=lambda start: wanted[start:] in head)
    kept = wanted[lost:]
    end = head.find(kept) + len(kept) if len(kept) >= _MIN_OVERLAP else len(wanted)  # in non-space characters
    prefix = re.match(rf"(?:\s*+\S){{{end}}}+", query)
    return _without_end_token(query[prefix.end() :].lstrip("\n")) if prefix else ""


def _without_end_token(response: str) -> str:
    return response[:-200] + _END_TOKENS.sub("", response[-200:])
