"""The gateway: an OpenAI-style chat completions server through which an outside agent plays one episode."""

import asyncio
import json
import logging
import secrets
import socket
import time
from typing import Any, NamedTuple, Self

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, Field, ValidationError, field_validator

from rlhf.chat.codec import ChatCodec
from rlhf.chat.rendering import TemplateFailure, with_arguments_as_text
from rlhf.data.messages import as_schemas, read_conversation
from rlhf.data.rows import BadRow
from rlhf.episodes.dialogue import Dialogue, Query
from rlhf.episodes.environment import EMPTY_TURN, Unsupported
from rlhf.runtime.errors import InputError
from rlhf.runtime.event_loop import Deadline
from rlhf.runtime.network import LOOPBACK
from rlhf.runtime.processes import close_in_forks
from rlhf.types import Message

log = logging.getLogger(__name__)

Body = dict[str, Any]

MAX_BODY_BYTES = 32 * 2**20
# Past a limit, an agent gets this many empty answers and then errors. Most stop at the first, and return a reward.
EMPTY_ANSWERS = 8


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """The fields of a chat completions request that the gateway reads.

    Sampling settings such as `temperature` are ignored, or the logprobs would not be the policy's.
    """

    model: str | None = None
    messages: list[Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    n: int | None = Field(default=None, ge=1, le=128)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: list[str] | None = Field(default=None, max_length=16)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(string.encode(errors="replace").decode() for string in self.stop or () if string)


class Choice(NamedTuple):
    """One sampled answer to a request, with its length in tokens."""

    message: Message
    finish_reason: str
    tokens: int


class Gateway:
    """An async context manager that serves one episode's chat completions API at `url`, on loopback.

    The agent's `deadline` is paused while a turn is sampled, and restarts after it.
    """

    def __init__(
        self, dialogue: Dialogue, codec: ChatCodec, deadline: Deadline, check_tools: "HiddenToolsCheck"
    ) -> None:
        self._dialogue, self._codec, self._deadline, self._check_tools = dialogue, codec, deadline, check_tools
        # Gets any error that is not the agent's own, and so ends the run.
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.is_at_limit = False  # a turn, token or context limit denied the latest request
        self.last_error: str | None = None
        self._empty_answers = 0

    async def __aenter__(self) -> Self:
        # The path is secret, since other users can reach the port, and so can an earlier agent that timed out.
        base = f"/{secrets.token_hex(16)}/v1"
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_close_connection])
        app.add_routes([web.post(f"{base}/chat/completions", self._chat), web.get(f"{base}/models", _models)])
        app.add_routes([web.route("*", "/{path:.*}", self._unknown)])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        listener = socket.create_server((LOOPBACK, 0))
        close_in_forks(listener)
        self.url = f"http://{LOOPBACK}:{listener.getsockname()[1]}{base}"
        await web.SockSite(self._runner, listener).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def _chat(self, http: web.Request) -> web.Response:
        """Handle POST /chat/completions."""
        try:
            request = _read_request(await http.read())
            query = self._query(request)
            with self._deadline.paused():
                choices = await self._choices(query, request)
        except web.HTTPRequestEntityTooLarge:
            return self._error(413, f"the request is over {MAX_BODY_BYTES // 2**20} MiB")
        except (BadRow, TemplateFailure) as error:
            return self._error(400, str(error))
        except _LimitReached as limit:
            return self._error(400, str(limit), "context_length_exceeded")
        except ConnectionError:  # the agent has gone
            raise
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)
            return self._error(400, f"the run has ended: {error}")
        body = _answer_body(request, choices, len(query.tokens))
        if request.stream:
            return web.Response(text=_event_stream(request, body), content_type="text/event-stream")
        return web.json_response(body)

    def _query(self, request: ChatRequest) -> Query:
        """Render and tokenize a request. Raises TemplateFailure if the request is at fault."""
        if request.tools:
            if problem := self._codec.chat.call_format_error:
                raise Unsupported(problem)
            self._check_tools(self._codec, request.tools[0]["function"]["name"])
        tools = list(map(self._codec.escape_specials, request.tools)) if request.tools else None
        try:
            return self._dialogue.query(list(map(self._codec.escape_specials, request.messages)), tools)
        except Unsupported:
            raise
        except InputError as error:  # such as a token that the model has no embedding for
            raise TemplateFailure(str(error)) from None

    async def _choices(self, query: Query, request: ChatRequest) -> list[Choice]:
        """Sample the request's `n` choices concurrently. An error is raised only after all have ended."""
        choices = (self._choice(query, request) for _ in range(request.n or 1))
        outcomes = await asyncio.gather(*choices, return_exceptions=True)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            serious = [error for error in errors if not isinstance(error, _LimitReached)]
            raise (serious or errors)[0]
        return [outcome for outcome in outcomes if isinstance(outcome, Choice)]

    async def _choice(self, query: Query, request: ChatRequest) -> Choice:
        """Sample one turn. Past a limit, return an empty one or raise _LimitReached."""
        dialogue = self._dialogue
        self.is_at_limit = True  # until a turn has been sampled
        if not dialogue.allow_turn():
            self._empty_answers += 1
            if self._empty_answers > EMPTY_ANSWERS:
                raise _LimitReached("the episode has used up rollout.environment.max_turns or rollout.max_new_tokens")
            return Choice(EMPTY_TURN.message, "length", 0)
        limit = request.max_completion_tokens or request.max_tokens
        turn = await dialogue.sample_turn(query, limit, request.stop_strings)
        if turn:
            self.is_at_limit = self._empty_answers > 0
            self._deadline.restart()
        elif dialogue.allow_turn():
            raise _LimitReached(f"the messages have {len(query.tokens)} tokens or more, which fill the model's context")
        turn = turn or EMPTY_TURN
        if turn.truncated:  # its calls may lack arguments, or the calls that were to follow
            message = {key: value for key, value in turn.message.items() if key != "tool_calls"}
            return Choice(message, "length", turn.tokens)
        return Choice(turn.message, "tool_calls" if "tool_calls" in turn.message else "stop", turn.tokens)

    async def _unknown(self, http: web.Request) -> web.Response:
        route = http.path.partition("/v1")[2] or http.path
        return self._error(404, f"{http.method} {route:.100} is not served. Send POST /chat/completions to base_url.")

    def _error(self, status: int, message: str, code: str | None = None) -> web.Response:
        self.last_error = message
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        return web.json_response({"error": error}, status=status)


class _LimitReached(Exception):
    """A request cannot be served, because the episode has used up its turns, its tokens or the context."""


@web.middleware
async def _close_connection(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Close the connection after each response, so that a client that is never closed holds no socket."""
    response = await handler(request)
    response.force_close()
    return response


async def _models(_: web.Request) -> web.Response:
    model = {"id": "policy", "object": "model", "created": 0, "owned_by": "rlhf"}
    return web.json_response({"object": "list", "data": [model]})


class HiddenToolsCheck:
    """A check that warns, once per tool, if the chat template does not show an agent's tools to the model.

    That is no error, as some frameworks also describe their tools in the system prompt.
    """

    def __init__(self) -> None:
        self._checked: set[str] = set()

    def __call__(self, codec: ChatCodec, name: str) -> None:
        if name in self._checked:
            return
        self._checked.add(name)
        function = {"name": name, "description": "-", "parameters": {"type": "object", "properties": {}}}
        if not codec.chat.shows_tools([{"type": "function", "function": function}]):
            log.warning("The agent offers the tool %.80r, and the model's chat template does not show tools.", name)


def _read_request(body: bytes) -> ChatRequest:
    """Parse a request, and convert its messages and tools for chat templates. Raises BadRow if it is malformed."""
    try:
        request = ChatRequest.model_validate(json.loads(body))
        request.messages = read_conversation(request.messages, "messages")
        request.tools = None if request.tool_choice == "none" else as_schemas(request.tools)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadRow(f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}") from None
    except BadRow:
        raise
    except (ValueError, RecursionError) as error:
        raise BadRow(f"the request is not JSON: {error}") from None
    return request


def _answer_body(request: ChatRequest, choices: list[Choice], prompt_tokens: int) -> Body:
    """Return the JSON body of a chat completions response."""
    sampled = sum(choice.tokens for choice in choices)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model or "policy",
        "choices": [
            {"index": index, "message": _openai_message(choice.message), "finish_reason": choice.finish_reason}
            for index, choice in enumerate(choices)
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": prompt_tokens + sampled,
        },
    }


def _event_stream(request: ChatRequest, answer: Body) -> str:
    """Convert a complete response body to the server-sent events of a streamed response."""
    head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[Body] = []
    for choice in answer["choices"]:
        message = dict(choice["message"])
        calls = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.pop("tool_calls", ()))]
        for delta in (message, *calls):
            chunks.append({"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]})
        chunks.append({"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": answer["usage"]})
    events = [json.dumps(head | chunk) for chunk in chunks]
    return "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))


def _openai_message(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    return with_arguments_as_text(message) | {"content": message["content"] or None}
