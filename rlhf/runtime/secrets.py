"""Keeps secrets out of messages and files."""

import re


def redact(text: str) -> str:
    """Mask the passwords of URLs in `text`."""
    return re.sub(r"(://[^\s/:@]*:)[^\s/]*(?=@)", r"\1***", text)
