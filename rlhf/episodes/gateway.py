"""One episode's own OpenAI-style endpoint, on loopback."""

import asyncio
import functools
import logging
import secrets
import socket
from typing import Self

from aiohttp import web
from aiohttp.typedefs import Handler

from rlhf.chat.codec import ChatCodec
from rlhf.chat.rendering import TemplateFailure
from rlhf.data.messages import BadRow
from rlhf.episodes.dialogue import Dialogue, Query
from rlhf.episodes.environment import EMPTY_TURN, Unsupported
from rlhf.episodes.openai_chat import ChatRequest, Choice, answer_body, error_body, event_stream, read_request
from rlhf.runtime.deadline import Deadline
from rlhf.runtime.errors import InputError
from rlhf.runtime.forks import close_in_forks

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
MAX_BODY_BYTES = 32 * 2**20
EMPTY_ANSWERS = 8  # past a limit. Most agents end at one, and so return their reward; any other then gets an error.


class Gateway:
    """An async context manager. `deadline` stands still while a turn is sampled, and starts anew after it."""

    def __init__(self, dialogue: Dialogue, codec: ChatCodec, deadline: Deadline) -> None:
        self._dialogue, self._codec, self._deadline = dialogue, codec, deadline
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()  # ends the run
        self.is_at_limit = False  # its latest request got no turn, for a limit
        self.last_error: str | None = None
        self._empty_answers = 0

    async def __aenter__(self) -> Self:
        base = f"/{secrets.token_hex(16)}/v1"  # other users can reach the port, and so could an agent that was given up
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_hanging_up])
        app.add_routes([web.post(f"{base}/chat/completions", self._chat), web.get(f"{base}/models", _models)])
        app.add_routes([web.route("*", "/{path:.*}", self._unknown)])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        listener = socket.create_server((HOST, 0))
        close_in_forks(listener)
        self.url = f"http://{HOST}:{listener.getsockname()[1]}{base}"
        await web.SockSite(self._runner, listener).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def _chat(self, http: web.Request) -> web.Response:
        try:
            request = read_request(await http.read())
            query = self._query(request)
            with self._deadline.paused():
                choices = await self._choices(query, request)
        except web.HTTPRequestEntityTooLarge:
            return self._error(413, f"the request is over {MAX_BODY_BYTES // 2**20} MiB")
        except (BadRow, TemplateFailure) as error:
            return self._error(400, str(error))
        except _Refusal as refusal:
            return self._error(400, str(refusal), "context_length_exceeded")
        except ConnectionError:  # the agent has gone
            raise
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)
            return self._error(400, f"the run has ended: {error}")
        body = answer_body(request, choices, len(query.tokens))
        if request.stream:
            return web.Response(text=event_stream(request, body), content_type="text/event-stream")
        return web.json_response(body)

    def _query(self, request: ChatRequest) -> Query:
        if request.tools:
            if problem := self._codec.chat.call_format_error:
                raise Unsupported(problem)
            _warn_if_hidden(self._codec, request.tools[0]["function"]["name"])
        tools = list(map(self._codec.escape_specials, request.tools)) if request.tools else None
        try:
            return self._dialogue.query(list(map(self._codec.escape_specials, request.messages)), tools)
        except Unsupported:
            raise
        except InputError as error:  # such as a token that the model has no embedding for
            raise TemplateFailure(str(error)) from None

    async def _choices(self, query: Query, request: ChatRequest) -> list[Choice]:
        """One that is refused does not cut the others short."""
        coming = (self._choice(query, request) for _ in range(request.n or 1))
        outcomes = await asyncio.gather(*coming, return_exceptions=True)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise min(errors, key=lambda error: isinstance(error, _Refusal))
        return [outcome for outcome in outcomes if isinstance(outcome, Choice)]

    async def _choice(self, query: Query, request: ChatRequest) -> Choice:
        dialogue, self.is_at_limit = self._dialogue, True
        if not dialogue.can_go_on():
            self._empty_answers += 1
            if self._empty_answers > EMPTY_ANSWERS:
                raise _Refusal("the episode has used up rollout.environment.max_turns or rollout.max_new_tokens")
            return Choice(EMPTY_TURN.message, "length", 0)
        limit = request.max_completion_tokens or request.max_tokens
        turn = await dialogue.speak(query, limit, request.stop_strings)
        if turn:
            self.is_at_limit = self._empty_answers > 0
            self._deadline.restart()
        elif dialogue.can_go_on():
            raise _Refusal(f"the messages have {len(query.tokens)} tokens or more, which fill the model's context")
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
        return web.json_response(error_body(message, code), status=status)


class _Refusal(Exception):
    pass


@web.middleware
async def _hanging_up(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A client that is never closed would keep its socket until the garbage collector finds it."""
    response = await handler(request)
    response.force_close()
    return response


async def _models(_: web.Request) -> web.Response:
    model = {"id": "policy", "object": "model", "created": 0, "owned_by": "rlhf"}
    return web.json_response({"object": "list", "data": [model]})


@functools.lru_cache(64)
def _warn_if_hidden(codec: ChatCodec, name: str) -> None:
    """No refusal, as some frameworks also describe their tools in the system prompt."""
    parameters = {"type": "object", "properties": {}}
    if not codec.chat.shows_tools(
        [{"type": "function", "function": {"name": name, "description": "-", "parameters": parameters}}]
    ):
        log.warning("The agent offers the tool %.80r, and the model's chat template does not show tools.", name)
