"""A data set's row: the types that readers give it, its column names, and checks of single cells."""

import functools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import pydantic_core

Row = dict[str, Any]
Rows = Iterator[tuple[int, Any]]  # raw rows, each with its line or row number, from 1

MAX_ROW_BYTES = 2**26
ROW_TOO_LARGE = "the row is over the limit of 64 MiB. Shorten or remove it."


class BadRow(ValueError):
    """A row is malformed. The message gives the cause, and the code that catches it adds the file and line."""


class SpelledNumber(float):
    """A JSON number that keeps its spelling in `text`, because a float would print it differently, as with 1.50."""

    text: str


class CommaNumber(str):
    """An ambiguous cell such as 1,50 in a semicolon-separated file, where the comma may be a decimal point."""


class ShortRow(dict[str, Any]):
    """A CSV or TSV row with fewer cells than the header. The `missing` columns hold None."""

    missing: list[str]


class PaddedRow(dict[str, Any]):
    """An Arrow row in whose `padded` columns each tool call or schema has nulls for the keys of all the others."""

    padded: list[str]


@functools.lru_cache(1024)
def normalize_name(column: str) -> str:
    """Return a column's name in lower case, with one underscore for each run of spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


class ColumnRenamer:
    """Renames a row's columns to the expected `names` where they differ only in letter case or spacing."""

    def __init__(self, names: list[str]) -> None:
        self._expected = {normalize_name(name): name for name in names}
        self._cached_new_names = functools.lru_cache(256)(self._new_names)

    def __call__(self, row: Any) -> Row:
        if not isinstance(row, dict):
            raise BadRow(f"a row should be an object of columns, not {row!r:.60}")
        names = self._cached_new_names(tuple(row))
        return dict(zip(names, row.values(), strict=True)) if names else row

    def _new_names(self, columns: tuple[str, ...]) -> list[str] | None:
        """Return the columns' names with case and spacing corrected to the expected names, or None if none changes.

        Raise BadRow if two columns would get the same name.
        """
        names = [self._expected.get(normalize_name(column), column) for column in columns]
        names = [column if name in columns else name for column, name in zip(columns, names, strict=True)]
        if clashing := [column for column, name in zip(columns, names, strict=True) if names.count(name) > 1]:
            raise BadRow(f"the columns {clashing} differ only in letter case or spacing. Rename one.")
        return names if tuple(names) != columns else None


def is_empty(value: Any) -> bool:
    """Return True if a cell is None, blank text, an empty list or NaN, which is how pandas writes a gap."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == []


def cell_text(value: Any) -> str:
    """Return a scalar cell as text. A number is spelled as it was in the file."""
    return value.text if isinstance(value, SpelledNumber) else str(value)


def decode_cell(value: Any, expectation: str) -> Any:
    """Parse a cell as JSON if it is text, and return any other value unchanged.

    CSV files hold lists and mappings that way. `expectation` opens the message of the BadRow for invalid JSON.
    """
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BadRow(f"{expectation}, but is not JSON: {error.msg}") from None
    except RecursionError:
        raise BadRow(f"{expectation}, but is nested too deeply") from None


def without_nulls(value: Any, keep: Collection[str] = ()) -> Any:
    """Return a copy of nested lists and mappings without null values. The values of keys in `keep` stay as they are.

    Arrow gives each mapping of a column the keys of all the others, filled with nulls.
    """
    if isinstance(value, dict):
        return {
            key: item if key in keep else without_nulls(item, keep)
            for key, item in value.items()
            if item is not None or key in keep
        }
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def serialize_row(row: Any) -> bytes:
    """Return a row as the JSON that a fingerprint hashes. Raises BadRow if it is too large, or not valid Unicode."""
    try:
        record = pydantic_core.to_json(row, inf_nan_mode="null", bytes_mode="base64", fallback=str)
    except pydantic_core.PydanticSerializationError as error:
        raise BadRow(str(error)) from None
    if len(record) > MAX_ROW_BYTES:
        raise BadRow(ROW_TOO_LARGE)
    return record


# Images, audio and video are refused: a model that cannot see them would be trained on half a question.

_MEDIUM = "(image|img|picture|photo|video|audio)"
_MEDIA_INPUT_NAME = re.compile(rf"{_MEDIUM}s?(_?(\d+|paths?|files?|file_?names?|bytes|base64|data))?")
# This wider set has names that may only say where a text came from, such as `video_url` and `profile_image`.
_MEDIA_NAME = re.compile(rf"(\w+_)?({_MEDIA_INPUT_NAME.pattern}|{_MEDIUM}s?_?urls?)|file_?name")
_MEDIA_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)[ _]?\d*\|?>")
_MEDIA_FILE = re.compile(
    r"(?i)^data:(image|audio|video)/|\.(jpe?g|png|webp|gif|bmp|tiff?|svg|mp[34]|m4a|wav|flac|ogg|opus|avi|mov|mkv|webm)"
    r"([?#]\S*|['\"\]\s]*)$"
)
_LINK_OR_BASE64 = re.compile(r"https?://\S+|[A-Za-z0-9+/_=-]{100,}")


def refuse_media(fields: dict[str, Any], used: Collection[str] = ()) -> None:
    """Raise BadRow if a row or a message holds an image, audio or video outside the fields `used` as text."""
    if name := find_media(fields, used):
        raise BadRow(
            f"{name!r} holds an image, audio or video, and only text is supported. Remove such rows or, if the model "
            "does not need it, remove it or give it another name, such as 'source'."
        )


def find_media(fields: dict[str, Any], used: Collection[str] = ()) -> str | None:
    """Return the name of a row's column or a message's field that holds media, unless it is `used` as text."""
    for name in media_like_names(tuple(fields)):
        normalized, value = normalize_name(name), fields[name]
        if name in used or not _is_or_locates_media(normalized, value):
            continue
        if _MEDIA_INPUT_NAME.fullmatch(normalized) or _is_inline_media(value) or _MEDIA_PLACEHOLDER.search(str(fields)):
            return name
    return None


@functools.lru_cache(256)
def media_like_names(names: tuple[str, ...]) -> list[str]:
    """Return those of the column names that suggest an image, audio or video."""
    return [name for name in names if _MEDIA_NAME.fullmatch(normalize_name(name))]


def _is_or_locates_media(name: str, value: Any) -> bool:
    """Return True if a value in the column `name` is media, or a path or link to media.

    In `images`, `videos` and `audios`, any text but "" or "[]" counts. Elsewhere it may be a caption or a Docker image.
    """
    if isinstance(value, dict):
        return any(map(value.get, ("bytes", "array", "data", "path", "url", "src")))
    if isinstance(value, list):  # files, or the pixels of frames
        return any(isinstance(item, list) or _is_or_locates_media(name, item) for item in value if item)
    if not isinstance(value, str):
        return _is_inline_media(value)
    if name in ("images", "videos", "audios"):
        return value.strip() not in ("", "[]")
    return bool(_MEDIA_FILE.search(value) or (not name.startswith("file") and _LINK_OR_BASE64.fullmatch(value)))


def _is_inline_media(value: Any) -> bool:
    if isinstance(value, dict):  # the form in which `datasets` stores a picture or a recording
        return bool(value.get("bytes") or value.get("array"))
    if isinstance(value, list):
        return any(map(_is_inline_media, value))
    if isinstance(value, str):
        return value.startswith("data:")
    return isinstance(value, bytes) and value != b""
