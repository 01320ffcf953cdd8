"""The parts of an item that several verifiers read the same way."""

from typing import Any

from reward_server.protocol import END_THINKING, THINKING, Prompt


def after_thinking(response: str) -> str:
    """What follows the thinking block, whose opening tag may have been in the prompt. Nothing, if it never ends."""
    _, closed, rest = response.rpartition(END_THINKING)
    return "" if THINKING in rest else rest.lstrip() if closed else rest


def messages(prompt: Prompt | None) -> list[dict[str, str]]:
    """The prompt as chat messages whose content is text."""
    if not isinstance(prompt, list):
        return [{"role": "user", "content": prompt}] if prompt else []
    return [{"role": str(turn.get("role", "user")), "content": _text(turn.get("content"))} for turn in prompt]


def prompt_text(prompt: Prompt | None) -> str:
    return "\n\n".join(turn["content"] for turn in messages(prompt))


def problem_text(prompt: Prompt | None) -> str:
    """The prompt without its system messages, which are about every problem and not this one."""
    turns = [turn["content"] for turn in messages(prompt) if turn["role"] not in ("system", "developer")]
    return "\n\n".join(turns) if turns else prompt_text(prompt)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return str(content or "")
