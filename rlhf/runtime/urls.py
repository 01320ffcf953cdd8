"""The check of the URLs of servers that a recipe names."""

from urllib.parse import urlsplit


def is_http(url: str) -> bool:
    """Return whether `url` is a well-formed http or https URL, with a host and no whitespace."""
    import httpx  # slow to import, and most recipes have no URL

    if not url.isprintable() or " " in url:
        return False
    try:
        httpx.URL(url)
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except (ValueError, httpx.InvalidURL):
        return False
