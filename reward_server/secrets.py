"""Finds secrets in settings, and masks them in messages, files and the command line that `ps` shows.

A secret is a URL's password, or the value of an option, flag, header or query parameter whose name says so. A value
that names a variable, as `${env:NAME}`, gives nothing away and is left as it is.
"""

import base64
import ctypes
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")

_MIN_SECRET_CHARS = 4  # a shorter secret cannot be told from other text in a message
_UNAMBIGUOUS_CHARS = 8  # a shorter secret is masked only where it is a whole word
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
_PLACEHOLDERS = {"true", "false", "none", "null", "empty", "dummy"}  # switches, and stand-ins for unchecked keys
_TOKENIZER_TOKEN = re.compile(r"<[^<>]+>|\[/?[A-Z]{3,5}\]|\W+")
_AMBIGUOUS_NAME = re.compile(r"(?<!api_)(?<!access_)(?<!auth_)(?<!secret_)(?<![a-z])key$")  # often a column
_FREE_TEXT_NAME = re.compile(r"prompt|template|rubric|criteri|instruction|pattern|regex")  # its `a=b` is only text
_NAMED_BY_THE_USER = ("data.eval", "algorithm.teachers")  # their keys are free, so one may be called `secret`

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
_NAMED_VALUES = tuple(  # the value is matched by a lookahead, since it may hold another name: --env=KEY=value
    re.compile(rf"""(?<![\w?&-])(?P<name>{name})(?=(?P<value>"[^"]*"|'[^']*'|(?!--)\S+))""")
    for name in (r"--[\w-]+ +", r"[\w-]+=", r'"[\w-]+": *', r"^[A-Za-z]+(?:-\w+)+: *")  # flag, variable, JSON, header
)

Span = tuple[int, int]
_known: set[str] = set()

_ARG_START = 45  # field 48 of /proc/PID/stat, counted from the one after the program's name


def remember(settings: Any, name: Any = None) -> None:
    """Record the secrets in `settings` and in environment variables such as HF_TOKEN, so that `redact` masks them.

    `name` is the key under which `settings` stands, if any.
    """
    variables = {
        key: value for key, value in os.environ.items() if len(value) >= _UNAMBIGUOUS_CHARS and is_secret(key, value)
    }
    for secret in (*_secrets_in(settings, name), *_secrets_in(variables)):
        _known.update(form for form in _spellings(secret) if len(form) >= _MIN_SECRET_CHARS and form.strip("*"))


def redact(text: str) -> str:
    """Return `text` with the credentials of any URL masked, and every secret that `remember` has recorded."""
    if "://" in text:
        text = _mask_spans(text, _spans_in_urls(text))
    for secret in sorted(_known, key=len, reverse=True):
        if len(secret) >= _UNAMBIGUOUS_CHARS:
            text = text.replace(secret, MASK)
        elif secret in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
    return text


def masked(value: Any, name: Any = None, doubtful: bool = False) -> Any:
    """Return a copy of `value`, which may be nested, with each secret replaced by `***`.

    `name` is the value's key, or the flag before it. With `doubtful`, values that only might be secrets are masked too.
    """
    if is_secret(name, value, doubtful) and not REFERENCE.search(str(value)):
        return MASK
    if isinstance(value, str):
        return _mask_spans(value, _secret_spans(value, name, doubtful))
    if not isinstance(value, dict | list):
        return value
    items = [masked(item, inner, doubtful) for inner, item in _named_items(value, name)]
    return dict(zip(value, items, strict=True)) if isinstance(value, dict) else items


def for_sharing(value: Any, name: Any = None) -> Any:
    """Return a copy of `value` with everything masked that might be a secret, including whole URL queries.

    This is for reports and trackers. It masks too much for a recipe that must still run.
    """
    return masked(value, name, doubtful=True)


def masked_arguments(words: Sequence[str]) -> list[str]:
    """Return a command line with secrets masked. A `key=value` word that might hold one loses its whole value."""
    shown = []
    for word, safe in zip(words, for_sharing(list(words)), strict=True):
        key, equals, value = word.partition("=")
        is_nested = value.lstrip().startswith(("{", "[")) or re.search(r":\s", value)
        names = re.findall(r"[\w-]+", word if is_nested else key)
        is_named = any(is_secret(name, value, doubtful=True) for name in names)
        may_hold_one = is_named or safe != word or for_sharing(value) != value
        shown.append(f"{key}={MASK}" if equals and may_hold_one and safe.startswith(f"{key}=") else redact(safe))
    return shown


def without_secrets(url: str) -> str:
    """Return `url` without its user, password, query and fragment, any of which may hold a key."""
    import httpx  # slow to import, and most programs that mask secrets never show a URL

    return str(httpx.URL(url).copy_with(userinfo=b"", query=None, fragment=None))


def is_secret(name: Any, value: Any, doubtful: bool = False) -> bool:
    """Return True if `value` is a secret by its `name`, which ends in a word such as key, token or password.

    Empty values, placeholders such as "none", and harmless names such as `answer_key` and `eos_token` are not secrets.
    With `doubtful`, such a word counts anywhere in the name.
    """
    words = _split_name(name) if isinstance(name, str) else []
    if not words or value in ("", [], {}) or str(value).lower() in _PLACEHOLDERS or _HARMLESS.search("_".join(words)):
        return False
    if name == "PWD" or (words[-1] == "token" and _TOKENIZER_TOKEN.fullmatch(str(value))):  # PWD is the working folder
        return False
    if _SECRET_ENDING.search("_".join(words)):
        return True
    if re.fullmatch(r"-?[\d.]+[,}]*", str(value)):  # `max_tokens` and `token_budget` are counts
        words = [] if words[-1].endswith("tokens") else words[-1:]
    return doubtful and any(map(_DOUBTFUL_WORD.fullmatch, words))


def _split_name(name: str) -> list[str]:
    """Split a snake_case, kebab-case or camelCase name into lower-case words."""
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
        for start, end in _secret_spans(value, name, doubtful=False):
            if not _is_ordinary_word(value[start:end], value[:start]):
                yield value[start:end]


def _is_ordinary_word(value: str, label: str) -> bool:
    """Return True if an apparent secret is a short URL user name, or a short lower-case word under a `key` name.

    `label` is the setting's name or the text before `value`. Such a word, as in `lookup_key: answer`, is masked in the
    settings but not remembered, as masking it everywhere would garble paths and the errors that a model reads.
    """
    if label.endswith("://"):
        return bool(re.fullmatch(r"[\w.-]{1,11}:?", value))
    return bool(_AMBIGUOUS_NAME.search("_".join(_split_name(label))) and re.fullmatch(r"[a-z_]{1,11}", value))


def _named_items(value: dict[Any, Any] | list[Any], name: Any) -> Iterator[tuple[Any, Any]]:
    """Yield `(name, item)` for each item of a dict or list, with the name that decides if the item is a secret.

    That is its key, or the flag before it. Everything nested under a secret's name takes that name.
    """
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


def _secret_spans(text: str, name: Any, doubtful: bool) -> list[Span]:
    """Return the (start, end) of each secret inside a string: in URLs, flags, assignments, JSON and headers."""
    spans = _spans_in_urls(text)
    matches = list(_QUERY.finditer(text)) if doubtful else []
    if doubtful or not _FREE_TEXT_NAME.search(str(name)):
        named = (match for pattern in _NAMED_VALUES for match in pattern.finditer(text))
        matches += [match for match in named if is_secret(match["name"], match["value"], doubtful)]
        matches += _BEARER.finditer(text)
    return spans + [match.span("value") for match in matches if not REFERENCE.search(match["value"])]


def _spans_in_urls(text: str) -> list[Span]:
    """Return the (start, end) of the credentials and secret query values of the URLs in `text`."""
    # `${env:NAME}` has a colon of its own, which must not be taken for the one before a password.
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
    """Return the password of `user:password`, or the whole text if it has no password."""
    user, _, password = credentials.partition(":")
    return password or user


def _mask_spans(text: str, spans: list[Span]) -> str:
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join(parts) + text[position:]


def _spellings(secret: str) -> set[str]:
    """Return the forms in which an error may quote a secret: whole, in part, escaped or base64-encoded."""
    bare = secret.strip().strip("\"'")
    parts = {bare, _password(bare), re.sub(r"^(Bearer|Basic|Token) +", "", bare)}
    parts |= set(map(unquote, parts))
    forms = {form for part in parts for form in (part, repr(part)[1:-1], json.dumps(part)[1:-1])}
    forms |= {quote(part, safe="", errors="replace") for part in parts}
    if ":" in bare:
        forms.add(base64.b64encode(unquote(bare).encode(errors="replace")).decode())
    return forms


def rewrite_arguments(rewrite: Callable[[list[str]], list[str]]) -> None:
    """Overwrite the command line that `ps` shows for this process with `rewrite(words)`, to hide secrets in it.

    Each new word is cut or padded to the old one's length. `sys.argv` is not changed.
    """
    with suppress(OSError):  # without /proc, the arguments stay
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARG_START])
        words = Path("/proc/self/cmdline").read_bytes().split(b"\0")[:-1]
        shown = map(os.fsencode, rewrite(list(map(os.fsdecode, words))))
        padded = [new[: len(old)].ljust(len(old)) for old, new in zip(words, shown, strict=True)]
        if start and padded != words:
            line = b"\0".join(padded)
            ctypes.memmove(start, line, len(line))
