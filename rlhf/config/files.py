"""Reads recipe files, overrides and `${env:NAME}` into one mapping of settings, before any of it is validated."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from reward_server.secrets import REFERENCE, is_secret, masked, remember
from rlhf.config.data import SOURCE_KEYS
from rlhf.config.recipe import OTHER_LENGTH
from rlhf.config.section import Unquoted
from rlhf.runtime.errors import InputError

Settings = dict[str, Any]
Location = tuple[str | int, ...]

SHIPPED = Path(str(files("rlhf.configs")))
MAX_RECIPE_BYTES = 2**20
MAX_DEPTH = 64
MAX_REPEATED_CHARS = 2**18  # the most that all of a file's aliases may expand to

_MAY_HOLD_A_SECRET = re.compile(r"key|token|secret|pass|auth|cred|cookie|@", re.IGNORECASE)


def shipped_recipes() -> list[str]:
    """Return the names of the recipes that come with the package, such as `algorithms/ppo`."""
    return sorted(path.relative_to(SHIPPED).with_suffix("").as_posix() for path in SHIPPED.rglob("*.yaml"))


def read_layers(name: str, folder: Path = Path(), children: tuple[Path, ...] = ()) -> list[tuple[Settings, bytes]]:
    """Read a recipe file and those that it `extends`. Returns each one's settings and text, parents first.

    `name` is a path relative to `folder`, or a shipped recipe. `children` are the files that extend this one.
    """
    path = _find_recipe(name, folder, children)
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over a recipe's limit of 1 MiB. If it is data, name it in data.train.")
    if len(children) == MAX_DEPTH:
        raise InputError(f"{children[0]} extends more than {MAX_DEPTH} recipes in a row")
    settings = read_yaml(path, _RecipeLoader)
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold keys and values, such as `model: {{name: ...}}`")
    settings = _expand_here(settings, path.parent)
    parent = _expand(settings.pop("extends", None), "extends")
    inherited = read_layers(str(parent), path.parent, (*children, path)) if parent else []
    return [*inherited, (settings, path.read_bytes())]


def merge_layers(layers: Sequence[Settings], overrides: Iterable[str] = ()) -> Settings:
    """Merge each layer's settings over those before it, and then apply the `key=value` overrides."""
    settings = layers[0]
    for layer in layers[1:]:
        settings = _without_replaced_length(settings, layer)
        # A heading with nothing under it changes nothing.
        settings = settings | {
            key: _merge(settings.get(key), own, key) for key, own in layer.items() if own not in (None, {})
        }
    changes = [_parse_override(override) for override in overrides]
    settings = _without_replaced_length(settings, _overridden({}, changes))
    return _overridden(settings, changes)


def _overridden(settings: Settings, changes: list[tuple[str, Any]]) -> Settings:
    for key, value in changes:
        settings = _with_key_set(settings, key.split("."), value, key)
    return settings


def _without_replaced_length(settings: Settings, later: Settings) -> Settings:
    """Return `settings` without `train.steps` and `train.epochs`, if the `later` settings give either one."""
    train, given = settings.get("train"), later.get("train")
    if not isinstance(train, dict) or not isinstance(given, dict) or not any(map(given.get, OTHER_LENGTH)):
        return settings
    return settings | {"train": {key: value for key, value in train.items() if key not in OTHER_LENGTH}}


def _parse_override(override: str) -> tuple[str, Any]:
    """Split `key=value` into the dotted key and its value, which is read as YAML."""
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"\w[\w-]*(\.[\w/-]+)*", key):
        raise InputError(f"{masked(override)!r} is not an override; write key=value, such as train.steps=10")
    try:
        # The key's own levels count, or the run could not read its config.yaml again.
        return key, _RecipeLoader(text or "null", depth=key.count(".") + 1).get_single_data()
    except _LimitExceeded as error:
        raise InputError(f"the override of {key:.80} is refused: {error.problem}") from None
    except yaml.YAMLError as error:
        if _MAY_HOLD_A_SECRET.search(override):  # text that does not parse cannot be masked, so none is quoted
            raise InputError(f"{key}: the value is not YAML. Put text, and any ${{env:NAME}}, in quotes.") from None
        raise InputError(f"{key}: {text!r} is not YAML. If it is text, put it in quotes.\n{error}") from None


def _find_recipe(name: str, folder: Path, children: tuple[Path, ...]) -> Path:
    """Return the path of a recipe file or shipped recipe. Raises InputError if it is missing or in `children`."""
    candidates = [folder / Path(name).expanduser(), SHIPPED / f"{name}.yaml"]
    for path in (candidate.resolve() for candidate in candidates if candidate.is_file()):
        if path in children:
            raise InputError(f"{path} extends itself")
        return path
    nearest = get_close_matches(name, shipped_recipes(), 1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Shipped recipes: {', '.join(shipped_recipes())}."
    raise InputError(f"{name} is neither a recipe file nor a shipped recipe. {hint}")


def _expand_here(value: Any, folder: Path) -> Any:
    """Replace `${here}` by `folder` in every string of `value`."""
    if isinstance(value, dict):
        return {key: _expand_here(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_here(item, folder) for item in value]
    return value.replace("${here}", str(folder)) if isinstance(value, str) and "${here}" in value else value


def _merge(base: Any, update: Any, key: str) -> Any:
    """Return `update` merged over `base`, which are values of the dotted `key`.

    Mappings merge key by key. Anything else replaces, and so do an empty mapping and a schedule of weights.
    """
    is_schedule = re.fullmatch(r"data\.train(\.\d+)?\.weight", key)
    if isinstance(base, dict) and isinstance(update, dict) and update and not is_schedule:
        return base | {name: _merge(base.get(name), value, f"{key}.{name}") for name, value in update.items()}
    return update


def _with_key_set(node: Any, path: list[str], value: Any, key: str) -> Any:
    """Return a copy of nested settings with `value` merged in at `path`. `key` is the dotted path, for errors."""
    if not path:
        return _merge(node, value, key)
    head, *rest = path
    if isinstance(node, list):
        if not head.isdecimal() or int(head) >= len(node):
            raise InputError(f"{key}: {head!r} should be an index into a list of {len(node)}, counted from 0")
        return [
            _with_key_set(item, rest, value, key) if index == int(head) else item for index, item in enumerate(node)
        ]
    if isinstance(node, str) and head in SOURCE_KEYS and key.startswith(("data.train.", "data.eval.")):
        node = {"path": node}  # a source in its short form
    node = node if isinstance(node, dict) else {}
    return node | {head: _with_key_set(node.get(head), rest, value, key)}


def variable_references(settings: dict[str, Any]) -> dict[str, str]:
    """Return the values that hold `${env:NAME}`, unexpanded, by their `flat_key`."""
    return {flat_key(at): value for at, value in leaves(settings) if isinstance(value, str) and REFERENCE.search(value)}


def expand_variables(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with each `${env:NAME}` replaced by that environment variable's value."""
    return map_leaves(settings, lambda at, value: _expand(value, ".".join(map(str, at))))


def _expand(value: Any, key: str) -> Any:
    """Replace each `${env:NAME}` in the value of recipe key `key`, and remember any secret so that it is masked."""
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


def flat_key(location: Location) -> str:
    """Return a location as a dotted key that is the same for a recipe's short and long ways of writing it.

    It drops every list index 0, a data source's final `path`, and the default set name in `data.eval.eval`. So
    `data.train` and `data.train.0.path` both give `data.train`.
    """
    parts = [part for part in location if part != 0]
    if parts[:3] == ["data", "eval", "eval"]:
        del parts[2]
    if parts[:1] == ["data"] and parts[-1] == "path" and "options" not in parts:
        parts.pop()
    return ".".join(map(str, parts))


def leaves(value: Any, location: Location = ()) -> Iterator[tuple[Location, Any]]:
    """Yield the location and the value of every scalar in nested dicts and lists."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*location, key))
    else:
        yield location, value


def map_leaves(value: Any, change: Callable[[Location, Any], Any], location: Location = ()) -> Any:
    """Return a copy of nested dicts and lists with each scalar replaced by `change(location, scalar)`."""
    if isinstance(value, dict):
        return {key: map_leaves(item, change, (*location, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, (*location, index)) for index, item in enumerate(value)]
    return change(location, value)


class _BoundedLoader(yaml.SafeLoader):
    """A YAML loader that refuses deep nesting and large aliases, by which a few lines could expand to gigabytes."""

    def __init__(self, stream: Any, depth: int = 0) -> None:
        super().__init__(stream)
        self._depth, self._repeated = depth, 0
        self._measures: dict[yaml.Node, tuple[int, int]] = {}  # the size and depth of each finished node

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        self._require_depth(1, event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node
        if isinstance(event, yaml.AliasEvent):
            self._repeat(node, event)
        else:
            self._measures[node] = self._measure(node)
        return node

    def _repeat(self, node: yaml.Node, alias: yaml.AliasEvent) -> None:
        """Count the text that an alias expands to, and refuse the alias if it is recursive or passes a limit."""
        if node not in self._measures:
            raise _limit_exceeded(f"the alias *{alias.anchor} stands inside the value that it names", alias)
        size, height = self._measures[node]
        self._require_depth(height, alias)
        self._repeated += size
        if self._repeated > MAX_REPEATED_CHARS:
            raise _limit_exceeded(f"its aliases stand for more than {MAX_REPEATED_CHARS:,} characters", alias)

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        """Return a node's size in characters and its depth, with its aliases expanded."""
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 2, 1
        children = node.value if isinstance(node, yaml.SequenceNode) else [part for pair in node.value for part in pair]
        measures = [self._measures[child] for child in children]
        return sum(size for size, _ in measures) + 2, max((height for _, height in measures), default=0) + 1

    def _require_depth(self, height: int, event: yaml.Event) -> None:
        if self._depth + height > MAX_DEPTH:
            raise _limit_exceeded(f"it is nested more than {MAX_DEPTH} levels deep", event)


class _LimitExceeded(yaml.MarkedYAMLError):
    """The YAML is nested too deeply, or its aliases expand too far."""


def _limit_exceeded(problem: str, event: Any) -> _LimitExceeded:
    return _LimitExceeded(problem=problem, problem_mark=event.start_mark)


class _RecipeLoader(_BoundedLoader):
    """A YAML loader that leaves scalars as text, and refuses a repeated key, which would silently drop a setting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():  # a tag can bring any node here
            if not isinstance(key, yaml.ScalarNode):
                problem = "a key should be a word. Put text that starts with a brace in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            names.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads `1e-6` as text.
_RecipeLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?[0-9.]+[eE][-+]?[0-9]+$"), list("-0123456789")
)
for _tag in ("bool", "int", "float", "timestamp", "value"):
    _RecipeLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: Unquoted(node.value))


def _whitespace_hint(path: Path) -> str:
    """Return a sentence that points to a tab or no-break space where YAML needs a space, or an empty string."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if found := re.match(r" *(?:-|[\w-]+:)?([\t\xa0])", line):
                mark = "tab" if found[1] == "\t" else "no-break space"
                return f"\nLine {number} has a {mark}. Type plain spaces there."
    return ""


def read_yaml(path: Path, loader: type[_BoundedLoader] = _BoundedLoader) -> Any:
    """Read a YAML file, within the limits on nesting and aliases. Raises InputError if that fails."""
    try:
        with path.open("rb") as file:
            return yaml.load(file, loader)
    except (yaml.scanner.ScannerError, yaml.parser.ParserError) as error:
        raise InputError(f"{path} is not readable as YAML: {error}{_whitespace_hint(path)}") from None
    except (yaml.YAMLError, OSError, ValueError) as error:  # a ValueError for a date such as 2026-13-01
        raise InputError(f"{path} is not readable as YAML: {error}") from None
