"""Extracts the parts of an item that several verifiers read: the prompt's messages and the text outside reasoning."""

from typing import Any

from reward_server.protocol import END_THINKING, THINKING, Item, Prompt

Chat = list[dict[str, str]]


def after_thinking(response: str) -> str:
    """Return the text after the last `</think>` (all of it if there is none), or "" if a `<think>` is left open."""
    _, closed, rest = response.rpartition(END_THINKING)
    if THINKING in rest:
        return ""
    return rest.lstrip() if closed else rest


def messages(prompt: Prompt | None) -> Chat:
    """Return the prompt as a list of chat messages whose content is plain text."""
    if not isinstance(prompt, list):
        return [{"role": "user", "content": prompt}] if prompt else []
    return [{"role": str(turn.get("role", "user")), "content": _content_text(turn.get("content"))} for turn in prompt]


def prompt_text(prompt: Prompt | None) -> str:
    """Return the contents of all the prompt's messages, joined by blank lines."""
    return "\n\n".join(turn["content"] for turn in messages(prompt))


def problem_text(prompt: Prompt | None) -> str:
    """Join the prompt's messages by blank lines, leaving out system and developer ones unless it has no others."""
    turns = [turn["content"] for turn in messages(prompt) if turn["role"] not in ("system", "developer")]
    return "\n\n".join(turns) if turns else prompt_text(prompt)


def _content_text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return str(content or "")


def turns_before(item: Item) -> Chat:
    """Return the prompt's messages, without a final assistant prefill that the response repeats as its start."""
    chat = messages(item.prompt)
    if chat and chat[-1]["role"] == "assistant":
        prefill = chat[-1]["content"]
        if item.response.startswith((prefill, THINKING + prefill)):
            return chat[:-1]
    return chat


def without_reasoning(response: str) -> str:
    """Return the response with all its thinking blocks removed. An unclosed block runs to the end."""
    *closed, last = response.split(END_THINKING)
    # A block with no opening tag began in the prompt.
    said = [piece.partition(THINKING)[0] for piece in closed if THINKING in piece]
    text = "".join([*said, last.partition(THINKING)[0]])
    return text.lstrip() if closed else text
