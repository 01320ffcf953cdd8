"""Routes for other trainers' clients. Their formats have no null reward, so a failure is an HTTP status."""

import bisect
import itertools
import re
from typing import Annotated, Any, Self

from fastapi import APIRouter, HTTPException, Path, Query
from pydantic import BaseModel, Field, model_validator

from reward_server.protocol import END_THINKING, MAX_ITEMS, THINKING, Item, Prompt, Result
from reward_server.service import Service
from reward_server.verifiers.code.run_code import RunItem, RunOutcome, RunReply, RunRequest

_SPECIAL_TOKEN = (
    r"<[|｜]?[\w▁-]+[|｜]>|</s>|<(?:\w+:)?(?:eos|pad)>|<end_of_turn>|<SPECIAL_\d+>|\[\|\w+\|\]|\[EOS\]|\[e~\["
)
_END_TOKENS = re.compile(rf"(?:\s*(?:{_SPECIAL_TOKEN}))+\s*$")
_TEMPLATED = re.compile(rf"{_SPECIAL_TOKEN}|\[/INST\]")
_ENDS_IN_A_TAG = re.compile(r"<[^<>\s]+>\s*$")  # a stop string such as </answer>, or an end token of another family
_DANGLING = re.compile(r"(?:\w,| (?:the|an|of|and|or|but|which|because|we|than|into|=|\+)) ?$")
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


class OpenRLHFRequest(BaseModel):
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
    prompt: Prompt | None = None
    response: str
    label: Any = None
    truncated: bool | None = Field(default=None, description="If null, it is inferred from the response's end")


def compat_routes(service: Service) -> APIRouter:
    router = APIRouter(responses={503: {"description": "The service failed on an item"}})
    served = Path(examples=[spec.name for spec in service.specs])
    sent_end_tokens: set[str] = set()  # the verifiers for which a slime client has been seen to keep them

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
            _item(prompt, response_in(query, prompt), label, _is_cut_off(query, end_token, keeps_tokens))
            for query, prompt, label in rows
        ]
        results = await service.score(name, items)
        rewards = list(map(_reward, results))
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
        item = _item(request.prompt, _without_end_token(request.response), request.label, truncated)
        [result] = await service.score(name, [item])
        if is_templated and _END_TOKENS.search(request.response[-200:]):
            sent_end_tokens.add(name)
        return _reward(result)

    if runner := next((spec.name for spec in service.specs if spec.source == "code"), None):

        @router.post("/run_code")
        async def sandbox_fusion(request: RunRequest) -> RunReply:
            try:
                [result] = await service.score(runner, [RunItem(response=request.code, request=request)])
            except HTTPException as full:  # verl retries a 504 and nothing else
                raise HTTPException(504, full.detail, full.headers) from full
            return (
                result.reply
                if isinstance(result, RunOutcome)
                else RunReply(status="SandboxError", message=result.detail)
            )

    return router


def _item(prompt: Prompt | None, response: str, reference: Any, truncated: bool) -> Item:
    """Builds an item whose reasoning stands in `<think>` tags, also where the prompt has opened it."""
    if isinstance(prompt, str):
        prompt = _THINKING_STARTS.sub(THINKING, prompt)
    response = _THINKING_ENDS.sub(END_THINKING, _THINKING_STARTS.sub(THINKING, response))
    return Item(prompt=prompt, response=response, reference=reference, truncated=truncated)


def _is_cut_off(text: str, end_token: bool | None, keeps_tokens: bool) -> bool:
    """Infers truncation, which neither protocol states. `end_token` is the URL's word, and `keeps_tokens` our guess."""
    ending = text[-200:]
    if _END_TOKENS.search(ending):
        return False
    if end_token is not None:
        return end_token
    return not _ENDS_IN_A_TAG.search(ending) and (keeps_tokens or bool(_DANGLING.search(ending)))


def _reward(result: Result) -> float:
    if result.reward is None:
        raise HTTPException(422 if result.status == "invalid_reference" else 503, f"{result.status}: {result.detail}")
    return result.reward


def response_in(query: str, prompt: str) -> str:
    """What follows the prompt, which may have lost its beginning, or had its spacing changed by decoding."""
    if query.startswith(prompt):
        return _without_end_token(query[len(prompt) :])
    wanted = "".join(prompt.split())
    head = "".join(query.split())[: len(wanted) + 64]  # room for a start token
    lost = bisect.bisect_left(range(len(wanted)), True, key=lambda start: wanted[start:] in head)
    end = head.find(wanted[lost:]) + len(wanted) - lost if len(wanted) - lost >= _MIN_OVERLAP else len(wanted)
    prefix = re.match(rf"(?:\s*+\S){{{end}}}+", query)
    return _without_end_token(query[prefix.end() :].lstrip("\n")) if prefix else ""


def _without_end_token(response: str) -> str:
    return response[:-200] + _END_TOKENS.sub("", response[-200:])
