"""Python functions as tools: their schemas, and the replies to a turn's calls."""

import asyncio
import dis
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError, validate_call
from transformers.utils import get_json_schema

from reward_server.secrets import redact
from rlhf.episodes.blame import describe
from rlhf.episodes.environment import AssistantTurn, Environment, Session, ToolReply, Unsupported
from rlhf.episodes.user_calls import UserCode
from rlhf.runtime.errors import InputError, RunError
from rlhf.types import Message


class Toolbox(Environment, Session):
    """Holds no state of an episode, so all can share one. `key` is the recipe's, for messages."""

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
            checked = validate_call(config={"coerce_numbers_to_str": True})(function)
            self._functions[name] = _as_plain(checked) if _never_awaits(function) else checked

    def open(self) -> Session:
        return self

    async def step(self, turn: AssistantTurn) -> ToolReply:
        if turn.call_error:
            return invalid_call_reply(turn)
        calls, replies, errors = turn.message.get("tool_calls", ()), [], 0
        for call in calls:
            text, failed = await self._run(**call["function"])
            replies.append(tool_message(call, f"Error: {text}" if failed else text))
            errors += failed
        return ToolReply(replies, done=not calls, errors=errors)

    async def _run(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result or the error, and which it is."""
        if name not in self._functions:
            return f"there is no tool named {name}. The tools are {', '.join(self._functions)}.", True
        try:
            result = await self._code.call(self._functions[name], **arguments)
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str), False
        except (RunError, Unsupported):
            raise  # the tool is broken, and the model is not to learn from that
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, part['loc']))}: {part['msg']}" for part in error.errors())
            return redact("; ".join(faults)), True
        except Exception as error:
            return describe(error), True


def tool_message(call: dict[str, Any], content: str) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "content": content, "tool_call_id": call["id"]}


def invalid_call_reply(turn: AssistantTurn) -> ToolReply:
    no_call = {"id": "call00000", "function": {"name": ""}}
    reply = tool_message(no_call, f"Error: the tool call is not valid: {turn.call_error}")
    return ToolReply([reply], invalid_tool_call=True)


def _never_awaits(function: Callable[..., Any]) -> bool:
    """Such an `async` function could only block the shared loop, so it is better off on a thread."""
    return inspect.iscoroutinefunction(function) and all(
        instruction.opname != "SEND" for instruction in dis.get_instructions(function)
    )


def _as_plain(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def plain(**arguments: Any) -> Any:
        return asyncio.run(function(**arguments))

    return plain
