"""`${env:NAME}` in a recipe's values: reading the variables, and finding each such value again in a dump."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from reward_server.secrets import REFERENCE, is_secret, remember
from rlhf.config.section import Unquoted
from rlhf.runtime.errors import InputError

Location = tuple[str | int, ...]


def references_in(settings: dict[str, Any]) -> dict[str, str]:
    """Return each value that names a variable, as it was written, by its `place`."""
    return {place(at): value for at, value in leaves(settings) if isinstance(value, str) and REFERENCE.search(value)}


def with_variables(settings: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(settings, lambda at, value: expand(value, ".".join(map(str, at))))


def expand(value: Any, key: str) -> Any:
    """Put the variables' values into `value`. `key` is the recipe key that holds it."""
    if not isinstance(value, str) or "${env:" not in value:
        return value
    if "${env:" in REFERENCE.sub("", value):
        raise InputError(f"{key}: write ${{env:NAME}}, with a variable's name and nothing else between the braces.")
    for name in REFERENCE.findall(value):
        if name not in os.environ:
            raise InputError(f"{key} reads the environment variable {name}, which is not set. Export it.")
        if re.search(rf"://[^\s/]*:\$\{{env:{name}\}}@", value):  # a slash in it would keep the URL from parsing
            remember(os.environ[name], "password")
        remember(os.environ[name], name)
    text = REFERENCE.sub(lambda match: os.environ[match[1]], value)
    return text if is_secret(key.rpartition(".")[2], text) else Unquoted(text)  # a key of digits stays text


def place(location: Location) -> str:
    """Name a value so that its short and long forms agree, as `data.train` and `data.train.0.path` do."""
    parts = [part for part in location if part != 0]
    if parts[:3] == ["data", "eval", "eval"]:
        del parts[2]
    if parts[:1] == ["data"] and parts[-1] == "path" and "options" not in parts:
        parts.pop()
    return ".".join(map(str, parts))


def leaves(value: Any, location: Location = ()) -> Iterator[tuple[Location, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*location, key))
    else:
        yield location, value


def map_leaves(value: Any, change: Callable[[Location, Any], Any], location: Location = ()) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(item, change, (*location, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, (*location, index)) for index, item in enumerate(value)]
    return change(location, value)
