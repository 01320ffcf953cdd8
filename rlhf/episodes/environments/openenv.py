"""An OpenEnv server, of which each episode holds one session."""

import json
import logging
import math
import re
from collections.abc import Callable
from contextlib import aclosing, closing
from typing import Any

from reward_server.secrets import redact
from rlhf.chat.rendering import Tools
from rlhf.config.recipe import RolloutConfig
from rlhf.episodes.environment import AssistantTurn, Environment, Reply, Session, ToolReply, Unsupported
from rlhf.episodes.environments.openenv_actions import Action, ActionForm, observation_text, tool_result, tool_schema
from rlhf.episodes.environments.openenv_client import Connection, ServerError, action_schema, count_sessions
from rlhf.episodes.environments.toolbox import invalid_call_reply, tool_message
from rlhf.runtime.errors import InputError
from rlhf.runtime.event_loop import EventLoop
from rlhf.types import Message, Prompt

log = logging.getLogger(__name__)

SERVER_SESSIONS = 256  # with vLLM, unless `concurrency` is set
MAX_SESSIONS = 512  # each rank opens this many sockets to count them
WARN_SECONDS, GIVE_UP_SECONDS = 60, 1800  # of waiting for a session


class OpenEnv(Environment):
    def __init__(self, rollout: RolloutConfig, players: int, can_call: Callable[[Tools], bool]) -> None:
        """`can_call` says whether the model can be offered some tools."""
        config = rollout.environment
        assert config and config.openenv
        self.url, self.timeout = re.sub(r"(/ws)?/*$", "", re.sub("^ws", "http", config.openenv)), config.timeout
        self._name = f"rollout.environment.openenv={re.sub('//.*@', '//', config.openenv)}"
        self._patience, self._has_warned = max(GIVE_UP_SECONDS, 2 * self.timeout), False
        self._is_local, self._players = rollout.engine == "local", players
        self._wanted = config.concurrency or (rollout.local_batch_size if self._is_local else SERVER_SESSIONS)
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
        if not self.is_mcp and not self.form.is_text and can_call([self.form.tool]):
            self.tools = [self.form.tool]

    def open(self) -> Session:
        return _Episode(self)

    async def connect(self, connection: Connection) -> None:
        """Waits for a free session, which is no call's time."""
        if await connection.open_when_free(WARN_SECONDS):
            return
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s has had no free session for %g s. Waiting for one.", self._name, WARN_SECONDS)
        if not await connection.open_when_free(self._patience):
            raise Unsupported(
                f"{self._name} has had no free session for {self._patience:g} s. Another client holds them, or steps "
                "that never end do. Give this run a server of its own, or lower rollout.environment.concurrency."
            )

    async def _inspect(self) -> None:
        self.form = ActionForm(await action_schema(self.url, self.timeout))
        free, sessions = await count_sessions(self.url, self.timeout, min(self._wanted * self._players, MAX_SESSIONS))
        if self._is_local and self._players == 1:  # no other rank is counting, so what is taken is a stranger's
            sessions = free
        # A local engine waits for each episode that it has begun, so none may wait for a session that another holds.
        self.max_episodes = max(sessions // self._players, 1)
        if sessions < self._players and not (self._players == 1 and self._is_local):
            self._patience = math.inf  # ranks take turns, for as long as a share of a round lasts
        if self.max_episodes < self._wanted:
            log.info("%s has room for %d episodes at once, which bounds the batch.", self._name, max(sessions, 1))
        if self.form.may_be_mcp:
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


class _Episode(Session):
    def __init__(self, server: OpenEnv) -> None:
        self._server, self.tools = server, server.tools
        self._connection = Connection(server.url, server.timeout)
        self._reward, self._done = 0.0, False  # of the turn

    async def reset(self, prompt: Prompt, seed: int) -> str | list[Message] | None:
        arguments = prompt.metadata.get("reset") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        await self._server.connect(self._connection)
        answer = await self._connection.ask("reset", {"seed": seed} | arguments)
        parts = [observation_text(answer["observation"]), "" if self.tools else self._server.form.instruction]
        return _joined(prompt.content, "\n\n".join(filter(None, parts))) if any(parts) else None

    async def step(self, turn: AssistantTurn) -> Reply:
        self._reward = 0.0
        if self.tools and (calls := turn.message.get("tool_calls")):
            return await self._call_tools(calls)
        if not self._server.is_mcp and (action := self._server.form.read(turn)) is not None:
            text, is_invalid = await self._act(action)
            return Reply(text, done=self._done, reward=self._reward, invalid_tool_call=is_invalid)
        if turn.call_error:
            return invalid_call_reply(turn)
        if self._server.is_mcp:
            return Reply(done=True)
        return Reply(f"Error: that is no action. {self._server.form.instruction}", invalid_tool_call=True)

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
        """What the model is told, and whether that is an error."""
        try:
            answer = await self._connection.ask("step", action)
        except ServerError as error:
            if not (fault := _fault_of_action(error, {*action, *self._server.form.fields})):
                raise
            self._done = self.broke_off = error.code == "SESSION_ERROR"
            return f"Error: the action is not valid: {redact(fault)}", True
        self._reward += float(answer.get("reward") or 0)
        self._done = bool(answer.get("done"))
        if not self._server.is_mcp:
            return observation_text(answer["observation"]), False
        text, failed = tool_result(answer["observation"])
        return f"Error: {redact(text)}" if failed else text, failed


def _fault_of_action(error: ServerError, fields: set[str]) -> str | None:
    """None if the server is at fault, as when it fails to validate its own observation."""
    # A server cannot put the exception of an action's own validator into JSON, and ends the session over it.
    if error.code == "SESSION_ERROR" and re.search(r"serialize unknown type: .*Error", str(error)):
        return "the environment refuses it"
    faults = error.data.get("errors") or ()
    if error.code != "VALIDATION_ERROR" or any(fault["loc"] and fault["loc"][0] not in fields for fault in faults):
        return None
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults) or "it is malformed"


def _joined(content: str | list[Message], text: str) -> str | list[Message]:
    """`text` ends the user's last message, before any start of the assistant's answer."""
    if isinstance(content, str):
        return f"{content}\n\n{text}"
    end = len(content) - (content[-1]["role"] == "assistant")
    if end and content[end - 1]["role"] == "user":
        content[end - 1]["content"] += f"\n\n{text}"
    else:
        content.insert(end, {"role": "user", "content": text})
    return content
