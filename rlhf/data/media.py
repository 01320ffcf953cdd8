"""Finds images, audio and video in a row. A model that cannot see them would be trained on half a question."""

import functools
import re
from collections.abc import Collection
from typing import Any

from rlhf.data.formats import fold

_KIND = "(image|img|picture|photo|video|audio)"
_INPUT = re.compile(rf"{_KIND}s?(_?(\d+|paths?|files?|file_?names?|bytes|base64|data))?")
# These may only say where a text came from, as `video_url` and `profile_image` do.
_NAME = re.compile(rf"(\w+_)?({_INPUT.pattern}|{_KIND}s?_?urls?)|file_?name")
_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)[ _]?\d*\|?>")
_FILE = re.compile(
    r"(?i)^data:(image|audio|video)/|\.(jpe?g|png|webp|gif|bmp|tiff?|svg|mp[34]|m4a|wav|flac|ogg|opus|avi|mov|mkv|webm)"
    r"([?#]\S*|['\"\]\s]*)$"
)
_LINK_OR_BASE64 = re.compile(r"https?://\S+|[A-Za-z0-9+/_=-]{100,}")
PART_TYPE = re.compile("image|video|audio")


def media_in(fields: dict[str, Any], used: Collection[str] = ()) -> str | None:
    """Return the name of a row's column or a message's field that holds media, unless it is `used` as text."""
    for name in suspects(tuple(fields)):
        folded, value = fold(name), fields[name]
        if name in used or not _is_media(folded, value):
            continue
        if _INPUT.fullmatch(folded) or _is_data(value) or _PLACEHOLDER.search(str(fields)):
            return name
    return None


@functools.lru_cache(256)
def suspects(names: tuple[str, ...]) -> list[str]:
    """Return the names under which media may be found."""
    return [name for name in names if _NAME.fullmatch(fold(name))]


def _is_media(name: str, value: Any) -> bool:
    """True if the value is media, or says where it is. Other text in `image` may be a caption or a container's name."""
    if isinstance(value, dict):
        return any(map(value.get, ("bytes", "array", "data", "path", "url", "src")))
    if isinstance(value, list):  # of files, or of frames' pixels
        return any(isinstance(item, list) or _is_media(name, item) for item in value if item)
    if not isinstance(value, str):
        return _is_data(value)
    if name in ("images", "videos", "audios"):
        return value.strip() not in ("", "[]")
    return bool(_FILE.search(value) or (not name.startswith("file") and _LINK_OR_BASE64.fullmatch(value)))


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):  # as datasets stores a picture or a recording
        return bool(value.get("bytes") or value.get("array"))
    if isinstance(value, list):
        return any(map(_is_data, value))
    return value.startswith("data:") if isinstance(value, str) else isinstance(value, bytes) and value != b""
