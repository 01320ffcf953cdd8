"""What every part of a recipe has in common."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Section(BaseModel):
    """A key's docstring is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)


class Unquoted(str):
    """A YAML scalar as it was typed. Its key's type decides what it means, so `007` can stay text."""


def _with_json_types(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_json_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_json_types(item) for item in value]
    if isinstance(value, Unquoted):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        return (
            json.loads(value) if re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?", value) else str(value)
        )
    return value


FreeForm = Annotated[dict[str, Any], BeforeValidator(_with_json_types)]  # settings that are passed on unread
