"""OpenEnv servers as environments: their sessions, the translation of turns to actions, and the wire protocol."""

import asyncio
import json
import logging
import math
import random
import re
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, closing, suppress
from typing import Any

import aiohttp

from reward_server.secrets import redact
from rlhf.chat.reasoning import END_THINKING
from rlhf.chat.rendering import Tools
from rlhf.config.recipe import RolloutConfig
from rlhf.episodes.environment import AssistantTurn, Environment, Reply, Session, ToolReply, Unsupported
from rlhf.episodes.environments.toolbox import invalid_call_reply, tool_message
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop
from rlhf.runtime.text import WarnOnce
from rlhf.types import Message, Prompt

log = logging.getLogger(__name__)

Action = dict[str, Any]
Schema = dict[str, Any]

SERVER_SESSIONS = 256  # concurrent episodes with vLLM, unless `concurrency` is set
MAX_SESSIONS = 512  # the most that are opened at start-up to find the server's capacity
WARN_SECONDS, GIVE_UP_SECONDS = 60, 1800  # of waiting for a session
ACTION_TOOL = "act"
_MAX_SCHEMA_DEPTH = 8  # of references, which may be circular
_MAX_JSON_STARTS = 200  # places in a turn at which a JSON object is tried
_MAX_MESSAGE_BYTES = 2**26
_CLOSE_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # seconds between attempts to get a session
_FATAL_CODES = ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR")  # the server ends the session after these


class OpenEnv(Environment):
    """An OpenEnv server, on which each episode holds one session.

    The sessions are divided among `players` processes. `can_call` returns whether the model can be offered given tools.
    """

    def __init__(self, rollout: RolloutConfig, players: int, can_call: Callable[[Tools], bool]) -> None:
        config = rollout.environment
        assert config and config.openenv
        self.url, self.timeout = re.sub(r"(/ws)?/*$", "", re.sub("^ws", "http", config.openenv)), config.timeout
        self._name = f"rollout.environment.openenv={re.sub('//.*@', '//', config.openenv)}"
        self._max_wait = max(GIVE_UP_SECONDS, 2 * self.timeout)
        self._warn_once = WarnOnce(log)
        self._is_local, self._players = rollout.engine == "local", players
        self._wanted = config.concurrency or (rollout.local_rows if self._is_local else SERVER_SESSIONS)
        self.is_mcp = False
        with closing(EventLoop("openenv")) as loop:
            try:
                loop.call(self._inspect)
            except InputError:
                raise
            except Exception as error:
                cause = re.sub(r"//\S*@", "//", f"{type(error).__name__}: {error}")
                raise InputError(
                    f"{self._name} does not answer as an OpenEnv server. Start one there. {cause}"
                ) from None
        if not self.is_mcp and not self.actions.is_text and can_call([self.actions.tool]):
            self.tools = [self.actions.tool]

    def open(self) -> Session:
        return _OpenEnvSession(self)

    async def connect(self, connection: "Connection") -> None:
        """Open `connection`, retrying while the server is full. Warn after `WARN_SECONDS`.

        Raise Unsupported after `_max_wait` more seconds. No other timeout covers this wait.
        """
        if await connection.open_when_free(WARN_SECONDS):
            return
        self._warn_once("%s has had no free session for %g s. Waiting for one.", self._name, WARN_SECONDS)
        if not await connection.open_when_free(self._max_wait):
            raise Unsupported(
                f"{self._name} has had no free session for {self._max_wait:g} s. Another client holds them, or steps "
                "that never end do. Give this run a server of its own, or lower rollout.environment.concurrency."
            )

    async def _inspect(self) -> None:
        """Read the server's action schema, its number of sessions, and its MCP tools if it has any."""
        self.actions = ActionFormat(await action_schema(self.url, self.timeout))
        free, sessions = await count_sessions(self.url, self.timeout, min(self._wanted * self._players, MAX_SESSIONS))
        if self._is_local and self._players == 1:  # no other rank is counting, so busy sessions are another client's
            sessions = free
        # A local engine waits for each episode that it has begun, so none may wait for a session that another holds.
        self.max_episodes = max(sessions // self._players, 1)
        if sessions < self._players and not (self._players == 1 and self._is_local):
            self._max_wait = math.inf  # ranks take turns, and each may hold a session for all its episodes
        if self.max_episodes < self._wanted:
            log.info("%s has room for %d episodes at once, which bounds the batch.", self._name, max(sessions, 1))
        if self.actions.may_be_mcp:
            self.tools = await self._mcp_tools()
            self.is_mcp = bool(self.tools)

    async def _mcp_tools(self) -> Tools:
        async with aclosing(connection := Connection(self.url, self.timeout)):
            await self.connect(connection)
            answer = await connection.ask("mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        listed = (answer.get("result") or {}).get("tools", ())
        return [
            tool_schema(each["name"], each.get("description") or "", each.get("inputSchema", each.get("input_schema")))
            for each in listed
        ] or None


class _OpenEnvSession(Session):
    """One episode on an OpenEnv server, which turns the model's messages into actions."""

    def __init__(self, server: OpenEnv) -> None:
        self._server, self.tools = server, server.tools
        self._connection = Connection(server.url, server.timeout)
        self._reward, self._done = 0.0, False  # of the current turn

    async def reset(self, prompt: Prompt, seed: int) -> str | list[Message] | None:
        arguments = prompt.metadata.get("reset") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        await self._server.connect(self._connection)
        answer = await self._connection.ask("reset", {"seed": seed} | arguments)
        parts = [observation_text(answer["observation"]), "" if self.tools else self._server.actions.instruction]
        text = "\n\n".join(filter(None, parts))
        return _append_to_prompt(prompt.content, text) if text else None

    async def step(self, turn: AssistantTurn) -> Reply:
        self._reward = 0.0
        if self.tools and (calls := turn.message.get("tool_calls")):
            return await self._call_tools(calls)
        if not self._server.is_mcp and (action := self._server.actions.read(turn)) is not None:
            text, is_invalid = await self._act(action)
            return Reply(text, done=self._done, reward=self._reward, invalid_tool_call=is_invalid)
        if turn.call_error:
            return invalid_call_reply(turn)
        if self._server.is_mcp:
            return Reply(done=True)
        return Reply(f"Error: that is no action. {self._server.actions.instruction}", invalid_tool_call=True)

    async def close(self) -> None:
        await self._connection.aclose()

    async def _call_tools(self, calls: list[dict[str, Any]]) -> ToolReply:
        names, replies, errors = [tool["function"]["name"] for tool in self.tools or ()], [], 0
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name not in names:
                text, failed = f"Error: there is no tool named {name}. The tools are {', '.join(names)}.", True
            elif self._server.is_mcp:
                text, failed = await self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})
            else:
                text, failed = await self._act({key: value for key, value in arguments.items() if key != "metadata"})
            replies.append(tool_message(call, text))
            errors += failed
            if self._done:
                break
        return ToolReply(replies, done=self._done, reward=self._reward, errors=errors)

    async def _act(self, action: Action) -> tuple[str, bool]:
        """Send one action and add up its reward. Return the text for the model, and whether it is an error."""
        try:
            answer = await self._connection.ask("step", action)
        except ServerError as error:
            if not (fault := _why_action_is_invalid(error, {*action, *self._server.actions.fields})):
                raise
            self._done = self.broke_off = error.code == "SESSION_ERROR"
            return f"Error: the action is not valid: {redact(fault)}", True
        self._reward += float(answer.get("reward") or 0)
        self._done = bool(answer.get("done"))
        if not self._server.is_mcp:
            return observation_text(answer["observation"]), False
        text, failed = tool_result(answer["observation"])
        if failed:
            text = f"Error: {redact(text)}"
        return text, failed


def _why_action_is_invalid(error: "ServerError", fields: set[str]) -> str | None:
    """Return why the server rejected an action, or None if the error is the server's own, such as a bad observation."""
    # A server cannot put the exception of an action's own validator into JSON, and ends the session over it.
    if error.code == "SESSION_ERROR" and re.search(r"serialize unknown type: .*Error", str(error)):
        return "the environment refuses it"
    faults = error.data.get("errors") or ()
    if error.code != "VALIDATION_ERROR" or any(fault["loc"] and fault["loc"][0] not in fields for fault in faults):
        return None
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults) or "it is malformed"


def _append_to_prompt(content: str | list[Message], text: str) -> str | list[Message]:
    """Append `text` to the prompt's last user message, which comes before any prefill of the assistant's answer."""
    if isinstance(content, str):
        return f"{content}\n\n{text}"
    content = [dict(message) for message in content]
    end = len(content) - 1 if content[-1]["role"] == "assistant" else len(content)
    if end and content[end - 1]["role"] == "user":
        content[end - 1]["content"] += f"\n\n{text}"
    else:
        content.insert(end, {"role": "user", "content": text})
    return content


class ActionFormat:
    """The way in which the model writes a server's actions: as plain text, as a JSON object, or as a tool call.

    The `metadata` field that every action has is hidden from the model.
    """

    def __init__(self, schema: Schema) -> None:
        schema = _simplified_schema(schema, schema.get("$defs", {}))
        self.fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        required = [name for name in schema.get("required", ()) if name in self.fields]
        self._parameters = {"type": "object", "properties": self.fields, "required": required}
        self._description = schema.get("description") or "Takes one action in the environment."
        free = [name for name, field in self.fields.items() if name in required or "const" not in field]
        main = required or free
        self._text_field = main[0] if len(main) == 1 and self.fields[main[0]].get("type") == "string" else None
        self.is_text = free == [self._text_field]
        # A server of MCP tools publishes either the action that calls one, or the base class of all actions.
        self.may_be_mcp = self.fields.keys() - {"type"} in (set(), {"tool_name", "arguments"})

    @property
    def tool(self) -> dict[str, Any]:
        """Return the schema of a tool whose arguments are the action's fields."""
        return tool_schema(ACTION_TOOL, self._description, self._parameters)

    @property
    def instruction(self) -> str:
        """Return the prompt text that explains the action format to a model that is not offered the tool."""
        if not self.is_text:
            return f"Answer with one action, as a JSON object of this schema: {json.dumps(self._parameters)}"
        choices = self.fields[self._text_field].get("enum")
        return f"Answer with one of: {', '.join(choices)}." if choices else ""

    def read(self, turn: AssistantTurn) -> Action | None:
        """Parse the action in a turn that calls no tool. Return None if the turn holds no action."""
        text = turn.message["content"].rpartition(END_THINKING)[2].strip()
        if not self.is_text and (action := _last_json_object(text)) is not None:
            is_a_broken_call = turn.call_error and not action.keys() <= self.fields.keys()
            return None if is_a_broken_call else {key: value for key, value in action.items() if key != "metadata"}
        return {self._text_field: text} if self._text_field and not turn.call_error else None


def tool_schema(name: str, description: str, parameters: Schema) -> dict[str, Any]:
    """Return a tool schema that chat templates accept: without references, and with every parameter described."""
    parameters = _simplified_schema(parameters, parameters.get("$defs", {}))
    fields = parameters.get("properties", {})
    properties = {key: field | {"description": field.get("description", "")} for key, field in fields.items()}
    parameters = {"type": "object", "properties": properties, "required": parameters.get("required", [])}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def observation_text(observation: dict[str, Any]) -> str:
    """Render an observation for the model: a lone text field as it is, and otherwise JSON. `metadata` is hidden."""
    shown = {key: value for key, value in observation.items() if key != "metadata" and value not in (None, "")}
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return json.dumps(shown, ensure_ascii=False) if shown else ""


def tool_result(observation: dict[str, Any]) -> tuple[str, bool]:
    """Return the text of an MCP tool's result or error, and whether it is an error."""
    if error := observation.get("error"):
        return str(error.get("message") if isinstance(error, dict) else error), True
    if "result" not in observation:
        return observation_text(observation), False
    if isinstance(result := observation["result"], dict) and isinstance(result.get("content"), list):
        text = "\n".join(block.get("text", f"[{block.get('type')}]") for block in result["content"])
        return text, bool(result.get("is_error"))
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return text, False


def _simplified_schema(schema: Any, definitions: Schema, depth: int = 0) -> Any:
    """Return a JSON schema with references inlined, titles removed, and `X | None` written as `nullable`."""
    if isinstance(schema, list):
        return [_simplified_schema(item, definitions, depth) for item in schema]
    if not isinstance(schema, dict):
        return schema
    own = {
        key: value if key in ("default", "const", "enum") else _simplified_schema(value, definitions, depth)
        for key, value in schema.items()
        if key != "$defs" and not (key in ("title", "$ref") and isinstance(value, str))
    }
    if isinstance(reference := schema.get("$ref"), str):
        target = definitions.get(reference.rpartition("/")[2], {}) if depth < _MAX_SCHEMA_DEPTH else {"type": "object"}
        return _simplified_schema(target, definitions, depth + 1) | own
    if len(options := own.get("anyOf", ())) == 2 and options[1] == {"type": "null"}:
        return own.pop("anyOf")[0] | own | {"nullable": True}
    return own


def _last_json_object(text: str) -> Action | None:
    found, end, decoder = None, 0, json.JSONDecoder(strict=False)
    for start in [match.start() for match in re.finditer(r'\{\s*["}]', text)][-_MAX_JSON_STARTS:]:
        if start >= end:
            try:
                found, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError):
                continue
    return found


class ServerError(RunError):
    """An error message from an OpenEnv server, with its `code` and all its fields in `data`."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data, self.code = data, data.get("code")
        super().__init__(f"the OpenEnv server answered {self.code}: {data.get('message')}")


class Connection:
    """The WebSocket of one OpenEnv session. It may be closed in any state, and opened again."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._stack = AsyncExitStack()
        self._is_idle = False  # the server holds a session, and waits for our next message

    async def open(self) -> None:
        """Start a session. Raises ServerError with the code CAPACITY_REACHED if the server is full."""
        client = await self._stack.enter_async_context(aiohttp.ClientSession())
        try:
            async with asyncio.timeout(self._timeout):
                self._socket = await client.ws_connect(f"{self._url}/ws", max_msg_size=_MAX_MESSAGE_BYTES)
        except TimeoutError:
            raise TimeoutError(f"no connection within {self._timeout:g} s") from None
        self._inbox: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read(self._socket, self._inbox))
        self._stack.callback(self._reader.cancel)
        try:
            # A server is silent when it accepts a session, but answers a message of an unknown type.
            await self.ask("hello")
        except ServerError as error:
            if error.code in _FATAL_CODES:
                raise

    async def open_when_free(self, max_wait: float) -> bool:
        """Start a session, retrying while the server is full. Return False if it still is after `max_wait` seconds."""
        now, pause = asyncio.get_running_loop().time, _FIRST_PAUSE
        end = now() + max_wait
        while True:
            try:
                await self.open()
                return True
            except ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
            await self.aclose()
            if now() > end:
                return False
            await asyncio.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send one message, and return the data of its answer. Raises ServerError, TimeoutError or ConnectionError."""
        self._is_idle = False
        try:
            async with asyncio.timeout(self._timeout):
                with suppress(ConnectionError):  # the reason for that may be in the inbox
                    await self._socket.send_json({"type": kind, "data": data or {}})
                text = await self._inbox.get()
        except TimeoutError:
            raise TimeoutError(f"the OpenEnv server gave no answer to {kind} within {self._timeout:g} s") from None
        if text is None:
            raise ConnectionError(f"the OpenEnv server closed the connection, with the code {self._socket.close_code}")
        answer = json.loads(text)
        self._is_idle = answer["data"].get("code") not in _FATAL_CODES
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return answer["data"]

    async def aclose(self) -> None:
        """Close the connection. If it is idle, first ask the server to end the session, and wait briefly for that."""
        async with self._stack:
            if self._is_idle:
                self._is_idle = False
                with suppress(ConnectionError):
                    await self._socket.send_json({"type": "close"})
                    await asyncio.wait([self._reader], timeout=_CLOSE_SECONDS)

    @staticmethod
    async def _read(socket: aiohttp.ClientWebSocketResponse, inbox: asyncio.Queue[str | None]) -> None:
        """Move incoming messages to `inbox`, and add None when the socket closes.

        This also runs between turns: only reading answers pings, without which the server drops the session.
        """
        try:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    inbox.put_nowait(message.data)
        finally:
            inbox.put_nowait(None)


async def action_schema(url: str, timeout: float) -> dict[str, Any]:
    """Fetch the JSON schema of the server's actions."""
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout), raise_for_status=True) as client,
        client.get(f"{url}/schema") as response,
    ):
        return (await response.json())["action"]


async def count_sessions(url: str, timeout: float, wanted: int) -> tuple[int, int]:
    """Return how many sessions are free now and how many the server has in all, both capped at `wanted`.

    A server reveals its capacity only when it is full, so sessions are opened until it is.
    """
    async with AsyncExitStack() as stack:
        opened = 0
        while opened < wanted:
            connections = [Connection(url, timeout) for _ in range(min(max(opened, 1), wanted - opened))]
            stack.push_async_callback(_close_all, connections)
            errors = await asyncio.gather(*(each.open() for each in connections), return_exceptions=True)
            opened += errors.count(None)
            for error in filter(None, errors):
                if not isinstance(error, ServerError) or error.code != "CAPACITY_REACHED":
                    raise error
                return opened, min(error.data["max_sessions"], wanted)
        return wanted, wanted


async def _close_all(connections: list[Connection]) -> None:
    await asyncio.gather(*(each.aclose() for each in connections))
