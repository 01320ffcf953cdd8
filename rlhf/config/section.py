"""What every part of a recipe has in common."""

import json
import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PrivateAttr


class Section(BaseModel):
    """A key's docstring is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    def fill(self, name: str, value: Any) -> None:
        """Set a derived default, which does not count as the user's choice."""
        BaseModel.__setattr__(self, name, value)
        self.model_fields_set.discard(name)


@dataclass(frozen=True)
class Origin:
    """How a recipe was written, where its values do not show that. It plays no part in comparing two recipes."""

    references: dict[str, str] = field(default_factory=dict, compare=False)  # values with `${env:NAME}`, by place
    loaded: dict[str, Any] = field(default_factory=dict, compare=False)  # what those came to
    derived: dict[str, Any] = field(default_factory=dict, compare=False)  # defaults that a stored recipe spelled out


class WholeRecipe(Section):
    _origin: Origin = PrivateAttr(default_factory=Origin)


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
