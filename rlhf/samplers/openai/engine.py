"""Turns tasks into samples, a request each. A request that fails leaves its sample unscored."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from reward_server.chat_api import REFUSED, NoAnswer
from rlhf.config.recipe import Recipe
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.runtime.interrupts import interruptibly
from rlhf.runtime.text import printable
from rlhf.samplers.openai.client import KEY_VARIABLE, ChatClient, Reply
from rlhf.samplers.openai.settings import Dialect, find_dialect, request_body, trial_task
from rlhf.types import Failure, Sample, Task, TokenSequence

log = logging.getLogger(__name__)

FAILURE = "endpoint"  # in the `details` of a sample that got no answer
# A reply comes whole, so its time limit grows with its length.
BASE_SECONDS, SLOWEST_TOKENS_PER_SECOND = 300, 5
_MODELS_SHOWN = 20


class EndpointEngine:
    """Gets responses from the OpenAI-style API in `eval.endpoint`, which applies the chat template itself."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._name = recipe, ""
        self._slots = asyncio.Semaphore(recipe.eval.endpoint_concurrency)
        self._dialects: dict[bool, Dialect] = {}  # by whether the responses are sampled
        self._rounds: set[asyncio.Task[Any]] = set()
        self._warned: set[object] = set()

    def connect(self, stack: ExitStack) -> None:
        """Raises InputError unless the endpoint answers requests like those to come."""
        config = self._recipe.eval
        timeout = BASE_SECONDS + trial_task(self._recipe, False).max_tokens / SLOWEST_TOKENS_PER_SECOND
        self._client = ChatClient(config.endpoint or "", config.endpoint_concurrency, timeout)
        self._name = self._client.name
        self._loop = stack.enter_context(closing(EventLoop("endpoint")))
        stack.callback(self._loop.call, self._close)
        self._loop.call(self._try_out)
        refused = self.modes_without_temperature()
        if "greedy" in refused and not config.samples_per_prompt:
            raise InputError(
                f"eval.endpoint={self._name} refuses temperature 0, so it gives no greedy response, and "
                "eval.samples_per_prompt=0 asks for no other. Raise that key."
            )
        if "greedy" in refused:
            log.warning("eval.endpoint refuses temperature 0, so there are no greedy responses.")
        if "sampled" in refused:
            log.warning("eval.endpoint refuses rollout.temperature, so it samples at its own default.")

    def describe(self) -> str:
        return f"Scoring {self._recipe.model.name} at {self._name}"

    def modes_without_temperature(self) -> list[str]:
        """Name the modes whose temperature the API refuses."""
        refused = []
        for is_sampled, dialect in self._dialects.items():
            if "temperature" not in request_body(self._recipe, trial_task(self._recipe, is_sampled), dialect):
                refused.append("sampled" if is_sampled else "greedy")
        return refused

    def start(self, tasks: Sequence[Task], on_finished: Callable[[Sample], None]) -> Callable[[], list[Sample]]:
        """Send the requests, and return a function that waits for the samples, in the order of `tasks`."""
        pending = self._loop.submit(self._play(tasks, on_finished))
        return lambda: interruptibly(lambda: wait_for(pending))

    def sync(self, version: int) -> None:
        """The endpoint keeps its weights."""

    def release(self) -> None:
        """It shares no memory with this process."""

    async def _close(self) -> None:
        """Hangs up on requests in flight, as after Ctrl-C, which tells the server to stop working on them."""
        for task in self._rounds:
            task.cancel()
        await asyncio.gather(*self._rounds, return_exceptions=True)
        await self._client.close()

    async def _try_out(self) -> None:
        recipe = self._recipe
        try:
            for is_sampled in (False, True) if recipe.eval.samples_per_prompt else (False,):
                self._dialects[is_sampled] = await find_dialect(self._client, recipe, trial_task(recipe, is_sampled))
        except NoAnswer as error:
            raise InputError(f"eval.endpoint={self._name}: {error}.{await self._advice(error.status)}") from None

    async def _advice(self, status: int | None) -> str:
        if status in (None, 401, 429):
            return ""
        served, model = await self._client.models(), self._recipe.model.name
        if served and model not in served:
            names = ", ".join(served[:_MODELS_SHOWN]) + ", ..." * (len(served) > _MODELS_SHOWN)
            return f" It does not list model.name={model}, only {names}."
        if status in REFUSED:
            return " Change or remove the key of the recipe that it objects to."
        if status == 403:
            return f" Check the key in {KEY_VARIABLE}."
        return " Check model.name, and the URL, which for most servers ends in /v1." if status in (404, 405) else ""

    async def _play(self, tasks: Sequence[Task], on_finished: Callable[[Sample], None]) -> list[Sample]:
        self._rounds = {task for task in (*self._rounds, asyncio.current_task()) if task and not task.done()}
        try:
            async with asyncio.TaskGroup() as group:
                coming = [group.create_task(self._sample(task, on_finished)) for task in tasks]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in coming]

    async def _sample(self, task: Task, on_finished: Callable[[Sample], None]) -> Sample:
        sample = Sample(group=task.group, prompt=task.prompt, sequences=[_of_length(task, 0)], finish_reason="stop")
        async with self._slots:
            try:
                reply = await self._ask(task)
            except NoAnswer as error:
                await self._require_alive()
                # A prompt that is refused, as when it fills the context, is one that the model cannot answer.
                failure: Failure = "response" if error.status in REFUSED else "outage"
                return self._unscored(sample, failure, str(error), error.status)
        if reply.length is None:
            self._warn_once("usage", "eval.endpoint does not count a response's tokens, so its length is given as 0.")
        sample.response, sample.finish_reason = reply.text, reply.finish_reason
        sample.sequences = [_of_length(task, reply.length or 0)]
        if reply.interruption:
            reason = f"it ended the response with {reply.interruption!r}"
            failure = "response" if reply.interruption == "content_filter" else "outage"
            return self._unscored(sample, failure, reason, reply.interruption)
        on_finished(sample)
        return sample

    async def _ask(self, task: Task) -> Reply:
        body = request_body(self._recipe, task, self._dialects[bool(task.temperature)])
        return await self._client.complete(body, self._recipe.rollout.stop)

    async def _require_alive(self) -> None:
        """Tells a prompt that the endpoint cannot answer from an endpoint that answers none."""
        try:
            await self._ask(trial_task(self._recipe, False))
        except NoAnswer as error:
            raise RunError(f"eval.endpoint={self._name} has stopped answering: {error}.") from None

    def _unscored(self, sample: Sample, failure: Failure, reason: str, kind: object) -> Sample:
        sample.details[FAILURE], sample.environment_reward, sample.failure = reason, None, failure
        self._warn_once(
            kind,
            f"{sample.prompt.origin} is unscored, as eval.endpoint failed: {reason}. Others like it are only counted.",
        )
        return sample

    def _warn_once(self, kind: object, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", printable(text))


def _of_length(task: Task, length: int) -> TokenSequence:
    """Return a stand-in for a response's tokens, of which an API tells only the number."""
    return TokenSequence(task.prompt.token_ids, np.zeros(length, np.int32))
