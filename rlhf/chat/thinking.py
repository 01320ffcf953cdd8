"""What an episode needs to know of a model's reasoning block."""

import re

from reward_server.protocol import END_THINKING, THINKING

THINKING_TAGS = re.compile(f"{re.escape(THINKING)}|{re.escape(END_THINKING)}")


def opens_thinking(text: str) -> bool:
    return text.rstrip().endswith(THINKING)


def after_thinking(message: str) -> str:
    return message.rpartition(END_THINKING)[2]


def is_unfinished(message: str, opened_by_prompt: bool) -> bool:
    """Whether a message ends within its reasoning."""
    return THINKING in after_thinking(THINKING * opened_by_prompt + message)


def as_plain_text(tag: re.Match[str]) -> str:
    """Put a space into a tag, so that nothing takes it for one."""
    return f"{tag[0][0]} {tag[0][1:]}"


def has_malformed_thinking(message: str, opened_by_prompt: bool) -> bool:
    """A thinking tag is repeated, or stands after the reasoning block has closed."""
    tags = [THINKING] * opened_by_prompt + THINKING_TAGS.findall(message)
    return tags not in ([], [THINKING], [END_THINKING], [THINKING, END_THINKING])
