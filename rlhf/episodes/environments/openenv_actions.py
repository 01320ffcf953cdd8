"""Between a model's turns and an OpenEnv server's actions and observations."""

import json
import re
from typing import Any

from rlhf.chat.reasoning import END_THINKING
from rlhf.episodes.environment import AssistantTurn

Action = dict[str, Any]
Schema = dict[str, Any]

TOOL = "act"
_MAX_DEPTH = 8  # of references, which may be circular
_MAX_STARTS = 200  # of JSON objects that are tried in a turn


class ActionForm:
    """How a model writes the actions of one schema. Every action also has `metadata`, which is not the model's."""

    def __init__(self, schema: Schema) -> None:
        schema = _inlined(schema, schema.get("$defs", {}))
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
        return tool_schema(TOOL, self._description, self._parameters)

    @property
    def instruction(self) -> str:
        """For a model that is not offered the tool."""
        if not self.is_text:
            return f"Answer with one action, as a JSON object of this schema: {json.dumps(self._parameters)}"
        choices = self.fields[self._text_field].get("enum")
        return f"Answer with one of: {', '.join(choices)}." if choices else ""

    def read(self, turn: AssistantTurn) -> Action | None:
        """Of a turn that calls no tool."""
        text = turn.message["content"].rpartition(END_THINKING)[2].strip()
        if not self.is_text and (action := _last_object(text)) is not None:
            is_a_broken_call = turn.call_error and not action.keys() <= self.fields.keys()
            return None if is_a_broken_call else {key: value for key, value in action.items() if key != "metadata"}
        return {self._text_field: text} if self._text_field and not turn.call_error else None


def tool_schema(name: str, description: str, parameters: Schema) -> dict[str, Any]:
    """Chat templates follow no references, and some need a description of every parameter."""
    parameters = _inlined(parameters, parameters.get("$defs", {}))
    fields = parameters.get("properties", {})
    properties = {key: field | {"description": field.get("description", "")} for key, field in fields.items()}
    parameters = {"type": "object", "properties": properties, "required": parameters.get("required", [])}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def observation_text(observation: dict[str, Any]) -> str:
    """Without `metadata`, in which environments keep what the player must not see."""
    shown = {key: value for key, value in observation.items() if key != "metadata" and value not in (None, "")}
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return json.dumps(shown, ensure_ascii=False) if shown else ""


def tool_result(observation: dict[str, Any]) -> tuple[str, bool]:
    """Of a call to an MCP tool: the result or the error, and which it is."""
    if error := observation.get("error"):
        return str(error.get("message") if isinstance(error, dict) else error), True
    if "result" not in observation:
        return observation_text(observation), False
    if isinstance(result := observation["result"], dict) and isinstance(result.get("content"), list):
        text = "\n".join(block.get("text", f"[{block.get('type')}]") for block in result["content"])
        return text, bool(result.get("is_error"))
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False), False


def _inlined(schema: Any, definitions: Schema, depth: int = 0) -> Any:
    """With references resolved, titles left out, and `X | None` written as transformers writes it."""
    if isinstance(schema, list):
        return [_inlined(item, definitions, depth) for item in schema]
    if not isinstance(schema, dict):
        return schema
    own = {
        key: value if key in ("default", "const", "enum") else _inlined(value, definitions, depth)
        for key, value in schema.items()
        if key != "$defs" and not (key in ("title", "$ref") and isinstance(value, str))
    }
    if isinstance(reference := schema.get("$ref"), str):
        target = definitions.get(reference.rpartition("/")[2], {}) if depth < _MAX_DEPTH else {"type": "object"}
        return _inlined(target, definitions, depth + 1) | own
    if len(options := own.get("anyOf", ())) == 2 and options[1] == {"type": "null"}:
        return own.pop("anyOf")[0] | own | {"nullable": True}
    return own


def _last_object(text: str) -> Action | None:
    found, end, decoder = None, 0, json.JSONDecoder(strict=False)
    for start in [match.start() for match in re.finditer(r'\{\s*["}]', text)][-_MAX_STARTS:]:
        if start >= end:
            try:
                found, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError):
                continue
    return found
