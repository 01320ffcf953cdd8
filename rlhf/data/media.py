"""Finds images, audio and video in a row. A model that cannot see them would be trained on half a question."""

import functools
import re
from collections.abc import Collection
from typing import Any

from rlhf.data.formats import fold

_KIND = "(image|img|picture|photo|video|audio)"
_NAME = re.compile(rf"(\w+_)?{_KIND}s?(_?(\d+|urls?|paths?|files?|file_?names?|bytes|base64|data))?|file_?name")
_FILE = re.compile(
    r"(?i)^data:(image|audio|video)/|\.(jpe?g|png|webp|gif|bmp|tiff?|svg|mp[34]|m4a|wav|flac|ogg|opus|avi|mov|mkv|webm)"
    r"([?#]\S*|['\"\]\s]*)$"
)
_LINK_OR_BASE64 = re.compile(r"https?://\S+|[A-Za-z0-9+/_=-]{100,}")
PART_TYPE = re.compile("image|video|audio")


def media_in(fields: dict[str, Any], used: Collection[str] = ()) -> str | None:
    """Return the name of a row's column or a message's field that holds media, unless it is `used` as text."""
    for name in _suspects(tuple(fields)):
        if name not in used and _is_media(fold(name), fields[name]):
            return name
    return None


@functools.lru_cache(256)
def _suspects(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _NAME.fullmatch(fold(name))]


def _is_media(name: str, value: Any) -> bool:
    """Other text in `image` may be a caption or a container's name. Datasets stores a picture as a mapping."""
    if not value or value == "[]":
        return False
    if name in ("images", "videos", "audios") or isinstance(value, dict | bytes):
        return True
    if isinstance(value, list):
        return any(_is_media(name, item) for item in value)
    if not isinstance(value, str):
        return False
    return bool(_FILE.search(value) or (not name.startswith("file") and _LINK_OR_BASE64.fullmatch(value)))
