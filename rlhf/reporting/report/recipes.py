"""The runs' recipes: without their secrets, where they differ, and which runs repeat one experiment."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlhf.config.bounded_yaml import read_yaml
from rlhf.reporting.report.masking import without_secrets
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

Settings = dict[str, str]  # by dotted key, as the page shows them

_PER_RUN = ("seed", "output_dir")


def read_recipe(path: Path) -> Settings:
    """It is not validated, since another release may have written it."""
    recipe = read_yaml(path) if path.exists() else {}
    if not isinstance(recipe, dict):
        raise InputError(f"{path} is not a run's recipe.")
    return {
        printable(key): printable(
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )
        for name, section in recipe.items()
        for key, value in _leaves(str(name), without_secrets(section, name))
    }


def differing_keys(recipes: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    return [key for key in keys if key != "output_dir" and len({recipe.get(key) for recipe in recipes}) > 1]


def families(recipes: Sequence[Settings], names: Sequence[str]) -> list[dict[str, Any]]:
    """A family is the runs that differ in nothing but seed and folder. It is named for what sets it apart."""
    keys = [key for key in differing_keys(recipes) if key not in _PER_RUN]
    members: dict[object, list[int]] = {}
    for index, recipe in enumerate(recipes):
        members.setdefault(tuple(map(recipe.get, keys)) if recipe else index, []).append(index)
    telling = _telling_keys([recipes[runs[0]] for runs in members.values()], keys) or ["algorithm.name"]
    return [{"name": _name(recipes[runs[0]], telling) or names[runs[0]], "runs": runs} for runs in members.values()]


def _telling_keys(recipes: Sequence[Settings], keys: Sequence[str]) -> list[str]:
    """Only keys that tell more recipes apart: an algorithm's name, say, and not the defaults that it brings."""

    def kinds(chosen: Sequence[str]) -> int:
        return len({tuple(map(recipe.get, chosen)) for recipe in recipes})

    telling: list[str] = []
    for key in sorted(keys, key=lambda key: key != "algorithm.name"):
        if kinds([*telling, key]) > kinds(telling):
            telling.append(key)
    return telling


def _name(recipe: Settings, keys: Sequence[str]) -> str:
    return ", ".join(
        recipe[key] if key == "algorithm.name" else f"{key}={recipe[key]}" for key in keys if key in recipe
    )


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    is_sections = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    if value and (isinstance(value, dict) or is_sections):
        for name, item in enumerate(value) if is_sections else value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key, value
