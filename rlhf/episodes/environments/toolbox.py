"""Python functions as tools: their schemas, and the replies to a turn's calls."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError, validate_call
from transformers.utils import get_json_schema

from reward_server.secrets import redact
from rlhf.episodes.environment import AssistantTurn, Environment, Session, ToolReply, Unsupported, describe
from rlhf.episodes.user_calls import UserCode
from rlhf.runtime.errors import InputError, RunError
from rlhf.types import Message


class Toolbox(Environment, Session):
    """An environment that offers Python functions as tools. A turn without a tool call ends the episode.

    It keeps no state, so it is also the session of every episode. Errors in the functions name the recipe key `key`.
    """

    def __init__(self, functions: Sequence[Callable[..., Any]], code: UserCode, key: str) -> None:
        self._code, self.tools = code, []
        self._functions: dict[str, Callable[..., Any]] = {}
        for function in functions:
            name = getattr(function, "__name__", repr(function))
            try:
                self.tools.append(get_json_schema(function))
            except Exception as error:
                raise InputError(
                    f"{key}: {name} needs type hints, and a docstring that describes each argument under "
                    f"`Args:`. {error}"
                ) from None
            if name in self._functions:
                raise InputError(f"{key}: two tools are named {name}")
            self._functions[name] = validate_call(config={"coerce_numbers_to_str": True})(function)

    def open(self) -> Session:
        return self

    async def step(self, turn: AssistantTurn) -> ToolReply:
        """Run the turn's tool calls in order, and return a tool message for each."""
        if turn.call_error:
            return invalid_call_reply(turn)
        calls, replies, errors = turn.message.get("tool_calls", ()), [], 0
        for call in calls:
            text, failed = await self._run(**call["function"])
            replies.append(tool_message(call, f"Error: {text}" if failed else text))
            errors += failed
        return ToolReply(replies, done=not calls, errors=errors)

    async def _run(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Call one tool. Return its result or its error as text, and whether it failed."""
        if name not in self._functions:
            return f"there is no tool named {name}. The tools are {', '.join(self._functions)}.", True
        try:
            result = await self._code.call(self._functions[name], **arguments)
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
            return text, False
        except (RunError, Unsupported):
            raise  # the tool is broken, and the model is not to learn from that
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, part['loc']))}: {part['msg']}" for part in error.errors())
            return redact("; ".join(faults)), True
        except Exception as error:
            return describe(error), True


def tool_message(call: dict[str, Any], content: str) -> Message:
    """Return the chat message that answers a tool call with `content`."""
    return {"role": "tool", "name": call["function"]["name"], "content": content, "tool_call_id": call["id"]}


def invalid_call_reply(turn: AssistantTurn) -> ToolReply:
    """Return the reply that tells the model why its tool call could not be parsed."""
    no_call = {"id": "call00000", "function": {"name": ""}}
    reply = tool_message(no_call, f"Error: the tool call is not valid: {turn.call_error}")
    return ToolReply([reply], invalid_tool_call=True)
