"""Recipe files and overrides as one mapping, before any of it is validated."""

import re
from collections.abc import Hashable, Iterable
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from rlhf.config.section import Unquoted
from rlhf.errors import InputError

SHIPPED = Path(str(files("rlhf.configs")))


class _Loader(yaml.SafeLoader):
    """Leaves scalars as they were typed, and refuses a repeated key, which would silently drop a setting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads `1e-6` as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?[0-9.]+[eE][-+]?[0-9]+$"), list("-0123456789"))
for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: Unquoted(node.value))


def shipped_recipes() -> list[str]:
    return sorted(path.relative_to(SHIPPED).with_suffix("").as_posix() for path in SHIPPED.rglob("*.yaml"))


def read_recipe(name: str, folder: Path = Path(), children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's settings, laid over those of the recipe that it `extends`."""
    path = _find(name, folder, children)
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _Loader)
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold keys and values, such as `model: {{name: ...}}`")
    settings = _with_folder(settings, path.parent)
    if parent := settings.pop("extends", None):
        inherited = read_recipe(str(parent), path.parent, (*children, path))
        # A heading with nothing under it changes nothing.
        return inherited | {
            key: _merge(inherited.get(key), own) for key, own in settings.items() if own not in (None, {})
        }
    return settings


def apply_overrides(settings: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not re.fullmatch(r"\w[\w-]*(\.[\w/-]+)*", key):
            raise InputError(f"{override!r} is not an override; write key=value, such as train.steps=10")
        try:
            value = yaml.load(text, _Loader)
        except yaml.YAMLError as error:
            raise InputError(f"{key}: {text!r} is not YAML. If it is text, put it in quotes.\n{error}") from None
        settings = _set(settings, key.split("."), value, key)
    return settings


def _find(name: str, folder: Path, children: tuple[Path, ...]) -> Path:
    candidates = [folder / Path(name).expanduser(), SHIPPED / f"{name}.yaml"]
    for path in (candidate.resolve() for candidate in candidates if candidate.is_file()):
        if path in children:
            raise InputError(f"{path} extends itself")
        return path
    nearest = get_close_matches(name, shipped_recipes(), 1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Shipped recipes: {', '.join(shipped_recipes())}."
    raise InputError(f"{name} is neither a recipe file nor a shipped recipe. {hint}")


def _with_folder(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _with_folder(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_folder(item, folder) for item in value]
    return value.replace("${here}", str(folder)) if isinstance(value, str) and "${here}" in value else value


def _merge(base: Any, update: Any) -> Any:
    if isinstance(base, dict) and isinstance(update, dict) and update:
        return base | {key: _merge(base.get(key), value) for key, value in update.items()}
    return update


def _set(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return _merge(node, value)
    head, *rest = path
    if isinstance(node, list):
        if not head.isdecimal() or int(head) >= len(node):
            raise InputError(f"{key}: {head!r} should be an index into a list of {len(node)}, counted from 0")
        return [_set(item, rest, value, key) if index == int(head) else item for index, item in enumerate(node)]
    node = node if isinstance(node, dict) else {}
    return node | {head: _set(node.get(head), rest, value, key)}
