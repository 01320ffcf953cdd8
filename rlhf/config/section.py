"""The base class of every section of a recipe, and copies of a section that are changed or frozen."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?\Z")


class Section(BaseModel):
    """A group of recipe keys. Each key's docstring is its entry in the manual, which `make docs` rewrites."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    _is_frozen: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in type(self).model_fields and self._is_frozen:
            raise AttributeError(f"{type(self).__name__}.{name} cannot be set: a running job's recipe is frozen.")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        """Compare the keys' values only. Pydantic would also compare private attributes."""
        return type(self) is type(other) and vars(self) == vars(other)

    def has_default(self, name: str) -> bool:
        """Return whether a key has the default value that its field declares."""
        return getattr(self, name) == type(self).model_fields[name].get_default(call_default_factory=True)

    def set_default(self, name: str, value: Any) -> None:
        """Set a key to a derived default, without recording it as the user's choice."""
        Section.__setattr__(self, name, value)
        self.model_fields_set.discard(name)


AnySection = TypeVar("AnySection", bound=Section)


def frozen(section: AnySection) -> AnySection:
    """Return a deep copy of a recipe or section in which setting a key, at any depth, raises AttributeError."""
    copy = section.model_copy(deep=True)
    _freeze(copy)
    return copy


def with_values(section: AnySection, values: Mapping[str, Any]) -> AnySection:
    """Return a deep copy of a recipe or section in which these dotted keys have these values.

    The values are not validated. The copy of a frozen section is frozen too.
    """
    for key, value in values.items():
        section = _with_value(section, key, value)
    return frozen(section) if section._is_frozen else section.model_copy(deep=True)


def _with_value(parent: Any, key: str, value: Any) -> Any:
    if isinstance(parent, dict):  # such as `algorithm.teachers`, whose aliases may hold dots
        return parent | {key: value}
    name, _, rest = key.partition(".")
    current = getattr(parent, name)  # raises for a key that does not exist
    return parent.model_copy(update={name: _with_value(current, rest, value) if rest else value})


def _freeze(value: Any) -> None:
    if isinstance(value, Section):
        value._is_frozen = True
        _freeze(vars(value))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _freeze(item)


def as_list(value: Any) -> Any:
    """Wrap a string in a list, turn None into an empty list, and return any other value unchanged."""
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def one_message(message: str) -> WrapValidator:
    """Return a validator for a key of several types, which fails with `message` in place of one for each type."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate)


class Unquoted(str):
    """A YAML scalar as it was typed. Its key's type decides what it means, so `007` can stay text."""


def _with_json_types(value: Any) -> Any:
    """Convert each `Unquoted` scalar in `value` to the boolean, number or string that JSON would read it as."""
    if isinstance(value, dict):
        return {str(key): _with_json_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_json_types(item) for item in value]
    if isinstance(value, Unquoted):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        return json.loads(value) if JSON_NUMBER.match(value) else str(value)
    return value


FreeForm = Annotated[dict[str, Any], BeforeValidator(_with_json_types)]  # a key whose value goes to other code as it is
