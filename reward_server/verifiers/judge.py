"""A rubric, scored by any OpenAI-compatible server."""

import asyncio
import json
from typing import Any

from pydantic import Field, HttpUrl

from reward_server.errors import InvalidReference, SetupError
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Options
from reward_server.verifiers.conversation import Chat, turns_before, without_reasoning
from reward_server.verifiers.judge_client import JudgeClient, NoAnswer
from reward_server.verifiers.rubric import read_rubric

_RUBRIC_COLUMNS = ("rubric", "rubrics", "Rubric", "Rubrics")
_TRUNCATED = "The response was cut off by a length limit. Grade it as unfinished: give no credit for what it might add."


class Judge(Options):
    url: HttpUrl  # up to and including /v1
    model: str
    rubric: str | list[Any] = "The response is correct, helpful and clear."
    scale: int = Field(default=10, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    extra_body: dict[str, Any] = Field(default_factory=dict)  # more fields for each request
    concurrency: int = Field(default=32, ge=1)
    timeout: float = Field(default=60.0, gt=0)
    retries: int = Field(default=2, ge=0)
    _client: JudgeClient | None = None
    _slots: asyncio.Semaphore
    _finished: int = 0

    @property
    def finished(self) -> int:
        return self._finished

    async def start(self) -> None:
        try:
            read_rubric(self.rubric, self.scale)
        except InvalidReference as error:
            raise SetupError(f"the judge's option `rubric`: {error}") from error
        body = self.extra_body | {"model": self.model}
        self._slots = asyncio.Semaphore(self.concurrency)
        self._client = JudgeClient(str(self.url), body, self.max_tokens, self.concurrency, self.timeout, self.retries)
        await self._client.check()

    async def score(self, items: list[Item]) -> list[Result]:
        return list(await asyncio.gather(*map(self._grade, items)))

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def _grade(self, item: Item) -> Result:
        assert self._client
        own = next(filter(None, map((item.metadata or {}).get, _RUBRIC_COLUMNS)), None)
        try:
            rubric = read_rubric(own or self.rubric, self.scale)
            if not (response := without_reasoning(item.response)).strip():
                return Result.ok(0, "the response is empty")
            async with self._slots:
                verdict = await self._client.complete(_chat(rubric.instructions, item, response))
            self._finished += 1
        except RecursionError:
            return Result.invalid_reference("the item is nested too deeply")
        except InvalidReference as error:
            return Result.invalid_reference(str(error))
        except NoAnswer as error:
            self._finished += 1
            return Result.failed_on_response(str(error)) if error.is_about_the_chat else Result.error(str(error))
        if (reward := rubric.reward(verdict)) is None:
            return Result.failed_on_response(f"the judge ended with no {rubric.ending}: {verdict[-200:]}")
        return Result.ok(reward, verdict[-200:])


def _chat(instructions: str, item: Item, response: str) -> Chat:
    material: dict[str, Any] = {"conversation": turns_before(item), "response": response}
    if item.truncated:
        instructions = f"{_TRUNCATED}\n\n{instructions}"
    if item.reference is not None:
        material["reference"] = item.reference
    return [
        {"role": "system", "content": instructions},
        {"role": "user", "content": json.dumps(material, ensure_ascii=False)},
    ]
