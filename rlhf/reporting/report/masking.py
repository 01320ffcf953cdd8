"""Takes the secrets out of a recipe. A name that may be a secret's is masked unless it is known to be harmless."""

import re
from typing import Any

_HIDDEN = "***"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"(\w*(token|secret|password|passwd|passphrase|credential)|(api|access|secret|private|auth|openai)?key)s?"
    r"|auth|authorization|bearer|cookies?|creds|pass|pwd|pat"
)
_HARMLESS = re.compile(
    r"(^|_)(prompt|answer|teacher|chosen|rejected|response|reference|question|solution|messages|text|label|sort)_keys?$"
    r"|(^|_)(eos|bos|pad|unk|sep|mask|stop|end|special|per|batch)_tokens?$"
    r"|_(env|file|path)$|token_ids?$"
)
_URL_PARTS = (
    re.compile(r"(://)([^/\s]*:\S*)?[^/\n]*(?=@)"),  # its user and password, which may hold an @ or a /
    re.compile(r"(://[^\s?]*\?)\S+"),  # its query
)
_BEARER = re.compile(r"(\bBearer |\bAuthorization: *(?:\w+ )?)\S+")
_NAMED_VALUES = tuple(  # a value is only looked ahead at, since it may hold another name: --env=KEY=value
    re.compile(rf"""(?<![\w-])(?P<name>{name})(?=(?P<value>"[^"]*"|'[^']*'|(?!--)\S+))""")
    for name in (r"--[\w-]+ +", r"[\w-]+=", r'"[\w-]+": *', r"^[A-Za-z]+(?:-\w+)+: *")  # flag, variable, JSON, header
)


def without_secrets(value: Any, name: Any = None) -> Any:
    """`name` is the value's key or, in a list of arguments, the flag before it."""
    if isinstance(name, str) and _is_secret(name, value):
        return _HIDDEN
    if isinstance(value, dict):
        return {key: without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        flags = [item if re.fullmatch(r"--[\w-]+", str(item)) else None for item in value]
        names = [None if flag else before for before, flag in zip([None, *flags], flags, strict=False)]
        return list(map(without_secrets, value, names))
    if not isinstance(value, str):
        return value
    for pattern in (*_URL_PARTS, _BEARER):
        value = pattern.sub(rf"\1{_HIDDEN}", value)
    for pattern in _NAMED_VALUES:
        for match in reversed(list(pattern.finditer(value))):
            if _is_secret(match["name"], match["value"]):
                value = value[: match.start("value")] + _HIDDEN + value[match.end("value") :]
    return value


def _is_secret(name: str, value: Any) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if value is None or isinstance(value, bool) or not words or _HARMLESS.search("_".join(words)):
        return False
    if re.fullmatch(r"-?[\d.]+[,}]*", str(value)):  # `max_tokens` and `token_budget` are counts
        words = [] if words[-1].endswith("tokens") else words[-1:]
    return any(map(_SECRET_WORD.fullmatch, words))
