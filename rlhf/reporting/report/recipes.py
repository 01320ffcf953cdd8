"""The runs' recipes: without their secrets, where they differ, and which runs repeat one experiment."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reward_server.secrets import for_sharing
from rlhf.config.stored import read_stored
from rlhf.reporting.report.logs import Row, read_rows
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

Settings = dict[str, str]  # by dotted key, as the page shows them

_PER_RUN = ("seed", "output_dir")
_ABSENT = "not set"


class Change(NamedTuple):
    """A key whose value changed at a resume. One whose code or files were edited has no `before`."""

    step: int
    key: str
    before: str | None


def read_recipe(path: Path) -> Settings:
    """It is not validated, since another release may have written it."""
    recipe = read_stored(path) if path.exists() else {}
    if not isinstance(recipe, dict):
        raise InputError(f"{path} is not a run's recipe.")
    return _as_shown(recipe)


def read_changes(path: Path) -> list[Change]:
    def parse(row: Row) -> dict[str, str | None]:
        if row.get("kind") == "files":
            return {printable(row["key"]): None}
        before, after = (_as_shown({row["key"]: row[when]}) for when in ("before", "after"))
        return {key: before.get(key, _ABSENT) for key in before | after if before.get(key) != after.get(key)}

    return [Change(step, *item) for step, changed in read_rows(path, parse) for item in changed.items()]


def with_history(recipe: Settings, changes: Sequence[Change]) -> Settings:
    """Write each key that changed with all its values, such as `1e-06 until step 40, then 5e-07`."""
    recipe = dict(recipe)
    for step, key, before in reversed(changes):
        if before is not None:
            recipe[key] = f"{before} until step {step - 1}, then {recipe.get(key, _ABSENT)}"
    for step, key, before in changes:
        if before is None:
            recipe[key] = f"{recipe.get(key, '')} (edited after step {step - 1})".strip()
    return recipe


def _as_shown(settings: dict[Any, Any]) -> Settings:
    return {
        printable(key): printable(
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )
        for name, section in settings.items()
        for key, value in _leaves(str(name), for_sharing(section, name))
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
