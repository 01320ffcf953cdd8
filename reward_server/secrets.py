"""Finds secrets in settings, and keeps them out of messages and files.

A secret is a URL's password, or the value of an option, flag, header or query parameter whose name says so.
A value that names a variable, as `${env:NAME}`, gives nothing away and is left as it is.
"""

import base64
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")

# In a message, a shorter value cannot be told from other text. Below `_DISTINCT` it must be a whole word.
_SHORTEST, _DISTINCT = 4, 8
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDING = re.compile(
    r"(key|token|secret|password|passwd|passphrase|credentials?|authorization|cookie)$"
    r"|(^|_)(auth|pwd|secrets|passwords|api_?keys|(access|api|auth)_?tokens)$"
)
_DOUBTFUL_WORD = re.compile(
    r"(\w*(token|secret|password|passwd|passphrase|credential)|(api|access|secret|private|auth|openai)?key)s?"
    r"|auth|authorization|bearer|cookies?|creds|pass|pwd|pat"
)
_HARMLESS = re.compile(
    r"(^|_)(prompt|answer|teacher|chosen|rejected|response|reference|question|solution|messages|text|label|sort|target"
    r"|input|output|completion|context|truth|gold|score|metric|result|column|field|group|metadata)_keys?$"
    r"|(^|_)(eos|bos|eot|pad|unk|sep|separator|cls|mask|start|stop|end|special|think|answer|step|yes|no|good|bad"
    r"|positive|negative|max|min|per|batch|train)_tokens?$"
    r"|(^|_)(mon|don|tur|hoc|whis|hot)key$|_(env|file|path)$|token_ids?$"
)
_NO_VALUE = {
    "true",
    "false",
    "none",
    "null",
    "empty",
    "dummy",
}  # a switch, or the stand-in for a key that nobody checks
_TOKENIZER_TOKEN = re.compile(r"<[^<>]+>|\[/?[A-Z]{3,5}\]|\W+")
_AMBIGUOUS_NAME = re.compile(r"(?<!api_)(?<!access_)(?<!auth_)(?<!secret_)(?<![a-z])key$")  # often a column
_PROSE = re.compile(r"prompt|template|rubric|criteri|instruction|pattern|regex")  # there, `key=value` is only text
_NAMED_BY_THE_USER = ("data.eval", "algorithm.teachers")  # a held-out set may be called `secret`

_USER_AND_PASSWORD = (
    # In a whole URL the password may hold anything, and in other text anything but a space. A port is no password.
    re.compile(r"^\s*[\w+]+://(?P<value>[^\s/:\[]*:(?!\d+(?:/|[:,.]?\s|$)).*)@"),
    re.compile(r"://(?P<value>[^\s/:\[]*:(?!\d+[/,'\"])(?:(?!://)\S)*)@"),
    re.compile(r"\b(?:http|ws)s?://(?P<value>[^\s/?#,'\"]+)@"),  # a token in place of a user
    re.compile(r"^(?!mailto:)(?P<value>[\w.-]+:[^\s/]+)@[\w.-]+(?::\d+)?(?:/\S*)?$"),  # the scheme was left out
)
_SIGNATURE = re.compile(r"(^|[-_])(sig|signature)$", re.IGNORECASE)  # a secret only in a URL's query
_PARAMETER = re.compile(r"""[?&](?P<name>[\w-]+)=(?P<value>[^\s&#'"]+)""")
_QUERY = re.compile(r"://[^\s?]*\?(?P<value>\S+)")
_BEARER = re.compile(r"(?:\bAuthorization: *(?:\w+ )?|\bBearer )(?P<value>\S+)")
_NAMED_VALUES = tuple(  # a value is only looked ahead at, since it may hold another name: --env=KEY=value
    re.compile(rf"""(?<![\w?&-])(?P<name>{name})(?=(?P<value>"[^"]*"|'[^']*'|(?!--)\S+))""")
    for name in (r"--[\w-]+ +", r"[\w-]+=", r'"[\w-]+": *', r"^[A-Za-z]+(?:-\w+)+: *")  # flag, variable, JSON, header
)

Span = tuple[int, int]
_known: set[str] = set()


def remember(settings: Any, name: Any = None) -> None:
    """Teach `redact` the secrets in `settings`, and those of the environment, such as HF_TOKEN."""
    variables = {key: value for key, value in os.environ.items() if len(value) >= _DISTINCT and is_secret(key, value)}
    for secret in (*_secrets_in(settings, name), *_secrets_in(variables)):
        _known.update(form for form in _spellings(secret) if len(form) >= _SHORTEST and form.strip("*"))


def redact(text: str) -> str:
    """Mask the secrets of any URL in `text`, and every secret that was remembered."""
    if "://" in text:
        text = _with_masks(text, _spans_in_urls(text))
    for secret in sorted(_known, key=len, reverse=True):
        if len(secret) >= _DISTINCT:
            text = text.replace(secret, MASK)
        elif secret in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
    return text


def masked(value: Any, name: Any = None, doubtful: bool = False) -> Any:
    """Copy `value` with a mask in place of each secret. `name` is the value's key, or the flag before it."""
    if is_secret(name, value, doubtful) and not REFERENCE.search(str(value)):
        return MASK
    if isinstance(value, str):
        return _with_masks(value, _spans(value, name, doubtful))
    if not isinstance(value, dict | list):
        return value
    items = [masked(item, inner, doubtful) for inner, item in _named_items(value, name)]
    return dict(zip(value, items, strict=True)) if isinstance(value, dict) else items


def for_sharing(value: Any, name: Any = None) -> Any:
    """Mask all that may be a secret, for a copy that others read and nobody runs: doubtful names and whole queries."""
    return masked(value, name, doubtful=True)


def masked_arguments(words: Sequence[str]) -> list[str]:
    """Mask a command line, word for word. A `key=value` that may hold a secret loses its whole value."""
    shown = []
    for word, safe in zip(words, for_sharing(list(words)), strict=True):
        key, equals, value = word.partition("=")
        is_nested = value.lstrip().startswith(("{", "[")) or re.search(r":\s", value)
        names = re.findall(r"[\w-]+", word if is_nested else key)
        is_named = any(is_secret(name, value, doubtful=True) for name in names)
        may_hold_one = is_named or safe != word or for_sharing(value) != value
        shown.append(f"{key}={MASK}" if equals and may_hold_one and safe.startswith(f"{key}=") else redact(safe))
    return shown


def is_secret(name: Any, value: Any, doubtful: bool = False) -> bool:
    """True if the whole of `value` is a secret, by its `name`."""
    words = _words(name) if isinstance(name, str) else []
    if not words or value in ("", [], {}) or str(value).lower() in _NO_VALUE or _HARMLESS.search("_".join(words)):
        return False
    if name == "PWD" or (words[-1] == "token" and _TOKENIZER_TOKEN.fullmatch(str(value))):  # PWD is the working folder
        return False
    if _SECRET_ENDING.search("_".join(words)):
        return True
    if re.fullmatch(r"-?[\d.]+[,}]*", str(value)):  # `max_tokens` and `token_budget` are counts
        words = [] if words[-1].endswith("tokens") else words[-1:]
    return doubtful and any(map(_DOUBTFUL_WORD.fullmatch, words))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _secrets_in(value: Any, name: Any = None) -> Iterator[str]:
    """Yield each secret that `masked` would hide, unless it is an ordinary word."""
    if isinstance(value, dict | list):
        for inner, item in _named_items(value, name):
            yield from _secrets_in(item, inner)
    elif is_secret(name, value) and not REFERENCE.search(str(value)):
        if not _is_ordinary_word(str(value), name):
            yield str(value)
    elif isinstance(value, str):
        for start, end in _spans(value, name, doubtful=False):
            if not _is_ordinary_word(value[start:end], value[:start]):
                yield value[start:end]


def _is_ordinary_word(value: str, label: str) -> bool:
    """True for a mere user name, and for the likes of `lookup_key: answer`. `label` is what stands before `value`.

    Such a word is masked where it stands. Masking it in other text would garble paths, and errors that a model reads.
    """
    if label.endswith("://"):
        return bool(re.fullmatch(r"[\w.-]{1,11}:?", value))
    return bool(_AMBIGUOUS_NAME.search("_".join(_words(label))) and re.fullmatch(r"[a-z_]{1,11}", value))


def _named_items(value: dict[Any, Any] | list[Any], name: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each item with the name that decides whether it is a secret. All under a secret's name is secret."""
    outer = name if is_secret(name, value) else None
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{name}.{key}" if f"{name}.{key}" in _NAMED_BY_THE_USER else key
            yield outer or (None if name in _NAMED_BY_THE_USER else inner), item
        return
    flag = None
    for item in value:
        if isinstance(item, str) and item.startswith("--"):
            flag = item if re.fullmatch(r"--[\w.-]+", item) else None
            yield outer, item
        else:
            yield outer or flag or name, item


def _spans(text: str, name: Any, doubtful: bool) -> list[Span]:
    spans = _spans_in_urls(text)
    matches = list(_QUERY.finditer(text)) if doubtful else []
    if doubtful or not _PROSE.search(str(name)):
        named = (match for pattern in _NAMED_VALUES for match in pattern.finditer(text))
        matches += [match for match in named if is_secret(match["name"], match["value"], doubtful)]
        matches += _BEARER.finditer(text)
    return spans + [match.span("value") for match in matches if not REFERENCE.search(match["value"])]


def _spans_in_urls(text: str) -> list[Span]:
    # A reference has a colon of its own, which must not be taken for the one before a password.
    plain = REFERENCE.sub(lambda match: "\0" * len(match[0]), text)
    is_one_url = plain.count("://") == 1
    patterns = _USER_AND_PASSWORD if is_one_url else _USER_AND_PASSWORD[1:]
    users = (match for pattern in patterns for match in pattern.finditer(plain))
    parameters = (
        match
        for match in _PARAMETER.finditer(plain)
        if is_secret(match["name"], match["value"]) or _SIGNATURE.search(match["name"])
    )
    return [match.span("value") for match in (*users, *parameters) if "\0" not in _password(match["value"])]


def _password(credentials: str) -> str:
    user, _, password = credentials.partition(":")
    return password or user


def _with_masks(text: str, spans: list[Span]) -> str:
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join(parts) + text[position:]


def _spellings(secret: str) -> set[str]:
    """List how an error may quote a secret: whole or in part, escaped, or as the header of basic authentication."""
    bare = secret.strip().strip("\"'")
    parts = {bare, _password(bare), re.sub(r"^(Bearer|Basic|Token) +", "", bare)}
    parts |= set(map(unquote, parts))
    forms = {form for part in parts for form in (part, repr(part)[1:-1], json.dumps(part)[1:-1])}
    forms |= {quote(part, safe="", errors="replace") for part in parts}
    if ":" in bare:
        forms.add(base64.b64encode(unquote(bare).encode(errors="replace")).decode())
    return forms
