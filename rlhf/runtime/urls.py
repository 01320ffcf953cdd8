"""The addresses of servers that a recipe names."""

import httpx


def is_http(url: str) -> bool:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        return False
    return parsed.scheme in ("http", "https") and bool(parsed.host) and (parsed.port or 0) < 2**16


def without_secrets(url: str) -> str:
    """For messages: a password or a query may hold a key."""
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None, fragment=None))
