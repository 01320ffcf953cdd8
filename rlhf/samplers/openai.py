"""Samples from an OpenAI-style chat API for `rlhf eval`. Only text is exchanged, so no model or tokenizer is loaded.

APIs differ in the fields that they accept, so trial requests find those out first. A request that fails leaves its
sample unscored.
"""

import asyncio
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

import httpx
import msgspec
import numpy as np
from tenacity import wait_combine, wait_random

from reward_server.chat_api import REFUSED, TRIAL_PROMPT, ChatApi, NoAnswer, model_names, pause_before_retry
from reward_server.secrets import MASK, redact
from rlhf.chat.reasoning import END_THINKING, THINKING
from rlhf.config.recipe import Recipe
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.runtime.interrupts import interruptibly
from rlhf.runtime.network import is_http
from rlhf.runtime.text import WarnOnce, printable
from rlhf.samplers.interface import derived_seed
from rlhf.types import Failure, FinishReason, Prompt, Sample, Task, TokenSequence

log = logging.getLogger(__name__)

FAILURE = "endpoint"  # in the `details` of a sample that got no answer
# A reply is not streamed, so its time limit grows with its length.
BASE_SECONDS, SLOWEST_TOKENS_PER_SECOND = 300, 5
_MODELS_SHOWN = 20

_CUT_OFF = ("length", "model_length", "max_tokens")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_INTERRUPTED = ("content_filter", "abort", "error", "insufficient_system_resource")

KEY_VARIABLE = "RLHF_EVAL_API_KEY"  # not OPENAI_API_KEY, so that one provider's key never goes to another by default
ATTEMPTS = 8  # the pauses between them add up to over a minute, the usual window of a rate limit
PAUSE = wait_combine(pause_before_retry, wait_random(0, 0.5))
CONNECT_SECONDS = 10.0


# Sending requests and reading replies.


class _ContentPart(msgspec.Struct):
    text: str | None = None
    thinking: "str | list[_ContentPart] | None" = None


class _Message(msgspec.Struct):
    content: str | list[_ContentPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None
    stop_reason: Any = msgspec.UNSET  # the stop string that was met, from vLLM
    matched_stop: Any = msgspec.UNSET  # and from SGLang


class _Usage(msgspec.Struct):
    completion_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**24)] | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A chat completion, in the form in which the other engines would return the same response."""

    text: str  # with its reasoning, in thinking tags, and the stop string that ended it
    finish_reason: FinishReason
    length: int | None  # in tokens, if the server counts them
    names_stops: bool  # whether the server reports which stop string it met
    interruption: str | None  # the finish reason, if the server ended the response, as by a content filter


def read_reply(body: bytes, stop: Sequence[str]) -> Reply:
    """Parse the body of a chat completion, and cut its text after the first `stop` string.

    Raises ValueError if the body is no completion. A character that the token limit split becomes U+FFFD, as with any
    engine.
    """
    try:
        completion = msgspec.convert(json.loads(body.decode("utf-8-sig", errors="replace")), _Completion)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None
    choice = completion.choices[0]
    named = [value for value in (choice.stop_reason, choice.matched_stop) if value is not msgspec.UNSET]
    text = _text_with_reasoning(choice.message) + next((value for value in named if value in stop), "")
    end = min((text.index(string) + len(string) for string in stop if string in text), default=None)
    return Reply(
        text=_LONE_SURROGATE.sub("\ufffd", text[:end]),
        finish_reason="length" if end is None and choice.finish_reason in _CUT_OFF else "stop",
        length=completion.usage.completion_tokens if completion.usage else None,
        names_stops=bool(named),
        interruption=choice.finish_reason if choice.finish_reason in _INTERRUPTED else None,
    )


def _text_with_reasoning(message: _Message) -> str:
    """Return a message's text, preceded by its reasoning in `<think>` tags if the server sent that separately."""
    answer = _text(message.content) or message.refusal or ""
    parts = message.content if isinstance(message.content, list) else []
    reasoning = message.reasoning or message.reasoning_content or "".join(_text(part.thinking) for part in parts)
    if not reasoning or answer.lstrip().startswith(THINKING):  # some gateways send it both ways
        return answer
    if not answer:  # the model was still thinking
        return THINKING + reasoning
    return THINKING + reasoning + END_THINKING + answer


def _text(content: str | list[_ContentPart] | None) -> str:
    if isinstance(content, list):
        return "".join(part.text or "" for part in content)
    return content or ""


class ChatClient:
    """The client for `eval.endpoint`. It checks the URL and key, and turns failures into readable NoAnswer errors."""

    def __init__(self, url: str, timeout: float) -> None:
        if not is_http(url := url.strip()):
            raise InputError("eval.endpoint is not a URL. Write it as http://host:port/v1.")
        if httpx.URL(url).userinfo:
            raise InputError(f"eval.endpoint holds a user or a password. Put the API's key in {KEY_VARIABLE}.")
        self._key = key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]*", key):  # httpx would refuse the header, and quote it
            raise InputError(f"{KEY_VARIABLE} holds a space, a line break or a character that is not ASCII.")
        self._api = ChatApi(url, key, httpx.Timeout(timeout, connect=CONNECT_SECONDS))
        self.name = self._api.name
        self._was_reached = False

    async def close(self) -> None:
        await self._api.close()

    async def complete(self, body: dict[str, Any], stop: Sequence[str]) -> Reply:
        """Post `body` as a chat request, with retries, and return the reply, cut after the first of the `stop` strings.

        `stop` is applied here, and not added to the request. Raise NoAnswer on failure.
        """
        try:
            # An address that has never answered is more likely wrong than busy.
            response = await self._api.request_completion(body, ATTEMPTS, PAUSE, retry_unreachable=self._was_reached)
        except httpx.HTTPError as error:
            raise NoAnswer(f"it does not answer: {self._quoted(repr(error))}") from None
        self._was_reached = True
        if (status := response.status_code) == httpx.codes.UNAUTHORIZED:  # such replies quote parts of the key
            advice = f"refuses the key in {KEY_VARIABLE}" if self._key else f"needs a key. Put it in {KEY_VARIABLE}"
            raise NoAnswer(f"it {advice}", status)
        if not response.is_success:
            moved_to = response.headers.get("Location", "").partition("?")[0]  # the query may hold a key
            said = moved_to if response.is_redirect else _error_message(response)
            raise NoAnswer(f"it answered {status}: {self._quoted(said)}", status)
        try:
            return read_reply(response.content, stop)
        except ValueError:
            raise NoAnswer(f"its reply is no chat completion: {self._quoted(response.text)}") from None

    async def models(self) -> list[str]:
        """Return the names of the models that the API lists, or [] if it lists none or does not answer."""
        try:
            return model_names(await self._api.request_models(CONNECT_SECONDS))
        except httpx.HTTPError:
            return []

    def _quoted(self, text: str) -> str:
        """Return a server's text for use in an error message: on one line, shortened, and with secrets masked."""
        if self._key:  # `redact` does not learn a short key from the environment
            text = text.replace(self._key, MASK)
        return " ".join(redact(text).split())[:300].rstrip(".")


def _error_message(response: httpx.Response) -> str:
    """Return the message of an OpenAI-style error response, or else its whole body."""
    with suppress(ValueError, LookupError, TypeError):
        return str(response.json()["error"]["message"])
    return response.text


# Building requests.


@dataclass(frozen=True)
class Dialect:
    """The request fields that one API accepts. Greedy and sampled requests each have their own."""

    limit: str = "max_tokens"  # the token limit's field; the old name is tried first, as old servers ignore the new one
    left_out: frozenset[str] = frozenset()  # the optional fields that it refuses
    sends_stop: bool = False


def request_body(recipe: Recipe, task: Task, dialect: Dialect) -> dict[str, Any]:
    """Return the JSON body of the chat request for one task, with the fields that `dialect` allows."""
    body = {
        "model": recipe.model.name,
        "messages": task.prompt.messages,
        dialect.limit: task.max_tokens,
    }
    body |= {name: value for name, value in _optional_fields(recipe, task).items() if name not in dialect.left_out}
    # What the recipe asks for is sent whatever the dialect, so that an API that refuses it is reported.
    if template_kwargs := recipe.data.chat_template_kwargs | task.prompt.template_kwargs:
        body["chat_template_kwargs"] = template_kwargs
    if dialect.sends_stop and recipe.rollout.stop:
        body["stop"] = recipe.rollout.stop
    if task.temperature:
        if recipe.eval.temperature:
            body["temperature"] = task.temperature
        if task.top_p < 1:
            body["top_p"] = task.top_p
        if task.top_k:
            body["top_k"] = task.top_k
    return body


def _optional_fields(recipe: Recipe, task: Task) -> dict[str, Any]:
    """Return the sampling fields that are sent only if the API accepts them.

    They include neutral values such as `top_p: 1`, because a server fills in missing fields, often from the model's
    generation_config.json.
    """
    fields = {"temperature": task.temperature, "repetition_penalty": 1.0}
    if task.temperature:
        seed = (derived_seed(recipe.seed, task.group, 0) + task.member) % 2**31
        fields |= {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "seed": seed}
    return fields


def trial_task(recipe: Recipe, is_sampled: bool) -> Task:
    """Return a task with a trivial prompt and the recipe's evaluation settings, for testing the endpoint."""
    config, rollout = recipe.eval, recipe.rollout
    return Task(
        group="trial",
        member=0,
        prompt=Prompt(content=TRIAL_PROMPT, system_prompt=recipe.data.system_prompt),
        temperature=(config.temperature or rollout.temperature) if is_sampled else 0.0,
        max_tokens=recipe.largest_response_limit(recipe.data.eval_keys)[1],
        top_p=config.top_p,
        top_k=config.top_k,
    )


async def find_dialect(client: ChatClient, recipe: Recipe, task: Task) -> Dialect:
    """Find the fields that the API accepts, by sending `task` with different ones. Raise NoAnswer if all fail.

    Only acceptance is looked at, since each API words its refusals differently.
    """

    def body(dialect: Dialect) -> dict[str, Any]:
        return request_body(recipe, task, dialect)

    optional = _optional_fields(recipe, task)
    bare = Dialect(left_out=frozenset(optional))
    dialect, reply = await _first_accepted(client, body, Dialect(), bare, replace(bare, limit="max_completion_tokens"))
    if dialect.left_out:
        for name in optional:
            dialect = await _if_accepted(client, body, replace(dialect, left_out=dialect.left_out - {name})) or dialect
    # Responses must keep their stop string. Servers strip it, so stops are sent only to one that reports which it met.
    if recipe.rollout.stop and reply.names_stops:
        dialect = await _if_accepted(client, body, replace(dialect, sends_stop=True)) or dialect
    return dialect


Body = Callable[[Dialect], dict[str, Any]]


async def _first_accepted(client: ChatClient, body: Body, *dialects: Dialect) -> tuple[Dialect, Reply]:
    """Return the first of `dialects` that the API accepts, and its reply. Raise NoAnswer if it accepts none."""
    refusals = []
    for dialect in dialects:
        try:
            return dialect, await client.complete(body(dialect), ())
        except NoAnswer as error:
            if error.status not in REFUSED:
                raise
            refusals.append(error)
    # The first refusal may be about an optional field, which the later attempts left out.
    raise NoAnswer("; then ".join(dict.fromkeys(map(str, refusals[1:] or refusals))), refusals[-1].status)


async def _if_accepted(client: ChatClient, body: Body, dialect: Dialect) -> Dialect | None:
    """Return `dialect` if the API accepts a request in it, and None if the API refuses it."""
    try:
        await client.complete(body(dialect), ())
    except NoAnswer as error:
        if error.status not in REFUSED:
            raise
        return None
    return dialect


# The engine.


class EndpointEngine:
    """Gets responses from the OpenAI-style API in `eval.endpoint`, which applies the chat template itself."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._name = recipe, ""
        self._slots = asyncio.Semaphore(recipe.eval.endpoint_concurrency)
        self._dialects: dict[bool, Dialect] = {}  # by whether the responses are sampled
        self._rounds: set[asyncio.Task[Any]] = set()
        self._warn_once = WarnOnce(log)

    def connect(self, stack: ExitStack) -> None:
        """Connect until `stack` closes, and raise InputError unless the endpoint answers trial requests."""
        config = self._recipe.eval
        timeout = BASE_SECONDS + trial_task(self._recipe, False).max_tokens / SLOWEST_TOKENS_PER_SECOND
        self._client = ChatClient(config.endpoint or "", timeout)
        self._name = self._client.name
        self._loop = stack.enter_context(closing(EventLoop("endpoint")))
        stack.callback(self._loop.call, self._close)
        self._loop.call(self._find_dialects)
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
        """Return which of "greedy" and "sampled" requests must leave out their temperature, as the API refuses it."""
        refused = []
        for is_sampled, dialect in self._dialects.items():
            if "temperature" not in request_body(self._recipe, trial_task(self._recipe, is_sampled), dialect):
                refused.append("sampled" if is_sampled else "greedy")
        return refused

    def start(self, tasks: Sequence[Task], on_finished: Callable[[Sample], None]) -> Callable[[], list[Sample]]:
        """Send the requests, and return a function that waits for the samples, in the order of `tasks`.

        `on_finished` is called on another thread with each sample that got an answer. A failed one is left unscored.
        """
        pending = self._loop.submit(self._play(tasks, on_finished))
        return lambda: interruptibly(lambda: wait_for(pending))

    def sync(self, version: int) -> None:
        """Do nothing, since the endpoint keeps its own weights."""

    async def _close(self) -> None:
        """Cancel the requests in flight, so that the server stops working on them, and close the client."""
        for task in self._rounds:
            task.cancel()
        await asyncio.gather(*self._rounds, return_exceptions=True)
        await self._client.close()

    async def _find_dialects(self) -> None:
        recipe = self._recipe
        try:
            for is_sampled in (False, True) if recipe.eval.samples_per_prompt else (False,):
                self._dialects[is_sampled] = await find_dialect(self._client, recipe, trial_task(recipe, is_sampled))
        except NoAnswer as error:
            raise InputError(f"eval.endpoint={self._name}: {error}.{await self._advice(error.status)}") from None

    async def _advice(self, status: int | None) -> str:
        """Return a sentence on how to fix a trial request that failed with this HTTP status, or an empty string."""
        if status in (None, 401, 429):
            return ""
        served, model = await self._client.models(), self._recipe.model.name
        if served and model not in served:
            names = ", ".join(served[:_MODELS_SHOWN])
            if len(served) > _MODELS_SHOWN:
                names += ", ..."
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
                pending = [group.create_task(self._sample(task, on_finished)) for task in tasks]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in pending]

    async def _sample(self, task: Task, on_finished: Callable[[Sample], None]) -> Sample:
        """Request the response to one task, and return it as a sample, which is unscored if the request failed."""
        no_tokens = _placeholder_tokens(task, 0)
        sample = Sample(group=task.group, prompt=task.prompt, sequences=[no_tokens], finish_reason="stop")
        async with self._slots:
            try:
                reply = await self._ask(task)
            except NoAnswer as error:
                await self._require_alive()
                # A prompt that is refused, as when it fills the context, is one that the model cannot answer.
                failure: Failure = "response" if error.status in REFUSED else "outage"
                return self._unscored(sample, failure, str(error), error.status)
        if reply.length is None:
            self._warn_once("eval.endpoint does not count a response's tokens, so its length is given as 0.")
        sample.response, sample.finish_reason = reply.text, reply.finish_reason
        sample.sequences = [_placeholder_tokens(task, reply.length or 0)]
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
        """Raise RunError if the endpoint fails on a trivial prompt too, so that a failure was not the prompt's."""
        try:
            await self._ask(trial_task(self._recipe, False))
        except NoAnswer as error:
            raise RunError(f"eval.endpoint={self._name} has stopped answering: {error}.") from None

    def _unscored(self, sample: Sample, failure: Failure, reason: str, kind: int | str | None) -> Sample:
        """Mark `sample` as unscored and return it. Only the first failure of each `kind` is logged."""
        sample.details[FAILURE], sample.environment_reward, sample.failure = reason, None, failure
        message = "%s is unscored, as eval.endpoint failed: %s. Others like it are only counted."
        self._warn_once(message, printable(sample.prompt.origin), printable(reason), key=kind)
        return sample


def _placeholder_tokens(task: Task, length: int) -> TokenSequence:
    """Return a stand-in for a response's tokens, of which an API tells only the number."""
    return TokenSequence(task.prompt.token_ids, np.zeros(length, np.int32))
